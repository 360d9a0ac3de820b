"""The UOp: an immutable, interned node of a graph or a kernel."""

from __future__ import annotations

import hashlib
import math
import operator
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from uopc.dtype import INDEX, DType, Number, convert, dtypes
from uopc.ir.ops import BLOCKS, COMPARISONS, ELEMENTWISE, Ops

Dim: TypeAlias = "int | UOp"
Shape: TypeAlias = "tuple[int | UOp, ...]"
Operand: TypeAlias = "UOp | Number"
Vertex = TypeVar("Vertex")


class Origin(NamedTuple):
    """Where a UOp came from. It is no part of the UOp's identity."""

    file: str = ""  # With no line, any label.
    line: int = 0
    op: str = ""  # The qualified name of the function that the line called.
    is_gradient: bool = False
    rule: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file or "an unknown line"


class _InternedRef(weakref.ref["UOp"]):
    __slots__ = ("identity",)
    identity: tuple[Any, ...]


_interned: dict[tuple[Any, ...], _InternedRef] = {}
_NO_RANGES: frozenset[UOp] = frozenset()
_CHECK, _RANGE = Ops.CHECK, Ops.RANGE  # An enum's members are slow to look up.
_new_object = object.__new__


def _forget(
    entry: _InternedRef, table: Any = _interned, remove: Any = _remove_dead_weakref
) -> None:
    remove(table, entry.identity)
    del entry.identity


class _Source:
    """Names one of a UOp's sources. Its position in `src` depends on the op."""

    def __init__(self, positions: dict[Ops, int]) -> None:
        self._positions = positions

    def __get__(self, node: UOp, owner: type) -> UOp:
        try:
            return node.src[self._positions[node.op]]
        except LookupError:
            raise AttributeError(f"this {node.op.name} has no such operand") from None


