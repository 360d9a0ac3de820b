"""Reductions over `axis`: one axis, several, or all if it is None. `keepdim` keeps them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Self

from uopc.dtype import DType, DTypeLike, dtypes, integer_type, to_dtype
from uopc.errors import ShapeError
from uopc.ir import symbolic
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp, upper
from uopc.tensor import formulas
from uopc.tensor.arguments import Axes, axes_of, axis_of, either_spelling
from uopc.tensor.arrange import Arrange
from uopc.tensor.autograd import GradientRule
from uopc.tensor.cast import float_type


def sum_type(dtype: DType) -> DType:
    """Narrow integers add up in 32 bits."""
    if dtype.is_float or dtype.itemsize >= 4:
        return dtype
    return integer_type(4, signed=dtype.kind != "unsigned")


class Reduce(Arrange):
    __slots__ = ()

    def _without(self, axes: Sequence[int], keepdim: bool) -> Self:
        """A reduction's result, without the reduced axes unless `keepdim`."""
        if keepdim:
            return self
        return self._reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def _folded(self, name: str, op: Ops, axis: Axes, keepdim: bool) -> Self:
        axes = axes_of(name, axis, self.shape)
        return self._reduce(op, axes)._without(axes, keepdim)

    def _require_elements(self, op: str, axis: Axes) -> None:
        if any(self.shape[each] == 0 for each in axes_of(op, axis, self.shape)):
            raise ShapeError(f"{op}: cannot reduce an axis of size 0, in the shape {self.shape}")

    def _count(self, axes: Sequence[int]) -> Self:
        """The elements along `axes`, as a 0-d tensor of this type."""
        count = symbolic.product([self.shape[axis] for axis in axes])
        return self._const(count) if isinstance(count, int) else self._typed(count, self.dtype)

    @either_spelling
    def sum(self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Self:
        """The sums, in `dtype` if it is given. Bools and narrow integers give 32-bit integers."""
        x = self._cast(sum_type(self.dtype) if dtype is None else to_dtype(dtype))
        return x._folded("sum", Ops.ADD, axis, keepdim)

    @either_spelling
    def prod(
        self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Self:
        """The products, in `dtype` if it is given."""
        x = self if dtype is None else self._cast(to_dtype(dtype))
        return x._folded("prod", Ops.MUL, axis, keepdim)

    @either_spelling
    def max(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The largest values. NaN wins, and ties share the gradient."""
        self._require_elements("max", axis)
        return self._folded("max", Ops.MAX, axis, keepdim)

    @either_spelling
    def min(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The smallest values. NaN wins, and ties share the gradient."""
        self._require_elements("min", axis)
        return self._folded("min", Ops.MIN, axis, keepdim)

    @either_spelling
    def any(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """Whether any value is not zero."""
        return self._cast(dtypes.bool)._folded("any", Ops.MAX, axis, keepdim)

    @either_spelling
    def all(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """Whether no value is zero."""
        return self._cast(dtypes.bool)._folded("all", Ops.MIN, axis, keepdim)

    def _mean(self, axes: Sequence[int]) -> Self:
        return self._reduce(Ops.ADD, axes) / self._count(axes)

    @either_spelling
    def mean(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The averages."""
        axes = axes_of("mean", axis, self.shape)
        return self._floated()._mean(axes)._cast(float_type(self.dtype))._without(axes, keepdim)

    def _variance(self, op: str, axis: Axes, keepdim: bool, correction: float) -> Self:
        axes = axes_of(op, axis, self.shape)

        def freedom(x: Self) -> Self:
            return (x._count(axes) - correction).maximum(0)

        def forward(x: Self) -> Self:
            return (x - x._mean(axes)).square()._reduce(Ops.ADD, axes) / freedom(x)

        def rule(grad: Self, _: Self, x: Self) -> list[Self]:
            return [(grad + grad) / freedom(x) * (x - x._mean(axes))]

        return self._floated()._composite(forward, rule)._without(axes, keepdim)

    def _root(self) -> Self:
        """The square root, with the gradient 0 at 0, as that of a norm is."""
        return self._apply(
            lambda x: x.alu(Ops.SQRT),
            lambda grad, out, _: [grad / (out == 0).where(math.inf, out + out)],
        )

    @either_spelling
    def var(self, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Self:
        """The variances: the squared deviations over their count less `correction`."""
        return self._variance("var", axis, keepdim, correction)._cast(float_type(self.dtype))

    @either_spelling
    def std(self, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Self:
        """The standard deviations: the square roots of `var`."""
        variance = self._variance("std", axis, keepdim, correction)
        return variance._root()._cast(float_type(self.dtype))

    @either_spelling
    def var_mean(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        """`var` and `mean`."""
        return self.var(axis, keepdim, correction), self.mean(axis, keepdim)

    @either_spelling
    def std_mean(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        """`std` and `mean`."""
        return self.std(axis, keepdim, correction), self.mean(axis, keepdim)

    def _place_of(self, name: str, op: Ops, axis: int | None, keepdim: bool) -> Self:
        self._require_elements(name, axis)
        if axis is None or not self.shape:
            place = self._reshape([self.numel()])._place_of(name, op, 0, False)
            return place._reshape((1,) * self.ndim) if keepdim else place
        x, along = self._frozen(), axis_of(name, axis, self.shape)
        places = x._matches(x._reduce(op, [along])).where(
            index := x._positions(along), index._const(upper(x.shape[along]))
        )
        return places._reduce(Ops.MIN, [along])._without([along], keepdim)

    @either_spelling
    def argmax(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The place of the first maximum on `axis`, or in the flat tensor. NaN wins."""
        return self._place_of("argmax", Ops.MAX, axis, keepdim)

    @either_spelling
    def argmin(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The place of the first minimum on `axis`, or in the flat tensor. NaN wins."""
        return self._place_of("argmin", Ops.MIN, axis, keepdim)

    def _over(
        self, axes: Sequence[int], formula: Callable[[UOp, Sequence[int]], UOp], rule: GradientRule
    ) -> Self:
        return (
            self._floated()._apply(lambda x: formula(x, axes), rule)._cast(float_type(self.dtype))
        )

    @either_spelling
    def logsumexp(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """`log(sum(exp(self)))`, without overflow."""
        axes = axes_of("logsumexp", axis, self.shape)
        total = self._over(axes, formulas.log_sum_exp, lambda g, out, x: [g * (x - out).exp()])
        return total._without(axes, keepdim)

    @either_spelling
    def softmax(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """`exp(self)`, scaled to sum to 1 along `axis`. It is cast to `dtype` first."""
        axes = axes_of("softmax", axis, self.shape)
        return self.cast(dtype or self.dtype)._over(
            axes, formulas.softmax, lambda g, out, _: [out * (g - (g * out)._reduce(Ops.ADD, axes))]
        )

    @either_spelling
    def softmin(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """`softmax` of `-self`."""
        return (-self._cast(float_type(self.dtype))).softmax(axis, dtype)

    @either_spelling
    def log_softmax(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """The logarithm of `softmax`, without underflow."""
        axes = axes_of("log_softmax", axis, self.shape)
        return self.cast(dtype or self.dtype)._over(
            axes, formulas.log_softmax, lambda g, out, _: [g - out.exp() * g._reduce(Ops.ADD, axes)]
        )

    @either_spelling
    def normalize(self, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Self:
        """The values divided by their `p`-norm along `dim`, or by `eps` if that is larger."""
        x = self._floated()
        norm = x._norm(p, axes_of("normalize", dim, self.shape))
        return (x / norm.clamp(eps))._cast(float_type(self.dtype))

    def _norm(self, p: float, axes: Sequence[int]) -> Self:
        if p == 0:
            return self.ne(0)._cast(self.dtype)._reduce(Ops.ADD, axes)
        if p == 2:
            return self.square()._reduce(Ops.ADD, axes)._root()
        if math.isinf(p):
            return self.abs()._reduce(Ops.MAX if p > 0 else Ops.MIN, axes)
        return self.abs()._power_off_zero(p)._reduce(Ops.ADD, axes)._power_off_zero(1 / p)

    def _power_off_zero(self, exponent: float) -> Self:
        """A power whose gradient at 0 is 0, not infinite."""
        is_zero = self.eq(0)
        return is_zero.where(0 if exponent > 0 else math.inf, is_zero.where(1, self) ** exponent)
