"""Inspects Python objects, classes and functions, without running any code of theirs.

A member is an attribute or an item. A *value*, such as a number, has no members that matter and is
compared with `==`. A *buffer*, such as an array, is mutable and is compared by its contents.
"""

import array
import contextlib
import enum
import logging
import numbers
import operator
import pathlib
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from uopc.dtype import DType
from uopc.ir.uop import UOp

MISSING: Any = object()
SEQUENCES, MAPPINGS = (list, tuple, deque), (dict, types.MappingProxyType)
CONTAINERS = (*SEQUENCES, *MAPPINGS)
NAMESPACES = (type, types.ModuleType)
BUFFERS = (np.ndarray, bytearray, memoryview, array.array, set)
_VALUES = (
    numbers.Number, str, bytes, types.NoneType, enum.Enum, DType, UOp, np.generic, range, frozenset,
    pathlib.PurePath, types.BuiltinFunctionType, np.ufunc, logging.Logger, type(threading.Lock()),
    type(threading.RLock()), type(np.sum),
)  # fmt: skip
# Compared by value, though a subclass may add attributes.
_EXTENSIBLE = (numbers.Number, str, bytes, enum.Enum, set, frozenset, np.ndarray)
# Written in C, but with no state besides their items and attributes.
_TRANSPARENT = frozenset({
    "object", "dict", "list", "tuple", "deque", "defaultdict", "OrderedDict", "mappingproxy",
    "SimpleNamespace", "partial", "method", "cell", "slice", "Generic", "property", "staticmethod",
    "classmethod",
})  # fmt: skip
NATIVE_MEMBERS = {types.CellType: ("cell_contents",), types.MethodType: ("__self__", "__func__")}
WRAPPED = ("__func__", "fget", "__wrapped__")  # Where methods and decorators keep their function.
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag for a class whose attributes cannot be set.


class MemberKey(NamedTuple):
    """Names the attribute `owner.name` or the item `owner[name]`."""

    is_attribute: bool
    name: Any

    def __str__(self) -> str:
        return f".{self.name}" if self.is_attribute else f"[{self.name!r}]"


class ById:
    """Makes a dict key of any object, compared by identity. It keeps the object alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ById) and other.value is self.value


def is_native(kind: type) -> bool:
    """Whether the class is written in C, so that it cannot be hooked."""
    made_in_c = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return made_in_c or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_value(value: Any) -> bool:
    """Whether an object is immutable, or holds nothing that a result could depend on."""
    kind = type(value)
    if issubclass(kind, _VALUES) or kind is object or value is Ellipsis:
        return True
    hashes_by_value = attribute(kind, "__hash__") not in (None, vars(object)["__hash__"])
    return hashes_by_value and is_native(kind) and hides_state(kind)  # Such as a date or a dtype.


def hides_state(kind: type) -> bool:
    """Whether instances have state that is neither an item nor an attribute, as iterators do."""
    return any(is_native(base) and base.__name__ not in _TRANSPARENT for base in kind.__mro__)


def contents(value: Any) -> Any:
    """A snapshot of one of BUFFERS, in a form that `==` compares."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return type(value), frozenset(value) if isinstance(value, set) else bytes(value)


def unkeyed_objects(value: Any) -> list[Any]:
    """The objects that `value` holds where no MemberKey reaches: in a set, as dict keys, etc."""
    kind = type(value)
    if issubclass(kind, (set, frozenset, *MAPPINGS)):
        found = list(value)
    elif issubclass(kind, np.ndarray) and value.dtype == object:
        found = list(value.flat)
    elif issubclass(kind, weakref.ref):
        found = [value()]
    elif kind is types.BuiltinMethodType and not isinstance(value.__self__, NAMESPACES):
        found = [value.__self__]
    else:
        found = []
    if issubclass(kind, _EXTENSIBLE) and any(name[0] != "_" for name in _dict_of(value)):
        found.append(_dict_of(value))
    return [item for item in found if not is_value(item) or unkeyed_objects(item)]


def is_dunder(name: str) -> bool:
    return name[:2] == name[-2:] == "__"


def are_equal(first: Any, second: Any) -> bool:
    """Whether two values cannot be told apart: 1 is not 1.0, nor is 0.0 the same as -0.0."""
    if first is second or type(first) is not type(second) or not is_value(first):
        return first is second
    if isinstance(first, float | np.floating):
        return float(first).hex() == float(second).hex()
    return bool(first == second)


