"""Fourier transforms and mel filters. A last axis of two holds real and imaginary parts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from uopc.onnx.elements import dtype_of
from uopc.onnx.native import TensorProto
from uopc.onnx.ops.shapes import axis_in
from uopc.onnx.registry import op
from uopc.onnx.values import Host, as_tensor, require_rank, require_shape
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed

_MAX_DIRECT = 64  # Up to this length a DFT is one matmul. A longer one is split, unless prime.
_MAX_PRIME = 4096  # Its table takes half a gigabyte.


def _twiddles(rows: int, columns: int, length: int, sign: int) -> Host:
    """Twiddle factors exp(sign 2 pi i row column / length), real, as (row, 2, column, 2)."""
    angles = np.outer(np.arange(rows), np.arange(columns)) % length * (sign * math.tau / length)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 3, 1)


def _fft(x: Tensor, sign: int) -> Tensor:
    """The Cooley-Tukey FFT of a float64 tensor of shape (signal, time, real or imaginary)."""
    signals, (length, parts) = x.shape[0], fixed("DFT", x.shape[1:])
    inner = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _MAX_DIRECT or inner == 1:
        if length > _MAX_PRIME:
            raise ValueError(f"the length has the prime factor {length}, over {_MAX_PRIME}")
        table = as_tensor(_twiddles(length, length, length, sign)[:, :parts])
        return Tensor.einsum("snp,npkq->skq", x, table)
    outer = length // inner
    strided = x.reshape(signals, outer, inner, parts).transpose(1, 2).flatten(0, 1)
    halfway = _fft(strided, sign).reshape(signals, inner, outer, 2)
    twiddles = as_tensor(_twiddles(inner, outer, length, sign))
    rotated = Tensor.einsum("siop,ipoq->soiq", halfway, twiddles).flatten(0, 1)
    return _fft(rotated, sign).reshape(signals, outer, inner, 2).transpose(1, 2).flatten(1, 2)


@op("DFT", 20)
def dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    require_rank(x, 2)
    if (axis := axis_in(axis, x.ndim)) == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise ValueError(f"cannot transform axis {axis} of {x.shape}: the last has 1 or 2 parts")
    if onesided and x.shape[-1] != 1 + bool(inverse):
        raise ValueError("onesided needs a real signal, or with inverse a complex spectrum")
    y = x.double().transpose(axis, -2)
    *lead, size, parts = fixed("DFT", y.shape)
    is_irfft = bool(inverse and onesided)
    if (length := (2 * size - 2 if is_irfft else size) if length is None else length) < 1:
        raise ValueError(f"expected a length of 1 or more, got {length}")
    y = y.reshape(math.prod(lead), size, parts).pad([None, (0, length - size), None])
    if is_irfft:  # Each bin stands for its mirror image too.
        twice = 2 * np.arange(length)
        y = y * as_tensor(((twice > 0) & (twice < length)) + (twice <= length) * 1.0)[:, None]
    y = _fft(y, 1) / length if inverse else _fft(y, -1)
    y = y[..., :1] if is_irfft else y[:, : length // 2 + 1] if onesided else y
    return y.reshape(*lead, *y.shape[1:]).transpose(axis, -2).cast(x.dtype)


@op("DFT", 17, forwards_to=[dft])
def dft_by_attribute(x: Tensor, length: int | None = None, *, axis: int = 1, **kind: Any) -> Tensor:
    return dft(x, length, axis, **kind)


@op("STFT")
def stft(
    signal: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *,
    onesided: int = 1,
) -> Tensor:  # fmt: skip
    signal = signal.unsqueeze(2) if signal.ndim == 2 else signal  # As PyTorch once exported it.
    require_rank(signal, 3, 3)
    if length is None:
        (length,) = fixed("STFT", signal.shape[1:2] if window is None else window.shape[:1])
    frames = signal.double().unfold(1, length, step)
    if window is not None:
        require_shape("a window", window, length)
        frames = frames * window
    return dft(frames.transpose(2, 3), onesided=onesided).cast(signal.dtype)


@op("MelWeightMatrix")
def mel_weight_matrix(
    bands: int, length: int, sample_rate: int, lowest: float, highest: float, *,
    output_datatype: int = TensorProto.FLOAT,
) -> Tensor:  # fmt: skip
    """Triangles whose corners are evenly spaced in mels, each rounded down to a bin."""
    if bands < 0 or min(length, sample_rate) < 1 or not 0 <= lowest <= highest:
        raise ValueError(f"cannot make {bands} bands from {lowest} to {highest} Hz")
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lowest, highest))
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    corners, bins = (length + 1) * hertz // sample_rate, np.arange(length // 2 + 1)[:, None]
    if corners[-1] > length // 2:
        raise ValueError(f"{highest} Hz is more than half the sample rate of {sample_rate}")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slope = np.where(bins < peak, peak - left, right - peak).clip(1)
    return as_tensor((1 - np.abs(bins - peak) / slope).clip(0)).cast(dtype_of(output_datatype))
