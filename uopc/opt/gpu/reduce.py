"""Reductions, scans, softmax, norms and attention: a group of threads works through each row.

A row is all the work of one point of the grid. Its group shares every loop nest of the kernel in
turn: in a softmax, the maximum, the sum and the store. Small groups share a thread block.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from uopc.ir.combiner import reduces_tuples
from uopc.ir.gpu_layout import VECTOR_BYTES, is_thread, overwritable_by
from uopc.ir.kernel import Kernel, length_of, own_ranges, size_of, volume, written_index
from uopc.ir.ops import AxisType, Ops
from uopc.ir.opts import OptOps
from uopc.ir.symbolic import ZERO, next_power_of_2
from uopc.ir.uop import UOp
from uopc.opt.builder import ScheduleBuilder, ids
from uopc.opt.gpu.coalescing import BUSY_THREADS, WARP_SIZE, distribute, global_loads, vector_width
from uopc.opt.gpu.gemm import stage_in_slices
from uopc.opt.queries import accesses_in, by_stride, iteration_space, stride_or_inf, unrolled_volume
from uopc.opt.transforms.common import PLAIN_LOOPS
from uopc.opt.transforms.tensor_cores import matmul_operands
from uopc.params.gpu import GPU
from uopc.target import Target

_MAX_BLOCK_THREADS = 1024


class RowGroup(NamedTuple):
    threads: int
    per_block: int  # Groups in a thread block.
    block_axes: Sequence[int]  # The grid axes from which a thread block takes its groups.
    rows: int  # Rows that a group works on at once, reusing each load for all of them.
    row_axes: Sequence[int]  # The grid axes from which it takes those rows.
    is_chain: bool = False  # Whether the rows pass through back-to-back GEMMs.


def candidate_groups(kernel: Kernel, target: Target) -> list[RowGroup]:
    """The best first. Empty if each thread had better work alone."""
    if any(rng.arg.type is AxisType.OUTER for rng in kernel.order):
        return []
    grid = set(kernel.grid)
    work = {block: volume(iteration_space(block) - grid) for block in kernel.blocks}
    heaviest = max(kernel.blocks, key=work.__getitem__)
    if (length := work[heaviest]) < GPU.min_group_row:
        return []
    matmul = matmul_operands(kernel, heaviest)
    sides = [matmul.rows, matmul.columns] if matmul else []
    sides = sorted(filter(None, ([r for r in side if r in grid] for side in sides)), key=volume)
    # As in attention: the matmul's rows are on the grid, and its columns are a loop inside.
    if len(sides) == 1 and not heaviest.ranges <= grid and volume(sides[0]) >= GPU.chain_min_rows:
        return _groups_for_gemm_chain(kernel, ids(sides[0]), target)
    thin_side = sides[0] if len(sides) == 2 else []  # Such as a few tokens times the weights.
    rows = min(next_power_of_2(volume(thin_side)), GPU.max_rows_per_group)

    access = _main_access(heaviest)
    index = written_index(kernel.ast) if access is None else access.index
    axes = by_stride([rng for rng in kernel.grid if rng not in thin_side], index)
    is_light = rows == 1 and len(kernel.nodes) < GPU.large_reduce_nodes
    limit = _MAX_BLOCK_THREADS if is_light else GPU.large_reduce_block_threads
    return [
        RowGroup(min(threads, limit // per_block), per_block, ids(axes), rows, ids(thin_side))
        for threads, per_block in _group_shapes(index, axes, volume(grid) // rows, length)
    ]


def _group_shapes(index: UOp, axes: list[UOp], groups: int, length: int) -> list[tuple[int, int]]:
    """Pairs of threads in a group and groups in a thread block, such that `index` coalesces.

    There are `groups` groups, along the grid `axes`, and each has `length` iterations of work.
    """
    to_fill_gpu = next_power_of_2(BUSY_THREADS // max(groups, 1))  # Threads in a group.
    row_strides = {r: stride_or_inf(index, r) for r in index.counters if r not in axes}
    if to_fill_gpu == 1:  # Then a short or widely strided axis is not worth a group.
        row_strides = {
            rng: step
            for rng, step in row_strides.items()
            if size_of(rng) >= GPU.min_coalesced_axis and step < WARP_SIZE
        }
    row_stride = min(row_strides.values(), default=math.inf)
    column_stride = min((stride_or_inf(index, rng) for rng in axes), default=math.inf)
    if column_stride <= row_stride and volume(axes) >= GPU.min_coalesced_axis:
        # A warp lies across the columns, and a group has one thread from each of several warps.
        is_wide = groups >= GPU.full_warp_columns_per_sm * GPU.sm_count
        min_per_block = WARP_SIZE if is_wide else GPU.narrow_block_columns
        min_per_block = min(next_power_of_2(volume(axes)), min_per_block)
        useful = next_power_of_2(length // GPU.column_min_terms_per_thread)
        best = min(to_fill_gpu, useful, _MAX_BLOCK_THREADS // min_per_block)
        scales = GPU.column_group_scales
    else:  # A warp lies along a row.
        useful = next_power_of_2(length // GPU.row_min_terms_per_thread)
        usual = max(WARP_SIZE, next_power_of_2(length // GPU.row_terms_per_thread))
        usual = min(usual, GPU.row_group_threads)
        best = min(useful, max(usual, min(to_fill_gpu, _MAX_BLOCK_THREADS)))
        min_per_block, scales = 1, GPU.row_group_scales
    sizes = [int(best * scale) for scale in scales]
    return [(n, max(min_per_block, GPU.reduce_block_threads // n)) for n in sizes if n]


def _groups_for_gemm_chain(kernel: Kernel, axes: list[int], target: Target) -> list[RowGroup]:
    """Groups of one warp. First come those whose rows fit shared memory and leave no SM idle."""
    stages = [block for block in kernel.blocks if block.op is Ops.STAGE]
    stages = [block for block in stages if overwritable_by(kernel, block) is None]
    row_bytes = sum(block.arg.size * block.dtype.itemsize + VECTOR_BYTES for block in stages)
    fitting = (target.shared_bytes - GPU.chain_operand_bytes) // max(row_bytes, 1)
    max_rows = fitting if fitting >= GPU.chain_min_rows else GPU.chain_scratch_rows
    max_rows = min(max_rows, max(volume(kernel.grid) // GPU.sm_count, GPU.chain_min_rows))
    groups = [
        RowGroup(WARP_SIZE, n, axes, rows, axes, is_chain=True) for n, rows in GPU.chain_shapes
    ]
    return sorted(groups, key=lambda group: group.per_block * group.rows > max_rows)


def schedule_reduce(builder: ScheduleBuilder, group: RowGroup) -> None:
    distribute(builder, OptOps.UPCAST, group.row_axes, group.rows, GPU.max_tile_padding)
    threads = group.threads * distribute(
        builder, OptOps.LOCAL, group.block_axes, group.per_block, GPU.max_thread_padding
    )
    for number in reversed(range(len(builder.kernel.blocks))):  # From the outermost nest inwards.
        _parallelize_nest(builder, builder.kernel.blocks[number], threads, group.is_chain)
    if group.is_chain:
        for number in range(len(builder.scheduler.reduceops)):
            if _uncoalesced_loads(builder.scheduler.reduceops[number]):
                stage_in_slices(builder, number, _uncoalesced_loads)


def _parallelize_nest(builder: ScheduleBuilder, block: UOp, threads: int, is_chain: bool) -> None:
    """Vectorises a loop nest, and spreads it over the threads that enclosing nests do not use."""
    if not (loops := [rng for rng in builder.loops_of(block) if rng.arg.type in PLAIN_LOOPS]):
        return
    if reduces_tuples(block):  # Its terms are loop nests, which need the threads.
        return
    free_threads = max(threads // volume(filter(is_thread, iteration_space(block))), 1)
    access = _main_access(block)
    index = ZERO if access is None else access.index
    if block.op is not Ops.FOLD and (access is None or access.buffer.op is not Ops.PARAM):
        index = written_index(block)
    loops = by_stride(loops, index)
    fastest, reduces = loops[0], loops[0].arg.type is AxisType.REDUCE
    if not fastest.arg.ordered:
        itemsize = (block if access is None else access.buffer).dtype.itemsize
        width = min(
            VECTOR_BYTES // max(itemsize, 1),
            GPU.max_vector_width,
            next_power_of_2(volume(loops) // free_threads + 1) // 2,  # Every thread keeps work.
            GPU.max_reduce_unrolled // unrolled_volume(block.ranges),
        )
        if is_chain:  # A register tile pays even where its loads are not vectors.
            width = min(width, GPU.chain_tile_width, next_power_of_2(size_of(fastest)))
        else:
            width = vector_width(index, fastest, width)
        builder.split(OptOps.UNROLL if reduces else OptOps.UPCAST, fastest.arg.id, width)
    op = OptOps.GROUP if reduces else OptOps.LOCAL
    distribute(builder, op, ids(loops), free_threads, GPU.max_thread_padding)


def _main_access(block: UOp) -> UOp | None:
    """The access in a block's loops with the most elements. Ties go to buffers, then to stores."""
    return max(
        (node for node in accesses_in(block) if not node.ranges.isdisjoint(own_ranges(block))),
        key=lambda node: (
            min(volume(node.index.counters), length_of(node.buffer)),
            node.buffer.op is Ops.PARAM,
            node.op is Ops.STORE,
        ),
        default=None,
    )


def _uncoalesced_loads(fold: UOp) -> list[UOp]:
    """The loads that all groups repeat, and that are contiguous along the sum, not the threads."""
    thread_axes = list(filter(is_thread, fold.ranges))
    if len(thread_axes) < 2 or any(map(is_thread, own_ranges(fold))):
        return []
    group_axis = min(thread_axes, key=lambda rng: int(rng.arg.id))  # It was split off first.
    return [
        node
        for node in global_loads(fold)
        if group_axis not in node.ranges and not node.ranges.isdisjoint(thread_axes)
        if any(stride_or_inf(node.index, rng) == 1 for rng in own_ranges(fold))
    ]