class UOp:
    """Equal UOps are the same object, so `==` and hashing go by identity.

    In a graph a UOp is a whole array of `shape`. In a kernel it is one element, a function of the
    loop counters in `ranges`.
    """

    __slots__ = (
        "__weakref__", "_key", "arg", "checked", "dtype", "high", "inputs", "low", "memo", "op",
        "origin", "ranges", "shape", "src",
    )  # fmt: skip

    op: Ops
    dtype: DType
    src: tuple[UOp, ...]
    arg: Any
    shape: Shape
    inputs: tuple[UOp, ...]  # The sources, then the symbolic sizes in the shape.
    ranges: frozenset[UOp]  # The counters that it reads and does not itself loop over.
    low: int  # Inclusive bounds, for an index.
    high: int
    checked: bool  # Whether computing it can fail a CHECK.
    origin: Origin | None
    memo: Any  # The engine's notes on this value, such as a buffer that already holds it.
    _key: bytes | None

    # Each source by its role. `ops.py` says which an op has.
    source = _Source(dict.fromkeys(Ops, 0))  # Of an op that takes one array or number.
    lhs, rhs = (_Source(dict.fromkeys(ELEMENTWISE, position)) for position in (0, 1))
    condition, if_true, if_false = (_Source({Ops.WHERE: position}) for position in (0, 1, 2))
    base = _Source({Ops.SCATTER: 0, Ops.UPDATE: 0})
    loops = _Source(dict.fromkeys(BLOCKS, 0))
    buffer = _Source({Ops.LOAD: 0, Ops.STORE: 0})
    index = _Source({Ops.LOAD: 1, Ops.STORE: 1, Ops.STAGE: 2, Ops.GATHER: 1, Ops.SCATTER: 2})
    value = _Source({Ops.STORE: 2, Ops.FOLD: 1, Ops.STAGE: 1, Ops.SCATTER: 1, Ops.UPDATE: 1})
    fill, view, failed = _Source({Ops.PAD: 1}), _Source({Ops.UPDATE: 2}), _Source({Ops.CHECK: 1})

    @property
    def gate(self) -> UOp | None:
        """Of a LOAD that has one."""
        return self.src[2] if self.op is Ops.LOAD and len(self.src) > 2 else None

    @property
    def stores(self) -> tuple[UOp, ...]:
        """Of a SINK."""
        return self.src[1:]

    def __new__(
        cls, op: Ops, dtype: DType, src: tuple[UOp, ...] = (), arg: Any = None, shape: Shape = ()
    ) -> UOp:
        # Python holds 0.0 equal to -0.0, and NaN unequal to itself.
        exact = arg.hex() if type(arg) is float else arg
        identity: tuple[Any, ...]
        if (count := len(src)) == 2:  # Spelling out the usual cases saves a fifth of the time.
            identity = op, dtype, exact, shape, id(src[0]), id(src[1])
        elif count == 1:
            identity = op, dtype, exact, shape, id(src[0])
        else:
            identity = op, dtype, exact, shape, *map(id, src)
        if (entry := _interned.get(identity)) is not None and (found := entry()) is not None:
            return found
        self = _new_object(cls)
        self.op, self.dtype, self.src, self.arg, self.shape = op, dtype, src, arg, shape
        self.origin = self.memo = self._key = None
        self.inputs = src
        for size in shape:
            if type(size) is UOp:
                self.inputs += (size,)
        ranges, checked = _NO_RANGES, op is _CHECK
        for source in src:
            if source.checked:
                checked = True
            if source.op is _RANGE:
                ranges = ranges | {source}
            elif source.ranges:
                ranges = ranges | source.ranges if ranges else source.ranges
        if ranges and op in BLOCKS:
            ranges = ranges.difference(src[0].src)
        self.ranges, self.checked = ranges, checked
        if dtype is INDEX:
            self.low, self.high = _bounds(self)
        entry = _InternedRef(self, _forget)
        entry.identity = identity
        while (other_entry := _interned.setdefault(identity, entry)) is not entry:
            if (found := other_entry()) is not None:  # Another thread got there first.
                return found
            _remove_dead_weakref(_interned, identity)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return UOp, (self.op, self.dtype, self.src, self.arg, self.shape)

    def __repr__(self) -> str:
        if _is_printable_index(self):
            return _index_text(self)
        return f"<{self.op.name} {self.dtype.name}{list(self.shape) or ''}>"

    def __bool__(self) -> bool:
        """Only where the bounds of the Variables settle it, so that it holds for all values."""
        if (truth := _settled_truth(self)) is None:
            raise TypeError(
                f"{self!r} is neither true nor false until its kernel runs: use where, "
                "or give its Variables bounds that settle it"
            )
        return truth

    @property
    def key(self) -> bytes:
        """A digest of the structure, equal from process to process."""
        if self._key is None:
            for node in toposort([self], lambda node: node.inputs if node._key is None else ()):
                if node._key is None:
                    sizes = [size if isinstance(size, int) else None for size in node.shape]
                    text = f"{node.op.name} {node.dtype.name} {_spelled(node.arg)} {sizes}".encode()
                    parts = b"".join([source._key or b"" for source in node.inputs])
                    node._key = hashlib.blake2b(text + parts, digest_size=16).digest()
        assert self._key is not None
        return self._key

    @property
    def counters(self) -> frozenset[UOp]:
        """`ranges`, but a RANGE includes itself, which as a field would be a reference cycle."""
        return frozenset((self,)) if self.op is Ops.RANGE else self.ranges

    def with_inputs(self, inputs: tuple[UOp, ...]) -> UOp:
        """The same operation on other `inputs`."""
        if inputs == self.inputs:
            return self
        shape, count = self.shape, len(self.src)
        if len(inputs) > count:
            sizes = (size.arg if size.op is Ops.CONST else size for size in inputs[count:])
            shape = tuple(size if isinstance(size, int) else next(sizes) for size in shape)
        node = UOp(self.op, self.dtype, inputs[:count], self.arg, shape)
        node.origin = node.origin or self.origin
        return node

    def bind(self, value: int) -> UOp:
        """This `Variable` with a value, ready to be used as a size or an index."""
        if self.op is not Ops.VAR:
            raise TypeError("bind: only a Variable takes a value")
        name, low, high, *_ = self.arg
        if value != int(value) or not low <= value <= high:
            raise ValueError(f"bind: {name} is a whole number from {low} to {high}, got {value}")
        return UOp(Ops.VAR, INDEX, arg=self.arg._replace(bits=int(value)))

    def const_like(self, value: Operand) -> UOp:
        return value if isinstance(value, UOp) else const(value, self.dtype)

    def alu(self, op: Ops, *others: Operand) -> UOp:
        """An elementwise operation. Numbers take this UOp's type."""
        src = (self, *map(self.const_like, others))
        dtype = dtypes.bool if op in COMPARISONS else self.dtype
        return UOp(op, dtype, src, None, _broadcast_shape(src))

    def cast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else UOp(Ops.CAST, dtype, (self,), None, self.shape)

    def bitcast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else UOp(Ops.BITCAST, dtype, (self,), None, self.shape)

    def where(self, chosen: Operand, otherwise: Operand) -> UOp:
        typed = chosen if isinstance(chosen, UOp) else otherwise
        assert isinstance(typed, UOp), "one branch must give the type"
        src = (self, typed.const_like(chosen), typed.const_like(otherwise))
        return UOp(Ops.WHERE, typed.dtype, src, None, _broadcast_shape(src))

    def eq(self, other: Operand) -> UOp:
        return self.alu(Ops.CMPEQ, other)

    def ne(self, other: Operand) -> UOp:
        return self.alu(Ops.CMPNE, other)

    def __neg__(self) -> UOp:
        return self.alu(Ops.NEG)

    def __abs__(self) -> UOp:
        return self.alu(Ops.MAX, -self)

    def __invert__(self) -> UOp:
        return self.alu(Ops.XOR, -1)

    @staticmethod
    def _operator(op: Ops, reflected: bool = False) -> Callable[[UOp, Operand], UOp]:
        def apply(self: UOp, other: Operand) -> UOp:
            if not isinstance(other, UOp | int | float):
                return NotImplemented
            if op is Ops.POW and type(other) is int and other >= 0 and not reflected:
                return math.prod([self] * other, start=self.const_like(1))
            if _promotes_an_index(op, self, other):  # As Python does in `n * 0.5` or `1 / n`.
                self = self.cast(dtypes.float64)
                other = other.cast(dtypes.float64) if isinstance(other, UOp) else other
            lhs, rhs = (self.const_like(other), self) if reflected else (self, other)
            if self.dtype.is_float and op in (Ops.IDIV, Ops.MOD):
                quotient = lhs.alu(Ops.DIV, rhs).alu(Ops.FLOOR)
                return quotient if op is Ops.IDIV else lhs - quotient * rhs
            return lhs.alu(op, rhs)

        return apply

    __add__, __radd__ = _operator(Ops.ADD), _operator(Ops.ADD, True)
    __sub__, __rsub__ = _operator(Ops.SUB), _operator(Ops.SUB, True)
    __mul__, __rmul__ = _operator(Ops.MUL), _operator(Ops.MUL, True)
    __truediv__, __rtruediv__ = _operator(Ops.DIV), _operator(Ops.DIV, True)
    __floordiv__, __rfloordiv__ = _operator(Ops.IDIV), _operator(Ops.IDIV, True)
    __mod__, __rmod__ = _operator(Ops.MOD), _operator(Ops.MOD, True)
    __pow__, __rpow__ = _operator(Ops.POW), _operator(Ops.POW, True)
    __and__, __or__, __xor__ = _operator(Ops.AND), _operator(Ops.OR), _operator(Ops.XOR)
    __lshift__, __rshift__ = _operator(Ops.SHL), _operator(Ops.SHR)
    __lt__, __gt__ = _operator(Ops.CMPLT), _operator(Ops.CMPLT, True)
    __le__, __ge__ = _operator(Ops.CMPLE), _operator(Ops.CMPLE, True)


