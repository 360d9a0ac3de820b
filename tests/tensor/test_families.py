"""`Tensor` is made of sibling op families, which meet only in `TensorBase`."""

import ast
import collections
import inspect

from uopc import Tensor
from uopc.tensor.ops.base import TensorBase

CLASSES = (Tensor, *Tensor.__bases__)
DEFINITIONS = collections.Counter(name for cls in CLASSES for name in vars(cls))


def is_method(name):
    return inspect.isfunction(getattr(Tensor, name, None))


def test_families_are_siblings_and_none_hides_the_method_of_another():
    assert {family.__bases__ for family in Tensor.__bases__} == {(TensorBase,)}
    counts = DEFINITIONS + collections.Counter(vars(TensorBase).keys())
    repeated = [name for name, count in counts.items() if count > 1]
    assert [name for name in repeated if not name.startswith("__") or is_method(name)] == []


def test_what_the_base_declares_a_family_defines():
    """mypy compares a declaration with its definition, but accepts one that has none."""
    declarations = list(ast.walk(ast.parse(inspect.getsource(TensorBase)).body[0].body[-1]))
    names = {node.name for node in declarations if isinstance(node, ast.FunctionDef)}
    names |= {n.id for n in declarations if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    assert "where" in names
    assert names <= DEFINITIONS.keys()
