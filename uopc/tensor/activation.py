"""Activation functions. Each is one step of the record, with a short gradient of its own."""

from __future__ import annotations

import math
from typing import Any, Self

from uopc.errors import ArgumentError
from uopc.ir import graph
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.tensor import formulas
from uopc.tensor.arguments import either_spelling, one_of
from uopc.tensor.cast import float_type
from uopc.tensor.formulas import GELU_CUBIC, GELU_LINEAR, QUICK_GELU_SCALE
from uopc.tensor.unary import Unary


def _gated_slope(x: Any, gate: Any, gate_slope: Any) -> Any:
    """The derivative of `x * sigmoid(gate)`."""
    opening = gate.sigmoid()
    return opening * (1 + x * (1 - opening) * gate_slope)


def _tanh_gelu_slope(_: Any, x: Any) -> Any:
    square, linear = x * x, x._const(GELU_LINEAR)
    gate = x * (square * x._const(GELU_CUBIC) + linear)
    return _gated_slope(x, gate, square * x._const(3 * GELU_CUBIC) + linear)


def _erf_gelu_slope(_: Any, x: Any) -> Any:
    scaled = x * x._const(math.sqrt(0.5))
    density = (-scaled * scaled).exp() * x._const(1 / math.sqrt(2 * math.pi))
    return (1 + scaled.erf()) * x._const(0.5) + x * density


def _mish_slope(_: Any, x: Any) -> Any:
    gate = x.softplus().tanh()
    return gate + x * x.sigmoid() * (1 - gate * gate)


def _hardswish_slope(_: Any, x: Any) -> Any:
    three = x._const(3)
    return (x <= -three).where(0, (x < three).where(x / three + x._const(0.5), 1))


class Activation(Unary):
    __slots__ = ()

    def relu(self) -> Self:
        """`max(self, 0)`."""
        return self._apply(
            lambda x: (x < 0).where(0, x), lambda grad, out, _: [(out <= 0).where(0, grad)]
        )

    def relu6(self) -> Self:
        """The values clamped between 0 and 6."""
        return self.hardtanh(0, 6)

    def hardtanh(self, min_val: float = -1, max_val: float = 1) -> Self:
        """The values clamped between two bounds, at which the gradient is already 0."""
        if min_val > max_val:
            raise ArgumentError(f"hardtanh: min_val {min_val} exceeds max_val {max_val}")

        def rule(grad: Self, out: Self, _: Self, low: Self, high: Self) -> list[Self | None]:
            return [((out <= low) | (out >= high)).where(0, grad), None, None]

        x, low, high = self._unified("hardtanh", self, min_val, max_val)
        return x._apply(lambda x, a, b: x.alu(Ops.MAX, a).alu(Ops.MIN, b), rule, low, high)

    @either_spelling
    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        """`self` where it is positive, and `neg_slope * self` elsewhere."""

        def rule(grad: Self, out: Self, x: Self) -> list[Self]:
            return [((out if neg_slope >= 0 else x) > 0).where(grad, grad * neg_slope)]

        def value(x: UOp) -> UOp:
            return (x > 0).where(x, x * graph.scalar(neg_slope, x.dtype))

        return self._floated()._apply(value, rule)._cast(float_type(self.dtype))

    def elu(self, alpha: float = 1.0) -> Self:
        """`self` where it is positive, and `alpha * (exp(self) - 1)` elsewhere."""
        return self._formula(
            lambda x: (x > 0).where(x, x.alu(Ops.EXPM1) * graph.scalar(alpha, x.dtype)),
            lambda out, x: ((out if alpha >= 0 else x) > 0).where(1, out + alpha),
        )

    def celu(self, alpha: float = 1.0) -> Self:
        """`self` where it is positive, and `alpha * (exp(self / alpha) - 1)` elsewhere."""
        if alpha == 0:
            raise ArgumentError("celu: alpha cannot be 0")

        def value(x: UOp) -> UOp:
            scale = graph.scalar(alpha, x.dtype)
            return (x > 0).where(x, (x / scale).alu(Ops.EXPM1) * scale)

        return self._formula(value, lambda out, x: (out > 0).where(1, out / alpha + 1))

    def selu(self, alpha: float = 1.67326, gamma: float = 1.0507) -> Self:
        """`gamma * elu(self, alpha)`."""
        return (self._floated().elu(alpha) * gamma)._cast(float_type(self.dtype))

    def gelu(self, approximate: str = "tanh") -> Self:
        """`self` times the normal distribution function: exact with "none", else by "tanh"."""
        one_of("gelu", "approximate", approximate, "tanh", "none")
        if approximate == "none":
            return self._formula(formulas.erf_gelu, _erf_gelu_slope)
        return self._formula(formulas.tanh_gelu, _tanh_gelu_slope)

    def quick_gelu(self) -> Self:
        """`self * sigmoid(1.702 * self)`."""
        return self._formula(
            lambda x: formulas.times_sigmoid(x, x * QUICK_GELU_SCALE),
            lambda _, x: _gated_slope(x, x * (scale := x._const(QUICK_GELU_SCALE)), scale),
        )

    def silu(self) -> Self:
        """`self * sigmoid(self)`."""
        return self._formula(
            lambda x: formulas.times_sigmoid(x, x), lambda _, x: _gated_slope(x, x, 1)
        )

    swish = silu

    def mish(self) -> Self:
        """`self * tanh(softplus(self))`."""
        return self._formula(lambda x: x * formulas.softplus(x).alu(Ops.TANH), _mish_slope)

    def sigmoid(self) -> Self:
        """`1 / (1 + exp(-self))`."""
        return self._formula(lambda x: formulas.times_sigmoid(1, x), lambda out, _: out * (1 - out))

    def logsigmoid(self) -> Self:
        """`log(sigmoid(self))`, without overflow."""
        return self._formula(lambda x: -formulas.softplus(-x), lambda _, x: (-x).sigmoid())

    def hardsigmoid(self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        """`alpha * self + beta`, clamped between 0 and 1."""
        return (self._floated() * alpha + beta).hardtanh(0, 1)._cast(float_type(self.dtype))

    def hardswish(self) -> Self:
        """`self * relu6(self + 3) / 6`."""
        return self._formula(
            lambda x: x * (x + 3).alu(Ops.MAX, 0).alu(Ops.MIN, 6) / 6, _hardswish_slope
        )

    def softplus(self, beta: float = 1.0) -> Self:
        """`log(1 + exp(beta * self)) / beta`, without overflow."""

        def value(x: UOp) -> UOp:
            scale = graph.scalar(beta, x.dtype)
            return formulas.softplus(x * scale) / scale

        return self._formula(value, lambda _, x: (x * beta).sigmoid())

    def softsign(self) -> Self:
        """`self / (1 + abs(self))`."""
        return self._formula(lambda x: x / (1 + x.alu(Ops.ABS)), lambda _, x: (1 + x.abs()) ** -2)
