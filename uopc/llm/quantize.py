"""Quantises weights to int8 or int4. Matmuls and lookups dequantise them in their own kernel."""

from typing import TypeAlias

from uopc.decode.packed_weights import unpack_fields
from uopc.dtype import dtypes
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed

# A matrix of (outputs, inputs), in one of three forms:
# - The matrix itself, in the checkpoint's dtype.
# - int8: codes of that shape, and a float32 scale for each output.
# - int4: int8 words of (outputs, groups, 1, 16), and scales of (outputs, groups, 1, 1). The high
#   nibbles of a group's words are its first 16 codes. Zeros fill the last group, so a third, empty
#   tensor of (0, inputs) records the width.
Weight: TypeAlias = tuple[Tensor, ...]

KINDS = ("int8", "int4")
_GROUP = 32
# Candidate codes for a group's largest magnitude. Clipping it would cost more than it gains.
_EXTREME_CODES = (-7.0, -7.25, -7.5, -7.75, -8.0)


def quantize(matrix: Tensor, kind: str) -> Weight:
    """`matrix` is (outputs, inputs), and `kind` one of `KINDS`."""
    if kind not in KINDS:
        raise ValueError(f"quantize: expected one of {', '.join(KINDS)}, got {kind!r}")
    return (_to_int8 if kind == "int8" else _to_int4)(matrix.detach())


def _codes(values: Tensor, scales: Tensor, highest: int) -> Tensor:
    return (values / scales.eq(0).where(1, scales)).round().clip(-highest - 1, highest)


def _to_int8(matrix: Tensor) -> Weight:
    scales = (matrix.float().abs().max(1) / 127).realize()
    return _codes(matrix.float(), scales.unsqueeze(1), 127).cast(dtypes.int8), scales


def _to_int4(matrix: Tensor) -> Weight:
    outputs, inputs = fixed("quantize", matrix.shape)
    groups = matrix.pad((0, -inputs % _GROUP)).reshape(outputs, -1, _GROUP).float()
    least, most = groups.min(2, keepdim=True), groups.max(2, keepdim=True)
    extreme = (most > -least).where(most, least).realize()
    candidates = (extreme / Tensor(_EXTREME_CODES)).cast(dtypes.bfloat16).realize()
    values, steps = groups.unsqueeze(2), candidates.float().unsqueeze(3)
    errors = (_codes(values, steps, 7) * steps - values).square().sum(3).realize()
    scales = candidates.gather(2, errors.argmin(2, keepdim=True)).realize()
    (first, second), step = groups.chunk(2, dim=2), scales.float()
    low = _codes(second, step, 7).int() & 15
    # Unpacking leaves the low nibble as a fraction of the high one, so subtract that first.
    high = _codes(first - low.float() / 16 * step, step, 7).int()
    words = (high << 4 | low).cast(dtypes.int8)
    # Unpacking gives the codes times 2 ** 28, which the scales undo.
    return words.unsqueeze(2), scales.unsqueeze(3) / (1 << 28), Tensor.empty(0, inputs)


def _from_int4(words: Tensor, scales: Tensor, width: Tensor) -> Tensor:
    codes = unpack_fields(words.squeeze(-2), left_aligned=True)
    return (codes.float() * scales.float()).flatten(-3)[..., : width.shape[1]]


def project(x: Tensor, weight: Weight) -> Tensor:
    """Multiplies (..., inputs) by the weight's transpose, in the dtype of `x`."""
    if len(weight) == 3:
        return x @ _from_int4(*weight).cast(x.dtype).T
    matrix, *scales = weight
    y = x @ matrix.cast(x.dtype).T
    return y * scales[0].cast(x.dtype) if scales else y


def rows(weight: Weight, ids: Tensor) -> Tensor:
    """An embedding lookup, in float32."""
    if len(weight) == 3:
        words, scales, width = weight
        return _from_int4(words[ids], scales[ids], width)
    picked, *row_scales = (part[ids] for part in weight)
    return picked.float() * row_scales[0].unsqueeze(-1) if row_scales else picked.float()
