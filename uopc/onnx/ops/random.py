"""Random numbers. Without a seed they come from the stream that `Tensor.manual_seed` restarts.

A node with a seed draws the same numbers on every run, so they are a constant.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from uopc.dtype import DType, dtypes
from uopc.ir.uop import Dim
from uopc.onnx.elements import dtype_of, dtype_or
from uopc.onnx.native import TensorProto
from uopc.onnx.registry import op
from uopc.onnx.values import as_tensor, require_rank
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed


def _draw(shape: Sequence[Dim], dtype: DType, seed: float | None, normal: bool = False) -> Tensor:
    """Draws from the standard normal distribution, or uniformly from [0, 1)."""
    if seed is None:
        return (Tensor.randn if normal else Tensor.rand)(tuple(shape), dtype=dtype).detach()
    numerator, denominator = float(seed).as_integer_ratio()
    source = np.random.RandomState((numerator ^ (denominator - 1) << 8) % 2**32)
    sizes = fixed("a seeded draw", shape)
    if normal:
        return as_tensor(np.asarray(source.standard_normal(sizes))).cast(dtype)
    grid = 2.0 ** (dtypes.finfo(dtype)[1] + 1)  # So that none rounds up to 1.
    return as_tensor(np.asarray(np.floor(source.random_sample(sizes) * grid) / grid)).cast(dtype)


@op("RandomUniform", symbolic=True)
def random_uniform(
    *, shape: Sequence[Dim], dtype: int = TensorProto.FLOAT, low: float = 0.0, high: float = 1.0,
    seed: float | None = None,
) -> Tensor:  # fmt: skip
    return _draw(shape, dtype_of(dtype), seed) * (high - low) + low


@op("RandomUniformLike", symbolic=True)
def random_uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None,
    input_types: Sequence[int] = (0,),
) -> Tensor:  # fmt: skip
    dtype = dtype or input_types[0]  # A draw in float32 could round up to `high` in 16 bits.
    return _draw(x.shape, dtype_or(dtype, x.dtype), seed) * (high - low) + low


@op("RandomNormal", symbolic=True)
def random_normal(
    *, shape: Sequence[Dim], dtype: int = TensorProto.FLOAT, mean: float = 0.0, scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:  # fmt: skip
    return _draw(shape, dtype_of(dtype), seed, normal=True) * scale + mean


@op("RandomNormalLike", symbolic=True)
def random_normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return _draw(x.shape, dtype_or(dtype, x.dtype), seed, normal=True) * scale + mean


@op("Bernoulli", symbolic=True)
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    return (_draw(x.shape, x.dtype, seed) < x).cast(dtype_or(dtype, x.dtype))


@op("Multinomial", symbolic=True)
def multinomial(
    x: Tensor, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    require_rank(x, 2, 2)
    edges = x.softmax(1).cumsum(1).unsqueeze(1)
    points = _draw((x.shape[0], sample_size, 1), edges.dtype, seed) * edges[..., -1:]
    return (edges[..., :-1] <= points).sum(-1).cast(dtype_of(dtype))


@op("Dropout", 12, symbolic=True)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: bool = False, *, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    if not training_mode:
        return x, x.ones_like(dtype=dtypes.bool)
    rate = Tensor(0.5) if ratio is None else ratio.reshape(())
    kept = _draw(x.shape, dtypes.float32, seed) >= rate
    return kept.where(x / (1 - rate), 0).cast(x.dtype), kept


@op("Dropout", symbolic=True)
def dropout_at_inference(
    x: Tensor, *, ratio: float = 0.5, is_test: int = 0, opset: int
) -> tuple[Tensor, Tensor]:
    """Before opset 12 the runtime chose the mode."""
    return x, x.ones_like(dtype=dtypes.bool if opset >= 10 else x.dtype)