def _dict_of(owner: Any) -> Any:
    if isinstance(owner, type):
        return vars(owner)
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


def members_of(owner: Any) -> dict[MemberKey, Any]:
    """The items and attributes of an object, without those that it gets from its class."""
    kind, found = type(owner), {}
    if issubclass(kind, MAPPINGS):
        items = dict.items(owner) if issubclass(kind, dict) else owner.items()
        found = {MemberKey(False, name): item for name, item in list(items)}
    elif issubclass(kind, SEQUENCES):
        found = {MemberKey(False, index): item for index, item in enumerate(list(owner))}
    names = list(_dict_of(owner))
    if issubclass(kind, NAMESPACES):
        names = [name for name in names if not is_dunder(name)]
    else:
        inherited = [item for base in kind.__mro__ for item in vars(base).items()]
        slots = [name for name, slot in inherited if isinstance(slot, types.MemberDescriptorType)]
        names += [name for name in slots if name[:2] != "__"]
    names += NATIVE_MEMBERS.get(kind, ())
    attributes = {MemberKey(True, name): attribute(owner, name) for name in names}
    return found | {key: value for key, value in attributes.items() if value is not MISSING}


def attribute(owner: Any, name: str) -> Any:
    """What is stored under that name in the object or its class, or MISSING."""
    if (value := _dict_of(owner).get(name, MISSING)) is not MISSING:
        return value
    for base in owner.__mro__ if isinstance(owner, type) else type(owner).__mro__:
        if (value := vars(base).get(name, MISSING)) is not MISSING:
            break
    is_slot = isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType)
    if not is_slot or isinstance(owner, type):
        return value
    with contextlib.suppress(AttributeError, ValueError):  # An empty slot, or an empty cell.
        return value.__get__(owner)
    return MISSING


def member(owner: Any, key: MemberKey) -> Any:
    """One of `members_of(owner)`, or MISSING."""
    if key.is_attribute:
        return attribute(owner, key.name)
    if isinstance(owner, dict):
        return dict.get(owner, key.name, MISSING)
    if isinstance(owner, types.MappingProxyType):
        return owner.get(key.name, MISSING)
    is_there = isinstance(owner, SEQUENCES) and key.name in range(len(owner))
    return owner[key.name] if is_there else MISSING


def put(owner: Any, key: MemberKey, value: Any) -> None:
    """Stores a value, or removes it if it is MISSING."""
    if not key.is_attribute:
        write, remove = operator.setitem, operator.delitem
    else:
        base: Any = type if isinstance(owner, type) else object
        write, remove = base.__setattr__, base.__delattr__
    if value is MISSING:
        remove(owner, key.name)
    elif key.is_attribute and key.name in _dict_of(owner) and not isinstance(owner, type):
        _dict_of(owner)[key.name] = value  # Bypasses any property of that name.
    else:
        write(owner, key.name, value)


def functions_in(value: Any) -> list[types.FunctionType]:
    """A Python function itself, or those behind a method, a property or a decorator."""
    if type(value) is types.FunctionType:
        return [value]
    wrapped = [attribute(value, name) for name in WRAPPED]
    return [function for function in wrapped if type(function) is types.FunctionType]


def is_user_code(function: types.FunctionType) -> bool:
    """Libraries keep no tensors in their globals, and following those would reach all of them."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    is_installed = "site-packages" in function.__code__.co_filename
    return not (is_installed or package == "uopc" or package in sys.stdlib_module_names)


def names_used_by(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that the code, or code nested in it, may read."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_used_by(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # Perhaps for `getattr`.
            yield constant


def definitions_in(namespace: Any) -> list[tuple[str, Any]]:
    """The members of a module, or of a class and its bases."""
    if not isinstance(namespace, type):
        return list(vars(namespace).items())
    bases = [base for base in namespace.__mro__ if not is_native(base)]
    return [item for base in bases for item in vars(base).items()]


def is_descriptor(value: Any) -> bool:
    """Such as a function, a property or a slot."""
    return hasattr(type(value), "__get__")


def has_caches(value: Any) -> bool:
    """uopc's own objects have private caches, which change without changing any result."""
    module = str(type(value).__module__)
    return module.startswith("uopc.") and not module.startswith("uopc.nn.")
