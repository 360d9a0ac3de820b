"""Runs a function on stand-ins, to learn what it reads, returns and changes."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uopc.engine.state import buffer, run_with_next_realize
from uopc.errors import JitError
from uopc.ir.ops import Ops
from uopc.ir.rewrite import substitute
from uopc.ir.uop import UOp, toposort
from uopc.tensor.autograd import Node, ancestry, mode, propagate, recording
from uopc.tensor.tensor import Tensor


def signature(tensor: Tensor) -> tuple[Any, ...]:
    """What a trace may rely on about a tensor, apart from its shape."""
    if tensor._parent is None or tensor._cut:
        node = tensor._node
        return tensor.dtype, tensor._requires_grad, node and (node.tracked, not node.parents)
    return (*signature(tensor._parent), "view")


class Source(NamedTuple):
    """Where an input comes from: exactly one of the first three is set."""

    argument: int | None
    captured: weakref.ref[Tensor] | None
    grad_of: int | None  # The input whose `.grad` it is.
    placeholder: UOp | None  # None for a view, which is only here for the sake of its `.grad`.
    shape: tuple[Any, ...]
    signature: tuple[Any, ...]


class Variables:
    """The bound Variables in a call's arguments. A trace sees them without their values."""

    def __init__(self) -> None:
        self.bound: dict[UOp, UOp] = {}
        self.conflict = False

    def unbind(self, size: Any) -> Any:
        if not isinstance(size, UOp):
            return size
        blank = {}
        for node in toposort([size]):
            if node.op is Ops.VAR and node.arg.bits is not None:
                blank[node] = UOp(Ops.VAR, node.dtype, arg=node.arg._replace(bits=None))
                self.conflict |= self.bound.setdefault(blank[node], node) is not node
        return substitute([size], blank)[0]

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        shape = tensor.shape
        return tuple(map(self.unbind, shape)) if UOp in map(type, shape) else shape


class Trace:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.sources: list[Source] = []
        self.originals: list[Tensor] = []
        self.stand_ins: list[Tensor] = []
        self.leaves: list[Node | None] = []
        self.made: list[weakref.ref[Any]] = []
        self.grad_was_none: dict[int, bool] = {}  # For each input whose `.grad` was read.
        self.grads_written: dict[int, None] = {}
        self._captured: dict[int, Tensor] = {}
        self._numbers: dict[int, int] = {}  # By the id of a stand-in.

    def add(self, real: Tensor, argument: int | None = None, grad_of: int | None = None) -> Tensor:
        is_captured = argument is None and grad_of is None
        placeholder = None
        if is_captured and real._parent is not None:
            parent = self.capture(real._parent)
            stand_in = object.__new__(type(real))
            stand_in._become(parent._storage, None)
            stand_in._parent, stand_in._view, stand_in._cut = parent, real._view, real._cut
        else:
            shape = real.shape if is_captured else self.variables.shape(real)
            placeholder = buffer(None, shape, real.dtype)
            stand_in = real._wrap(placeholder, resident=True)
        owner = real if real._parent is None or real._cut else real._parent
        if owner._node is not None and (placeholder is not None or real._cut):
            stand_in._own(leaf := Node())
            leaf.tracked = owner._node.tracked
        stand_in._requires_grad = real._requires_grad
        self._numbers[id(stand_in)] = len(self.sources)
        captured = weakref.ref(real) if is_captured else None
        self.sources.append(Source(argument, captured, grad_of, placeholder, real.shape, signature(real)))
        self.originals.append(real)
        self.leaves.append(stand_in._node)
        self.stand_ins.append(stand_in)
        return stand_in

    def capture(self, real: Tensor) -> Tensor:
        if (stand_in := self._captured.get(id(real))) is None:
            stand_in = self._captured[id(real)] = self.add(real)
        return stand_in

    def number_of(self, tensor: Tensor) -> int | None:
        return self._numbers.get(id(tensor))

    def read_grad(self, stand_in: Tensor) -> None:
        number = self.number_of(stand_in)
        if number is None or number in self.grads_written or number in self.grad_was_none:
            return
        grad = self.originals[number]._grad
        self.grad_was_none[number] = not isinstance(grad, Tensor)
        if isinstance(grad, Tensor):
            stand_in._grad = self.add(grad, grad_of=number)

    def wrote_grad(self, stand_in: Tensor) -> None:
        if (number := self.number_of(stand_in)) is not None:
            self.grads_written[number] = None

    def release(self) -> bool:
        """Turns tensors that outlive the trace into ordinary ones. Returns whether there are any."""
        placeholders = [source.placeholder for source in self.sources]
        originals = list(self.originals)
        for stand_in in self.stand_ins:
            stand_in._grad = None
        stand_in = None  # type: ignore[assignment]
        for held in self.originals, self.stand_ins, self._captured:
            held.clear()
        survivors = [tensor for ref in self.made if (tensor := ref()) is not None]
        actual = dict(self.variables.bound)
        for placeholder, real in zip(placeholders, originals, strict=True):
            if placeholder is not None and survivors:
                actual[placeholder] = real._read()[0]
        storages = list(dict.fromkeys(tensor._storage for tensor in survivors))
        values = substitute([storage.value for storage in storages], actual)
        for storage, value in zip(storages, values, strict=True):
            if storage.resident is not None and storage.resident.arg.memory is None:
                storage.resident = None
            storage.value, storage.earlier = value, ()
            run_with_next_realize(storage)  # Before the call overwrites what they read.
        for tensor in survivors:
            tensor._trace = None
            if tensor._view is not None:
                (tensor._view,) = substitute([tensor._view], actual)
            if tensor._node is not None and not tensor._node.is_leaf:
                tensor._own(Node(tuple([r._node for r in originals if r._node and r._node.is_leaf])))
        return bool(survivors)


