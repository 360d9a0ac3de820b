"""Runs the graph "step" over KV caches.

The number of cached tokens is a Variable, and so is the number of new ones in a prefill. So two
plans serve a whole generation: one for each chunk of a prompt, and one for each token after it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from uopc.decode.kv_cache import cache_length, prompt_length
from uopc.dtype import dtypes
from uopc.graph import Executor
from uopc.ir.uop import Dim
from uopc.tensor import Tensor, no_grad
from uopc.tensor.jit import unguarded_jit

_CHUNK = 256  # The most tokens of a prompt that go through in one call.
_MAX_IDLE = 2  # The states that a pool keeps between generations.


class DecodeState:
    """Every layer's KV cache for one batch. Shorter prompts are padded on the left."""

    def __init__(self, executor: Executor, batch: int, capacity: int) -> None:
        self.batch, self.capacity, self.length = batch, capacity, 0
        self._executor, self._chunk = executor, min(_CHUNK, capacity)
        self._start = cache_length("start", capacity)
        self._count = prompt_length("count", 1, self._chunk)
        self._padding = Tensor.zeros(batch, dtype=dtypes.int32).contiguous().realize()
        self._buffers = {}
        for name, declared in executor.program.graphs["step"].inputs.items():
            if declared.shape is not None and "Filled" in declared.shape:
                _, heads, _, depth = cast(Sequence[int], declared.shape)
                zeros = np.zeros((batch, heads, capacity, depth), np.float32)
                self._buffers[name] = Tensor(zeros, requires_grad=False)
        self._step = unguarded_jit(self._trace)

    def _trace(self, ids: Tensor, start: Dim, count: Dim) -> tuple[Tensor, Tensor]:
        filled = (None, None, (0, start + count), None)
        inputs = {name: buffer.shrink(filled) for name, buffer in self._buffers.items()}
        slots = Tensor.arange(start, start + count, dtype=dtypes.int32)
        inputs |= {"ids": ids[:, :count], "slots": slots, "padding": self._padding}
        logits = self._executor.run("step", inputs).output()
        return logits, logits.argmax(-1, keepdim=True).cast(dtypes.int32)

    def _advance(self, ids: Tensor, count: int, traced_count: Dim) -> tuple[Tensor, Tensor]:
        if self.length + count > self.capacity:
            raise ValueError(f"the KV cache is full: its capacity is {self.capacity} tokens")
        with no_grad():
            results = self._step(ids, self._start.bind(self.length), traced_count)
        self.length += count
        return results

    def prefill(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Starts from empty caches. Returns each row's next logits, and their argmax (batch, 1)."""
        longest, self.length = max(map(len, prompts)), 0
        ids = np.zeros((self.batch, longest + self._chunk), np.int32)
        for row, prompt in zip(ids, prompts, strict=True):
            row[longest - len(prompt) : longest] = prompt
        self._padding.assign(Tensor([longest - len(prompt) for prompt in prompts]))
        for start in range(0, longest, self._chunk):
            count, chunk = min(self._chunk, longest - start), ids[:, start : start + self._chunk]
            results = self._advance(Tensor(chunk), count, self._count.bind(count))
        return results

    def decode(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Appends one token to each row. Returns the same as `prefill`."""
        return self._advance(tokens, 1, 1)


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
