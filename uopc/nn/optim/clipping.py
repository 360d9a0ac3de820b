"""Limits on gradients, applied between `backward` and the optimiser's step."""

import functools
import math
from collections.abc import Iterable

from uopc.errors import ArgumentError
from uopc.nn.optim.optimizers import unique
from uopc.tensor import Tensor, no_grad


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else unique(parameters)
    return [grad for param in listed if (grad := param.grad) is not None and grad.numel() != 0]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scales the gradients so that their joint norm is `max_norm` at most. Returns the old norm."""
    if not (max_norm >= 0 and norm_type > 0):
        raise ArgumentError(
            f"clip_grad_norm_: expected max_norm >= 0 and norm_type > 0, "
            f"got {max_norm} and {norm_type}"
        )
    if not (grads := _gradients(parameters)):
        return Tensor(0.0)
    with no_grad():
        magnitudes = [grad._widened().abs() for grad in grads]
        if norm_type == math.inf:
            norm = functools.reduce(Tensor.maximum, [x.max() for x in magnitudes])
        else:
            sums = [(x**norm_type).sum() for x in magnitudes]
            norm = functools.reduce(Tensor.add, sums) ** (1 / norm_type)
        scale = (max_norm / (norm + 1e-6)).minimum(1).contiguous()
        for grad in grads:
            grad.assign((grad * scale).cast(grad.dtype))
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamps every element of the gradients to ±`clip_value`."""
    if not clip_value >= 0:
        raise ArgumentError(f"clip_grad_value_: clip_value must be 0 or more, got {clip_value}")
    with no_grad():
        for grad in _gradients(parameters):
            grad.assign(grad.clamp(-clip_value, clip_value))
