"""A stable argsort in linear time, for long rows on a CPU.

Each pass is a counting sort by one digit, from the lowest up. The passes are a loop in the plan, so
they are compiled once, and the digits that the keys' range does not reach are skipped.
"""

from uopc.dtype import dtypes, integer_type
from uopc.ir import dag, loop
from uopc.ir import symbolic as sym
from uopc.ir.ops import Loop, Ops
from uopc.ir.uop import Dim, UOp, const
from uopc.tensor.along_axis import narrow, positions

_DIGIT_BITS = 8
_RADIX = 1 << _DIGIT_BITS
_LANES = 64  # Stretches of a row that are counted side by side. Their counters stay in the cache.
_REACH = 16  # How far from its place a key may be, and still get there without another pass.
_INT = dtypes.int32


def radix_argsort(key: UOp, may_be_spread: bool) -> UOp:
    """The int32 indices that sort each row of a matrix of signed integers.

    If wide keys are evenly spread, their top digits nearly sort them. With `may_be_spread` that is
    tried first.
    """
    rows, size = key.shape
    shape = (rows, sym.product([_LANES, sym.ceildiv(size, _LANES)]))
    word = integer_type(key.dtype.itemsize, False)
    least, most = (dag.reduce(key, op, [1]).bitcast(word) for op in (Ops.MIN, Ops.MAX))
    width = _bit_length(dag.reshape(dag.reduce(most - least, Ops.MAX, [0]), ()))
    key = key.bitcast(word) - dag.expand(least, key.shape)
    key = dag.contiguous(dag.pad(key, [0, 0], shape, const(word.max, word)))
    order, zero = positions(shape, 1).cast(_INT), const(0, _INT)
    if may_be_spread:
        digits = -(-(sym.typical(size) // 4).bit_length() // _DIGIT_BITS)  # Leaves ties of up to 4.
        start = (width - digits * _DIGIT_BITS).alu(Ops.MAX, zero)
        order, is_sorted = _settled(key, _sort_by_bits(key, order, start, width), start, size)
        width = is_sorted.where(zero, width)
    return narrow(_sort_by_bits(key, order, zero, width), 1, 0, size)


def _bit_length(x: UOp) -> UOp:
    shifts = dag.iota(8 * x.dtype.itemsize).cast(x.dtype)
    is_reached = (dag.expand(x, shifts.shape) >> shifts).ne(0)
    return dag.reshape(dag.reduce(is_reached.cast(_INT), Ops.ADD, [0]), ())


def _sort_by_bits(key: UOp, order: UOp, start: UOp, stop: UOp) -> UOp:
    """Sorts the indices `order` by the keys' bits from `start` to `stop`, which are 0-d values."""
    iteration, initial = loop.new_iteration(), [start < stop, start, order]
    shift, order = loop.carry(iteration, 1, start), loop.carry(iteration, 2, order)
    digits = (dag.gather(key, order, 1) >> shift.cast(key.dtype)).cast(_INT) & (_RADIX - 1)
    following = [shift + _DIGIT_BITS < stop, shift + _DIGIT_BITS, _moved(order, _places(digits))]
    parts = loop.LoopParts(iteration, 0, initial, following)
    return loop.final(loop.make_loop(parts, Loop(conditional=True)), 2)


def _moved(order: UOp, places: UOp) -> UOp:
    return dag.scatter(dag.empty(order.shape, _INT), order, dag.contiguous(places), 1)


def _places(digits: UOp) -> UOp:
    """Where each goes: after lower digits, and after its equals in earlier lanes and in its own."""
    rows, size = digits.shape
    steps = sym.as_dim(size // _LANES)
    lanes = dag.contiguous(dag.reshape(digits, (rows, _LANES, steps)))
    iteration, zeros = loop.new_iteration(), dag.expand(const(0, _INT), (rows, _LANES, _RADIX))
    digit = loop.row(
        iteration, dag.reshape(dag.permute(lanes, [2, 0, 1]), (steps, rows, _LANES, 1))
    )
    seen = loop.carry(iteration, 0, zeros)
    rank = dag.contiguous(dag.gather(seen, digit, 2))
    parts = loop.LoopParts(iteration, steps, [zeros], [dag.scatter(seen, rank + 1, digit, 2)])
    counting = loop.make_loop(parts, Loop())
    counts = dag.reshape(dag.permute(loop.final(counting, 0), [0, 2, 1]), (rows, _RADIX * _LANES))
    starts = dag.reshape(dag.scan(counts, Ops.ADD, 1) - counts, (rows, _RADIX, _LANES))
    starts = dag.contiguous(dag.permute(starts, [0, 2, 1]))
    ranks = dag.permute(dag.reshape(loop.stacked(counting, rank), (steps, rows, _LANES)), [1, 2, 0])
    return dag.reshape(dag.gather(starts, lanes, 2) + ranks, digits.shape)


def _settled(key: UOp, order: UOp, start: UOp, size: Dim) -> tuple[UOp, UOp]:
    """Finishes a sort by the bits from `start` up, if no long run of keys ties in those.

    A key moves by the number of neighbours that are on the wrong side of it. Returns the order,
    unchanged if there is such a run, and whether it is final.
    """
    rows, length = order.shape
    key, highest = dag.gather(key, order, 1), const(key.dtype.max, key.dtype)
    line = dag.pad(key, [0, _REACH], (rows, sym.as_dim(length + _REACH)))
    line = dag.contiguous(dag.pad(line, [0, 0], (rows, sym.as_dim(length + 2 * _REACH)), highest))
    near = dag.window(line, 1, _REACH + 1)
    before, after, mine = (
        narrow(x, 1, n, length) for x, n in [(near, 0), (near, _REACH), (line, _REACH)]
    )
    each = dag.expand(dag.reshape(mine, (rows, length, 1)), before.shape)
    moves = dag.reduce((after < each).cast(_INT) - (each < before).cast(_INT), Ops.ADD, [2])
    differences = narrow(line, 1, _REACH, size) ^ narrow(line, 1, 2 * _REACH, size)
    is_tied = (differences >> start.cast(key.dtype)).eq(0).cast(_INT)
    is_final = dag.reshape(dag.reduce(is_tied, Ops.MAX, [0, 1]), ()).eq(0) | start.eq(0)
    places = positions(order.shape, 1).cast(_INT) + dag.reshape(moves, order.shape) * is_final.cast(
        _INT
    )
    return _moved(order, places), is_final
