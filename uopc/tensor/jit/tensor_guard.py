"""The tensor guard: checks what a trace assumed about its inputs, beyond the cache key.

A model's closure has hundreds of tensors, which its kernels push out of the CPU's caches, so even a
glance at each is slow. Instead their storages end the `MutationEpoch` when they change. While the
epoch lasts, a `ClosureCache` supplies their addresses and they are not checked.
"""

from __future__ import annotations

import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

from uopc.engine.storage import MutationEpoch
from uopc.ir.symbolic import variables_in
from uopc.ir.uop import UOp
from uopc.tensor import layout
from uopc.tensor.autograd.tape import ancestry
from uopc.tensor.jit.cache_key import DENSE, strides_key, tensor_traits
from uopc.tensor.jit.trace import Trace
from uopc.tensor.size_guards import Bindings, GuardCheck
from uopc.tensor.tensor import Tensor


class SizeReadMisfit(Exception):
    """Stops a replay, which has written nothing yet, since a size guard has failed midway."""


class ClosureCache:
    """The closure's tensors and a plan's table of addresses, as they were during one epoch."""

    def __init__(
        self, tensors: list[Tensor], written: list[Tensor], addresses: list[int], epoch: object
    ) -> None:
        self.addresses, self.epoch = array("q", addresses), epoch
        owned = [tensor._storage.buffer for tensor in tensors]
        storages: dict[str, list[Any]] = {
            "all": [tensor._storage for tensor in tensors],
            "memory": [version.arg.memory for version in owned if version is not None],
            "written": [tensor._storage for tensor in written],
        }

        self.storages = storages

        def invalidate(_: object) -> None:
            MutationEpoch.bump()
            storages.clear()

        self.refs = [weakref.ref(tensor, invalidate) for tensor in tensors]


class CachedInputs:
    """Acts as the list of a call's arguments, closure and outputs, without visiting the closure."""

    def __init__(self, arguments: list[Tensor], closure: ClosureCache) -> None:
        self._arguments, self.closure = arguments, closure
        self.storages = closure.storages.copy()  # Keeps their memory until the call ends.
        self._outputs: list[Tensor] = []

    def __getitem__(self, index: int) -> Any:
        if (offset := index - len(self._arguments)) < 0:
            return self._arguments[index]
        refs = self.closure.refs
        return refs[offset]() if offset < len(refs) else self._outputs[offset - len(refs)]

    def append(self, tensor: Tensor) -> None:
        self._outputs.append(tensor)


