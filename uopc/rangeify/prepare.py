"""Rewrites of a graph before it is cut."""

from uopc.dtype import dtypes
from uopc.ir import dag
from uopc.ir.contraction import matmul_in_graph
from uopc.ir.kernel import widens_16_bit_float
from uopc.ir.ops import MOVEMENT, PARTIAL_WRITES, UNPADDED_MOVEMENT, Ops
from uopc.ir.rewrite import Pattern, Rules, any_, constant
from uopc.ir.uop import UOp, capacity, upper
from uopc.params.fusion import CPU_FUSION, GPU_FUSION, FusionParams

_COMMON = Rules("prepare")
rule = _COMMON.rule


@rule(Pattern(Ops.MUL, any_("x"), any_("y"), name="product"))
def drop_a_factor_of_one(product: UOp, x: UOp, y: UOp) -> UOp | None:
    for kept, other in (x, y), (y, x):
        value, _ = dag.peel(other, UNPADDED_MOVEMENT)
        if value.op is Ops.CONST and value.arg == 1:
            return dag.expand(kept, product.shape)
    return None


@rule(Pattern(Ops.CAST, constant("x"), name="cast"))
def cast_a_constant(cast: UOp, x: UOp) -> UOp | None:
    return None if x.dtype.is_float and not cast.dtype.is_float else cast.const_like(x.arg)


@rule(Pattern(PARTIAL_WRITES, name="write"))
def drop_a_write_of_nothing(write: UOp) -> UOp | None:
    return None if capacity(write.value.shape) else write.base


PREPARE_FOR_CPU, PREPARE_FOR_GPU = Rules("prepare", _COMMON), Rules("prepare", _COMMON)


@PREPARE_FOR_CPU.rule(Pattern(Ops.REDUCE, any_("x"), name="reduction"))
def split_a_long_reduction(reduction: UOp, x: UOp, params: FusionParams = CPU_FUSION) -> UOp | None:
    """With few results there is nothing to share among threads, so reduce in parts first.

    The parts depend on the shape alone, which keeps the bits equal at any number of threads.
    """
    op, axes = reduction.arg
    results = capacity(reduction.shape)
    if not results or any(isinstance(size, UOp) for size in x.shape):
        return None
    length, first = capacity(x.shape) // results, axes[0]
    if matmul := matmul_in_graph(reduction):
        most_results = min(length // params.min_terms_per_result, params.max_split_results)
        has_tiles = all(factor.axes - matmul.summed for factor in matmul.factors)
        if has_tiles and params.max_tiled_split_results:
            most_results = length * length // params.max_split_results
            most_results = min(most_results, params.max_tiled_split_results)
    elif all(size == 1 for size in reduction.shape[first:]):
        most_results = params.max_split_rows
    else:
        most_results = min(length, params.max_split_results)
    is_short = length < params.min_split_terms or length * results < params.min_split_elements
    if is_short or results > most_results:
        return None
    size = upper(x.shape[first])
    wanted = min(length // params.min_part_terms, params.max_partial_results // results)
    wanted = min(wanted, params.max_parts)
    parts = max(n for n in range(1, wanted + 1) if size % n == 0)
    if (parts == 1 or 4 * parts < wanted) and parts < size:  # No good divisor, so pad.
        parts = size if size <= 4 * wanted else wanted
    chunk = -(-size // parts)
    parts = -(-size // chunk)
    head, tail = x.shape[:first], x.shape[first + 1 :]
    x = dag.pad(x, [0] * len(x.shape), (*head, parts * chunk, *tail), dag.identity(op, x.dtype))
    x = dag.reshape(x, (*head, parts, chunk, *tail))
    order = [first, *range(first), *range(first + 1, len(x.shape))]
    partial = dag.reduce(dag.permute(x, order), op, [axis + 1 for axis in axes])
    return dag.reshape(dag.reduce(dag.contiguous(partial), op, [0]), reduction.shape)


@PREPARE_FOR_GPU.rule(Pattern(Ops.REDUCE, any_("x"), name="reduction"))
def split_a_long_reduction_among_blocks(reduction: UOp, x: UOp) -> UOp | None:
    return split_a_long_reduction(reduction, x, GPU_FUSION)


@PREPARE_FOR_GPU.rule(Pattern(Ops.SCAN, any_("x"), name="scan"))
def split_a_long_scan(scan: UOp, x: UOp) -> UOp | None:
    """Each block scans a part, to which the total of the parts before it is then applied."""
    (axis, op), part = scan.arg, GPU_FUSION.scan_part
    if any(isinstance(size, UOp) for size in x.shape) or (size := upper(x.shape[axis])) == 0:
        return None
    scans = capacity(x.shape) // size
    if size < GPU_FUSION.min_split_scan or not 0 < scans < GPU_FUSION.enough_scans:
        return None
    if x.dtype.is_float and op in (Ops.ADD, Ops.MUL):  # As within one scan.
        x = x.cast(dtypes.float64)
    head, tail, parts = x.shape[:axis], x.shape[axis + 1 :], -(-size // part)
    start, zeros = dag.identity(op, x.dtype), [0] * len(x.shape)
    padded, in_parts = (*head, parts * part, *tail), (*head, parts, part, *tail)
    within = dag.scan(dag.reshape(dag.pad(x, zeros, padded, start), in_parts), op, axis + 1)
    last = [(part - 1) * (other == axis + 1) for other in range(len(in_parts))]
    totals = dag.slice_(within, last, (*head, parts - 1, 1, *tail))
    shift = [int(other == axis) for other in range(len(in_parts))]
    before = dag.pad(dag.scan(totals, op, axis), shift, (*head, parts, 1, *tail), start)
    whole = dag.reshape(dag.expand(before, in_parts).alu(op, within), padded)
    return dag.slice_(whole, zeros, scan.shape).cast(scan.dtype)


@PREPARE_FOR_GPU.rule(Pattern(Ops.PAD, any_("x"), constant("fill"), name="pad"))
def pad_before_widening(pad: UOp, x: UOp, fill: UOp) -> UOp | None:
    """A pad may be stored, and tensor cores need their operands in 16 bits."""
    wide, steps = dag.peel(x, MOVEMENT - {Ops.PAD})
    if not widens_16_bit_float(wide) or fill.arg != 0:
        return None
    x = dag.apply_steps(wide.source, steps)
    return dag.pad(x, pad.arg.before, pad.shape, x.const_like(fill.arg)).cast(dtypes.float32)
