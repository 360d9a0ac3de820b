"""Index arithmetic. Every function returns a simplified index, given simplified ones.

The normal form is one AFFINE over terms that are not sums, so a stride can be read off directly.
"""

import functools
import math
from collections.abc import Iterable, Mapping

from uopc.dtype import INDEX, dtypes
from uopc.ir.ops import Affine, Ops, Var
from uopc.ir.rewrite import Pattern, Rules, any_, constant, rewrite
from uopc.ir.uop import ON_INTEGERS, Dim, UOp, const, toposort

Terms = dict[UOp, int]

SIMPLIFY = Rules("simplify")
rule = SIMPLIFY.rule
TRUE, FALSE, ZERO = const(True, dtypes.bool), const(False, dtypes.bool), const(0)


def as_uop(index: Dim) -> UOp:
    return index if isinstance(index, UOp) else const(index)


def as_dim(index: Dim) -> Dim:
    """A size in its normal form: an int, unless it is symbolic."""
    if not isinstance(index, UOp):
        return index
    index = rewrite(index, SIMPLIFY)
    return index.arg if index.op is Ops.CONST else index


def terms(index: Dim) -> tuple[Terms, int]:
    """The weight of each term, and the constant."""
    if not isinstance(index, UOp):
        return {}, index
    if index.op is Ops.AFFINE:
        return dict(zip(index.src, index.arg.weights, strict=True)), index.arg.offset
    return ({}, index.low) if index.low == index.high else ({index: 1}, 0)


def weights_of(index: Dim) -> Terms:
    return terms(index)[0]


def weighted_sum(parts: Iterable[tuple[Dim, int]], offset: int = 0) -> UOp:
    total: Terms = {}
    for part, scale in parts:
        weights, shift = terms(part)
        offset += scale * shift
        for term, weight in weights.items():
            total[term] = total.get(term, 0) + scale * weight
    if (joined := _join_quotient_and_remainder(total)) is not None:
        return weighted_sum(joined, offset)
    kept = [term for term, weight in total.items() if weight]
    if not kept:
        return const(offset)
    if len(kept) == 1 and total[kept[0]] == 1 and offset == 0:
        return kept[0]
    kept.sort(key=lambda term: (-abs(total[term]), term.key))
    return UOp(Ops.AFFINE, INDEX, tuple(kept), Affine(tuple([total[t] for t in kept]), offset))


def _join_quotient_and_remainder(total: Terms) -> list[tuple[Dim, int]] | None:
    """x // n * n + x % n is x, which is how a reshape cancels its inverse."""
    for term, weight in total.items():
        if term.op is Ops.MOD and weight and term.rhs.op is Ops.CONST and len(total) > 1:
            whole, size = term.lhs, term.rhs.arg
            quotient = floordiv(whole, size)
            for other, other_weight in total.items():
                if other_weight != weight * size or other is term:
                    continue
                if other is quotient:
                    joined = whole
                elif other.op is Ops.MOD and other.lhs is quotient and other.rhs.low > 0:
                    joined = mod(whole, mul(other.rhs, size))
                else:
                    continue
                rest = [(t, w) for t, w in total.items() if t is not term and t is not other]
                return [*rest, (joined, weight)]
    return None


def add(*parts: Dim) -> UOp:
    return weighted_sum((part, 1) for part in parts)


def sub(left: Dim, right: Dim) -> UOp:
    return weighted_sum([(left, 1), (right, -1)])


def _binary(op: Ops, left: Dim, right: Dim) -> UOp:
    return SIMPLIFY.step(as_uop(left).alu(op, as_uop(right)))


def mul(left: Dim, right: Dim) -> UOp:
    if isinstance(right, int):
        return weighted_sum([(left, right)])
    return _binary(Ops.MUL, left, right)


def floordiv(left: Dim, right: Dim) -> UOp:
    return _binary(Ops.IDIV, left, right)


def mod(left: Dim, right: Dim) -> UOp:
    return _binary(Ops.MOD, left, right)


def less(left: Dim, right: Dim) -> UOp:
    return _binary(Ops.CMPLT, left, right)


def equal(left: Dim, right: Dim) -> UOp:
    return _binary(Ops.CMPEQ, left, right)


