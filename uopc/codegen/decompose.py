"""Rewrites a kernel into the operations that machines have, each defined for every input."""

from uopc.codegen.elementary import EXPAND_ELEMENTARY
from uopc.dtype import INDEX, dtypes
from uopc.ir import symbolic as sym
from uopc.ir.contraction import contraction_in_kernel
from uopc.ir.kernel import (
    Kernel,
    make_range,
    own_ranges,
    replace_ranges,
    store,
    trip_count,
    unused_id,
)
from uopc.ir.ops import ELEMENTWISE, AxisType, Combine, Ops
from uopc.ir.rewrite import Pattern, Rules, any_, rewrite
from uopc.ir.uop import UOp

DECOMPOSE = Rules("decompose", EXPAND_ELEMENTARY)
rule = DECOMPOSE.rule

READS_OUTPUT = "fresh"  # The arg of a LOAD of what the kernel itself writes. It must not be moved.
_16_BIT_FLOATS = (dtypes.float16, dtypes.bfloat16)
_ARITHMETIC = ELEMENTWISE - {Ops.CAST, Ops.BITCAST, Ops.WHERE}
_ON_BOOLS = {Ops.ADD: Ops.OR, Ops.MAX: Ops.OR, Ops.MUL: Ops.AND, Ops.MIN: Ops.AND, Ops.SUB: Ops.XOR}
# The most terms that one float accumulator takes, since rounding errors grow with their number.
# A contraction gets more, because its register tile leaves no registers for partial sums.
_MAX_SUM_LENGTH, _MAX_CONTRACTION_LENGTH = 512, 4096


def to_machine_ops(kernel: Kernel) -> Kernel:
    kernel = _split_long_sums(kernel)
    return Kernel(rewrite(kernel.ast, DECOMPOSE), kernel.order, kernel.info)


def is_float_sum(block: UOp) -> bool:
    return block.op is Ops.FOLD and block.arg.op is Ops.ADD and block.dtype.is_float


def scan_op(stage: UOp) -> Ops | None:
    """The op with which a stage combines each element with those before it, if it does."""
    scan: Ops | None = stage.arg.scan
    return _ON_BOOLS.get(scan, scan) if scan and stage.dtype is dtypes.bool else scan


def max_sum_length(fold: UOp) -> int:
    return _MAX_SUM_LENGTH if contraction_in_kernel(fold) is None else _MAX_CONTRACTION_LENGTH


def _split_long_sums(kernel: Kernel) -> Kernel:
    """Splits each long loop of a sum in two. Lowering gives the inner one a partial sum."""
    ast, order = kernel.ast, list(kernel.order)
    for rng in [r for block in kernel.blocks if is_float_sum(block) for r in own_ranges(block)]:
        size, longest = trip_count(rng), max_sum_length(kernel.owners[rng])
        if rng.high >= longest and rng.arg.type is not AxisType.GROUP_REDUCE:
            chunk = longest // 2
            outer = make_range(rng.arg, sym.ceildiv(size, chunk))
            inner = make_range(rng.arg._replace(id=unused_id(order), size=chunk))
            value = sym.add(sym.mul(outer, chunk), inner)
            ast = replace_ranges(ast, {rng: value}, {rng: (outer, inner)}, sym.sub(value, size))
            order[order.index(rng) : order.index(rng) + 1] = outer, inner
    return Kernel(ast, tuple(order), kernel.info)


@rule(Pattern(Ops.STORE, any_("buffer"), any_("index"), any_("value"), name="write"))
def read_before_combining(write: UOp, buffer: UOp, index: UOp, value: UOp) -> UOp | None:
    if write.arg.op is None:
        return None
    old = UOp(Ops.LOAD, value.dtype, (buffer, index), READS_OUTPUT)
    return store(buffer, index, old.alu(write.arg.op, value))


@rule(Pattern(_ARITHMETIC, name="x"))
def compute_16_bit_floats_in_float32(x: UOp) -> UOp | None:
    if x.source.dtype not in _16_BIT_FLOATS:
        return None
    first, *rest = (source.cast(dtypes.float32) for source in x.src)
    return first.alu(x.op, *rest).cast(x.dtype)


@rule(Pattern(Ops.FOLD, any_("loops"), any_("value"), name="fold", dtype=_16_BIT_FLOATS))
def reduce_16_bit_floats_in_float32(fold: UOp, loops: UOp, value: UOp) -> UOp:
    wide = UOp(Ops.FOLD, dtypes.float32, (loops, value.cast(dtypes.float32)), fold.arg)
    return wide.cast(fold.dtype)


@rule(Pattern(Ops.FOLD, name="fold", dtype=dtypes.bool))
def reduce_bools_by_logic(fold: UOp) -> UOp | None:
    logic = _ON_BOOLS.get(fold.arg.op)
    return None if logic is None else UOp(Ops.FOLD, fold.dtype, fold.src, Combine(logic))


