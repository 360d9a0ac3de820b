"""Chooses the tile of accumulators that a GEMM keeps in registers, by a model of its cost.

A tile has rows and lanes. Each iteration of the reduction loads a few vectors of the *vector*
operand, along an axis that only this operand has. For each row it then broadcasts one element of
the *broadcast* operand, and does a multiply-add with each vector. Matmuls, convolutions and their
gradients differ only in which axes give the lanes and the rows, so every choice is costed.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from uopc.costs import Costs
from uopc.dtype import dtypes
from uopc.ir.combiner import reduces_tuples
from uopc.ir.contraction import contraction_in_kernel, is_unpacked_from
from uopc.ir.kernel import (
    Kernel,
    body_of,
    length_of,
    own_guards,
    own_ranges,
    size_of,
    stride,
    volume,
)
from uopc.ir.ops import AxisType, Ops
from uopc.ir.symbolic import next_power_of_2
from uopc.ir.uop import UOp, toposort
from uopc.opt.queries import accesses_in, ceil_div
from uopc.params.cpu import CPU
from uopc.target import CACHE_LINE_BYTES, PAGE_BYTES, Target

_VECTORS_PER_ROW = (2, 4, 1)  # The first wins a tie.
Unrolls: TypeAlias = tuple[tuple[UOp, int], ...]  # Axes, and by how much each is unrolled.


class TileOperand(NamedTuple):
    value: UOp
    free_axes: list[UOp]  # The output loops that only this operand reads.
    load: UOp | None  # The load from a buffer that supplies its elements, if there is one.
    strides: dict[UOp, int | None]  # Along each axis, the longest of its loads'. None if it varies.
    k_loops: list[UOp]  # The reduction's loops, outermost first, in the order in which they run.
    is_assembled: bool = False  # Whether it is a word of a dot instruction that no one load gives.

    @property
    def is_built_by_terms(self) -> bool:
        """Whether it is assembled from a part for each term, and not by work on a whole word."""
        return self.is_assembled and self.value.op is Ops.OR

    @property
    def is_widened(self) -> bool:
        """Whether it is converted from a narrower type, such as bf16 or quantised weights."""
        is_narrow = self.load is not None and is_unpacked_from(self.value, self.load)
        return is_narrow and self.value.dtype.is_float

    @property
    def is_windowed(self) -> bool:
        """Whether it reads elements several times, so that a packed copy would be larger."""
        return self.load is not None and volume(self.load.ranges) > length_of(self.load.buffer)

    @property
    def is_far_apart(self) -> bool:
        """Whether each iteration of the reduction reads a new line, over more than caches keep."""
        if self.load is None or self.is_windowed:
            return False
        spacing = self.stride_bytes(self.k_loops[-1])
        return spacing >= CACHE_LINE_BYTES and spacing * volume(self.k_loops) > CPU.far_apart_bytes

    def stride_bytes(self, rng: UOp) -> int:
        return (self.strides[rng] or 0) * self.value.dtype.itemsize

    def prepacked_axis(self, lane_axis: UOp) -> UOp | None:
        """The loop over panels, if the operand is already stored as packing would leave it."""
        if self.is_assembled:
            return None
        length = 1
        for rng in [lane_axis, *reversed(self.k_loops)]:
            if self.strides[rng] != length:
                return None
            length *= size_of(rng)
        return next((rng for rng in self.free_axes if self.strides[rng] == length), None)

    def packing_cycles(self, lane_axis: UOp, costs: Costs) -> float:
        """The time to pack the whole operand once."""
        elements = volume(self.value.ranges)
        if self.strides[lane_axis] == 1:
            return elements * costs.copy
        transposes = unrolls_to_transpose(self.strides, CPU.transpose_run)
        return elements * (costs.transpose if transposes else costs.scalar_copy)


class RegisterTile(NamedTuple):
    vector: TileOperand
    broadcast: TileOperand
    lane_axis: UOp
    lanes: int
    rows: Unrolls
    cycles: float  # The estimate for the whole GEMM on one thread.

    @property
    def used_lanes(self) -> int:
        """Fewer than `lanes`, if the axis is short."""
        return min(self.lanes, next_power_of_2(size_of(self.lane_axis)))


def best_tile(kernel: Kernel, block: UOp, target: Target) -> RegisterTile | None:
    """None if dot products are better: packing would cost more than it saves."""
    tile = min(tiles_for(kernel, block, target), key=lambda tile: tile.cycles, default=None)
    if tile is None or not tile.broadcast.free_axes:
        return None
    inner, width = own_ranges(block)[-1], target.vector_bytes // block.dtype.itemsize
    if tile.vector.strides[inner] == tile.broadcast.strides[inner] == 1 and len(kernel.blocks) == 2:
        vectors = volume(own_ranges(block)[:-1]) * ceil_div(size_of(inner), width)
        per_result = vectors * target.costs.dot_vector + target.costs.dot_finish
        if volume(block.ranges) * per_result < tile.cycles:
            return None
    return tile


def distinct_tiles(kernel: Kernel, block: UOp, target: Target) -> list[RegisterTile]:
    """The best tile of each width along each axis, the best first."""
    tiles: dict[tuple[UOp, int], RegisterTile] = {}
    for tile in sorted(tiles_for(kernel, block, target), key=lambda tile: tile.cycles):
        tiles.setdefault((tile.lane_axis, tile.used_lanes), tile)
    return list(tiles.values())


def gemm_operands(kernel: Kernel, block: UOp) -> list[TileOperand]:
    """The two operands, if `block` is a contraction that reuses one of them. Otherwise none."""
    if (found := contraction_in_kernel(block)) is None or not found.sums_both_factors:
        return []
    k_loops = list(own_ranges(block))  # As they lie in memory, unless the innermost is too short.
    if size_of(k_loops[-1]) < CPU.min_inner_loop:
        k_loops.append(k_loops.pop(k_loops.index(max(reversed(k_loops), key=size_of))))
    loops = [rng for rng in kernel.order if rng.arg.type is AxisType.LOOP and not rng.arg.ordered]
    operands = []
    for value, free in zip((found.lhs.value, found.rhs.value), found.free_axes, strict=True):
        nodes = toposort([value], lambda n: () if n.op in (Ops.FOLD, Ops.LOAD) else n.src)
        indices = {node: node.index for node in nodes if node.op is Ops.LOAD}
        strides: dict[UOp, int | None] = {}
        for rng in kernel.order:
            each = [stride(index, rng) for index in indices.values()]
            strides[rng] = None if None in each else max((abs(s or 0) for s in each), default=0)
        loads = [n for n in indices if n.buffer.op is Ops.PARAM and _supplies(n, value, block)]
        load = max(loads, key=lambda node: volume(node.ranges), default=None)
        is_assembled = block.value.op is Ops.DOT and value.op is not Ops.LOAD
        free_axes = [rng for rng in loops if rng in free]
        operands.append(TileOperand(value, free_axes, load, strides, k_loops, is_assembled))
    return operands if any(operand.free_axes for operand in operands) else []


def _supplies(load: UOp, value: UOp, block: UOp) -> bool:
    """Whether each loaded element gives one element of `value`, or several that it packs."""
    if is_unpacked_from(value, load):
        return value.ranges - load.ranges <= set(own_ranges(block))
    return load.ranges == value.ranges


def tiles_for(kernel: Kernel, block: UOp, target: Target) -> Iterator[RegisterTile]:
    """Every candidate, with either operand as the vector one."""
    lhs, rhs = gemm_operands(kernel, block)
    # Other blocks need lanes along their own axes. Only GEMMs over the same results can share.
    others = [b for b in kernel.blocks[:-1] if block not in toposort([b]) or b.op is Ops.FOLD]
    others = [b for b in others if not (reduces_tuples(b) and block in body_of(b))]
    others = [b for b in others if b.ranges != block.ranges or not gemm_operands(kernel, b)]
    for vector, broadcast in (rhs, lhs), (lhs, rhs):
        for axis in reversed(vector.free_axes):
            if not any(axis in other.ranges for other in others):
                yield from _tiles_along(kernel, block, target, vector, broadcast, axis)


def _tiles_along(
    kernel: Kernel, block: UOp, target: Target, vector: TileOperand, broadcast: TileOperand,
    axis: UOp,
) -> Iterator[RegisterTile]:  # fmt: skip
    """A tile costs the moving of its operands, then its inner loop, then access to its results."""
    width = max(target.vector_bytes // block.dtype.itemsize, 2)
    results, depth = volume(block.ranges), volume(own_ranges(block)) + CPU.setup_iterations
    guarded = {rng for guard in own_guards(block) for rng in guard.counters}
    indices = [access.index for access in accesses_in(kernel.owners[axis])]
    scattered = [index for index in indices if stride(index, axis) not in (0, 1)]

    costs = target.costs
    moving = packing = vector.packing_cycles(axis, costs) * CPU.pack_weight
    elements = volume(broadcast.value.ranges)
    if len(vector.free_axes) > 1 and elements * dtypes.float32.itemsize > target.l2_bytes:
        moving += elements * volume(vector.free_axes) / size_of(axis) * costs.stream
    fits_one_tile = size_of(axis) <= max(_VECTORS_PER_ROW) * width
    if fits_one_tile and vector.prepacked_axis(axis) is not None:
        moving = packing = 0
    moving += elements * costs.far_apart * broadcast.is_far_apart
    moving += elements * costs.assembly * broadcast.is_assembled
    slowdown = 1 + CPU.scalar_convert_penalty * broadcast.is_widened
    takes_row_pairs = block.value.op is Ops.DOT and block.value.arg.is_matrix
    guarding = 1 + CPU.guarded_lanes_penalty * (axis in guarded)

    for vectors in _VECTORS_PER_ROW:
        # Registers hold the accumulators, one row of the vector operand and one broadcast.
        operands = (vectors + 1) * (2 if takes_row_pairs else 1)  # Its words are twice as wide.
        max_rows = min((target.vector_registers - operands) // vectors, CPU.max_tile_rows)
        is_wide = vectors * width > CPU.max_transposed_lanes
        transposing = costs.transpose * (1 + CPU.wide_result_penalty * is_wide)
        for rows in _row_choices(broadcast, max_rows):
            if takes_row_pairs and math.prod(n for _, n in rows) % 2:
                continue
            row_axes = [rng for rng, _ in rows]
            lines = _lines_per_iteration(broadcast, rows)
            lines += vectors * target.vector_bytes / CACHE_LINE_BYTES
            loop = _loop_cycles(vectors, rows, lines, costs) * sum(
                n for n, _ in _tiles(axis, vectors * width)
            )
            loop *= guarding + CPU.guarded_rows_penalty * (not guarded.isdisjoint(row_axes))
            loop *= 1 + CPU.evicted_row_penalty * _evicted_rows(broadcast, rows)
            cycles = moving + slowdown * loop * depth * results / volume([axis, *row_axes])
            for index in scattered:
                transposes = any(stride(index, rng) == 1 for rng in row_axes)
                cycles += results * (transposing if transposes else costs.scattered_result)
            cycles *= 1 + CPU.scattered_code_penalty * bool(scattered)
            if is_wide and vector.strides[axis] != 1:
                cycles += packing * CPU.wide_pack_penalty
            yield RegisterTile(vector, broadcast, axis, vectors * width, rows, cycles)


def _row_choices(broadcast: TileOperand, max_rows: int) -> Iterator[Unrolls]:
    """A single row, rows from one axis, or rows from a whole axis and part of another."""
    yield ()
    for rng in reversed(broadcast.free_axes):
        yield from (((rng, count),) for count in range(min(max_rows, size_of(rng)), 1, -1))
    for whole, part in itertools.permutations(reversed(broadcast.free_axes), 2):
        if (count := min(max_rows // size_of(whole), size_of(part))) > 1:
            yield (whole, size_of(whole)), (part, count)


def _tiles(rng: UOp, length: int) -> list[tuple[float, int]]:
    """How many tiles of each length cover an axis. A symbolic tail is half empty on average."""
    if rng.src:
        return [(max((size_of(rng) + (length - 1) / 2) / length, 1), length)]
    whole, rest = divmod(size_of(rng), length)
    return [(whole, length), (1, rest)] if rest else [(whole, length)]


def _loop_cycles(vectors: int, rows: Unrolls, lines: float, costs: Costs) -> float:
    """One iteration of the reduction, for all the tiles along the row axes, with their tails."""
    total = 0.0
    for parts in itertools.product(*itertools.starmap(_tiles, rows)):
        height = math.prod(n for _, n in parts)
        fmas = max(vectors * height * costs.fma, costs.fma_latency)
        loads = max((vectors + height) * costs.load, lines * costs.l2_line)
        loads *= CPU.symbolic_load_margin if any(rng.src for rng, _ in rows) else 1
        cycles = max(fmas, loads) + costs.loop + lines / CPU.lines_per_extra_cycle
        total += math.prod(tiles for tiles, _ in parts) * (cycles + height * costs.tile_row)
    return total


def _lines_per_iteration(broadcast: TileOperand, rows: Unrolls) -> float:
    """The cache lines of the broadcast operand that a tile reads, averaged over its reduction."""
    itemsize, line = broadcast.value.dtype.itemsize, CACHE_LINE_BYTES
    walked = [*rows, *((rng, size_of(rng)) for rng in broadcast.k_loops)]
    runs, run_bytes = 1, itemsize
    for spacing, count in sorted(((broadcast.strides[r] or line) * itemsize, n) for r, n in walked):
        if spacing < run_bytes + line / 2:
            run_bytes += spacing * (count - 1)
        else:
            runs *= count
    return runs * (run_bytes / line + 0.5) / volume(broadcast.k_loops)  # Runs are not aligned.


def _evicted_rows(broadcast: TileOperand, rows: Unrolls) -> int:
    """Rows that lie a multiple of the page size apart compete for the ways of one set of L1."""
    offsets = [0]
    for rng, count in rows:
        spacing = broadcast.stride_bytes(rng)
        offsets = [offset + spacing * row for offset in offsets for row in range(count)]
    lines = {offset // CACHE_LINE_BYTES for offset in offsets}
    sets = Counter(line % (PAGE_BYTES // CACHE_LINE_BYTES) for line in lines)
    return max(max(sets.values()) - CPU.l1_ways, 0)


def unrolls_to_transpose(strides: Mapping[UOp, int | None], run: int) -> Unrolls:
    """What to unroll so that each lane reads contiguous runs, which registers can transpose.

    That is any short loops whole, then `run` iterations of a long one. Empty if there is no way.
    """
    by_stride = {spacing: rng for rng, spacing in strides.items()}
    short: list[tuple[UOp, int]] = []
    length = 1
    while length <= CPU.max_unrolled_run and (rng := by_stride.get(length)) is not None:
        if size_of(rng) >= CPU.long_run or size_of(rng) % CPU.transpose_run == 0:
            return *short, (rng, run if size_of(rng) % run == 0 else CPU.transpose_run)
        short.append((rng, size_of(rng)))
        length *= size_of(rng)
    return ()
