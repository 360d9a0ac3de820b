"""Matrices of 4-bit codes: how they are fitted, laid out and multiplied.

A weight is `scale * step * (code - zero / 16)`. Each output has a float32 scale, and each *group*
of 32 of its inputs has a byte for the step and one for the zero point. Outputs lie side by side in
*panels*, so a vector of words holds codes of different outputs, and no sum has to cross lanes.
"""

from typing import NamedTuple

from uopc.dtype import dtypes
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed

_GROUP, _PANEL, _TOP_CODE, _TOP_BYTE = 32, 32, 15, 255
_ZERO_UNIT = 16  # A zero point is stored in sixteenths of a step.
# Each fit starts from a group's range divided into this many steps. More than 15 clip its ends.
_TRIED_STEPS = (14.5, 15.0, 15.6, 16.2)
_REFITS = 2
_MAX_INTEGER_ROWS = 4  # With more rows, it pays to convert each code once and share the floats.


class Int4(NamedTuple):
    words: Tensor  # uint32 (panels, groups, 4, _PANEL), each of eight consecutive inputs.
    steps: Tensor  # uint8 (panels, groups, _PANEL), and so are the zeros.
    zeros: Tensor
    scales: Tensor  # float32 (outputs,). Zeros fill the last panel and the last group.


