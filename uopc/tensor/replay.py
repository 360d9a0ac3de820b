"""What a trace becomes: a plan, with where its inputs come from and where its outputs go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from uopc.engine.plan import Plan, plan_for
from uopc.engine.realize import bits_of, check_error, compute, memory_of, realize
from uopc.engine.state import Memory, allocate, buffer
from uopc.engine.structure import Structure
from uopc.ir.rewrite import substitute
from uopc.ir.uop import UOp
from uopc.tensor import layout
from uopc.tensor.autograd import Node, ancestry, live_leaves
from uopc.tensor.tensor import Tensor
from uopc.tensor.trace import Recording, Trace, Variables, signature
from uopc.tensor.trees import map_leaves

NOT_REPLAYABLE: Any = object()  # The function has to run as it is written, this time.


class Output:
    """Marks the place of a tensor in a result: an input as it is, or an output of the plan."""

    __slots__ = ("is_input", "number", "record")

    def __init__(self, number: int, is_input: bool, record: Recording | None = None) -> None:
        self.number, self.is_input, self.record = number, is_input, record


class _Bound(NamedTuple):
    address: int
    memory: Memory  # Kept alive for the run.


class Replayable:
    def __init__(self, trace: Trace, result: Any) -> None:
        self._sources, self._grad_was_none = trace.sources, trace.grad_was_none
        self.left_tensors_behind = False
        self._values: list[UOp] = []
        places: dict[int, Output] = {}
        seen: list[Tensor] = []  # So that no id is used twice.

        def output(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            tensor = tensor._local()
            if (number := trace.number_of(tensor)) is not None:
                return Output(number, True)
            if id(tensor) not in places:
                value, node = tensor._read()
                places[id(tensor)] = Output(len(self._values), False, self._record(trace, value, node))
                self._values.append(value)
                seen.append(tensor)
            return places[id(tensor)]

        self._result = map_leaves(output, result)
        self._grads: dict[int, Output | None] = {}
        trains = any(trace.stand_ins[n].requires_grad for n in trace.grads_written)
        for number in trace.grads_written:
            stand_in = trace.stand_ins[number]
            grad = stand_in._grad if isinstance(stand_in._grad, Tensor) else None
            # In a training step, a gradient for the data would be computed for nobody.
            if grad is None or stand_in.requires_grad or not trains:
                self._grads[number] = None if grad is None else output(grad)
        # A gradient for a result of earlier work has to flow on, which no plan can do.
        self._must_run = any(
            grad is not None and trace.originals[number].requires_grad and not trace.originals[number]._is_leaf
            for number, grad in self._grads.items()
        )
        self._held = [n for n, source in enumerate(trace.sources) if source.placeholder is not None]
        self._differentiable = any(out.record and out.record.tracked for out in places.values())
        self._fresh = len(self._values)
        self._written = [n for n in self._held if trace.stand_ins[n]._storage.is_pending]
        self._values += [trace.stand_ins[number]._storage.value for number in self._written]
        self._plan: Plan | None = None
        self._changes = [*self._written, *self._grads]

    def _record(self, trace: Trace, value: UOp, node: Node | None) -> Recording | None:
        if node is None or any(earlier.freed for earlier in ancestry([node])):
            return None
        held = [n for n, source in enumerate(trace.sources) if source.placeholder is not None]
        placeholders = [p for source in trace.sources if (p := source.placeholder) is not None]
        return Recording(placeholders, [trace.leaves[number] for number in held], value, node)

    def _compile(self) -> Plan:
        replaced = [None] * self._fresh + [self._sources[n].placeholder for n in self._written]
        structure = Structure(self._values, replaced)
        numbers = {source.placeholder: number for number, source in enumerate(self._sources)}
        # Each buffer is an input's number, or a constant that the trace made.
        self._buffers = [numbers.get(node, node) for node in structure.buffers]
        self._scalars, self._checks = structure.scalars, structure.checks
        self._plan = plan_for(structure)
        return self._plan

    @property
    def is_alive(self) -> bool:
        return all(source.captured is None or source.captured() is not None for source in self._sources)

    def gather(self, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """The inputs of a call, or None if they are not what the trace assumed."""
        inputs: list[Tensor] = []
        for argument, captured, grad_of, _, shape, expected in self._sources:
            if argument is not None:
                inputs.append(arguments[argument])
                continue
            tensor = captured() if captured is not None else inputs[grad_of or 0]._grad
            if not isinstance(tensor, Tensor) or tensor.shape != shape or signature(tensor) != expected:
                return None
            inputs.append(tensor)
        for number, was_none in self._grad_was_none.items():
            if isinstance(inputs[number]._grad, Tensor) == was_none:
                return None
        return inputs

    def _aliases_a_change(self, inputs: Sequence[Tensor]) -> bool:
        """Whether an input that the call changes is, or shares memory with, another."""
        storages = [inputs[number]._storage for number in self._held]
        if len(set(storages)) == len(storages):
            return False
        return any(storages.count(inputs[number]._storage) > 1 for number in self._changes)

    def run(self, inputs: Sequence[Tensor], variables: Variables) -> Any:
        if self._must_run or (self._changes and self._aliases_a_change(inputs)):
            return NOT_REPLAYABLE
        plan = self._plan or self._compile()
        realize([tensor._storage for tensor in inputs])
        tracked = self._reads_for_gradients(inputs)
        targets = {}
        for number in self._written:
            tensor = inputs[number]
            # A view is written through a copy, which is put back afterwards.
            targets[number] = tensor if tensor._view is None else tensor._wrap(tensor._read()[0]).realize()
            targets[number]._storage.make_writable()
        bound = [
            _locate(targets.get(source, inputs[source]))  # type: ignore[arg-type]
            if type(source) is int
            else _Bound((memory := memory_of(source)).address, memory)  # type: ignore[arg-type]
            for source in self._buffers
        ]
        fresh = [allocate(value) for value in self._values[: self._fresh]]
        arena = Memory(plan.arena_bytes)
        table = [each.address for each in bound]
        table += [bits_of(variables.bound.get(scalar, scalar)) for scalar in self._scalars]
        table += [memory.address for memory in fresh]
        table += [target._storage.memory.address for target in targets.values()]
        table.append(arena.address)
        if (failed := plan.start(table, whole=True)) is not None:
            raise check_error(self._checks[failed])
        for number, target in targets.items():
            if target is not inputs[number]:
                inputs[number].detach()._write(target)
        return self._deliver(inputs, fresh, tracked, variables)

    def _reads_for_gradients(self, inputs: Sequence[Tensor]) -> list[tuple[UOp, Node | None]]:
        """The inputs as they are before the call, if a result has to stay differentiable."""
        if not self._differentiable:
            return []
        return [inputs[number]._read() for number in self._held]

    def _deliver(
        self, inputs: Sequence[Tensor], fresh: Sequence[Memory],
        tracked: Sequence[tuple[UOp, Node | None]], variables: Variables,
    ) -> Any:  # fmt: skip
        made: dict[int, Tensor] = {}

        def tensor_for(output: Any) -> Any:
            if type(output) is not Output:
                return substitute([output], variables.bound)[0] if type(output) is UOp else output
            if output.is_input:
                return inputs[output.number]
            if output.number not in made:
                like = self._values[output.number]
                shape = like.shape
                if like.inputs is not like.src:
                    shape = tuple(map(tensor_for, shape))
                value = buffer(fresh[output.number], shape, like.dtype)
                tensor = made[output.number] = Tensor._wrap(value, resident=True)
                if (record := output.record) is not None and record.tracked:
                    tensor._own(record.node_for(tracked[: record.arity], value, variables.bound))
                elif record is not None:  # As after realize: only the leaves are remembered.
                    tensor._own(Node(_leaves([inputs[self._held[n]] for n in record.reached])))
            return made[output.number]

        for number, grad in self._grads.items():
            inputs[number]._grad = tensor_for(grad)
        return map_leaves(tensor_for, self._result)


def _leaves(tensors: Sequence[Tensor]) -> tuple[Node, ...]:
    nodes = [(t if t._parent is None or t._cut else t._parent)._node for t in tensors]
    direct = tuple([node for node in nodes if node is not None and not node.parents])
    return direct if len(direct) == len(nodes) else live_leaves(nodes)


def _locate(tensor: Tensor) -> _Bound:
    """Where a tensor's elements are, in row-major order. A dense slice needs no copy."""
    memory = tensor._storage.memory
    if tensor._view is None:
        return _Bound(memory.address, memory)
    view = tensor._base_and_view()[1]
    if layout.is_dense(view):
        return _Bound(memory.address + layout.offset_of(view) * tensor.dtype.itemsize, memory)
    memory = compute(tensor._read()[0])
    return _Bound(memory.address, memory)
