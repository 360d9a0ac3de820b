"""Recognises elements that are bit fields of one loaded word, so that they unpack all at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from uopc.ir.ops import Ops
from uopc.ir.uop import UOp


class _BitField(NamedTuple):
    """`(source >> shift) & mask ^ flips`."""

    source: UOp
    shift: int
    mask: int
    flips: int = 0


def _known(node: UOp) -> int | None:
    """The value of a constant integer, such as a position that has been cast and scaled."""
    if node.op is Ops.CONST:
        return node.arg if isinstance(node.arg, int) else None
    if node.op not in (Ops.CAST, Ops.MUL) or not node.dtype.is_int:
        return None
    factors = [number for number in map(_known, node.src) if number is not None]
    fits = node.dtype.min <= math.prod(factors) <= node.dtype.max
    return math.prod(factors) if fits and len(factors) == len(node.src) else None


def _bit_field(node: UOp) -> _BitField:
    whole = _BitField(node, 0, (1 << node.dtype.bitsize) - 1)
    if node.op not in (Ops.CAST, Ops.BITCAST, Ops.AND, Ops.XOR, Ops.SHR):
        return whole
    if not (node.dtype.is_int and (operand := node.src[0]).dtype.is_int):
        return whole
    source, shift, mask, flips = _bit_field(operand)
    may_be_negative = operand.dtype.min < 0 and (mask | flips) >> operand.dtype.bitsize - 1
    if node.op in (Ops.CAST, Ops.BITCAST):
        extends_sign = may_be_negative and node.dtype.bitsize > operand.dtype.bitsize
        kept = _BitField(source, shift, mask & whole.mask, flips & whole.mask)
        return whole if extends_sign else kept
    if (number := _known(node.rhs)) is None:
        return whole
    if node.op is Ops.AND:
        return _BitField(source, shift, mask & number, flips & number)
    if node.op is Ops.XOR:
        return _BitField(source, shift, mask, (flips ^ number) & whole.mask)
    is_logical = not may_be_negative and 0 <= number < node.dtype.bitsize
    return (
        _BitField(source, shift + number, mask >> number, flips >> number) if is_logical else whole
    )


def unpacked_together(elements: Sequence[UOp], spacing: int) -> UOp | None:
    """Their word at once, if they are bit fields that lie so far apart."""
    fields = [_bit_field(element) for element in elements]
    source, shift, *_ = fields[0]
    if source.dtype.itemsize != elements[0].dtype.itemsize or any(
        field.source is not source or field.shift != shift + n * spacing
        for n, field in enumerate(fields)
    ):
        return None
    word = source.bitcast(elements[0].dtype)
    mask = sum(field.mask << n * spacing for n, field in enumerate(fields))
    flips = sum(field.flips << n * spacing for n, field in enumerate(fields))
    word = word >> shift if shift else word
    word = word if mask == word.dtype.max else word & mask
    return word ^ flips if flips else word