def const(value: Number, dtype: DType = INDEX) -> UOp:
    return UOp(Ops.CONST, dtype, (), convert(value, dtype))


def _promotes_an_index(op: Ops, first: UOp, second: Operand) -> bool:
    if first.dtype is not INDEX:
        return first.dtype.is_float and isinstance(second, UOp) and second.dtype is INDEX
    is_float = second.dtype.is_float if isinstance(second, UOp) else isinstance(second, float)
    return is_float or op is Ops.DIV or op is Ops.POW


INFIX = {
    Ops.ADD: "+", Ops.SUB: "-", Ops.MUL: "*", Ops.DIV: "/", Ops.IDIV: "//", Ops.MOD: "%",
    Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.CMPLT: "<", Ops.CMPLE: "<=", Ops.CMPEQ: "==",
    Ops.CMPNE: "!=",
}  # fmt: skip
_PRINTABLE = frozenset({*INFIX, Ops.VAR, Ops.CONST, Ops.AFFINE, Ops.NEG, Ops.MIN, Ops.MAX})


def _is_printable_index(node: UOp) -> bool:
    is_index = (node.lhs if node.op in COMPARISONS else node).dtype is INDEX
    return is_index and node.op in _PRINTABLE and not node.shape


def _index_text(root: UOp) -> str:
    """A size as a user would write it."""
    texts: dict[UOp, str] = {}

    def operand(part: UOp) -> str:
        return f"({texts[part]})" if part.op in INFIX or part.op is Ops.AFFINE else texts[part]

    for node in toposort([root], lambda node: node.src if _is_printable_index(node) else ()):
        if not _is_printable_index(node):
            text = repr(node)
        elif node.op in (Ops.VAR, Ops.CONST):
            text = str(node.arg.name or node.arg.bits if node.op is Ops.VAR else node.arg)
        elif node.op is Ops.AFFINE:
            pairs = zip(node.arg.weights, node.src, strict=True)
            terms = [texts[x] if weight == 1 else f"{weight} * {operand(x)}" for weight, x in pairs]
            text = " + ".join(terms + [str(node.arg.offset)] * bool(node.arg.offset))
            text = text.replace("-1 * ", "-").replace("+ -", "- ")
        elif node.op in INFIX:
            text = f" {INFIX[node.op]} ".join(map(operand, node.src))
        elif node.op is Ops.NEG:
            text = f"-{operand(node.source)}"
        else:
            text = f"{node.op.name.lower()}({', '.join(texts[x] for x in node.src)})"
        texts[node] = text
    return texts[root]


