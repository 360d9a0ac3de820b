"""Activation functions. Each is a single node of the tape, with its own gradient rule."""

from __future__ import annotations

import math
from typing import Any, Self

from uopc.errors import ArgumentError
from uopc.ir import dag
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.tensor.arguments import either_spelling, one_of, warn_if_trained
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.ops.promotion import float_type

# Tanh-gelu is x * sigmoid(_GELU_LINEAR * x + _GELU_CUBIC * x**3).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_QUICK_GELU_SCALE = 1.702


def _times_sigmoid(factor: UOp | int, x: UOp) -> UOp:
    return factor / (1 + (-x).alu(Ops.EXP))


def _softplus(x: UOp) -> UOp:
    return x.alu(Ops.MAX, 0) + (-x.alu(Ops.ABS)).alu(Ops.EXP).alu(Ops.LOG1P)


def _gated_slope(x: Any, gate: Any, gate_slope: Any) -> Any:
    """The derivative of `x * sigmoid(gate)`."""
    sigmoid = gate.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid) * gate_slope)


def _tanh_gelu(x: UOp) -> UOp:
    return _times_sigmoid(x, x * (x * x * _GELU_CUBIC + _GELU_LINEAR))


def _tanh_gelu_slope(_: Any, x: Any) -> Any:
    square, linear = x * x, x._const(_GELU_LINEAR)
    gate = x * (square * x._const(_GELU_CUBIC) + linear)
    return _gated_slope(x, gate, square * x._const(3 * _GELU_CUBIC) + linear)


def _erf_gelu(x: UOp) -> UOp:
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).alu(Ops.ERF))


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


class ActivationOps(TensorBase):
    def relu(self) -> Self:
        """`max(self, 0)`."""
        return self._apply(lambda x: (x < 0).where(0, x), lambda g, y, _: [(y <= 0).where(0, g)])

    def relu6(self) -> Self:
        """The values clamped between 0 and 6."""
        return self.hardtanh(0, 6)

    def hardtanh(self, min_val: float = -1, max_val: float = 1) -> Self:
        """The values clamped between two bounds, at which the gradient is already 0."""
        warn_if_trained("hardtanh", min_val=min_val, max_val=max_val)
        if min_val > max_val:
            raise ArgumentError(f"hardtanh: min_val {min_val} exceeds max_val {max_val}")

        def rule(grad: Self, out: Self, _: Self, low: Self, high: Self) -> list[Self | None]:
            return [((out <= low) | (out >= high)).where(0, grad), None, None]

        x, low, high = self._promoted("hardtanh", self, min_val, max_val)
        return x._apply(lambda x, a, b: x.alu(Ops.MAX, a).alu(Ops.MIN, b), rule, low, high)

    @either_spelling
    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        """`self` where it is positive, and `neg_slope * self` elsewhere."""
        warn_if_trained("leaky_relu", neg_slope=neg_slope)

        def rule(grad: Self, out: Self, x: Self) -> list[Self]:
            return [((out if neg_slope >= 0 else x) > 0).where(grad, grad * neg_slope)]

        def value(x: UOp) -> UOp:
            return (x > 0).where(x, x * dag.scalar(neg_slope, x.dtype))

        return self._apply_float(value, rule)

    def elu(self, alpha: float = 1.0) -> Self:
        """`self` where it is positive, and `alpha * (exp(self) - 1)` elsewhere."""
        warn_if_trained("elu", alpha=alpha)
        return self._formula(
            lambda x: (x > 0).where(x, x.alu(Ops.EXPM1) * dag.scalar(alpha, x.dtype)),
            lambda out, x: ((out if alpha >= 0 else x) > 0).where(1, out + alpha),
        )

    def celu(self, alpha: float = 1.0) -> Self:
        """`self` where it is positive, and `alpha * (exp(self / alpha) - 1)` elsewhere."""
        warn_if_trained("celu", alpha=alpha)
        if alpha == 0:
            raise ArgumentError("celu: alpha cannot be 0")

        def value(x: UOp) -> UOp:
            scale = dag.scalar(alpha, x.dtype)
            return (x > 0).where(x, (x / scale).alu(Ops.EXPM1) * scale)

        return self._formula(value, lambda out, x: (out > 0).where(1, out / alpha + 1))

    def selu(self, alpha: float = 1.67326, gamma: float = 1.0507) -> Self:
        """`gamma * elu(self, alpha)`."""
        return (self._to_float().elu(alpha) * gamma)._cast(float_type(self.dtype))

    def gelu(self, approximate: str = "tanh") -> Self:
        """`self` times the normal distribution function: exact with "none", else by "tanh"."""
        one_of("gelu", "approximate", approximate, "tanh", "none")
        if approximate == "none":
            return self._formula(_erf_gelu, _erf_gelu_slope)
        return self._formula(_tanh_gelu, _tanh_gelu_slope)

    def quick_gelu(self) -> Self:
        """`self * sigmoid(1.702 * self)`."""
        return self._formula(
            lambda x: _times_sigmoid(x, x * _QUICK_GELU_SCALE),
            lambda _, x: _gated_slope(x, x * (scale := x._const(_QUICK_GELU_SCALE)), scale),
        )

    def silu(self) -> Self:
        """`self * sigmoid(self)`."""
        return self._formula(lambda x: _times_sigmoid(x, x), lambda _, x: _gated_slope(x, x, 1))

    swish = silu

    def mish(self) -> Self:
        """`self * tanh(softplus(self))`."""
        return self._formula(lambda x: x * _softplus(x).alu(Ops.TANH), _mish_slope)

    def sigmoid(self) -> Self:
        """`1 / (1 + exp(-self))`."""
        return self._formula(lambda x: _times_sigmoid(1, x), lambda out, _: out * (1 - out))

    def logsigmoid(self) -> Self:
        """`log(sigmoid(self))`, without overflow."""
        return self._formula(lambda x: -_softplus(-x), lambda _, x: (-x).sigmoid())

    def hardsigmoid(self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        """`alpha * self + beta`, clamped between 0 and 1."""
        return (self._to_float() * alpha + beta).hardtanh(0, 1)._cast(float_type(self.dtype))

    def hardswish(self) -> Self:
        """`self * relu6(self + 3) / 6`."""
        return self._formula(
            lambda x: x * (x + 3).alu(Ops.MAX, 0).alu(Ops.MIN, 6) / 6, _hardswish_slope
        )

    def softplus(self, beta: float = 1.0) -> Self:
        """`log(1 + exp(beta * self)) / beta`, without overflow."""
        warn_if_trained("softplus", beta=beta)

        def value(x: UOp) -> UOp:
            scale = dag.scalar(beta, x.dtype)
            return _softplus(x * scale) / scale

        return self._formula(value, lambda _, x: (x * beta).sigmoid())

    def softsign(self) -> Self:
        """`self / (1 + abs(self))`."""
        return self._formula(lambda x: x / (1 + x.alu(Ops.ABS)), lambda _, x: (1 + x.abs()) ** -2)
