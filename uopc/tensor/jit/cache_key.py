"""The cache key of a call's arguments: the first of the three checks that select a trace.

Lists, tuples, dicts and dataclasses are pytrees, and are keyed by their structure and leaves. Any
other object is keyed by its `==`, or by identity if it has no hash. What the function reads from
inside such an object is left to the object guard.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from uopc.ir.uop import Dim, Shape, UOp
from uopc.tensor import layout
from uopc.tensor.jit import members
from uopc.tensor.pytree import fields_of
from uopc.tensor.size_guards import Bindings
from uopc.tensor.tensor import Tensor

DENSE = "dense"
_PRIMITIVES: frozenset[type] = frozenset({int, str, bool, bytes, type(None)})
_BUILTIN_CONTAINERS: frozenset[type] = frozenset({list, tuple, dict})


class SizeArgument:
    """An int argument that turns symbolic when it changes, as the size of an axis does."""

    def __init__(self, size: Dim) -> None:
        self.size = size


class FlatArguments(NamedTuple):
    """What is collected from a call's arguments while their key is built."""

    tensors: list[Tensor]  # In the order of `map_leaves`.
    roots: list[Any]  # Where the object guard starts: the function, then the other objects.
    bindings: Bindings
    sizes: list[Dim]  # Of every axis of every tensor, in order. They are not in the key.
    replays: list[Any] | None = None  # If set, a replay that a shortcut could make is noted here.


def tensor_traits(tensor: Tensor) -> tuple[Any, ...]:
    """A tensor's dtype, device and `requires_grad`, read without calling its properties."""
    parent = tensor._parent
    node = tensor._node if parent is None or tensor._detached else parent._node
    storage = tensor._storage
    device = storage.follows_device or storage.device
    dtype = tensor._bits_as or storage.value.dtype
    return dtype, device, tensor._requires_grad, node and node.tracked


def unbound_shape(tensor: Tensor, bindings: Bindings) -> Shape:
    value = tensor._storage.value if tensor._view is None else tensor._view
    return value.shape if value.inputs is value.src else bindings.unbind_shape(value.shape)


def tensor_key(tensor: Tensor, bindings: Bindings) -> tuple[Any, ...]:
    return unbound_shape(tensor, bindings), tensor_traits(tensor)


def strides_key(tensor: Tensor, bindings: Bindings) -> Any:
    """Not in the cache key: strides matter only if they chose between a view and a copy."""
    if tensor._view is None or layout.is_dense(view := tensor._base_and_view()[1]):
        return DENSE
    strides = layout.strides_of(view)
    if strides and bindings.automatic:
        return layout.nesting_of(view.shape, strides)
    return strides and bindings.unbind_shape(strides)


def key_of_each(items: Iterable[Any], flat: FlatArguments) -> Any:
    keys: list[Any] = []
    for item in items:
        if isinstance(item, Tensor):
            flat.tensors.append(item)
            flat.sizes.extend(shape := unbound_shape(item, flat.bindings))
            keys.append((len(shape), tensor_traits(item)))
            if item.__dict__:
                flat.roots.append(item.__dict__)
                keys.append(dict)
        else:
            keys.append(key_of(item, flat))
    return tuple(keys)


def key_of(value: Any, flat: FlatArguments) -> Any:
    """The key of anything but a tensor."""
    kind = type(value)
    if kind in _PRIMITIVES:
        return kind, value
    if kind is float or kind is np.float64:
        return kind, value.hex()
    if kind is SizeArgument:
        flat.sizes.append(flat.bindings.unbind(value.size))
        return kind
    if isinstance(value, UOp):
        return flat.bindings.unbind(value)
    if isinstance(value, list | tuple | dict):
        attributes = None
        if kind not in _BUILTIN_CONTAINERS:
            flat.roots.append(kind)
            if attributes := getattr(value, "__dict__", None):
                flat.roots.append(attributes)
        if isinstance(value, dict):
            if not _PRIMITIVES.issuperset(map(type, value)):
                flat.roots.extend(value)
            return kind, tuple(value), key_of_each(value.values(), flat), bool(attributes)
        return kind, key_of_each(value, flat), bool(attributes)
    if (fields := fields_of(value)) is not None:
        flat.roots.append(kind)
        return kind, tuple(fields), key_of_each(fields.values(), flat)
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, members.BUFFERS):
        flat.roots.extend(members.unkeyed_objects(value))
        return members.contents(value)
    if isinstance(value, slice):  # Not a pytree, so any tensors in it are not arguments.
        ends = FlatArguments([], flat.roots, flat.bindings, [])
        return kind, key_of_each((value.start, value.stop, value.step), ends), *ends.sizes
    flat.roots.append(value)
    try:
        hash(value)
    except TypeError:
        return members.ById(value)
    return kind, value


def has_key(args: Any, kwargs: Any, key: Any) -> bool:
    flat = FlatArguments([], [], Bindings(), [])
    return bool(key == (key_of_each(args, flat), key_of(kwargs, flat) if kwargs else None))