class TensorGuard:
    def __init__(self, trace: Trace, alias_sensitive: set[int], distinct: int, reason: str) -> None:
        """The `alias_sensitive` inputs are written or differentiated, so must not alias others.

        The trace saw `distinct` different tensors. A `reason` makes every call fall back.
        """
        self._trace, self._alias_sensitive, self._distinct = trace, alias_sensitive, distinct
        self.always_falls_back, self._observable_copies = reason, trace.observable_copies()
        implicit = trace.implicit_inputs
        self.implicit_indices = range(len(trace.inputs) - len(implicit), len(trace.inputs))
        pairs = zip(self.implicit_indices, implicit, strict=True)
        closure = {index for index, source in pairs if source.closed_over is not None}
        self.closure_indices = closure
        # A tensor's strides never change, so those in the closure need no check.
        self._strides = {i: strides for i, strides in trace.strides.items() if i not in closure}
        self._may_cache_closure = len(closure) == len(implicit) > 0
        # A size guard is checked as soon as it can be: before the run, or once a size is read.
        self.sizes_read = reads = list(trace.sizes.from_data)
        answers: list[dict[UOp, int]] = [{} for _ in range(len(reads) + 1)]
        for size, answer in trace.sizes.answers.items():
            needed = [reads.index(var) + 1 for var in variables_in([size]) if var in reads]
            answers[max(needed, default=0)][size] = answer
        self.size_answers = answers
        self._sizes, *self._after_read = [GuardCheck(each) if each else None for each in answers]
        self._closure: ClosureCache | None = None
        self._last_epoch: object = None
        self.stable_epoch: object = None  # Set if the last two calls began in the same epoch.

    @property
    def is_closure_alive(self) -> bool:
        refs = [source.closed_over for source in self._trace.implicit_inputs]
        return all(ref is None or ref() is not None for ref in refs)

    def gather_inputs(self, arguments: list[Tensor], bindings: Bindings) -> list[Tensor] | str:
        """The arguments and implicit inputs of a call, or why the trace does not fit them."""
        trace, epoch, cached = self._trace, MutationEpoch.current, self._cached_inputs(arguments)
        inputs = cast("list[Tensor]", cached or arguments.copy())
        for closed_over, grad_of, traits in () if cached else trace.implicit_inputs:
            tensor = inputs[grad_of]._grad if closed_over is None else closed_over()
            if not isinstance(tensor, Tensor):
                return "a tensor or a gradient that it used is gone"
            tensor._storage.watched = True
            if tensor_traits(tensor) != traits:
                return "a tensor in its closure has another dtype, device or requires_grad"
            inputs.append(tensor)
        for index, was_none in trace.grad_was_none.items():
            if isinstance(inputs[index]._grad, Tensor) == was_none:
                return "a .grad has been set or cleared"
        for index, strides in self._strides.items():
            if strides_key(inputs[index], bindings) != strides:
                return "a tensor has other strides"
        if self._sizes is not None and (reason := self._sizes.failure(bindings)):
            return reason
        for index, first in trace.duplicates.items():
            if inputs[index] is not inputs[first]:
                return "two arguments are no longer the same tensor"
        if not cached and self._alias_sensitive and len(set(map(id, inputs))) < self._distinct:
            return "two of its tensors are now the same one"
        if self._may_cache_closure:  # Only an epoch that outlasts a whole call is worth caching.
            self.stable_epoch = epoch if epoch is self._last_epoch else None
            self._last_epoch = epoch
        return inputs

    def take_size(self, bindings: Bindings, number: int, value: int) -> None:
        """Binds a size that the plan has read. Raises if the trace does not fit it."""
        variable, check = self.sizes_read[number], self._after_read[number]
        if not variable.low <= value <= variable.high:
            raise SizeReadMisfit(f"it reads {value} from a tensor, which is no size")
        bindings.bind_automatic(variable, value)
        if check is not None and (reason := check.failure(bindings)):
            raise SizeReadMisfit(reason)

    def _cached_inputs(self, arguments: list[Tensor]) -> CachedInputs | None:
        """None unless the closure is unchanged, and no argument may alias another input."""
        if self._closure is None:
            return None
        inputs, storages = CachedInputs(arguments, self._closure), set()
        for tensor in arguments:
            if tensor._storage.watched:
                return None
            storages.add(tensor._storage)
        is_current = self._closure.epoch is MutationEpoch.current
        return inputs if is_current and len(storages) == len(arguments) else None

    def forget_closure(self) -> None:
        self._closure = None

    def cache_closure(
        self, inputs: list[Tensor], writes: Iterable[int], copied: Iterable[int], table: list[int]
    ) -> None:
        """Does nothing if the plan ran on copies of some of the closure's tensors."""
        is_stale = self._closure is None or self._closure.epoch is not self.stable_epoch
        if is_stale and set(copied).isdisjoint(self.implicit_indices):
            tensors = [inputs[index] for index in self.implicit_indices]
            written = [inputs[index] for index in writes if index in self.implicit_indices]
            self._closure = ClosureCache(tensors, written, table, self.stable_epoch)

    @property
    def needs_only_sizes(self) -> bool:
        """Whether it passes for any dense inputs of the right sizes that share no memory."""
        is_dense = all(strides is DENSE for strides in self._strides.values())
        return is_dense and not (self._observable_copies or self._trace.duplicates)

    def fallback_reason(self, inputs: Sequence[Tensor], bindings: Bindings) -> str:
        """Why this call must run eagerly, as a new trace would be no better, or ""."""
        if self.always_falls_back or not (self._alias_sensitive or self._observable_copies):
            return self.always_falls_back
        for test, view in self._observable_copies:
            if layout.holds_now(test, view, bindings.numbers()):
                return "at these sizes a reshape or contiguous() is a view, and it is written to"
        trace = self._trace
        unchecked = () if isinstance(inputs, CachedInputs) else trace.placeholders
        storages = [inputs[index]._storage for index in unchecked]
        if len(set(storages)) < len(storages):
            aliases = Counter(storages)
            if any(aliases[inputs[index]._storage] > 1 for index in self._alias_sensitive):
                return "it changes one of two tensors that share their elements"
        into_earlier_work = "it differentiates through an argument, into the work that made it"
        for index in trace.grads_found:
            if not inputs[index]._is_leaf and inputs[index].requires_grad:
                return into_earlier_work
        if not trace.targets:
            return ""
        nodes = [inputs[index]._grad_owner._node for index in trace.tape_leaves]
        earlier = ancestry(p for node in nodes if node and node.rule for p in node.parents)
        targets = {inputs[index]._grad_owner._node for index in trace.targets}
        return "" if targets.isdisjoint(earlier) else into_earlier_work
