"""Serves a session's runs from saved calls, so that nothing is traced which the cache has.

Which plan a run gets depends on the runs before it (`engine/dynamic.py`), and must not depend on
the cache. So a call is stored under the *history* that led to its trace: of each run that traced,
all that the policy looks at. A session that meets the same history finds the same call. Once it
has to trace after all, it first repeats the runs of its history, so that `jit` has seen them too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from uopc import settings
from uopc.engine import plan_store
from uopc.engine.dynamic import hint_for, own_plans
from uopc.engine.saved_call import Misfit, SavedCall
from uopc.onnx.interface import Interface
from uopc.target import Target

Array = np.ndarray[Any, Any]


class SavedRuns:
    """The calls of one model under one choice of settings."""

    def __init__(self, identity: str, interface: Interface, varying: Collection[str]) -> None:
        self._target, self._inputs, self._varying = Target.cpu(), interface.inputs, varying
        self._history = plan_store.key_for(self._target, identity, settings.current().dynamic)
        self._first_sizes: list[int] = []
        self.calls: list[SavedCall] = []
        self.unseen: list[Mapping[str, Array]] = []  # The runs of the history that `jit` lacks.
        self.is_complete = True  # Whether each trace so far is among the `calls`.

    def run(self, feeds: Mapping[str, Array]) -> list[Array] | None:
        """None if no call fits."""
        for call in self.calls:
            if (results := _run(call, [*feeds.values()])) is not None:
                return results
        return None

    def run_from_the_cache(self, feeds: Mapping[str, Array]) -> list[Array] | None:
        """For feeds that none of the `calls` fits."""
        key = self._next_history(feeds)
        if (call := SavedCall.load(key, self._target)) is None:
            return None
        arrays = [*feeds.values()]
        if call.bind([x.shape for x in arrays] + [()] * len(call.spec.state)) is None:
            return None
        try:
            results = _run(call, arrays)
        except IndexError:  # A trace would have been kept all the same.
            self._add(call, key, feeds, is_unseen=True)
            raise
        if results is not None:
            self._add(call, key, feeds, is_unseen=True)
        return results

    def save(self, call: SavedCall | None, feeds: Mapping[str, Array]) -> None:
        """Takes what became of a new trace."""
        self.is_complete &= call is not None
        if call is not None and self.is_complete:
            call.store(key := self._next_history(feeds))
            self._add(call, key, feeds, is_unseen=False)

    def _add(self, call: SavedCall, key: str, feeds: Mapping[str, Array], is_unseen: bool) -> None:
        if not self.calls:
            self._first_sizes = _sizes_of(feeds)
        self._history, self.calls = key, [*self.calls, call]
        if is_unseen:
            self.unseen.append({name: array.copy() for name, array in feeds.items()})

    def _next_history(self, feeds: Mapping[str, Array]) -> str:
        sizes, ranks = _sizes_of(feeds), [array.ndim for array in feeds.values()]
        names = [
            info.sizes[axis] if axis < len(info.sizes) else None
            for info, rank in zip(self._inputs, ranks, strict=True)
            for axis in range(rank)
        ]
        first = self._first_sizes if len(self._first_sizes) == len(sizes) else sizes
        may_vary = settings.current().dynamic and own_plans() == 1
        noted = [
            ("about", hint_for(size), name in self._varying, size == old)
            if may_vary and size > 1 and (size != old or name in self._varying)
            else size
            for size, old, name in zip(sizes, first, names, strict=True)
        ]
        equal_to = [*map(sizes.index, sizes)]
        return plan_store.key_for(
            self._target, self._history, ranks, noted, equal_to, self._varying
        )


def _sizes_of(feeds: Mapping[str, Array]) -> list[int]:
    return [size for array in feeds.values() for size in array.shape]


def _run(call: SavedCall, arrays: Sequence[Array]) -> list[Array] | None:
    try:
        if call.spec.state:  # It draws random numbers.
            return _run_with_the_generator(call, arrays)
        if (values := call.bind([array.shape for array in arrays])) is None:
            return None
        dense = [*map(_as_kernels_read_it, arrays)]
        results = call.run([array.ctypes.data for array in dense], values)
    except Misfit:
        return None
    return [
        np.ndarray(shape, array.dtype, np.asarray(memory)).copy()
        for memory, array, shape in results
    ]


def _as_kernels_read_it(array: Array) -> Array:
    if array.dtype == bool:
        array = np.asarray(array.view(np.uint8) != 0)
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])


def _run_with_the_generator(call: SavedCall, arrays: Sequence[Array]) -> list[Array] | None:
    from uopc.tensor import Tensor
    from uopc.tensor.jit.stored import run_on_tensors

    results = run_on_tensors(call, [Tensor(array, "CPU") for array in arrays], {}, {})
    return None if results is None else [tensor.numpy() for tensor in results]
