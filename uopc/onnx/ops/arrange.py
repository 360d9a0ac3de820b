"""Padding, tiling, splitting and other rearrangements whose indices are known on the host."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from uopc.ir import symbolic
from uopc.ir.uop import Dim, is_fixed, upper
from uopc.onnx.elements import dtype_or
from uopc.onnx.ops.shapes import axis_in, index_axis, slice_
from uopc.onnx.registry import family, op, unless_among
from uopc.onnx.values import AnyValue, Dims, Ints, as_tensor, known_number, only_item, require_rank
from uopc.tensor import Tensor
from uopc.tensor.arguments import axes_of
from uopc.tensor.sizes import at_most, larger, same_size, smaller, value_now

_BLOCK_PATTERNS = {
    "DepthToSpace": "n {depth} h w -> n c (h i) (w j)",
    "SpaceToDepth": "n c (h i) (w j) -> n {depth} h w",
}


def _pad_constant(x: Tensor, sides: list[tuple[Dim, Dim]], value: AnyValue) -> Tensor:
    if value is None or 0 in value.shape:
        return x.pad(sides, value=0)
    if (number := known_number(value)) is not None:
        return x.pad(sides, value=number)
    inside = Tensor.full(x.shape, True).pad(sides, value=False)
    return inside.where(x.pad(sides, value=0), as_tensor(value).reshape(()))


def _pad_by_gather(x: Tensor, axis: int, sides: Any, mode: Any) -> Tensor:
    if not is_fixed([size := x.shape[axis], *sides]):
        only_axis = [sides if other == axis else None for other in range(x.ndim)]
        return x.pad(only_axis, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    indices, (before, after) = np.pad(np.arange(upper(size)), sides, mode), sides
    head, tail = indices[:before], indices[len(indices) - after :]
    # The middle is a plain copy, which is much faster than looking up each element.
    return index_axis(x, axis, head).cat(x, index_axis(x, axis, tail), dim=axis)


@op("Pad", 2, symbolic=True, refuses=unless_among(mode=("constant", "reflect", "edge", "wrap")))
def pad(
    x: Tensor, pads: Dims, value: AnyValue | None = None, axes: Ints | None = None, *,
    mode: str = "constant",
) -> Tensor:  # fmt: skip
    """A negative amount crops. The modes that repeat elements see only what is left."""
    along = axes_of("Pad", axes, x.shape)
    if len(pads) != 2 * len(along):
        raise ValueError(f"expected two pads for each of {len(along)} axes, got {pads}")
    given = {axis: (pads[n], pads[n + len(along)]) for n, axis in enumerate(along)}
    sides = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    added = [(larger(before, 0), larger(after, 0)) for before, after in sides]
    cropped = [(smaller(before, 0), smaller(after, 0)) for before, after in sides]
    x = _pad_constant(x, added, value) if mode == "constant" and set(added) - {(0, 0)} else x
    x = x.pad(cropped, value=0) if set(cropped) - {(0, 0)} else x
    for axis, amounts in enumerate(added):
        x = x if mode == "constant" or amounts == (0, 0) else _pad_by_gather(x, axis, amounts, mode)
    return x


@op("Tile", 6, symbolic=True)
def tile(x: Tensor, repeats: Dims) -> Tensor:
    if len(repeats) != x.ndim:
        raise ValueError(f"expected a count for each axis of {x.shape}, got {repeats}")
    return x.repeat(repeats)


@op("Split", symbolic=True)
def split(
    x: AnyValue, split: Dims | None = None, *,
    axis: int = 0, num_outputs: int | None = None, output_count: int = 1, opset: int,
) -> tuple[AnyValue, ...]:  # fmt: skip
    length: Dim = x.shape[axis_in(axis, x.ndim)]
    if not (sizes := split):
        count = num_outputs or output_count
        if opset < 18 and value_now(length % count):
            raise ValueError(f"cannot split {length} elements into {count} equal parts")
        each = symbolic.ceildiv(length, count)
        ends = [*(smaller(each * n, length) for n in range(count)), length]
        sizes = [symbolic.as_dim(end - start) for start, end in itertools.pairwise(ends)]
    edges = [*map(symbolic.as_dim, itertools.accumulate(sizes, initial=0))]
    is_cover = same_size(edges[-1], length) and all(at_most(0, size) for size in sizes)
    if not is_cover or len(sizes) < output_count:
        raise ValueError(f"cannot split {length} elements into {output_count} parts of {sizes}")
    return tuple([slice_(x, [start], [end], [axis]) for start, end in itertools.pairwise(edges)])


@family(_BLOCK_PATTERNS, refuses=unless_among(mode=("DCR", "CRD")))
def move_blocks(pattern: str, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    depth = "(i j c)" if mode == "DCR" else "(c i j)"
    return x.rearrange(pattern.format(depth=depth), i=blocksize, j=blocksize)


@op("Trilu", symbolic=True)
def trilu(x: Tensor, k: AnyValue | None = None, *, upper: int = 1) -> Tensor:
    require_rank(x, 2)
    above = (x._positions(x.ndim - 1) - x._positions(x.ndim - 2)).long()
    if k is None or known_number(k) is not None:
        diagonal = 0 if k is None else only_item(k)
        return x.triu(diagonal) if upper else x.tril(diagonal)
    edge = as_tensor(k).reshape(())
    return (above >= edge if upper else above <= edge).where(x, x.zeros_like())


@op("EyeLike", symbolic=True)
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    require_rank(x, 2, 2)
    return (x._positions(1) - x._positions(0) == k).cast(dtype_or(dtype, x.dtype))
