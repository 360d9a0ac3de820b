"""A Conv, MatMul or Gemm together with the nodes that dequantise its operands.

`loading/quantised_groups.py` makes these. Only a trace knows types and shapes, so each op runs in
integers if those allow it, and otherwise just as the nodes that it replaced.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from uopc.dtype import dtypes
from uopc.ir.uop import upper
from uopc.onnx.elements import element_for
from uopc.onnx.ops.conv_pool import conv, geometry
from uopc.onnx.ops.integer_products import BYTES, conv_integer, matmul_integer
from uopc.onnx.ops.linalg import gemm
from uopc.onnx.ops.quantised import dequantize_linear, per_element, saturated
from uopc.onnx.ops.shapes import axis_in
from uopc.onnx.registry import op
from uopc.onnx.values import Unwidened
from uopc.tensor import Tensor

QDQ_PRODUCT = "uopc.QdqProduct-1"
_MAX_DEPTH = dtypes.int32.max // 255**2  # A longer sum could overflow, which the model's cannot.


class _Quantised(NamedTuple):
    levels: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int

    def as_float(self) -> Tensor:
        return dequantize_linear(self.levels, self.scale, self.zero, axis=self.axis)._widened()

    def is_bytes(self, scaled_axis: int | None) -> bool:
        """Whether it is bytes with one scale, or with one for each index of that axis."""
        if self.levels.dtype not in BYTES or self.scale.dtype is not dtypes.float32:
            return False
        rank = self.levels.ndim
        is_along = scaled_axis is not None and rank > 1 and self.scale.ndim == 1
        return self.scale.numel() == 1 or (is_along and axis_in(self.axis, rank) == scaled_axis)


@op("QdqProduct", domain="uopc", symbolic=True, forwards_to=[conv, geometry, gemm])
def qdq_product(
    x: Tensor, x_scale: Unwidened, x_zero: Tensor | None = None, w: Tensor | None = None,
    w_scale: Unwidened | None = None, w_zero: Tensor | None = None, bias: Tensor | None = None,
    y_scale: Tensor | None = None, y_zero: Tensor | None = None, *, kind: str, x_axis: int,
    w_axis: int, y_axis: int = 1, **own: Any,
) -> Tensor:  # fmt: skip
    """With a `y_scale`, it quantises its result too."""
    assert w is not None
    assert w_scale is not None
    left, right = _Quantised(x, x_scale, x_zero, x_axis), _Quantised(w, w_scale, w_zero, w_axis)
    is_transposed = kind == "Conv" or own.get("transB")
    is_plain = x.ndim > 1 and w.ndim > 1 and not own.get("transA") and own.get("beta", 1) == 1
    depth = math.prod(map(upper, w.shape[1:] if is_transposed else w.shape[-2:-1]))
    if (
        is_plain
        and depth <= _MAX_DEPTH
        and left.is_bytes(None)
        and right.is_bytes(0 if is_transposed else w.ndim - 1)
    ):
        if kind == "Conv":
            total, axis = conv_integer(x, w, x_zero, w_zero, **own), 1
            bias = None if bias is None else per_element(bias, total, axis)
        else:
            total, axis = matmul_integer(x, w.T if is_transposed else w, x_zero, w_zero), -1
        y, scale = total.float(), x_scale.reshape(()) * per_element(w_scale, total, axis)
        scale = scale * own["alpha"] if "alpha" in own else scale
        # Dividing the scale and the bias, and not each result, keeps the division out of the loop.
        divisor = 1 if y_scale is None else per_element(y_scale, y, y_axis)
        y = y * (scale / divisor)._stored()
        y = y if bias is None else y + (bias / divisor)._stored().expand(y.shape)
    else:
        products: dict[str, Callable[..., Tensor]] = {"Conv": conv, "Gemm": gemm}
        a, b = left.as_float(), right.as_float()
        y = products[kind](a, b, bias, **own) if kind in products else a @ b
        y = y if y_scale is None else y / per_element(y_scale, y, y_axis)
    if y_zero is None:
        return y
    return saturated(y, per_element(y_zero, y, y_axis), element_for(y_zero.dtype))