def empty(outputs: int, inputs: int) -> Int4:
    size = -(-outputs // _PANEL), -(-inputs // _GROUP)
    steps, zeros = (Tensor.empty(*size, _PANEL, dtype=dtypes.uint8) for _ in range(2))
    words = Tensor.empty(*size, 4, _PANEL, dtype=dtypes.uint32)
    return Int4(words, steps, zeros, Tensor.empty(outputs))


def fit(matrix: Tensor, importance: Tensor | None = None) -> Int4:
    """Minimises the squared error of (outputs, inputs), weighted by each input's `importance`."""
    outputs, inputs = fixed("quantize", matrix.shape)
    padded = matrix.float().pad((0, -inputs % _GROUP, 0, -outputs % _PANEL))
    # The outputs go last, so that each group is fitted in a lane of its own.
    values = padded.reshape(-1, _PANEL, padded.shape[1] // _GROUP, _GROUP).permute(0, 2, 3, 1)
    values = values.contiguous().realize()
    largest = _or_one(values.abs().max((1, 2), keepdim=True)).realize()
    values = (values / largest).realize()  # Its squares then neither overflow nor vanish.
    importance = Tensor.ones(inputs) if importance is None else importance.float()
    weights = (importance / _or_one(importance.max())).maximum(1e-6)
    weights = weights.pad((0, -inputs % _GROUP)).reshape(-1, _GROUP, 1).contiguous().realize()

    least, most = values.min(2, keepdim=True).minimum(0), values.max(2, keepdim=True).maximum(0)
    span, middle = (most - least).realize(), ((most + least) / 2).realize()
    unit = (_or_one(span.max(1, keepdim=True)) / (_TRIED_STEPS[0] * _TOP_BYTE)).realize()
    best: list[Tensor] = []
    for count in Tensor(_TRIED_STEPS):
        step = (span / count).realize()
        offset = (middle - step * (_TOP_CODE / 2)).realize()
        for _ in range(_REFITS):
            step, offset = _refit(values, weights, step, offset)
        steps = (step / unit).round().clip(1, _TOP_BYTE).realize()
        zeros = (-offset / (steps * unit) * _ZERO_UNIT).round().clip(0, _TOP_BYTE).realize()
        step, offset = _grid(steps, zeros, unit)
        misses = _nearest(values, step, offset) * step + offset - values
        found = [(weights * misses.square()).sum(2, keepdim=True).realize(), steps, zeros]
        if best:
            found = [(found[0] < best[0]).where(*pair) for pair in zip(found, best, strict=True)]
        Tensor.realize(*(best := found))

    _, steps, zeros = best
    codes = _nearest(values, *_grid(steps, zeros, unit)).cast(dtypes.uint32)
    words = (codes.unflatten(2, (4, 8)) << _field_positions()[:, None]).sum(3, dtype=dtypes.uint32)
    steps, zeros = (x.squeeze(2).cast(dtypes.uint8) for x in (steps, zeros))
    return Int4(words, steps, zeros, (unit * largest).flatten()[:outputs])


def _or_one(x: Tensor) -> Tensor:
    return x.eq(0).where(1, x)


def _grid(steps: Tensor, zeros: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """The step between codes, and the value of the code 0."""
    return (step := (steps * unit).realize()), (step * zeros / -_ZERO_UNIT).realize()


def _nearest(values: Tensor, step: Tensor, offset: Tensor) -> Tensor:
    return ((values - offset) * _or_one(step).reciprocal()).round().clip(0, _TOP_CODE)


def _refit(values: Tensor, weights: Tensor, step: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """The least-squares line through each group's values, over the codes that they have now."""

    def mean(terms: Tensor) -> Tensor:
        return (weights * terms).sum(2, keepdim=True) / weights.sum(1, keepdim=True)

    codes = _nearest(values, step, offset)
    code, value = mean(codes), mean(values)
    variance = mean(codes.square()) - code.square()
    step = (variance > 1e-3).where((mean(codes * values) - code * value) / variance, step)
    step.realize(offset := value - step * code)
    return step, offset


def _field_positions() -> Tensor:
    """Of a word's eight codes. Neighbours lie 16 bits apart, as a dot instruction takes int16."""
    number = Tensor.arange(8, dtype=dtypes.uint32)
    one, four, sixteen = map(number._const, (1, 4, 16))
    return (number >> one) * four + (number & one) * sixteen


def _low_nibble(words: Tensor) -> Tensor:
    return words & words._const(_TOP_CODE)


def project(x: Tensor, matrix: Int4, decodes: bool) -> Tensor:
    """Multiplies (..., inputs) by the transpose. If it `decodes`, a few rows may be rounded."""
    (inputs,), rows = fixed("project", x.shape[-1:]), x.shape[:-1]
    groups = x.pad((0, -inputs % _GROUP)).reshape(*rows, 1, 1, -1, 4, 8)
    words = matrix.words.permute(0, 3, 1, 2).unsqueeze(-1)
    steps, zeros = (part.transpose(1, 2).float() for part in (matrix.steps, matrix.zeros))
    is_few = isinstance(count := x.numel(), int) and count <= _MAX_INTEGER_ROWS * inputs
    if decodes and is_few and not x.requires_grad:  # Rounding would stop the gradient.
        y = _in_integers(groups.float(), words, steps, zeros).cast(x.dtype)
    else:
        codes = _low_nibble(words >> _field_positions()).int().float()
        values = (codes - zeros[..., None, None] / _ZERO_UNIT) * steps[..., None, None]
        y = (groups * values.cast(x.dtype)).sum((-3, -2, -1))
    return y.flatten(-2)[..., : matrix.scales.shape[0]] * matrix.scales.cast(x.dtype)


def _in_integers(groups: Tensor, words: Tensor, steps: Tensor, zeros: Tensor) -> Tensor:
    """Rounds each group of inputs to 16 bits, so that no code has to become a float."""
    units = (groups.abs().max((-2, -1)) / dtypes.int16.max).contiguous()
    rounded = (groups / _or_one(units)[..., None, None]).round().cast(dtypes.int16).contiguous()
    offsets = (rounded.float().sum((-2, -1)) * units / _ZERO_UNIT).contiguous()
    four, sixteen = words._const(4), words._const(16)
    pair, half = (Tensor.arange(count, dtype=dtypes.uint32) for count in (4, 2))
    codes = _low_nibble(words.unsqueeze(-1) >> pair[:, None] * four >> half * sixteen)
    dots = rounded.unflatten(-1, (4, 2)).int() * codes.cast(dtypes.int16).int()
    dots = dots.sum((-3, -2, -1), dtype=dtypes.int32)
    terms: Tensor = dots.float() * (units * steps) - zeros * steps * offsets
    return terms.sum(-1)
