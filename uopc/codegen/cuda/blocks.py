"""Lowers what the threads of a thread block do together: reductions, scans and stages."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from uopc.codegen.cuda.tensor_cores import TensorCoreLowering
from uopc.codegen.decompose import scan_op
from uopc.codegen.loops import MIN_PARTIAL_SUM, Body, Carried
from uopc.codegen.lower import State, Write
from uopc.codegen.scope import InMemory, InRegisters, Position, Scope, positions
from uopc.codegen.ssa import Region, SsaKernel, SsaOp, SsaValue
from uopc.dtype import INDEX, VOID
from uopc.ir import symbolic as sym
from uopc.ir.gpu_layout import WARP_BITS, GpuKernel, blocks_before
from uopc.ir.kernel import (
    blocks_of,
    max_volume,
    own_guards,
    own_ranges,
    total_trips,
    trip_count,
    volume,
)
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.params.gpu import GPU
from uopc.target import Target

_REGISTER_BYTES = 4


class AcrossThreads(NamedTuple):
    reduced: State  # Over all the threads.
    prefix: State  # Over the threads up to and including this one.


class CudaLowering(TensorCoreLowering):
    def __init__(self, kernel: GpuKernel, target: Target) -> None:
        super().__init__(kernel)
        self.target, self.placement = target, kernel.placement(target.shared_bytes)
        # By loop, the stages that copy buffers to shared memory. They share one pair of barriers.
        self._copies: dict[UOp | None, list[UOp]] = {}
        for stage in kernel.stage_layouts:
            if stage.arg.shared and len(blocks_of(stage)) == 1:
                self._copies.setdefault(kernel.nest_of(stage).parent, []).append(stage)

    def lower(self, name: str) -> SsaKernel:
        emit, grid = self.emit, total_trips(self.kernel.grid)
        launched, scratch_bytes = (
            sym.minimum(grid, self.target.blocks),
            self.placement.scratch_bytes,
        )
        if scratch_bytes != 0:
            affordable = sym.as_dim(GPU.max_scratch_bytes // sym.maximum(scratch_bytes, 1))
            affordable = sym.minimum(sym.maximum(affordable, 1), GPU.max_grid_with_scratch)
            launched = sym.minimum(launched, affordable)
        number = emit.task()
        if launched == grid:
            self._lower_thread_block(number, emit.top)
        else:  # A grid-stride loop.
            step = self.size(launched)
            left = emit.alu(Ops.SUB, self.size(sym.as_dim(grid + launched - 1)), number)
            with emit.loop(emit.top, emit.const(0), emit.alu(Ops.QUOT, left, step)) as loop:
                number = emit.alu(Ops.ADD, number, emit.alu(Ops.MUL, loop.counter, step))
                self._lower_thread_block(number, loop.body)
        return SsaKernel(name, emit.top, launched, scratch_bytes)

    def _lower_thread_block(self, number: SsaValue, region: Region) -> None:
        emit, sink, grid = self.emit, self.kernel.ast, self.kernel.grid
        counters = {}
        for rng in reversed(grid[1:]):
            counters[rng] = emit.alu(Ops.REM, number, self.size(trip_count(rng)))
            number = emit.alu(Ops.QUOT, number, self.size(trip_count(rng)))
        counters |= dict.fromkeys(grid[:1], number)
        guards = [_for_any_thread(guard, grid) for guard in own_guards(sink)]
        has_work = self.mask(guards, Scope(region, counters=counters), {})
        if has_work.constant:
            self.lower_sink(Scope(region, counters=counters))
        else:  # The SSA has no `if`, so this loop runs once or not at all.
            with emit.loop(region, emit.const(0), emit.cast(has_work, INDEX)) as once:
                self.lower_sink(Scope(once.body, counters=counters))

    def _barrier(self, region: Region) -> None:
        self.emit.append(region, SsaOp.BARRIER, VOID, 1)

    def lower_fold(self, fold: UOp, home: Scope) -> InRegisters:
        loops, outputs = self.loops_of(fold), positions(self.unrolled_in(fold))
        assert fold.ranges.isdisjoint(loops), "on a GPU, accumulators are always in registers"
        if any(rng.arg.fragment for rng in own_ranges(fold)):
            outputs, values = self.reduce_on_tensor_cores(fold, home)
            states = [[value] for value in values]
        else:
            states = self.reduce(fold, loops, home, outputs)
        results = zip(outputs, self._across_threads(fold, states, home), strict=True)
        return {tuple(at.values()): self.finish(fold, result.reduced) for at, result in results}

    def fold_value(self, fold: UOp, scope: Scope, at: Position) -> SsaValue:
        result = self.result(fold, scope)
        assert isinstance(result, dict)
        return result[tuple(at.values())]

    def _across_threads(self, block: UOp, states: list[State], scope: Scope) -> list[AcrossThreads]:
        """Combines over a block's G axes: within a warp by shuffles, then through shared memory."""
        emit, region, merge = self.emit, scope.region, functools.partial(self.merge, block)

        def prefixed(is_later: SsaValue, earlier: State, prefix: State) -> State:
            pairs = zip(merge(earlier, prefix), prefix, strict=True)
            return [emit.alu(Ops.WHERE, is_later, *pair) for pair in pairs]

        bits = self.kernel.bits_of(own_ranges(block))
        results = [AcrossThreads(state, state) for state in states]
        for bit in [bit for bit in bits if bit < WARP_BITS]:
            is_later = emit.alu(Ops.CMPLT, emit.const(0), self.thread_bits([bit]))
            for i, (reduced, prefix) in enumerate(results):
                other = [
                    emit.append(region, SsaOp.WARP_SHUFFLE, x.dtype, 1, (x,), 1 << bit)
                    for x in reduced
                ]
                results[i] = AcrossThreads(merge(reduced, other), prefixed(is_later, other, prefix))
        if not (warp_bits := [bit for bit in bits if bit >= WARP_BITS]):
            return results
        own_warp = self.thread_bits(warp_bits)
        warps = sorted(map(sum, itertools.product(*[(0, 1 << bit) for bit in warp_bits])))
        by_member = zip(*[result.reduced for result in results], strict=True)
        exchanged = [self._exchange(values, own_warp, warps, region) for values in by_member]
        for i, (_, prefix) in enumerate(results):
            parts = [[member[i][warp] for member in exchanged] for warp in warps]
            for warp, part in zip(warps, parts, strict=True):
                prefix = prefixed(emit.alu(Ops.CMPLT, emit.const(warp), own_warp), part, prefix)
            results[i] = AcrossThreads(functools.reduce(merge, parts), prefix)
        return results

    def _exchange(
        self, values: Sequence[SsaValue], own_warp: SsaValue, warps: Sequence[int], region: Region
    ) -> list[dict[int, SsaValue]]:
        """Each value as this thread's counterpart in each of the `warps` has it."""
        emit, threads, dtype = self.emit, self.kernel.threads, values[0].dtype
        first = emit.alu(Ops.SUB, self.thread, own_warp)
        at_once, found = self.kernel.exchange_bytes // (threads * dtype.itemsize), []
        for start in range(0, len(values), at_once):
            batch = values[start : start + at_once]
            pointer = emit.append(region, SsaOp.SHARED, dtype, 1, (), 0)
            self._barrier(region)
            for i, value in enumerate(batch):
                address = emit.address(pointer, emit.add_constant(self.thread, i * threads))
                emit.store(region, address, value)
            self._barrier(region)
            for i in range(len(batch)):
                offsets = {warp: emit.add_constant(first, i * threads + warp) for warp in warps}
                found.append({
                    warp: emit.append(region, SsaOp.LOAD, dtype, 1, (emit.address(pointer, at),))
                    for warp, at in offsets.items()
                })  # fmt: skip
        return found

    def lower_stage(self, stage: UOp, home: Scope) -> InMemory:
        for earlier in blocks_before(stage):  # They may read what this stage overwrites.
            self.result(earlier, home)
        copies = self._copies.get(home.loop, [])
        with self._between_barriers(together := copies if stage in copies else [stage], home):
            for each in together:
                self._fill_stage(each, home)
        result = home.results[stage]
        assert isinstance(result, InMemory)
        return result

    def _memory_of(self, stage: UOp, home: Scope) -> InMemory:
        emit, (shared, scratch, _, each) = self.emit, self.placement
        if stage in shared:
            pointer = emit.append(home.region, SsaOp.SHARED, stage.dtype, 1, (), shared[stage])
        else:
            src = self.size(scratch[stage]), self.size(each)
            pointer = emit.append(home.region, SsaOp.SCRATCH, stage.dtype, 1, src)
        return InMemory(pointer, self.kernel.stage_layouts[stage])

    @contextlib.contextmanager
    def _between_barriers(self, stages: Sequence[UOp], home: Scope) -> Iterator[None]:
        """Surrounds the code that fills `stages`, and then publishes them as results."""
        is_first = all(block.op is not Ops.STAGE for block in home.results)
        if home.loop is not None or home.region.depth or not is_first:
            self._barrier(home.region)  # The previous contents may still have readers.
        yield
        self._barrier(home.region)
        # Readers get a new pointer after the barrier, so that no load is hoisted above it.
        home.results |= {stage: self._memory_of(stage, home) for stage in stages}

    def _fill_stage(self, stage: UOp, home: Scope) -> None:
        emit, scan, guards = self.emit, scan_op(stage), own_guards(stage)
        to = self._memory_of(stage, home).locate(stage.index)
        count = len(self.written_positions(stage))
        initial = [self.identity(stage, scan)] * count if scan else []

        def body(scope: Scope, carried: Carried) -> Carried:
            self.lower_nested(stage, scope)
            writes, accumulators = self.writes(stage, stage.value, scope), list(carried)
            if scan is not None:
                terms = [
                    [emit.alu(Ops.WHERE, self.mask(guards, scope, write.at), write.value, identity)]
                    for write, identity in zip(writes, initial, strict=True)
                ]
                for i, scanned in enumerate(self._across_threads(stage, terms, scope)):
                    value = emit.alu(scan, accumulators[i], *scanned.prefix)
                    writes[i] = writes[i]._replace(value=value)
                    accumulators[i] = emit.alu(scan, accumulators[i], *scanned.reduced)
            self.write_all(to, scope, writes)
            return accumulators

        self.nest(self.loops_of(stage), guards, home, initial, body)

    def nest(
        self, loops: Sequence[UOp], guards: Sequence[UOp], scope: Scope, carried: Carried,
        body: Body, partial_sums: bool = False,
    ) -> Carried:  # fmt: skip
        """Software-pipelines a loop that has a PREFETCH.

        Each iteration stores its copies to shared memory from registers, loads those of the next
        iteration into the registers, and only then computes.
        """
        emit, count, inner = self.emit, len(carried), loops[1:]
        copies = self._copies.get(loops[0], []) if loops and loops[0].arg.prefetch else []
        fits = 0 < sum(map(self._registers_for, copies)) <= GPU.max_prefetch_registers
        # The first copy precedes the loop, and would read an empty buffer if that does not run.
        fits = fits and sym.as_uop(trip_count(loops[0])).low > 0
        if not fits or (partial_sums and max_volume(inner) >= MIN_PARTIAL_SUM):
            return super().nest(loops, guards, scope, carried, body, partial_sums)
        loop = loops[0]

        def prefetch(counter: SsaValue, region: Region) -> Carried:
            last = self.size(sym.maximum(trip_count(loop) - 1, 0))
            ahead = scope.enter(loop, emit.alu(Ops.MIN, counter, last), region, {})
            return [
                word
                for copy, each, every in self._unrolled_copies(copies, ahead)
                for word in self._packed([self.value(copy.value, each, at) for at in every])
            ]

        def iteration(inside: Scope, carried: Carried) -> Carried:
            values = (emit.extract(word, i) for word in carried[count:] for i in range(word.lanes))
            with self._between_barriers(copies, inside):
                for copy, each, every in self._unrolled_copies(copies, inside):
                    writes = [Write(p, next(values), self.store_mask(copy, each, p)) for p in every]
                    self.write_all(self._memory_of(copy, inside).locate(copy.index), each, writes)
            following = prefetch(emit.add_constant(inside.counters[loop], 1), inside.region)
            return self.nest(inner, guards, inside, carried[:count], body, partial_sums) + following

        first = prefetch(self.segments(loop, guards, scope)[0].start, scope.region)
        return super().nest([loop], guards, scope, carried + first, iteration)[:count]

    def _registers_for(self, copy: UOp) -> int:
        nbytes = len(self.written_positions(copy)) * copy.dtype.itemsize
        return volume(self.loops_of(copy)) * -(-nbytes // _REGISTER_BYTES)

    def _packed(self, values: list[SsaValue]) -> list[SsaValue]:
        """Narrow values, several to a register."""
        count = _REGISTER_BYTES // values[0].dtype.itemsize
        if count < 2 or len(values) % count:
            return values
        return [self.emit.build(values[i : i + count]) for i in range(0, len(values), count)]

    def _unrolled_copies(
        self, copies: Sequence[UOp], home: Scope
    ) -> Iterator[tuple[UOp, Scope, list[Position]]]:
        """A scope for each iteration of each copy's loops, and the positions that it writes."""
        for copy in copies:
            every = self.written_positions(copy)
            for iteration in positions(self.loops_of(copy)):
                counters = {rng: self.emit.const(index) for rng, index in iteration.items()}
                yield copy, Scope(home.region, home, None, home.counters | counters), every


def _for_any_thread(guard: UOp, grid: Sequence[UOp]) -> UOp:
    """A guard on the grid alone, which holds if `guard` may hold anywhere in the thread block."""
    weights, offset = sym.terms(guard)
    fixed = {term: weight for term, weight in weights.items() if term.counters <= set(grid)}
    others = sym.weighted_sum((term, weights[term]) for term in weights if term not in fixed)
    return sym.weighted_sum(fixed.items(), offset + sym.least(others))
