"""Layer and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from uopc.errors import ShapeError
from uopc.ir.symbolic import product
from uopc.tensor.arguments import axes_of, either_spelling, warn_if_trained
from uopc.tensor.mixed_precision import in_float32
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.ops.promotion import accumulator, float_type


class NormOps(TensorBase):
    @either_spelling
    @in_float32
    def layernorm(self, axis: int | Sequence[int] = -1, eps: float = 1e-5) -> Self:
        """Shifts and scales to mean 0 and variance 1 over `axis`."""
        warn_if_trained("layernorm", eps=eps)
        axes, dtype = axes_of("layernorm", axis, self.shape), float_type(self.dtype)

        def centred_and_invstd(x: Self) -> tuple[Self, Self]:
            centred = x - x.mean(axes, keepdim=True)
            return centred, ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()

        def forward(x: Self) -> Self:
            centred, invstd = centred_and_invstd(x)
            return centred * invstd

        def rule(grad: Self, y: Self, x: Self) -> list[Self]:
            _, invstd = centred_and_invstd(x)
            along_y = y * (grad * y).mean(axes, keepdim=True)
            return [(grad - grad.mean(axes, keepdim=True) - along_y) * invstd]

        return self.cast(accumulator(dtype))._composite(forward, rule).cast(dtype)

    @either_spelling
    def batchnorm(
        self,
        weight: Self | None,
        bias: Self | None,
        mean: Self,
        invstd: Self,
        axis: int | Sequence[int] = 1,
    ) -> Self:
        """`(self - mean) * invstd * weight + bias`, each with one value per index on `axis`."""
        axes = axes_of("batchnorm", axis, self.shape)
        shape = [size if index in axes else 1 for index, size in enumerate(self.shape)]

        def aligned(x: Self) -> Self:
            if x.ndim == self.ndim:
                return x
            if x.numel() != product(shape):
                raise ShapeError(f"batchnorm: {x.shape} does not fit axis {axis} of {self.shape}")
            return x.reshape(shape)

        scale = aligned(invstd) if weight is None else aligned(invstd) * aligned(weight)
        scaled = (self - aligned(mean)) * scale
        return scaled if bias is None else scaled + aligned(bias)
