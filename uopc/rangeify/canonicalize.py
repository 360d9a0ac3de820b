"""Brings a kernel to a normal form: no divided index, guards for masks, the fewest loops."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from uopc.dtype import INDEX
from uopc.ir import symbolic as sym
from uopc.ir.combiner import combiner_of, terms_of
from uopc.ir.dag import identity
from uopc.ir.kernel import (
    Kernel,
    blocks_of,
    guards_in,
    is_rare,
    length_of,
    load,
    make_loops,
    make_range,
    own_guards,
    own_ranges,
    param,
    replace_ranges,
    total_trips,
    trip_count,
    unused_id,
    with_loops,
    written_index,
)
from uopc.ir.ops import AxisType, Ops
from uopc.ir.rewrite import Pattern, Rules, rewrite, substitute
from uopc.ir.uop import Dim, UOp, factors, is_fixed, toposort, upper

_UNBOUNDED = (1 << 31) - 2
_MASKS = Rules("guards")  # Turns masks into guards, so that loops skip what a mask hides.


def canonicalize(ast: UOp) -> tuple[Kernel, list[UOp]]:
    """The kernel, numbered so that equal ones are identical, and the arguments of `ast`."""
    while (split := _split_a_divided_range(ast)) is not None:
        ast = split
    ast = _bound_stages_by_their_readers(rewrite(ast, _MASKS))
    for number in range(len(blocks_of(ast))):
        ast = _order_loops(ast, blocks_of(ast)[number])
    while (merged := _merge_two_ranges(ast)) is not None:
        ast = merged
    return _renumber(_with_lengths_as_accessed(ast))


def memory_order(ranges: Sequence[UOp], values: Sequence[UOp]) -> list[UOp]:
    """`ranges` from the longest stride to the shortest, in the largest buffer that has them all."""
    loads = [n for n in toposort(values) if n.op is Ops.LOAD and n.index.counters >= set(ranges)]
    largest = max(loads, key=lambda node: length_of(node.buffer), default=None)
    return list(ranges) if largest is None else _by_stride(ranges, largest.index)


def _by_stride(ranges: Sequence[UOp], index: UOp) -> list[UOp]:
    weights = [(term, sym.estimate(scale)) for term, scale in sym.linear_form(index)[0].items()]
    strides = {rng: [abs(w) for term, w in weights if rng in term.counters] for rng in ranges}
    return sorted(ranges, key=lambda rng: -max(strides[rng], default=0))


def _order_loops(ast: UOp, block: UOp) -> UOp:
    ranges = own_ranges(block)
    if len(ranges) < 2 or block.op is Ops.STAGE:
        return ast
    if block.op is Ops.FOLD:
        ordered = memory_order(ranges, terms_of(block))
    else:
        ordered = _by_stride(ranges, written_index(block))
        # Whatever a nested block reads comes first, so that it is not computed twice.
        nested = [other.ranges for other in blocks_of(ast)[:-1]]
        ordered.sort(key=lambda rng: (not rng.arg.ordered, -sum(rng in read for read in nested)))
        in_order = iter(rng for rng in ranges if rng.arg.ordered)
        ordered = [next(in_order) if rng.arg.ordered else rng for rng in ordered]
    if tuple(ordered) == ranges:
        return ast
    return substitute([ast], {block: with_loops(block, ordered, own_guards(block))})[0]


def _split_a_divided_range(ast: UOp) -> UOp | None:
    """`i // n` and `i % n` become the counters of two loops, if `n` divides the range of `i`.

    If `i % n` selects among the formulas of a transform, the loops are worth having a tail.
    """
    nodes = toposort([ast])
    compared = (node.lhs for node in nodes if node.op is Ops.CMPEQ and node.lhs.op is Ops.MOD)
    selectors = set(compared) if any(map(is_rare, nodes)) else set()
    for node in nodes:
        if node.op not in (Ops.IDIV, Ops.MOD) or node.dtype is not INDEX:
            continue
        if upper(divisor := sym.as_dim(node.rhs)) < 2 or not sym.is_size(node.rhs):
            continue
        for rng, scale in sym.linear_form(node.lhs)[0].items():
            if rng.op is not Ops.RANGE or (rng.arg.ordered and rng.arg.type is AxisType.REDUCE):
                continue
            step = scale if sym.estimate(scale) > 0 else sym.as_dim(-scale)
            if (inner_size := sym.exact_quotient(divisor, step)) is None or upper(inner_size) < 2:
                continue
            outer_size = sym.exact_quotient(trip_count(rng), inner_size)
            has_a_tail = outer_size is None and node in selectors and node.lhs is rng
            outer_size = (
                sym.ceildiv(trip_count(rng), upper(inner_size)) if has_a_tail else outer_size
            )
            if outer_size in (None, 1):
                continue
            outer = make_range(rng.arg, outer_size)
            inner = make_range(rng.arg._replace(id=unused_id(nodes)), inner_size)
            value = sym.add(sym.mul(outer, inner_size), inner)
            guard = sym.sub(value, trip_count(rng)) if has_a_tail else None
            return replace_ranges(ast, {rng: value}, {rng: (outer, inner)}, guard)
    return None


@_MASKS.rule(Pattern(Ops.FOLD, name="fold"))
def bound_a_masked_reduction(fold: UOp) -> UOp:
    """A mask that only hides elements from the reduction becomes a bound on its loops."""
    ranges, guards, terms = own_ranges(fold), list(own_guards(fold)), terms_of(fold)
    combiner = combiner_of(fold)
    hidden = combiner.identity if combiner else [identity(fold.arg.op, fold.value.dtype)]
    while all(
        term.op is Ops.WHERE and term.if_false is fill and term.condition is terms[0].condition
        for term, fill in zip(terms, hidden, strict=True)
    ):
        conditions = sym.conjuncts(terms[0].condition)
        if not (bounds := [c for c in conditions if _is_bound(c, ranges)]):
            break
        guards += [bound.lhs for bound in bounds]
        inner = _without_gates([term.if_true for term in terms], bounds)
        rest = sym.conjoin(*[condition for condition in conditions if condition not in bounds])
        terms = [sym.SIMPLIFY.step(rest.where(*pair)) for pair in zip(inner, hidden, strict=True)]
    return fold.with_inputs((make_loops(ranges, guards), *terms, *fold.src[1 + len(terms) :]))


def _is_bound(condition: UOp, ranges: Collection[UOp]) -> bool:
    if condition.op is not Ops.CMPLT or condition.rhs is not sym.ZERO:
        return False
    scales, base = sym.linear_form(condition.lhs)
    are_sizes = all(sym.is_size(sym.as_uop(part)) for part in (base, *scales.values()))
    is_linear = are_sizes and all(term.op is Ops.RANGE for term in scales)
    return is_linear and any(isinstance(scales.get(rng), int) for rng in ranges)


def _without_gates(values: Sequence[UOp], bounds: Collection[UOp]) -> list[UOp]:
    """Drops the bounds from loads' gates, where the loops' new guards make them redundant."""
    ungated = {}
    for node in toposort(values):
        if node.gate is not None and node.buffer.op is Ops.PARAM:
            buffer, index, gate = node.src
            read = sym.linear_form(index)[0].keys()
            kept = [c for c in sym.conjuncts(gate) if c not in bounds or not c.ranges <= read]
            ungated[node] = load(buffer, index, sym.conjoin(*kept))
    return substitute(values, ungated)


def _bound_stages_by_their_readers(ast: UOp) -> UOp:
    """A staged row need not reach further than every reader does, as under a causal mask."""
    for number in reversed(range(len(blocks_of(ast)))):
        stage = blocks_of(ast)[number]
        if stage.op is not Ops.STAGE or stage.arg.scan or len(own_ranges(stage)) != 1:
            continue
        (counter,) = own_ranges(stage)
        owners = {rng: block for block in blocks_of(ast) for rng in own_ranges(block)}
        shared: list[UOp] | None = None
        for node in toposort([ast]):
            if node.op is Ops.LOAD and node.buffer is stage:
                index = node.index
                guards = own_guards(owners[index]) if index in owners else ()
                mapped = substitute(guards, {index: counter}, sym.SIMPLIFY)
                shared = [guard for guard in mapped if shared is None or guard in shared]
        reach = stage.ranges | {counter}
        if bounds := [g for g in shared or () if counter in g.counters and g.counters <= reach]:
            (value,) = _without_gates([stage.value], [guard < sym.ZERO for guard in bounds])
            loops = make_loops([counter], [*own_guards(stage), *bounds])
            bounded = stage.with_inputs((loops, value, stage.index))
            ast = substitute([ast], {stage: bounded})[0]
    return ast


def _merge_two_ranges(ast: UOp) -> UOp | None:
    """Two loops become one if the kernel reads them only as `outer * size + inner`."""
    readings = _readings_of_counters(ast)
    for block in blocks_of(ast):
        for outer, inner in itertools.pairwise(own_ranges(block)):
            if outer.arg.type is inner.arg.type and all(
                scales.get(outer, 0) == sym.product([scales.get(inner, 0), trip_count(inner)])
                for scales in readings
            ):
                both = make_range(inner.arg, total_trips([outer, inner]))
                values = {outer: sym.ZERO, inner: both}
                return replace_ranges(ast, values, {outer: (), inner: (both,)})
    return None


def _readings_of_counters(ast: UOp) -> list[dict[UOp, Dim]]:
    """Each way in which the kernel reads counters, as the scale of each."""
    indices: dict[UOp, None] = {}
    for node in toposort([ast]):
        if node.dtype is not INDEX or node.op not in (Ops.AFFINE, Ops.MUL):
            read = guards_in(node) if node.op is Ops.LOOPS else node.src
            indices.update((x, None) for x in read if x.dtype is INDEX and x.counters)
    readings = [sym.linear_form(index)[0] for index in indices]
    products = [term for scales in readings for term in scales if term.op is Ops.MUL]
    return readings + [{factor: 1} for term in products for factor in factors(term)]


def _with_lengths_as_accessed(ast: UOp) -> UOp:
    """Where unbounded variables give the offsets, a buffer's length becomes the end of its access.

    Its real length would settle no bound, and would only make a kernel for each length.
    """
    blocks, nodes, resized = blocks_of(ast), toposort([ast]), {}
    accesses = [node for node in nodes if node.op in (Ops.LOAD, Ops.STORE)]
    counts = Counter(node.buffer for node in accesses)
    for node in () if any(map(own_guards, blocks)) else accesses:
        buffer = node.buffer
        if buffer.op is not Ops.PARAM or counts[buffer] > 1 or node.gate is not None:
            continue
        if not is_fixed(buffer.shape) or node.index.high < _UNBOUNDED:
            continue
        is_linear = all(term.op is Ops.RANGE for term in sym.linear_form(node.index)[0])
        last = sym.highest(node.index) if is_linear else None
        if last is not None and all(var.arg.hint for var in sym.variables_in([last])):
            resized[buffer] = param(buffer.arg.number, buffer.dtype, sym.as_dim(last + 1))
    return substitute([ast], resized)[0] if resized else ast


def _renumber(ast: UOp) -> tuple[Kernel, list[UOp]]:
    nodes = toposort([ast])
    arguments = [node for op in (Ops.PARAM, Ops.VAR) for node in nodes if node.op is op]
    renamed = {
        node: UOp(Ops.VAR, node.dtype, (), node.arg._replace(name=str(number)))
        for number, node in enumerate(arguments)
        if node.op is Ops.VAR
    }

    def resized(size: Dim) -> Dim:
        return size if isinstance(size, int) else substitute([size], renamed, sym.SIMPLIFY)[0]

    for number, node in enumerate(arguments[: len(arguments) - len(renamed)]):
        renamed[node] = param(number, node.dtype, resized(node.shape[0]))
    ranges = [rng for block in reversed(blocks_of(ast)) for rng in own_ranges(block)]
    for number, rng in enumerate(ranges):
        renamed[rng] = make_range(rng.arg._replace(id=number), resized(trip_count(rng)))
    order = tuple([renamed[rng] for rng in ranges])
    return Kernel(substitute([ast], renamed, sym.SIMPLIFY)[0], order), arguments
