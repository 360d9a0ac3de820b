"""Draws tokens from logits. Top-k and top-p find their thresholds without sorting."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from uopc.dtype import dtypes
from uopc.errors import ArgumentError
from uopc.tensor import Tensor, no_grad
from uopc.tensor.jit import unguarded_jit
from uopc.util.warn import warn

_DIGIT_BITS = 4


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 is greedy. None turns each of the others off."""

    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, Real)
        if self.top_k is not None:
            require_number("top_k", self.top_k, Integral)
        if self.top_p is not None:
            require_number("top_p", self.top_p, Real, most=1)
        if self.seed is not None:
            require_number("seed", self.seed, Integral)

    def warn_if_ignored(self) -> None:
        given = [name for name in ("top_k", "top_p", "seed") if getattr(self, name) is not None]
        if given and not self.temperature:
            what = " and ".join(given)
            warn(f"uopc ignores {what} at temperature 0, which is greedy: give a temperature")


def require_number(name: str, value: Any, kind: type, least: int = 0, most: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        what = "a whole number" if kind is Integral else "a number"
        span = f"of at least {least}" if most == np.inf else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be {what} {span}, got {value!r}")


class Sampler:
    """Draws one generation's tokens. Without a seed, it draws one from `Tensor`'s generator."""

    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        seed, top_k, top_p = sampling.seed, sampling.top_k or vocab_size, sampling.top_p
        if seed is None:
            seed = int(Tensor.randint(1, high=dtypes.int32.max).item())
        self._generator = np.random.default_rng(seed)
        self._temperature = _scalar(min(max(sampling.temperature, 1e-30), 1e30))
        self._top_k = _scalar(top_k) if top_k < vocab_size else None
        self._top_p = None if top_p in (None, 1) else _scalar(top_p)

    def __call__(self, logits: Tensor) -> Tensor:
        """Takes logits of (batch, vocabulary), and returns token ids of (batch, 1)."""
        uniform = Tensor(self._generator.random((len(logits), 1), np.float32))
        with no_grad():
            return draw(logits, uniform, self._temperature, self._top_k, self._top_p)


def _scalar(value: float | None) -> Tensor:
    return Tensor(np.array([value], np.float32))


def _top_mask(ranks: Tensor, weights: Tensor, needed: Tensor) -> Tensor:
    """Selects the lowest ranks whose weights add up to `needed`, and any that tie with the last.

    This is a radix select: it finds the threshold a digit at a time, by summing the weights below
    each candidate.
    """
    limit = Tensor.zeros(ranks.shape[0], 1, dtype=dtypes.int32).contiguous()
    digits = Tensor.arange(1, 1 << _DIGIT_BITS)
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        unit, highest = 1 << shift, dtypes.int32.max >> shift
        candidates = limit + digits.minimum(highest) * unit
        is_below = ranks.unsqueeze(1) < candidates.unsqueeze(2)
        below = is_below.where(weights.unsqueeze(1), 0).sum(2).contiguous()
        limit = (below < needed).where(candidates, limit).max(1, keepdim=True).contiguous()
    return ranks <= limit


def token_weights(
    logits: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Tensor:
    """Unnormalised probabilities: 1 for the likeliest token, and 0 outside top-k and top-p."""
    gaps = (logits.max(1, keepdim=True) - logits).abs().contiguous()
    ranks = gaps.bitcast(dtypes.int32)  # Floats that are not negative are ordered as their bits.
    weights = (-gaps / temperature).exp()
    if top_k is not None:
        weights = _top_mask(ranks, weights.ones_like(), top_k).where(weights, 0)
    if top_p is not None:
        weights = weights.contiguous()
        weights = _top_mask(ranks, weights, top_p * weights.sum(1, keepdim=True)).where(weights, 0)
    return weights.contiguous()


@unguarded_jit
def draw(
    logits: Tensor, uniform: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Tensor:
    weights = token_weights(logits, temperature, top_k, top_p)
    cumulative = weights.double().cumsum(1)
    is_past = (cumulative > uniform.double() * cumulative[:, -1:]) & (weights > 0)
    return is_past.float().argmax(1, keepdim=True).cast(dtypes.int32)
