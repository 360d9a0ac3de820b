"""Writing to a tensor, copying, pickling and moving it, and marking it as trainable."""

import copy
from io import BufferedReader
from typing import Any, Self

from uopc.dtype import DType, dtypes, from_bfloat16_bits
from uopc.engine.locks import LOCK
from uopc.engine.storage import all_or_nothing, buffer
from uopc.engine.transfer import buffer_from_file, buffer_of_mapped, move
from uopc.errors import DTypeError, JitError, ShapeError
from uopc.ir import dag
from uopc.ir.ops import PARTIAL_WRITES
from uopc.ir.uop import Shape
from uopc.tensor import layout
from uopc.tensor.arguments import check_broadcasts_to, device_of
from uopc.tensor.autograd.tape import GradNode, mode, recording
from uopc.tensor.interop.host import Array, upload
from uopc.tensor.ops.base import TensorBase, TensorLike
from uopc.tensor.ops.gradients import INCOMPLETE_GRAD


class LifecycleOps(TensorBase):
    _is_param = True
    _all_or_nothing = staticmethod(all_or_nothing)  # For nn, which may not import the engine.

    @classmethod
    def _from_file(cls, file: BufferedReader, shape: tuple[int, ...], dtype: DType) -> Self:
        """A tensor of the file's next bytes, on the default device."""
        device = device_of(None)
        value = buffer_from_file(file, shape, dtype, device)
        tensor = cls._on(device, value, None, owns_buffer=True)
        tensor._set_grad_node(GradNode())
        return tensor

    @classmethod
    def _from_mapped(
        cls, memory: Any, identity: str | None, shape: tuple[int, ...], dtype: DType
    ) -> Self:
        """A tensor over a mapped file. On a GPU it is a copy."""
        value = buffer_of_mapped(memory, identity, shape, dtype, device := device_of(None))
        tensor = cls._leaf_on(device, value, owns_buffer=True)
        tensor._storage.may_be_aliased = True  # So that a write makes a new version.
        return tensor

    @classmethod
    def _from_array(cls, array: Array, shape: Shape) -> Self:
        """On the default device. `shape` may have bound Variables whose values are the array's."""
        uploaded = upload(array, device := device_of(None))
        return cls._leaf_on(device, buffer(uploaded.arg.memory, shape, uploaded.dtype), True)

    @property
    def is_param(self) -> bool:
        """Whether an optimiser may train it: true unless this or `requires_grad` is set False."""
        return self._is_param and self._requires_grad is not False

    @is_param.setter
    def is_param(self, is_param: bool) -> None:
        self._is_param = bool(is_param)
        if is_param and self._requires_grad is False:
            self.requires_grad = None

    def is_param_(self, is_param: bool = True) -> Self:
        """Sets `is_param`, and returns this tensor."""
        self.is_param = is_param
        return self

    def requires_grad_(self, requires_grad: bool | None = True) -> Self:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = requires_grad
        return self

    def _value_to_write(self, op: str, value: TensorLike, shape: Shape) -> Self:
        """`value` in this tensor's type, broadcast to `shape`, as an assignment needs it."""
        if isinstance(value, list | tuple):
            value = self._wrap(upload(value, self.device, self.dtype), owns_buffer=True)
        source = self._operand_as(self._operand(op, value), self.dtype)._to(self.device)
        extra = source.ndim - len(shape)
        if extra > 0 and all(size == 1 for size in source.shape[:extra]):
            source = source._reshape(source.shape[extra:])
        check_broadcasts_to(op, source.shape, shape)
        return source if source.shape == shape else source._expand(shape)

    def assign(self, x: TensorLike) -> Self:
        """Writes `x`, broadcast and cast, to this tensor's elements, and returns this tensor."""
        self._write(self._value_to_write("assign", x, self.shape))
        return self

    def replace(self, x: TensorLike) -> Self:
        """`assign` of a value of the same shape, whose type this tensor takes on."""
        source = self._as_tensor("replace", x)
        if source.shape != self.shape:
            raise ShapeError(f"replace: expected the shape {self.shape}, got {source.shape}")
        if source.dtype is self.dtype:
            return self.assign(source)
        if self._parent is not None or mode.trace is not None:
            raise DTypeError(
                f"replace: cannot change {self.dtype} to {source.dtype} in a view or under jit"
            )
        wanted, value = self._requires_grad, source._to(self.device).uop
        with LOCK:
            self._storage.buffer = None  # It has the wrong size. Pending reads keep it alive.
            self._storage.write(value)
            self._storage.undo_log = ()
        self._set_grad_node(GradNode())
        self._grad = None
        self.requires_grad = wanted if value.dtype.is_float else None
        return self

    def clone(self, device: str | None = None) -> Self:
        """A copy with elements of its own. Gradients flow through it."""
        result = self._to(device_of(device or self.device))
        result = self._copy() if result is self else result
        if not self._is_param:
            result.is_param = False
        return result

    def contiguous(self) -> Self:
        """This tensor if its elements lie in order, else a copy in which they do.

        Either way the value is stored when it is computed, not fused into what reads it.
        """
        ordered = self._copy_unless(layout.is_dense, self._strided_view(), self._stored)
        if ordered is not None:
            return ordered
        base = self._traced()._base_and_view()[0]
        with LOCK:
            storage, pending = base._storage, base._storage.value
            if storage.buffer is None and pending.op not in PARTIAL_WRITES:
                stored = dag.contiguous(pending)
                stored.origin = stored.origin or pending.origin
                storage.write(stored)
                if base._node is not None and base._node.result is pending:
                    base._node.result = stored
        return self

    def contiguous_backward(self) -> Self:
        """A copy whose gradient is stored when it is computed, not fused into what reads it."""
        return self._apply(lambda x: x, lambda grad, *_: [grad._stored()])

    def to(self, device: str | DType | None) -> Self:
        """This tensor on `device`: itself, if it is there already. Given a dtype, `cast`."""
        if isinstance(device, DType):
            return self.cast(device)
        return self if device_of(device) == self.device else self.clone(device_of(device))

    def to_(self, device: str | None) -> Self:
        """Moves this tensor, its gradient and what shares its elements to `device`. Returns it."""
        if (name := device_of(device)) != self.device:
            if mode.trace is not None:
                raise JitError(
                    "to_: a jitted function cannot move a tensor: use to, or move it first"
                )
            move(self._storage, name)
        if isinstance(self._grad, LifecycleOps):
            self._grad.to_(name)
        return self

    @property
    def _known_grad(self) -> Self | None:
        """The gradient to save with a copy of this tensor."""
        this = self._traced()
        return this.grad if this._is_leaf and this._grad is not INCOMPLETE_GRAD else None

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {**vars(self), "grad": self._known_grad}
        elements = self.detach()._bits()
        marked = self._requires_grad if self._is_leaf else self.requires_grad
        return _unpickled, (type(self), elements, self.dtype, marked, self.device), attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A leaf with the same values. Views that are copied with their base stay views of it."""
        this = self._traced()
        if this._parent is None or this._view is None:
            marked = this.requires_grad if this.dtype.is_float else this._requires_grad
            result = self._leaf(this.uop).requires_grad_(marked)
        else:
            parent, view = copy.deepcopy(this._parent, memo), this._view
            with recording(True):
                result = parent._viewed(lambda hole: dag.apply_view(view, hole))
            if this._detached:
                result = result.detach().requires_grad_(this._requires_grad)
        memo[id(self)] = result
        vars(result).update(copy.deepcopy(vars(self), memo))
        result.grad = copy.deepcopy(self._known_grad, memo)
        return result


def _unpickled(
    cls: type, bits: Array, dtype: DType, requires_grad: bool | None, device: str | None = None
) -> object:
    """Users' pickles name this function, so its old paths must keep leading to it."""
    values = from_bfloat16_bits(bits) if dtype is dtypes.bfloat16 else bits
    return cls(values, device, dtype, requires_grad)