@rule(Pattern(set(_ON_BOOLS), any_("x"), any_("y"), name="node", dtype=dtypes.bool))
def compute_bools_by_logic(node: UOp, x: UOp, y: UOp) -> UOp:
    return x.alu(_ON_BOOLS[node.op], y)


@rule(Pattern({Ops.NEG, Ops.ABS}, any_("x", dtypes.bool)))
@rule(Pattern({Ops.FLOOR, Ops.CEIL, Ops.TRUNC, Ops.ROUND}, any_("x", (*dtypes.ints, dtypes.bool))))
@rule(Pattern(Ops.ABS, any_("x", dtypes.uints)))
def drop_identity_op(x: UOp) -> UOp:
    return x


@rule(Pattern(Ops.CAST, any_("x"), name="cast"))
def convert_16_bit_floats_through_float32(cast: UOp, x: UOp) -> UOp | None:
    types = {x.dtype, cast.dtype}
    if types.isdisjoint(_16_BIT_FLOATS):
        return None
    if dtypes.float32 not in types:
        return x.cast(dtypes.float32).cast(cast.dtype)
    if x.op is Ops.CONST:
        return cast.const_like(x.arg)
    if x.dtype is dtypes.bfloat16:
        return x.bitcast(dtypes.uint16).cast(dtypes.uint32).alu(Ops.RAW_SHL, 16).bitcast(cast.dtype)
    if cast.dtype is not dtypes.bfloat16:
        return None
    bits = x.bitcast(dtypes.uint32)
    to_even = (bits + 0x7FFF + (bits.alu(Ops.RAW_SHR, 16) & 1)).alu(Ops.RAW_SHR, 16)
    return x.ne(x).where(0x7FC0, to_even).cast(dtypes.uint16).bitcast(cast.dtype)


@rule(Pattern(Ops.CAST, any_("x"), dtype=dtypes.bool))
def compare_with_zero(x: UOp) -> UOp:
    return x.ne(0)


@rule(Pattern(Ops.CAST, any_("x", dtypes.floats), name="cast", dtype=(*dtypes.ints, INDEX)))
def truncate_floats_as_x86_does(cast: UOp, x: UOp) -> UOp:
    """Converts by way of an int32 or an int64, whose minimum stands for NaN and out of range."""
    narrow = cast.dtype.itemsize < 4 or cast.dtype is dtypes.int32
    through = dtypes.int32 if narrow else dtypes.int64
    limit = -float(through.min)
    signed = (x.alu(Ops.ABS) < limit).where(UOp(Ops.RAW_CAST, through, (x,)), through.min)
    if cast.dtype is not dtypes.uint64:
        return signed.cast(cast.dtype)
    is_large = (x >= limit) & (x < 2 * limit)
    return is_large.where(UOp(Ops.RAW_CAST, cast.dtype, (x,)), signed.cast(cast.dtype))


@rule(Pattern({Ops.IDIV, Ops.MOD}, any_("x"), any_("y"), name="node"))
def divide_without_trapping(node: UOp, x: UOp, y: UOp) -> UOp | None:
    if node.dtype is INDEX and (y.low > 0 or min(x.low, y.low) >= 0 or sym.is_size(node)):
        return None
    if node.dtype in (INDEX, dtypes.bool):
        return x.cast(dtypes.int64).alu(node.op, y.cast(dtypes.int64)).cast(node.dtype)
    signed = node.dtype.kind == "signed"
    # INT_MIN / -1 traps too, so for -1 divide by 1 and negate.
    divisor = (y.eq(0) | y.eq(-1) if signed else y.eq(0)).where(1, y)
    quotient = x.alu(Ops.QUOT, divisor)
    remainder = x - quotient * divisor
    if signed:
        rounded_up = remainder.ne(0) & ((remainder ^ y) < 0)
        quotient = y.eq(-1).where(-x, quotient - rounded_up.cast(node.dtype))
        remainder = rounded_up.where(remainder + y, remainder)
    return remainder if node.op is Ops.MOD else y.eq(0).where(0, quotient)


@rule(Pattern({Ops.SHL, Ops.SHR}, any_("x"), any_("count"), name="node"))
def shift_by_any_count(node: UOp, x: UOp, count: UOp) -> UOp:
    if node.dtype in (INDEX, dtypes.bool):
        return x.cast(dtypes.int64).alu(node.op, count.cast(dtypes.int64)).cast(node.dtype)
    raw, last = Ops.RAW_SHL if node.op is Ops.SHL else Ops.RAW_SHR, node.dtype.bitsize - 1
    if count.op is Ops.CONST and 0 <= count.arg <= last:
        return x.alu(raw, count)
    fits = (count & last).eq(count)
    if node.op is Ops.SHR and node.dtype.kind == "signed":
        return x.alu(raw, fits.where(count, last))
    return fits.where(x.alu(raw, count & last), 0)
