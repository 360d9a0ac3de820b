"""The signature of a graph: its structure, without buffers or scalars. Plans are cached by it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from uopc.engine.dynamic import hint_for
from uopc.engine.rounding import stale_results, tensors_to_pin
from uopc.engine.storage import Storage, nbytes_of
from uopc.ir import dag
from uopc.ir.ops import Check, Ops, Slot, Var
from uopc.ir.symbolic import as_uop, variables_in
from uopc.ir.uop import Shape, UOp, toposort

HostFunction = Callable[[Any, Any], None]  # Reads one array of bytes, and fills another.
_Leaf = TypeVar("_Leaf")


class HostCall(NamedTuple):
    """A step on the host that fills the tracer `received` from the value `sent`.

    With no function it *reads a size*: `sent` is one int64, and `received` is a variable.
    """

    sent: UOp
    received: UOp
    function: HostFunction | None


class HostCallSlot(NamedTuple):
    """A HostCall as a plan sees it: it reads an output, and fills an input."""

    function: HostFunction | None
    sent_slot: int
    sent_bytes: int
    received_slot: int
    received_bytes: int


class Repeat(NamedTuple, Generic[_Leaf]):
    """Lets a run start over, with the variable `counter` one higher, while it is below `last`.

    A signature has the slots of these leaves. Unlike a loop of the graph, this changes sizes and
    writes state in each iteration. Memory is laid out once, so no size may shrink as it counts.
    """

    counter: _Leaf
    first: _Leaf  # A variable that keeps the counter's first value.
    last: _Leaf
    flag: _Leaf  # A bool that the graph overwrites. If it is false, the run ends.


class Resized(NamedTuple):
    """What a `SizePattern` makes of one node."""

    shape: Shape
    value: Any  # If set, a PAD's offsets, a VAR's upper bound, or what replaces a CONST.


def _unknown_inputs(node: UOp) -> tuple[UOp, ...]:
    if node.memo is not None and node.memo.known is not None:
        return (node.memo.known,)
    return node.inputs


def reachable(outputs: Sequence[UOp]) -> list[UOp]:
    """The nodes needed to compute `outputs`, in order. A known value needs only its BUFFER."""
    while stale := stale_results(nodes := toposort(outputs, _unknown_inputs)):
        for node in stale:
            node.memo.known = node.memo.roundings = None
    return nodes


class GraphSignature:
    """Graphs with equal `key`s share a plan, and their nodes correspond by *node id*.

    `overwritten[i]` is the BUFFER whose memory output i goes to, or None for new memory. The first
    outputs are what the `host_calls` send. `nodes` saves a second call of `reachable`. `bound` has
    the first values of unbound Variables, from which the heuristics take their hints.
    """

    def __init__(
        self, outputs: Sequence[UOp], overwritten: Sequence[UOp | None],
        nodes: Sequence[UOp] | None = None, host_calls: Sequence[HostCall] = (),
        bound: Mapping[UOp, UOp] | None = None, repeat: Repeat[UOp] | None = None,
    ) -> None:  # fmt: skip
        leaves = [*(call.received for call in host_calls), *(repeat or ())]
        self._nodes = reachable([*outputs, *leaves]) if nodes is None else nodes
        self.outputs, self._bound = outputs, bound
        self.buffers: list[UOp] = []
        self.scalars: list[UOp] = []
        self.checks: list[UOp] = []
        ids: dict[UOp, int] = {}
        entries: list[Any] = []
        for node in self._nodes:
            if node.memo is not None and node.memo.known is not None:
                ids[node] = ids[node.memo.known]
                continue
            op, arg, shape = node.op, node.arg, node.shape
            if op is Ops.BUFFER:
                self.buffers.append(node)
                arg = None
            elif op is Ops.VAR:
                self.scalars.append(node)
                arg = (arg.low, arg.high)
            elif op is Ops.CHECK:
                self.checks.append(node)
                arg = None
            elif op is Ops.ITERATION:
                arg = None
            elif op is Ops.CONST:
                arg = repr(arg)
            if node.inputs is not node.src:
                shape = tuple([size if isinstance(size, int) else -1 for size in shape])
            ids[node] = len(entries)
            entries.append((op, node.dtype, arg, shape, *[ids[s] for s in node.inputs]))
        self.node_ids = ids  # A known value has the id of its BUFFER.
        self.first_output_slot = len(self.buffers) + len(self.scalars)
        self.first_free_slot = self.first_output_slot + len(outputs)
        slots = {node: slot for slot, node in enumerate(self.buffers + self.scalars)}
        # Per output: None for new memory, else the input that it replaces, or -1 if none reads it.
        self.replaces = tuple([None if old is None else slots.get(old, -1) for old in overwritten])
        self.host_calls = tuple([
            HostCallSlot(f, n, nbytes_of(x), slots[y], nbytes_of(y))
            for n, (x, y, f) in enumerate(host_calls, self.first_output_slot)
        ])  # fmt: skip
        self.repeat = None if repeat is None else Repeat(*[slots[leaf] for leaf in repeat])
        steps = (*self.host_calls, self.repeat) if repeat else self.host_calls
        self.key = tuple(entries), tuple([ids[n] for n in outputs]), self.replaces, steps

    def nodes_by_id(self) -> list[UOp]:
        nodes: dict[int, UOp] = {}
        for node, node_id in self.node_ids.items():
            nodes.setdefault(node_id, node)
        return list(nodes.values())

    def abstract(self, resized: Sequence[Resized] = ()) -> tuple[list[UOp], list[UOp]]:
        """The graph over PARAMs and unbound VARs, which are numbered by their slot in the table.

        Returns its nodes by id, and its leaves by slot. A pattern's `resized` makes it symbolic.
        """
        nodes, leaves = self.nodes_by_id(), self.buffers + self.scalars
        slots = {node: slot for slot, node in enumerate(leaves)}
        checks = {node: number for number, node in enumerate(self.checks)}
        sizes = set(variables_in({size for node in nodes for size in node.inputs[len(node.src) :]}))
        done: list[UOp] = []
        for node_id, node in enumerate(nodes):
            op, arg, src = node.op, node.arg, tuple([done[self.node_ids[s]] for s in node.src])
            shape, value = resized[node_id] if resized else (node.shape, None)
            pairs = zip(node.shape, shape, strict=True)
            shape = tuple(
                [done[self.node_ids[n]] if isinstance(n, UOp) else new for n, new in pairs]
            )
            if op is Ops.BUFFER:
                op, arg = Ops.PARAM, Slot(slots[node])
            elif op is Ops.VAR:
                hint = self._hint_for(node) if node in sizes else arg.hint
                arg = Var(str(slots[node]), arg.low, value or arg.high, None, hint)
            elif op is Ops.CHECK:
                arg = Check("", checks[node])
            elif op is Ops.ITERATION:
                arg = node_id
            if op is Ops.CONST and value is not None:
                done.append(as_uop(value))
            elif op is Ops.PAD and value:
                done.append(dag.pad(src[0], value, shape, src[1]))
            else:
                done.append(UOp(op, node.dtype, src, arg, shape))
            done[-1].origin = node.origin
        return done, [done[self.node_ids[leaf]] for leaf in leaves]

    def _hint_for(self, size: UOp) -> int:
        var: Var = (self._bound or {}).get(size, size).arg
        return var.hint or min(hint_for(var.low if var.bits is None else var.bits), var.high)


def signature_of(targets: list[Storage], nodes: list[UOp], device: str) -> GraphSignature:
    """The signature for realizing `targets`. Appends to them the other tensors to be stored."""
    targets += _worth_keeping(nodes, targets, device)
    targets += tensors_to_pin(nodes, targets, device)
    return GraphSignature([s.value for s in targets], [s.buffer for s in targets], nodes)


def _worth_keeping(nodes: Sequence[UOp], targets: list[Storage], device: str) -> list[Storage]:
    """Live tensors in the graph that depend on a recomputed value, or on one to be overwritten."""
    costly = {storage.buffer for storage in targets if storage.buffer is not None}
    costly.update(node for node in nodes if node.memo is not None and node.memo.evaluated)
    if not costly:
        return []
    kept = dict.fromkeys(targets)
    for node in nodes:
        if node.memo is not None and node.memo.known is not None:
            costly.discard(node)
        elif node in costly or not costly.isdisjoint(node.src):
            costly.add(node)
            if node.memo is not None and (holder := node.memo.holder(node, device)):
                kept[holder] = None
    return list(kept)[len(targets) :]


def bits_of(scalar: UOp) -> int:
    bits: int | None = scalar.arg.bits
    if bits is None:
        raise ValueError(f"the Variable {scalar.arg.name} has no value: call bind on it")
    return bits


def check_error(check: UOp) -> IndexError:
    return IndexError(f"{check.arg.message}, at {check.origin or 'an unknown line'}")