def _spelled(arg: Any) -> str:
    """Leaves out fields at their defaults, so that a new field does not change stored keys."""
    if not (defaults := getattr(arg, "_field_defaults", None)):
        return repr(arg)
    return repr([item for item in arg._asdict().items() if item not in defaults.items()])


def _broadcast_shape(src: tuple[UOp, ...]) -> Shape:
    for source in src:
        if source.shape:
            return source.shape
    return ()


ON_INTEGERS: dict[Ops, Callable[..., int]] = {
    Ops.NEG: operator.neg,
    Ops.ADD: operator.add,
    Ops.SUB: operator.sub,
    Ops.MUL: operator.mul,
    Ops.IDIV: lambda a, b: a // b if b else 0,
    Ops.MOD: lambda a, b: a % b if b else 0,
    Ops.MAX: max,
    Ops.MIN: min,
    Ops.AND: lambda a, b: a and b,
    Ops.CMPLT: operator.lt,
    Ops.CMPLE: operator.le,
    Ops.CMPEQ: operator.eq,
}
# Operations whose extremes lie at the corners of their operands' bounds.
_MONOTONIC = frozenset({Ops.ADD, Ops.SUB, Ops.MUL, Ops.IDIV, Ops.MAX, Ops.MIN})


def _settled_truth(node: UOp) -> bool | None:
    """Whether an index is not 0, or a comparison of indices holds. None if that may vary."""
    if node.dtype is dtypes.bool and node.op is Ops.CONST:
        return bool(node.arg)
    if node.dtype is dtypes.bool and node.op in (Ops.AND, Ops.OR, Ops.XOR):
        lhs, rhs = map(_settled_truth, node.src)
        if node.op is not Ops.XOR and (decisive := node.op is Ops.OR) in (lhs, rhs):
            return decisive
        return None if lhs is None or rhs is None else lhs != rhs if node.op is Ops.XOR else lhs
    if node.shape or (node.lhs if node.op in COMPARISONS else node).dtype is not INDEX:
        return None
    low, high = _range_of_difference(*node.src) if node.op in COMPARISONS else (node.low, node.high)
    if node.op in (Ops.CMPLT, Ops.CMPLE):
        least_false = int(node.op is Ops.CMPLE)
        return True if high < least_false else False if low >= least_false else None
    if low <= 0 <= high and low != high:
        return None
    return (low == high == 0) == (node.op is Ops.CMPEQ)


def _range_of_difference(left: UOp, right: UOp) -> tuple[int, int]:
    """Like terms cancel, so that `n + 1 > n` is settled whatever the bounds of `n` are."""
    weights: dict[UOp, int] = {}
    pending = [(left, 1), (right, -1)]
    while pending:
        node, weight = pending.pop()
        if node.op is Ops.AFFINE:
            pending += zip(node.src, [weight * own for own in node.arg.weights], strict=True)
            pending.append((const(node.arg.offset), weight))
        elif node.op in (Ops.ADD, Ops.SUB):
            pending += [(node.lhs, weight), (node.rhs, weight if node.op is Ops.ADD else -weight)]
        else:
            weights[node] = weights.get(node, 0) + weight
    ends = [sorted((weight * node.low, weight * node.high)) for node, weight in weights.items()]
    return sum(low for low, _ in ends), sum(high for _, high in ends)


