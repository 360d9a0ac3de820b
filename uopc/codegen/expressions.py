"""The first layer of lowering: a kernel's scalar expressions, inside loops that are open."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from uopc.codegen.scope import Position, Scope
from uopc.codegen.ssa import Emitter, SsaOp, SsaValue
from uopc.dtype import INDEX, DType, dtypes
from uopc.ir import symbolic as sym
from uopc.ir.kernel import Kernel, is_unrolled
from uopc.ir.ops import Ops
from uopc.ir.uop import Dim, UOp, toposort

_LEAVES = frozenset({Ops.LOAD, Ops.FOLD, Ops.RANGE})


class ExpressionLowering(ABC):
    def __init__(self, kernel: Kernel, emit: Emitter) -> None:
        self.kernel, self.emit = kernel, emit
        self._unrolled: dict[UOp, tuple[UOp, ...]] = {}
        self._top = Scope(emit.top)

    @abstractmethod
    def load(self, node: UOp, scope: Scope, at: Position) -> SsaValue: ...

    @abstractmethod
    def fold_value(self, fold: UOp, scope: Scope, at: Position) -> SsaValue: ...

    def unrolled_in(self, node: UOp) -> tuple[UOp, ...]:
        """The unrolled axes that `node` depends on, in the kernel's order."""
        if (found := self._unrolled.get(node)) is None:
            ranges = filter(is_unrolled, node.counters)
            found = self._unrolled[node] = tuple(sorted(ranges, key=self.kernel.ranks.__getitem__))
        return found

    def value(self, root: UOp, scope: Scope, at: Position) -> SsaValue:
        """Evaluates `root`. Positions that agree on the axes that a node reads share its value."""
        values, unrolled_in, position_in = scope.values, self.unrolled_in, at.__getitem__
        done: dict[UOp, SsaValue] = {}
        stack = [root]
        while stack:
            node = stack[-1]
            key = (node, *map(position_in, unrolled_in(node)))
            if (value := values.get(key)) is None:
                operands = () if node.op in _LEAVES else node.src
                if missing := [source for source in operands if source not in done]:
                    stack += missing[::-1]
                    continue
                value = values[key] = self._compute(node, [done[s] for s in operands], scope, at)
            done[stack.pop()] = value
        return done[root]

    def substituted(self, roots: Sequence[UOp], members: Sequence[SsaValue]) -> list[SsaValue]:
        """Evaluates a combiner's expressions, with these values for its placeholders."""
        done: dict[UOp, SsaValue] = {}
        for node in toposort(roots):
            if node.op is Ops.MEMBER:
                done[node] = members[node.arg.position]
            else:
                done[node] = self._compute(node, [done[s] for s in node.src], self._top, {})
        return [done[root] for root in roots]

    def size(self, size: Dim) -> SsaValue:
        return self.value(sym.as_uop(size), self._top, {})

    def _compute(self, node: UOp, src: list[SsaValue], scope: Scope, at: Position) -> SsaValue:
        op, emit = node.op, self.emit
        dtype = emit.index_type if node.dtype is INDEX else node.dtype
        if op is Ops.CONST:
            return emit.const(node.arg, dtype)
        if op is Ops.VAR:
            return emit.pure(SsaOp.SCALAR, dtype, 1, (), node.arg.slot)
        if op is Ops.RANGE:
            return self.counter(node, scope, at)
        if op in (Ops.LOAD, Ops.FOLD):
            read = self.load if op is Ops.LOAD else self.fold_value
            return read(node, scope, {rng: at[rng] for rng in self.unrolled_in(node)})
        if op is Ops.AFFINE:
            return emit.weighted_sum(zip(src, node.arg.weights, strict=True), node.arg.offset)
        if op is Ops.CMPLT and node.rhs is sym.ZERO and scope.proves(node.lhs):
            return emit.true
        return self.elementwise(node, src, dtype)

    def counter(self, rng: UOp, scope: Scope, at: Position) -> SsaValue:
        return self.emit.const(at[rng]) if rng in at else scope.counters[rng]

    def elementwise(self, node: UOp, src: list[SsaValue], dtype: DType) -> SsaValue:
        if node.op is Ops.CAST:
            return self.emit.cast(src[0], dtype)
        if node.op is Ops.IF_NEEDED:
            return src[1]
        if node.op in (Ops.IDIV, Ops.MOD):
            return self.divide(node, *src)
        return self.emit.alu(node.op, *src, dtype=dtype, arg=node.arg)

    def divide(self, node: UOp, x: SsaValue, y: SsaValue) -> SsaValue:
        """Floored IDIV or MOD. `decompose` leaves those of sizes, and of indices by one >= 0."""
        emit = self.emit
        one = emit.const(1, x.dtype)
        if node.rhs.low <= 0 and not node.ranges:  # Unlike an index, a size may be divided by 0.
            sign = emit.alu(Ops.MAX, emit.alu(Ops.MIN, y, one), emit.const(-1, x.dtype))
            x, y = (emit.alu(Ops.MUL, operand, sign) for operand in (x, y))
            result = self._floored(node.op, x, emit.alu(Ops.MAX, y, one), may_be_negative=True)
            return result if node.op is Ops.IDIV else emit.alu(Ops.MUL, result, sign)
        divisor = y if node.rhs.low > 0 else emit.alu(Ops.MAX, y, one)
        return self._floored(node.op, x, divisor, node.lhs.low < 0)

    def _floored(self, op: Ops, x: SsaValue, divisor: SsaValue, may_be_negative: bool) -> SsaValue:
        emit, zero = self.emit, self.emit.const(0, x.dtype)
        quotient = emit.alu(Ops.QUOT, x, divisor)
        if may_be_negative:
            remainder = emit.alu(Ops.SUB, x, emit.alu(Ops.MUL, quotient, divisor))
            rounded_up = emit.cast(emit.alu(Ops.CMPLT, remainder, zero), x.dtype)
            quotient = emit.alu(Ops.SUB, quotient, rounded_up)
        if op is Ops.IDIV:
            return quotient
        return emit.alu(Ops.SUB, x, emit.alu(Ops.MUL, quotient, divisor))


def indices_fit_int32(kernel: Kernel) -> bool:
    indices = (node for node in kernel.nodes if node.dtype is INDEX)
    return all(dtypes.int32.min <= node.low and node.high <= dtypes.int32.max for node in indices)
