"""Runs the graph "step" over KV caches.

The number of cached tokens is a Variable, and so is the number of new ones in a prefill. So two
plans serve a whole generation: one for each chunk of a prompt, and one for each token after it.
The second also picks its token, and repeats itself, so that one native call makes several.
"""

import contextlib
import functools
import math
import mmap
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from uopc.decode.kv_cache import cache_length, prompt_length
from uopc.decode.sampling import Sampler, SamplerInputs, likeliest
from uopc.dtype import dtypes
from uopc.engine.storage import nbytes_of
from uopc.graph import Executor
from uopc.ir.uop import Dim, UOp, upper
from uopc.runtime.cpu.memory import MappedMemory
from uopc.tensor import Tensor, no_grad
from uopc.tensor.autograd.tape import mode
from uopc.tensor.jit.stored import stored_jit

_CHUNK = 256  # The most tokens of a prompt that go through in one call.
_MAX_IDLE = 2  # The states that a pool keeps between generations.
# One call makes tokens until it has read about this much, so that streamed text comes evenly.
_BYTES_PER_CALL, _MAX_STEPS = 1 << 30, 16


class _Rows(NamedTuple):
    """What the steps of one generation pass on."""

    tokens: Tensor  # The latest, as (batch, 1).
    is_running: Tensor  # Whether the row had no end before those.
    goes_on: Tensor  # Whether a row has had none at all.
    is_end: Tensor  # For each token of the vocabulary.
    history: Tensor  # The tokens of this call, as (step, batch, 1), and then -1.

    def ends(self, tokens: Tensor) -> Tensor:
        """Unchecked, since no cache could be written in place until a check had passed."""
        return self.is_end.unsqueeze(1)._gather(tokens, 0)


def _untouched_zeros(shape: tuple[int, ...]) -> Tensor:
    """The system supplies its pages as they are written, so a short text takes few."""
    nbytes = math.prod(shape) * dtypes.float32.itemsize
    memory = MappedMemory(mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE), 0, nbytes)
    tensor = Tensor._from_mapped(memory, None, shape, dtypes.float32)
    tensor.requires_grad = False
    return tensor