class Recording:
    """The record of a traced result, which stands as one node in the record of each call."""

    def __init__(self, placeholders: Sequence[UOp], leaves: Sequence[Node | None], value: UOp, node: Node) -> None:
        self._placeholders, self._leaves = list(placeholders), list(leaves)
        self._value, self._node = value, node
        self.tracked, self.arity = node.tracked, len(placeholders)
        behind = set(ancestry([node]))
        self.reached = [number for number, leaf in enumerate(leaves) if leaf in behind]
        self._gradients: list[tuple[UOp, Recording | None] | None] | None = None
        self._seed = buffer(None, value.shape, value.dtype)

    def node_for(self, inputs: Sequence[tuple[UOp, Node | None]], result: UOp, bound: Mapping[UOp, UOp]) -> Node:
        values = tuple([value for value, _ in inputs])
        parents = tuple([node if n in self.reached else None for n, (_, node) in enumerate(inputs)])

        def rule(grad: Tensor, _: Tensor, *tensors: Tensor) -> list[Tensor | None]:
            return self._apply_gradients([t._read() for t in (*tensors, grad)], bound)

        return Node(parents, rule, values, result)

    def _differentiate(self) -> list[tuple[UOp, Recording | None] | None]:
        seed = Tensor._wrap(self._seed, seed_leaf := Node())
        wanted = {leaf for leaf in self._leaves if leaf is not None}
        with recording(True):
            found, cut_off = propagate(self._node, seed, wanted, Tensor._wrap)
        if any(leaf.tracked for leaf in cut_off):
            raise JitError("this result cannot be differentiated: its record was dropped inside jit")
        placeholders, leaves = [*self._placeholders, self._seed], [*self._leaves, seed_leaf]
        gradients: list[tuple[UOp, Recording | None] | None] = []
        for leaf in self._leaves:
            if leaf is None or leaf not in found:
                gradients.append(None)
                continue
            value, node = found[leaf]._read()
            gradients.append((value, None if node is None else Recording(placeholders, leaves, value, node)))
        return gradients

    def _apply_gradients(
        self, inputs: Sequence[tuple[UOp, Node | None]], bound: Mapping[UOp, UOp]
    ) -> list[Tensor | None]:
        if self._gradients is None:
            self._gradients = self._differentiate()
        actual = dict(zip([*self._placeholders, self._seed], [v for v, _ in inputs], strict=True))
        present = [entry[0] for entry in self._gradients if entry is not None]
        values = iter(substitute(present, {**bound, **actual}))
        results: list[Tensor | None] = []
        for entry in self._gradients:
            if entry is None:
                results.append(None)
                continue
            value, record = next(values), entry[1]
            node = record.node_for(inputs, value, bound) if record and mode.recording else None
            results.append(Tensor._wrap(value, node))
        return results
