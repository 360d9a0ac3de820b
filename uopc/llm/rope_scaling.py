"""RoPE's frequencies under each `rope_scaling` that `transformers` defines and uopc supports."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from uopc.llm.config import as_float

Array = np.ndarray[Any, Any]
# "dynamic" scales only beyond the context window, where such a model then refuses to run.
KINDS = ("default", "linear", "llama3", "yarn", "dynamic")


def kind_of(options: Mapping[str, Any]) -> str:
    return str(options.get("rope_type") or options.get("type") or "default")


def frequencies(
    theta: float, width: int, options: Mapping[str, Any], context_window: int
) -> tuple[Array, float]:
    """Radians per position for each pair of a head's channels, and the factor on sin and cos."""
    kind = kind_of(options)

    def option(key: str, default: float | None = None) -> float:
        value = default if options.get(key) is None else options[key]
        return as_float(f"{key} of the rope type {kind!r}", value, 1e-9)

    # Rounded as in training: at position 10,000 the last bit of a frequency shows.
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    base = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind in ("default", "dynamic"):
        return base, 1.0
    if kind == "linear":
        return base / option("factor"), 1.0
    trained = option("original_max_position_embeddings", context_window)
    if kind == "llama3":
        factor, gain = option("factor"), 1.0
        low, high = option("low_freq_factor"), option("high_freq_factor")
        unscaled = _ramp(base * (trained / math.tau), low, high)
    else:
        factor = option("factor", context_window / trained)
        first, last = (
            width / 2 * math.log(trained / (math.tau * rotations)) / max(math.log(theta), 1e-9)
            for rotations in (option("beta_fast", 32), option("beta_slow", 1))
        )
        if options.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        unscaled = 1 - _ramp(np.arange(width // 2), max(first, 0), min(last, width - 1))
        growth = 0.1 * math.log(max(factor, 1))
        gain = 1 + growth
        if options.get("mscale") and options.get("mscale_all_dim"):
            gain = (1 + growth * option("mscale")) / (1 + growth * option("mscale_all_dim"))
        gain = option("attention_factor", gain)
    return (base * unscaled + base / factor * (1 - unscaled)).astype(np.float32), gain


def _ramp(x: Array, start: float, stop: float) -> Array:
    ramp: Array = np.clip((x - start) / (stop - start or 1e-3), 0, 1)
    return ramp
