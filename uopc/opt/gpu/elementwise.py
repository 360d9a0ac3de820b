"""Kernels in which each thread works alone: elementwise ones, gathers, scatters and windows."""

import contextlib

from uopc.ir.kernel import volume, written_index
from uopc.ir.ops import AxisType, Ops
from uopc.ir.opts import OptOps
from uopc.ir.symbolic import next_power_of_2
from uopc.opt.builder import ScheduleBuilder, ids
from uopc.opt.errors import WrongAxisType
from uopc.opt.gpu.coalescing import BUSY_THREADS, WARP_SIZE, distribute, global_loads, vector_width
from uopc.opt.queries import by_stride, stride_or_inf, transposed_axis
from uopc.opt.transforms.gpu import scatter_destination
from uopc.params.gpu import GPU


def schedule_elementwise(builder: ScheduleBuilder, shape: tuple[int, int]) -> None:
    max_threads, vector_bytes = shape
    kernel, sink = builder.kernel, builder.kernel.ast
    index, results = written_index(sink), volume(kernel.grid)
    axes = by_stride(kernel.grid, index)
    loads = global_loads(sink) if len(kernel.blocks) == 1 else []
    limits = GPU.max_coalesced_stride, GPU.min_transpose_side
    if builder.scheduler.axes_of(AxisType.OUTER):
        _schedule_scatter(builder, ids(axes), min(max_threads, GPU.scatter_block_threads))
    elif axes and (read_axis := transposed_axis(sink, loads, axes[0], *limits)) is not None:
        _schedule_transpose(builder, axes[0].arg.id, read_axis.arg.id)
    elif axes:
        accesses = [node for node in kernel.nodes if node.op in (Ops.LOAD, Ops.STORE)]
        itemsize = max(node.buffer.dtype.itemsize for node in accesses if node.ranges)
        nodes = len(kernel.nodes)
        width = GPU.max_vector_width if nodes < GPU.narrow_vector_nodes else GPU.narrow_vector_width
        width = min(vector_bytes // itemsize, width)
        fills_gpu = results >= width * GPU.min_vector_threads_per_sm * GPU.sm_count
        if fills_gpu and nodes < GPU.no_vector_nodes:
            builder.split(OptOps.UPCAST, axes[0].arg.id, vector_width(index, axes[0], width))
        threads = max(next_power_of_2(results // GPU.sm_count), GPU.min_block_threads)
        threads, merged = min(max_threads, threads), _merge_odd_rows(builder, ids(axes))
        distribute(builder, OptOps.LOCAL, merged, threads, GPU.max_thread_padding)


def _merge_odd_rows(builder: ScheduleBuilder, axes: list[int]) -> list[int]:
    """Joins rows end to end while they do not tile a warp evenly. Returns the remaining axes."""
    axes = builder.live(axes)
    with contextlib.suppress(WrongAxisType):
        while len(axes) > 1 and (size := builder.size(axes[0])) % WARP_SIZE and WARP_SIZE % size:
            inner, outer = axes[:2]
            if size > GPU.max_merged_row or builder.position(outer) + 1 != builder.position(inner):
                break
            builder.apply(OptOps.MERGE, outer)
            del axes[0]
    return axes


def _schedule_transpose(builder: ScheduleBuilder, write_axis: int, read_axis: int) -> None:
    """A tile is read along one axis into shared memory, and written along the other."""
    readers = builder.find(builder.split(OptOps.LOCAL, read_axis, GPU.transpose_thread_rows))
    builder.split(OptOps.UPCAST, read_axis, GPU.transpose_rows_per_thread)
    width = min(WARP_SIZE, builder.size(write_axis))
    writers = builder.find(builder.split(OptOps.LOCAL, write_axis, width))
    assert readers is not None
    assert writers is not None
    for _ in range(GPU.max_transposed_loads):
        loads = [n for n in global_loads(builder.kernel.ast) if writers in n.index.counters]
        if transposed := [n for n in loads if stride_or_inf(n.index, readers) == 1]:
            builder.stage(transposed[0], writers.arg.id)


def _schedule_scatter(builder: ScheduleBuilder, axes: list[int], threads: int) -> None:
    """Writes to one element must stay in order, so threads divide destinations, not iterations."""
    kernel, ordered = builder.kernel, builder.scheduler.ranges_of(AxisType.OUTER)
    destination = scatter_destination(kernel)
    if destination is not None and volume(ordered) >= GPU.min_partitioned_scatter:
        owners = min(next_power_of_2(destination.high + 1), next_power_of_2(volume(ordered)))
        owners = min(owners, next_power_of_2(BUSY_THREADS // volume(kernel.grid)) // 2)
        if owners > 1:
            axes = [*axes, builder.apply(OptOps.THREAD, ordered[0].arg.id, owners)]
    distribute(builder, OptOps.LOCAL, axes, threads, GPU.max_thread_padding)
