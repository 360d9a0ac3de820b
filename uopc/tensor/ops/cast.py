"""Changes of element type."""

from typing import Self

from uopc.dtype import DTypeLike, dtypes, to_dtype
from uopc.errors import ShapeError
from uopc.ir import dag
from uopc.tensor.arguments import fixed
from uopc.tensor.autograd.tape import GradNode, mode
from uopc.tensor.ops.base import TensorBase


class CastOps(TensorBase):
    def cast(self, dtype: DTypeLike) -> Self:
        """The values in another type, or this very tensor if it has that type.

        Floats become integers by dropping the fraction, and integers wrap.
        """
        result = self._cast(to_dtype(dtype))
        if not self.dtype.is_float and result is not self and mode.recording:
            result._set_grad_node(GradNode())  # Integers are not on the tape: it is a leaf.
        return result

    def bitcast(self, dtype: DTypeLike) -> Self:
        """A view of the same bits as another type. If the widths differ, so does the last axis."""
        target, shape = to_dtype(dtype), self.shape
        if target is self.dtype:
            return self
        old, new = self.dtype.itemsize, target.itemsize
        if old != new and (not shape or fixed("bitcast", shape[-1:])[0] * old % new):
            raise ShapeError(
                f"bitcast: the last axis of {shape} in {self.dtype} is no whole number of {target}"
            )
        if target is dtypes.bool and old > 1:  # Else a write would turn other bytes into 0 or 1.
            return self.bitcast(dtypes.uint8).bitcast(target)
        base, view = self._traced()._base_and_view()
        bits = base._new_view(dag.reinterpret(view, target), cut=True)
        bits._set_grad_node(GradNode())
        return bits

    def float(self) -> Self:
        """The values as float32."""
        return self.cast(dtypes.float32)

    def half(self) -> Self:
        """The values as float16."""
        return self.cast(dtypes.float16)

    def bfloat16(self) -> Self:
        """The values as bfloat16."""
        return self.cast(dtypes.bfloat16)

    def double(self) -> Self:
        """The values as float64."""
        return self.cast(dtypes.float64)

    def int(self) -> Self:
        """The values as int32."""
        return self.cast(dtypes.int32)

    def long(self) -> Self:
        """The values as int64."""
        return self.cast(dtypes.int64)

    def short(self) -> Self:
        """The values as int16."""
        return self.cast(dtypes.int16)

    def bool(self) -> Self:
        """Whether each value is not zero."""
        return self.cast(dtypes.bool)
