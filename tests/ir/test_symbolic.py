import itertools
import operator
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uopc.dtype import dtypes
from uopc.errors import CompileError
from uopc.ir import symbolic as sym
from uopc.ir.kernel import make_range
from uopc.ir.ops import Axis, AxisType, Ops
from uopc.ir.printer import _bare, _spell, listing
from uopc.ir.rewrite import Pattern, Rules, any_, constant, rewrite
from uopc.ir.uop import UOp, const
from uopc.ir.verify import verify_graph

A, B, C = (make_range(Axis(n, size, AxisType.LOOP)) for n, size in enumerate((4, 6, 3)))
N = sym.variable("n", 1, 3)
LEAVES = {A: range(4), B: range(6), C: range(3), N: range(1, 4)}
DIVISIONS = st.sampled_from([operator.floordiv, operator.mod])
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 18, N])


def expression(root):
    """A scalar expression on one line, as a loop nest shows it."""

    def spell(node):
        return _spell(node, [spell(source) for source in node.src])

    return _bare(spell(root))


def _grow(trees):
    weights = st.sampled_from([-6, -2, -1, 2, 3, 4, 6, 12, 18])
    return st.one_of(
        st.tuples(st.sampled_from([operator.add, operator.add, operator.sub]), trees, trees),
        st.tuples(st.just(operator.mul), trees, weights | trees),
        st.tuples(DIVISIONS, trees, DIVISORS),
    )


TREES = st.recursive(st.sampled_from([A, B, C, N]) | st.integers(-7, 20), _grow, max_leaves=8)


def _apply(tree, leaf):
    return (
        tree[0](_apply(tree[1], leaf), _apply(tree[2], leaf)) if type(tree) is tuple else leaf(tree)
    )


@given(TREES, DIVISORS, DIVISORS, st.booleans())
def test_simplifying_keeps_values_and_bounds_hold(tree, first, second, rejoin):
    quotient = (operator.mod, (operator.floordiv, tree, first), second)
    if rejoin:
        tree = (operator.add, (operator.mul, quotient, first), (operator.mod, tree, first))
    simplified = rewrite(_apply(tree, sym.as_uop), sym.SIMPLIFY)
    below_five = sym.less(simplified, 5)
    for point in itertools.product(*LEAVES.values()):
        values = dict(zip(LEAVES, point, strict=True))
        expected = _apply(tree, lambda leaf, values=values: values.get(leaf, leaf))
        assert sym.evaluate(simplified, values) == expected
        assert simplified.low <= expected <= simplified.high
        assert sym.evaluate(below_five, values) == (expected < 5)


@pytest.mark.parametrize(
    ("index", "text"),
    [
        ((A * 6 + B) // 6, "L0"),
        ((A * 6 + B) % 6, "L1"),
        ((A * 18 + B * 3 + C) // 6, "3*L0 + (L1 // 2)"),
        (B // 2 * 2 + B % 2, "L1"),
        ((B + A * 7) // 2 // 3 - (A * 7 + B) // 6, "0"),
        (N * (A + 1) - A * N, "n"),
    ],
)
def test_indices_reach_their_normal_form(index, text):
    assert expression(rewrite(index, sym.SIMPLIFY)) == text


def test_equal_uops_are_one_object_but_signed_zeros_differ():
    assert A * 3 + 1 is A * 3 + 1
    assert const(float("nan"), dtypes.float32) is const(float("nan"), dtypes.float32)
    assert const(0.0, dtypes.float32) is not const(-0.0, dtypes.float32)


def test_keys_are_equal_across_processes():
    code = (
        "from uopc.ir.symbolic import *\n"
        "print(add(variable('n', 1, 3), mul(variable('m', 0, 9), 2)).key.hex())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == sym.add(sym.mul(sym.variable("m", 0, 9), 2), N).key.hex()


def test_rules_reach_a_fixed_point_on_a_deep_graph_and_leave_their_name():
    rules = Rules("test")

    @rules.rule(Pattern(Ops.ADD, Pattern(Ops.ADD, any_("x"), constant("a")), constant("b")))
    def join_constants(x, a, b):
        return x + (a.arg + b.arg)

    chain = N
    for _ in range(5000):
        chain = chain + 1
    result = rewrite(chain, rules)
    assert result is N + 5000
    assert result.origin.rule == "test.join_constants"
    assert listing([result]).splitlines()[-1] == "%2: index = ADD %0, %1"


def test_the_verifier_names_the_stage_and_the_fault():
    mixed = UOp(Ops.ADD, dtypes.float32, (const(1, dtypes.float32), const(1, dtypes.int32)))
    with pytest.raises(CompileError, match=r"after a pass: .*must have its type"):
        verify_graph([mixed], "a pass")