def clamp(index: UOp, low: Dim, high: Dim) -> UOp:
    return _binary(Ops.MAX, _binary(Ops.MIN, index, high), low)


def maximum(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    return as_dim(as_uop(left).alu(Ops.MAX, right))


def minimum(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return as_dim(as_uop(left).alu(Ops.MIN, right))


def conjoin(*conditions: UOp) -> UOp:
    return functools.reduce(lambda a, b: SIMPLIFY.step(a & b), conditions, TRUE)


def conjuncts(condition: UOp) -> list[UOp]:
    parts = toposort([condition], lambda node: node.src if node.op is Ops.AND else ())
    return [part for part in parts if part.op is not Ops.AND]


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        both_numbers = isinstance(total, int) and isinstance(size, int)
        total = total * size if both_numbers else as_dim(mul(total, size))
    return total


def next_power_of_2(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def variable(name: str, low: int, high: int) -> UOp:
    return UOp(Ops.VAR, INDEX, arg=Var(name, low, high))


def evaluate(index: Dim, values: Mapping[UOp, int] | None = None) -> int:
    """The number that an index has, given `values` for its ranges and unbound variables."""
    if not isinstance(index, UOp):
        return index
    known = dict(values or {})
    for node in toposort([index]):
        if node in known:
            continue
        operands = [known[source] for source in node.src]
        if node.op is Ops.VAR:
            if node.arg.bits is None:
                raise ValueError(f"the Variable {node.arg.name} has no value: call bind on it")
            known[node] = node.arg.bits
        elif node.op is Ops.AFFINE:
            known[node] = node.arg.offset + sum(map(int.__mul__, node.arg.weights, operands))
        else:
            known[node] = node.arg if node.op is Ops.CONST else ON_INTEGERS[node.op](*operands)
    return known[index]


def _on_indices(op: Ops | set[Ops], right: Pattern | None = None) -> Pattern:
    return Pattern(op, any_("x", INDEX), right or any_("y"))


@rule(Pattern({Ops.IDIV, Ops.MOD, Ops.MUL, Ops.MAX, Ops.MIN, Ops.VAR}, name="x", dtype=INDEX))
def fold_an_index_with_one_value(x: UOp) -> UOp | None:
    return const(x.low) if x.low == x.high else None


@rule(Pattern(Ops.AFFINE, name="x"))
def flatten_nested_sums(x: UOp) -> UOp:
    return weighted_sum(zip(x.src, x.arg.weights, strict=True), x.arg.offset)


@rule(Pattern({Ops.ADD, Ops.SUB, Ops.NEG}, name="x", dtype=INDEX))
def write_sums_as_affine(x: UOp) -> UOp:
    signs = {Ops.ADD: (1, 1), Ops.SUB: (1, -1), Ops.NEG: (-1,)}[x.op]
    return weighted_sum(zip(x.src, signs, strict=True))


@rule(_on_indices(Ops.MUL))
def distribute_products(x: UOp, y: UOp) -> UOp:
    (left, left_offset), (right, right_offset) = terms(x), terms(y)
    parts: list[tuple[Dim, int]] = [(term, w * right_offset) for term, w in left.items()]
    parts += [(term, w * left_offset) for term, w in right.items()]
    for a, a_weight in left.items():
        for b, b_weight in right.items():
            factors = sorted(_factors(a) + _factors(b), key=lambda factor: factor.key)
            parts.append((functools.reduce(UOp.__mul__, factors), a_weight * b_weight))
    return weighted_sum(parts, left_offset * right_offset)


def _factors(term: UOp) -> list[UOp]:
    factors = []
    while term.op is Ops.MUL:
        factors.append(term.rhs)
        term = term.lhs
    return [*factors, term]


def factors_of(sizes: Iterable[Dim]) -> list[Dim]:
    """The sizes, with each product split into its factors."""
    found: list[Dim] = []
    for size in sizes:
        weights, offset = terms(size)
        if len(weights) == 1 and not offset:
            ((term, weight),) = weights.items()
            found += [weight, *_factors(term)]
        else:
            found.append(size)
    return found


def _split_multiples(x: UOp, size: int) -> tuple[UOp, UOp]:
    """`whole` and `rest` such that x is whole * size + rest."""
    weights, offset = terms(x)
    whole = [(term, weight // size) for term, weight in weights.items() if weight % size == 0]
    rest = [(term, weight) for term, weight in weights.items() if weight % size]
    return weighted_sum(whole, offset // size), weighted_sum(rest, offset % size)


def _common_factor(x: UOp, size: int) -> tuple[int, UOp, UOp] | None:
    """A `factor` of size with x = major * factor + minor and 0 <= minor < factor."""
    for weight in weights_of(x).values():
        if 1 < (factor := math.gcd(weight, size)) < size:
            major, minor = _split_multiples(x, factor)
            if (carry := minor.low // factor) == minor.high // factor:
                return factor, add(major, carry), sub(minor, carry * factor)
    return None


@rule(_on_indices(Ops.IDIV, constant("size")))
def divide_by_a_constant(x: UOp, size: UOp) -> UOp | None:
    if (n := size.arg) <= 0:
        return None
    whole, rest = _split_multiples(x, n)
    if rest.low // n == rest.high // n:
        return add(whole, rest.low // n)
    if whole is not ZERO:
        return add(whole, floordiv(rest, n))
    if (found := _common_factor(x, n)) is not None:
        factor, major, _ = found
        return floordiv(major, n // factor)
    if x.op in (Ops.IDIV, Ops.MOD) and x.rhs.op is Ops.CONST and (inner := x.rhs.arg) > 0:
        if x.op is Ops.IDIV:
            return floordiv(x.lhs, inner * n)
        if inner % n == 0:
            return mod(floordiv(x.lhs, n), inner // n)
    return None


@rule(_on_indices(Ops.MOD, constant("size")))
def take_the_remainder_by_a_constant(x: UOp, size: UOp) -> UOp | None:
    if (n := size.arg) <= 0:
        return None
    whole, rest = _split_multiples(x, n)
    if rest.low // n == rest.high // n:
        return sub(rest, rest.low // n * n)
    if whole is not ZERO:
        return mod(rest, n)
    if (found := _common_factor(x, n)) is not None:
        factor, major, minor = found
        return add(mul(mod(major, n // factor), factor), minor)
    if x.op is Ops.MOD and x.rhs.op is Ops.CONST and x.rhs.arg > 0 and x.rhs.arg % n == 0:
        return mod(x.lhs, n)
    return None


@rule(Pattern({Ops.MAX, Ops.MIN}, any_("x", INDEX), any_("y"), name="choice"))
def choose_by_bounds(choice: UOp, x: UOp, y: UOp) -> UOp | None:
    gap = sub(x, y)
    if gap.low < 0 < gap.high:
        return None
    return x if (gap.low >= 0) == (choice.op is Ops.MAX) else y


@rule(_on_indices(Ops.CMPLE))
def write_at_most_as_less(x: UOp, y: UOp) -> UOp:
    return less(x, add(y, 1))


@rule(_on_indices(Ops.CMPLT))
def compare_the_difference_with_zero(x: UOp, y: UOp) -> UOp:
    gap = sub(x, y)
    if gap.high < 0 or gap.low >= 0:
        return TRUE if gap.high < 0 else FALSE
    return gap < ZERO


@rule(_on_indices(Ops.CMPEQ))
def decide_equality_by_bounds(x: UOp, y: UOp) -> UOp | None:
    gap = sub(x, y)
    return TRUE if gap is ZERO else FALSE if gap.low > 0 or gap.high < 0 else None


@rule(Pattern(Ops.AND, any_("x"), any_("y"), dtype=dtypes.bool))
def drop_decided_conditions(x: UOp, y: UOp) -> UOp | None:
    if x is FALSE or y is TRUE or x is y:
        return x
    return y if y is FALSE or x is TRUE else None


@rule(Pattern(Ops.WHERE, constant("condition"), any_("x"), any_("y")))
def take_the_decided_branch(condition: UOp, x: UOp, y: UOp) -> UOp | None:
    return (x if condition.arg else y) if x.shape == y.shape else None


@rule(Pattern(Ops.LOAD, any_("buffer"), any_("index"), constant("gate"), name="load"))
def drop_a_decided_gate(load: UOp, buffer: UOp, index: UOp, gate: UOp) -> UOp:
    return UOp(Ops.LOAD, load.dtype, (buffer, index)) if gate.arg else load.const_like(0)