class DecodeState:
    """Every layer's KV cache for one batch. Shorter prompts are padded on the left."""

    def __init__(self, executor: Executor, batch: int, capacity: int) -> None:
        self.batch, self.capacity, self.length = batch, capacity, 0
        self._executor, self._chunk = executor, min(_CHUNK, capacity)
        self._start, self._first, self._last = (
            cache_length(name, capacity) for name in ("start", "first", "last")
        )
        weights = {x._storage: nbytes_of(x.uop) for x in executor.all_params()}
        self._most_steps = min(-(-_BYTES_PER_CALL // max(sum(weights.values()), 1)), _MAX_STEPS)
        self._count = prompt_length("count", 1, self._chunk)
        self._padding = Tensor(np.zeros(batch, np.int32))
        self._buffers = {}
        for name, declared in executor.program.graphs["step"].inputs.items():
            if declared.shape is not None and "Filled" in declared.shape:
                _, heads, _, depth = cast(Sequence[int], declared.shape)
                self._buffers[name] = _untouched_zeros((batch, heads, capacity, depth))
        state = executor.named_params() | self._buffers | {"padding": self._padding}
        self._run_chunk, self._run_steps = (
            stored_jit(function, functools.partial(self._identity, function.__name__), state)
            for function in (self._trace_chunk, self._trace_step)
        )

    def _identity(self, function: str) -> object:
        graph = self._executor._graphs["step"]
        if graph.callees or not all(op.is_built_in for _, op in graph.steps):
            return None  # The user's own ops may do something else in another process.
        return function, graph.digest(), self._executor.config, self._most_steps, self.capacity

    def _logits(self, ids: Tensor, start: Dim, count: Dim) -> Tensor:
        filled = (None, None, (0, start + count), None)
        inputs = {name: buffer.shrink(filled) for name, buffer in self._buffers.items()}
        slots = Tensor.arange(start, start + count, dtype=dtypes.int32)
        inputs |= {"ids": ids[:, :count], "slots": slots, "padding": self._padding}
        return self._executor.run("step", inputs).output()

    def _trace_chunk(self, ids: Tensor, start: Dim, count: Dim) -> tuple[Tensor, Tensor]:
        return (logits := self._logits(ids, start, count)), likeliest(logits)

    def _trace_step(
        self, rows: _Rows, sampling: SamplerInputs, position: UOp, first: UOp, last: UOp
    ) -> None:
        """Appends one token to each row. All that the next step needs is written in place."""
        tokens = sampling.pick(self._logits(rows.tokens, position, 1), step := position - first)
        ahead = Tensor.arange(self._most_steps, dtype=dtypes.int32).reshape(-1, 1, 1) - step
        rows.is_running.assign(rows.is_running & ~rows.ends(rows.tokens))
        rows.tokens.assign(tokens)
        rows.history.assign((ahead < 0).where(rows.history, ahead.eq(0).where(tokens, -1)))
        rows.goes_on.assign((rows.is_running & ~rows.ends(tokens)).any())
        if mode.trace is not None:
            mode.trace.allow_repeats(position, first, last, rows.goes_on)

    def _require_room(self, count: int) -> None:
        if self.length + count > self.capacity:
            raise ValueError(f"the KV cache is full: its capacity is {self.capacity} tokens")

    def _prefill(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Starts from empty caches. Returns each row's next logits, and their argmax (batch, 1)."""
        longest, self.length = max(map(len, prompts)), 0
        ids = np.zeros((self.batch, longest + self._chunk), np.int32)
        for row, prompt in zip(ids, prompts, strict=True):
            row[longest - len(prompt) : longest] = prompt
        self._padding.assign(Tensor([longest - len(prompt) for prompt in prompts]))
        for start in range(0, longest, self._chunk):
            count, chunk = min(self._chunk, longest - start), ids[:, start : start + self._chunk]
            self._require_room(count)
            with no_grad():
                logits, greedy = self._run_chunk(
                    Tensor(chunk), self._start.bind(start), self._count.bind(count)
                )
            self.length += count
        return logits, greedy

    def generate(
        self, prompts: Sequence[Sequence[int]], count: int, sampler: Sampler,
        ends: Collection[int],
    ) -> Iterator[list[int]]:  # fmt: skip
        """Yields a token for each row, up to `count` times. Stop once every row has had an end."""
        logits, greedy = self._prefill(prompts)
        tokens = (greedy if sampler.is_greedy else sampler(logits)).numpy()
        yield tokens[:, 0].tolist()
        rows = _Rows(
            Tensor(tokens), Tensor(np.ones(tokens.shape, bool)), Tensor(np.array(True)),
            Tensor(np.isin(np.arange(upper(logits.shape[1])), [*ends])),
            Tensor(np.zeros((self._most_steps, *tokens.shape), np.int32)),
        )  # fmt: skip
        end = self.length + count - 1
        while self.length < end:
            self._require_room(1)
            last = min(self.length + self._most_steps, end, self.capacity) - 1
            span = (
                self._start.bind(self.length),
                self._first.bind(self.length),
                self._last.bind(last),
            )
            with no_grad():
                self._run_steps(rows, sampler.inputs(self._most_steps), *span)
            steps = [step for step in rows.history.numpy()[..., 0].tolist() if step[0] >= 0]
            self.length += len(steps)
            sampler.advance(len(steps))
            yield from steps


class DecodeStatePool:
    """Reuses caches and their plans across generations. Each serves one generation at a time."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._idle: list[DecodeState] = []

    @contextlib.contextmanager
    def borrow(self, batch: int, capacity: int) -> Iterator[DecodeState]:
        state = self._take(batch, capacity) or DecodeState(self._executor, batch, capacity)
        try:
            yield state
        finally:
            self._idle.append(state)
            del self._idle[:-_MAX_IDLE]

    def _take(self, batch: int, capacity: int) -> DecodeState | None:
        for state in self._idle[::-1]:
            if state.batch == batch and state.capacity >= capacity:
                with contextlib.suppress(ValueError):  # Another thread took it.
                    self._idle.remove(state)
                    return state
        return None