def _bounds(node: UOp) -> tuple[int, int]:
    op, src = node.op, node.src
    if op is Ops.CONST:
        return node.arg, node.arg
    if op is Ops.RANGE:
        # A counter with one value would fold to 0, though a symbolic loop may not run at all.
        return 0, max(src[0].high - 1, 1) if src else node.arg.size - 1
    if op is Ops.VAR:
        return node.arg.low, node.arg.high
    if op is Ops.AFFINE:
        low = high = node.arg.offset
        for term, weight in zip(src, node.arg.weights, strict=True):
            low += weight * (term.low if weight > 0 else term.high)
            high += weight * (term.high if weight > 0 else term.low)
        if low < 0 < high and any(term.op is Ops.MUL for term in src):
            least, most = _polynomial_bounds(node)
            return max(low, least), min(high, most)
        return low, high
    if op is Ops.NEG:
        return -src[0].high, -src[0].low
    if op is Ops.MOD and src[1].low > 0:
        return 0, min(src[1].high - 1, src[0].high if src[0].low >= 0 else src[1].high)
    if op in _MONOTONIC and (op is not Ops.IDIV or src[1].low > 0):
        ends = [(source.low, source.high) for source in src]
        corners = [ON_INTEGERS[op](a, b) for a in ends[0] for b in ends[1]]
        return min(corners), max(corners)
    if op in (Ops.IDIV, Ops.MOD):
        extent = max(abs(end) for source in src for end in (source.low, source.high))
        return -extent, extent
    if op is Ops.CAST and not src[0].dtype.is_float and src[0].dtype.itemsize < 8:
        return int(src[0].dtype.min), int(src[0].dtype.max)
    return INDEX.min, INDEX.max


def _polynomial_bounds(node: UOp) -> tuple[int, int]:
    """Measures each factor from its least value, which shows that `n * m - n` is not negative."""
    weights: dict[tuple[UOp, ...], int] = {}
    for term, weight in zip(node.src, node.arg.weights, strict=True):
        expanded: list[tuple[tuple[UOp, ...], int]] = [((), weight)]
        for factor in factors(term):
            expanded = [x for f, w in expanded for x in (((*f, factor), w), (f, w * factor.low))]
        for monomial, part in expanded:
            weights[monomial] = weights.get(monomial, 0) + part
    base = node.arg.offset + weights.pop((), 0)
    reach = [w * math.prod(f.high - f.low for f in monomial) for monomial, w in weights.items()]
    return base + sum(min(x, 0) for x in reach), base + sum(max(x, 0) for x in reach)


def factors(term: UOp) -> list[UOp]:
    """Of a product of indices in normal form, which nests to the left."""
    found = []
    while term.op is Ops.MUL:
        found.append(term.rhs)
        term = term.lhs
    return [term, *reversed(found)]


def toposort(
    roots: Iterable[UOp], inputs: Callable[[UOp], Iterable[UOp]] = lambda node: node.inputs
) -> list[UOp]:
    """Everything that `roots` reach, each after its inputs."""
    return post_order(roots, inputs)


def post_order(
    roots: Iterable[Vertex | None], inputs: Callable[[Vertex], Iterable[Vertex | None]]
) -> list[Vertex]:
    """`toposort` for any kind of graph. None stands for no vertex."""
    order: list[Vertex] = []
    seen: set[Vertex | None] = {None}
    stack: list[tuple[Any, Iterator[Any]]] = []
    node: Any = None
    remaining: Iterator[Any] = iter(roots)
    while True:
        for child in remaining:
            if child not in seen:
                seen.add(child)
                if children := inputs(child):
                    stack.append((node, remaining))
                    node, remaining = child, iter(children)
                    break
                order.append(child)
        else:
            if not stack:
                return order
            order.append(node)
            node, remaining = stack.pop()


def upper(size: Dim) -> int:
    """The most that a size can be."""
    return size if isinstance(size, int) else size.high


def is_fixed(shape: Iterable[Dim]) -> bool:
    return UOp not in map(type, shape)


def is_empty(shape: Shape) -> bool:
    """Whether it has no elements at any values of its symbolic sizes."""
    return 0 in map(upper, shape)
