"""Lowers the sums whose terms are dot instructions.

An intrinsic takes just one register, unlike an operator, so vectors are cut up and joined again.

A matrix instruction multiplies two rows by two columns. So a register tile's rows go in pairs, and
while the sum runs, a pair's two accumulators hold 2x2 blocks: the first those of the left half of
the columns, and the second the others. They are sorted back into rows after the loops.
"""

from __future__ import annotations

from collections.abc import Sequence

from uopc.codegen.cpu.access import CpuAccess
from uopc.codegen.lower import State, own_unrolled
from uopc.codegen.scope import Position, Scope
from uopc.codegen.ssa import SsaOp, SsaValue
from uopc.dtype import by_name
from uopc.ir.combiner import reduces_tuples
from uopc.ir.dot_instructions import DotInstruction
from uopc.ir.kernel import own_guards, size_of
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp

_BLOCK = 4  # The lanes of a matrix instruction's result.


def _instruction_of(fold: UOp) -> DotInstruction | None:
    return fold.value.arg if not reduces_tuples(fold) and fold.value.op is Ops.DOT else None


class DotLowering(CpuAccess):
    def accumulate(
        self, fold: UOp, state: State, mask: SsaValue, scope: Scope, at: Position
    ) -> State:
        if (instruction := _instruction_of(fold)) is None:
            return super().accumulate(fold, state, mask, scope, at)
        (total,), words = state, [self.value(word, scope, at) for word in fold.value.src]
        dot = self._diagonals if instruction.is_matrix else self._dot
        return [self.emit.alu(Ops.WHERE, mask, dot(instruction, total, words), total)]

    def _part(self, vector: SsaValue, first: int, count: int) -> SsaValue:
        """Past the vector's end, its last lane repeats."""
        if vector.lanes == 1:
            return self.emit.broadcast(vector, count)
        lanes = [min(lane, vector.lanes - 1) for lane in range(first, first + count)]
        return vector if vector.lanes == count else self.emit.shuffle(vector, lanes)

    def _call(
        self, instruction: DotInstruction, total: SsaValue, words: Sequence[SsaValue]
    ) -> SsaValue:
        arg = dict(instruction.intrinsics)[total.lanes], by_name(instruction.lhs)
        operands = (total, *words) if instruction.accumulates else tuple(words)
        result = self.emit.pure(SsaOp.DOT, total.dtype, total.lanes, operands, arg)
        return result if instruction.accumulates else self.emit.alu(Ops.ADD, total, result)

    def _dot(self, instruction: DotInstruction, total: SsaValue, words: list[SsaValue]) -> SsaValue:
        widths, parts = dict(instruction.intrinsics), []
        width = min((n for n in widths if n >= total.lanes), default=max(widths))
        for first in range(0, total.lanes, width):
            old, *operands = (self._part(x, first, width) for x in (total, *words))
            parts.append(self._call(instruction, old, operands))
        return self.emit.concatenate(parts, total.lanes)

    def _diagonals(
        self, instruction: DotInstruction, total: SsaValue, words: list[SsaValue]
    ) -> SsaValue:
        """For a row without a partner: half of each block goes unused."""
        emit, parts = self.emit, []
        zeros = emit.broadcast(emit.const(0, total.dtype), _BLOCK)
        for first in range(0, total.lanes, 2):
            block = self._call(instruction, zeros, [self._part(x, first, 2) for x in words])
            parts.append(emit.shuffle(block, (0, 3)))
        return emit.alu(Ops.ADD, total, emit.concatenate(parts, total.lanes))

    def _vector_side(self, fold: UOp) -> int | None:
        """If rows can be paired, which operand has the lanes."""
        instruction, lane = _instruction_of(fold), self.kernel.vector_axis_of(fold)
        if not (instruction and instruction.is_matrix) or lane not in fold.ranges:
            return None
        assert lane is not None
        sides = [side for side, word in enumerate(fold.value.src) if lane in word.counters]
        is_masked = any(not guard.counters.isdisjoint(fold.ranges) for guard in own_guards(fold))
        is_plain = not is_masked and not any(rng.arg.lanes for rng in own_unrolled(fold))
        return sides[0] if len(sides) == 1 and is_plain and size_of(lane) % _BLOCK == 0 else None

    def _pairs(self, fold: UOp, side: int, rows: Sequence[Position]) -> list[tuple[int, int]]:
        """Of the numbers of rows that read the same vector."""
        read, pairs, waiting = fold.value.src[side].counters, [], dict[object, int]()
        for number, at in enumerate(rows):
            vector = tuple([index for rng, index in at.items() if rng in read])
            if vector in waiting:
                pairs.append((waiting.pop(vector), number))
            else:
                waiting[vector] = number
        return pairs

    def accumulate_all(
        self, fold: UOp, states: Sequence[State], scope: Scope, places: Sequence[Position]
    ) -> list[State]:
        if (side := self._vector_side(fold)) is None:
            return super().accumulate_all(fold, states, scope, places)
        emit, updated = self.emit, dict[int, State]()
        if (mask := self.mask(own_guards(fold), scope, places[0])).constant is False:
            return list(states)
        vector_word, row_word = fold.value.src[side], fold.value.src[1 - side]
        for pair in self._pairs(fold, side, places):
            rows = emit.build([self.value(row_word, scope, places[n]) for n in pair])
            vector = self.value(vector_word, scope, places[pair[0]])
            for half, number in enumerate(pair):
                (total,), blocks = states[number], []
                for first in range(0, total.lanes, _BLOCK):
                    columns = self._part(vector, (half * total.lanes + first) // 2, 2)
                    words = [rows, columns] if side else [columns, rows]
                    blocks.append(
                        self._call(fold.value.arg, self._part(total, first, _BLOCK), words)
                    )
                updated[number] = [
                    emit.alu(Ops.WHERE, mask, emit.concatenate(blocks, total.lanes), total)
                ]
        return [
            updated.get(n) or self.accumulate(fold, states[n], mask, scope, at)
            for n, at in enumerate(places)
        ]

    def reduce(
        self, fold: UOp, loops: Sequence[UOp], scope: Scope, outputs: Sequence[Position]
    ) -> list[State]:
        states = super().reduce(fold, loops, scope, outputs)
        if (side := self._vector_side(fold)) is None:
            return states
        row_step, column_step = (2, 1) if side else (1, 2)  # Within a block.
        for pair in self._pairs(fold, side, outputs):
            (left,), (right,) = (states[number] for number in pair)
            lanes = [n // 2 * _BLOCK + n % 2 * column_step for n in range(left.lanes)]
            for row, number in enumerate(pair):
                states[number] = [
                    self.emit.shuffle(left, [n + row * row_step for n in lanes], right)
                ]
        return states
