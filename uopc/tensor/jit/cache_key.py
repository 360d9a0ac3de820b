"""The cache key of a call's arguments: the first of the three checks that select a trace.

Lists, tuples, dicts and dataclasses are pytrees, and are keyed by their structure and leaves. Any
other object is keyed by its `==`, or by identity if it has no hash. What the function reads from
inside such an object is left to the object guard.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from uopc.dtype import INDEX
from uopc.ir.ops import Ops
from uopc.ir.rewrite import substitute
from uopc.ir.symbolic import as_dim
from uopc.ir.uop import Shape, UOp, toposort
from uopc.tensor import layout
from uopc.tensor.jit import members
from uopc.tensor.pytree import fields_of
from uopc.tensor.tensor import Tensor

DENSE = "dense"
_PRIMITIVES: frozenset[type] = frozenset({int, str, bool, bytes, type(None)})
_BUILTIN_CONTAINERS: frozenset[type] = frozenset({list, tuple, dict})


class Bindings(dict[UOp, UOp]):
    """Maps each Variable of a call from its unbound form, which traces see, to its bound form."""

    has_conflict = False  # Whether one Variable is bound to two values.

    def unbind(self, size: Any) -> Any:
        """`size` without the values of its Variables, which are added to this mapping."""
        if not isinstance(size, UOp):
            return size
        unbound = {}
        for node in toposort([size]) if size.src else [size]:
            if node.op is Ops.VAR and node.arg.bits is not None:
                unbound[node] = UOp(Ops.VAR, node.dtype, arg=node.arg._replace(bits=None))
                self.has_conflict |= self.setdefault(unbound[node], node) is not node
        return unbound[size] if size in unbound else _canonical(substitute([size], unbound)[0])

    def unbind_shape(self, shape: Shape) -> Shape:
        return tuple(map(self.unbind, shape))

    def numbers(self) -> dict[UOp, int]:
        return {variable: bound.arg.bits for variable, bound in self.items()}

    def bind(self, size: Any) -> Any:
        return substitute([size], self)[0] if self and isinstance(size, UOp) else size

    def bind_shape(self, shape: Shape) -> Shape:
        return tuple([_canonical(self.bind(size)) for size in shape])


def _canonical(size: Any) -> Any:
    """Simplifies again, since the order of a sum's terms depends on its Variables' values."""
    return as_dim(size) if isinstance(size, UOp) and size.src and size.dtype is INDEX else size


class FlatArguments(NamedTuple):
    """What is collected from a call's arguments while their key is built."""

    tensors: list[Tensor]  # In the order of `map_leaves`.
    roots: list[Any]  # Where the object guard starts: the function, then the other objects.
    bindings: Bindings


def tensor_traits(tensor: Tensor) -> tuple[Any, ...]:
    """A tensor's dtype, device and `requires_grad`, read without calling its properties."""
    parent = tensor._parent
    node = tensor._node if parent is None or tensor._detached else parent._node
    storage = tensor._storage
    device = storage.follows_device or storage.device
    dtype = tensor._bits_as or storage.value.dtype
    return dtype, device, tensor._requires_grad, node and node.tracked


def tensor_key(tensor: Tensor, bindings: Bindings) -> tuple[Any, ...]:
    value = tensor._storage.value if tensor._view is None else tensor._view
    shape = value.shape if value.inputs is value.src else bindings.unbind_shape(value.shape)
    return shape, tensor_traits(tensor)


def strides_key(tensor: Tensor, bindings: Bindings) -> Any:
    """Not in the cache key: strides matter only if they chose between a view and a copy."""
    if tensor._view is None or layout.is_dense(view := tensor._base_and_view()[1]):
        return DENSE
    strides = layout.strides_of(view)
    return strides and bindings.unbind_shape(strides)


def key_of_each(items: Iterable[Any], flat: FlatArguments) -> Any:
    keys: list[Any] = []
    for item in items:
        if isinstance(item, Tensor):
            flat.tensors.append(item)
            keys.append(tensor_key(item, flat.bindings))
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
        ends = FlatArguments([], flat.roots, flat.bindings)
        return kind, key_of_each((value.start, value.stop, value.step), ends)
    flat.roots.append(value)
    try:
        hash(value)
    except TypeError:
        return members.ById(value)
    return kind, value


def has_key(args: Any, kwargs: Any, key: Any) -> bool:
    flat = FlatArguments([], [], Bindings())
    return bool(key == (key_of_each(args, flat), key_of(kwargs, flat) if kwargs else None))
