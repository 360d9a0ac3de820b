"""Schedules a matmul with few rows as dot products, each with vectors along its reduction.

Nothing is packed, and the larger operand, the matrix, passes through the cache once. If it is
large, as a model's weights are, the kernel runs at the speed of memory. Each task then reads it as
a few streams: long, separate runs of memory, which a prefetcher can follow.
"""

from collections.abc import Sequence

from uopc.ir.kernel import Kernel, own_ranges, size_of, volume
from uopc.ir.ops import Ops
from uopc.ir.opts import OptOps
from uopc.ir.symbolic import next_power_of_2
from uopc.ir.uop import UOp
from uopc.opt.builder import ScheduleBuilder, ids
from uopc.opt.cpu.register_tile import TileOperand, gemm_operands
from uopc.opt.cpu.threads import growth
from uopc.opt.queries import ceil_div, iterations
from uopc.params.cpu import CPU


def tile_dot_products(
    builder: ScheduleBuilder, operands: Sequence[TileOperand], outputs: Sequence[UOp]
) -> bool:
    """Runs several dot products at once, to share loads. True if it also made tasks of streams."""
    matrix, vectors = sorted(operands, key=lambda operand: -volume(operand.free_axes))
    axis, registers = matrix.free_axes[-1].arg.id, builder.target.vector_registers
    max_rows = CPU.gemv_rows if registers < 32 else CPU.gemv_rows_in_32_registers
    rows = volume(vectors.free_axes[-1:])
    rows = ceil_div(rows, ceil_div(rows, max_rows))
    spills = rows * CPU.gemv_columns + CPU.gemv_operand_registers > registers
    columns = min(CPU.gemv_columns - spills, builder.size(axis))
    along_stream: int | None = axis
    if tasks := _streaming_tasks(builder, matrix, outputs, columns):
        # A block's columns lie far apart: neighbours in one page would confuse the prefetchers.
        builder.split(OptOps.THREAD, axis, tasks)
        _, along_stream = builder.tile(axis, builder.size(axis) // columns)
    builder.split(OptOps.UPCAST, axis, columns)
    for rng in vectors.free_axes[-1:]:
        builder.split(OptOps.UPCAST, rng.arg.id, rows)
    order = ids(sorted(outputs, key=lambda rng: rng in vectors.free_axes))
    builder.reorder([along_stream if other == axis else other for other in order])
    return bool(tasks)


def _streaming_tasks(
    builder: ScheduleBuilder, matrix: TileOperand, outputs: Sequence[UOp], streams: int
) -> int:
    """A number of tasks that gives each one `streams` equal parts of the matrix, or 0."""
    rng, threads = matrix.free_axes[-1], builder.target.threads
    if matrix.load is None or matrix.load.ranges.intersection(outputs) != {rng}:
        return 0
    if volume(matrix.value.ranges) < CPU.min_streamed_elements:
        return 0
    reduced = own_ranges(builder.kernel.blocks[0])
    if any(r.arg.ordered for r in reduced) or any(map(builder.is_symbolic, ids([rng, *reduced]))):
        return 0
    reuse, most = volume(outputs) // size_of(rng), CPU.tasks_per_thread
    bytes_read = volume(matrix.load.ranges) * matrix.load.dtype.itemsize * reuse
    per_thread = min(ceil_div(bytes_read, CPU.gemv_task_bytes * threads), most)
    counts = [1] if threads == 1 else [n * threads for n in range(per_thread, 0, -1)]
    counts += range(CPU.uneven_tasks_per_thread * threads, most * threads)
    return next((n for n in counts if size_of(rng) % (n * streams) == 0), 0)


def has_group_products(kernel: Kernel) -> bool:
    """Whether it is a sum, each of whose terms has a short product in integers."""
    if len(kernel.blocks) != 3 or any(block.op is not Ops.FOLD for block in kernel.blocks[:2]):
        return False
    product, total, _ = kernel.blocks
    is_nested = not product.ranges.isdisjoint(own_ranges(total))
    return is_nested and product.dtype.is_int and bool(gemm_operands(kernel, product))


def schedule_group_products(builder: ScheduleBuilder) -> bool:
    """Lanes run along the matrix's outputs, and the rows share its unpacking.

    False if those outputs do not lie side by side, so that lanes along the sum are better.
    """
    kernel, target = builder.kernel, builder.target
    product, _, sink = kernel.blocks
    matrix, vectors = sorted(gemm_operands(kernel, product), key=lambda x: -volume(x.free_axes))
    if (lane := next((x for x in matrix.free_axes if matrix.strides[x] == 1), None)) is None:
        return False
    width = CPU.group_product_vectors * target.vector_bytes // product.dtype.itemsize
    builder.split(OptOps.UPCAST, lane.arg.id, min(width, next_power_of_2(size_of(lane))))
    for rng in vectors.free_axes[-1:]:
        builder.split(OptOps.UPCAST, rng.arg.id, min(size_of(rng), CPU.gemv_rows + 1))
    copies = volume(vectors.free_axes[-1:])
    for rng in reversed(own_ranges(product)):
        if (copies := copies * size_of(rng)) <= CPU.max_unrolled_group:
            builder.split(OptOps.UNROLL, rng.arg.id, size_of(rng))
    if iterations(product) * growth(kernel) > CPU.task_work and target.threads > 1:
        nbytes = kernel.bytes_moved
        per_thread = min(
            ceil_div(nbytes, CPU.gemv_task_bytes * target.threads), CPU.tasks_per_thread
        )
        builder.thread(ids(own_ranges(sink)), per_thread * target.threads)
    loops = builder.loops_of(builder.kernel.blocks[0]) or builder.loops_of(builder.kernel.blocks[1])
    for rng in loops[-1:]:
        builder.apply(OptOps.PREFETCH, rng.arg.id, CPU.gemv_prefetch_bytes)
    return True
