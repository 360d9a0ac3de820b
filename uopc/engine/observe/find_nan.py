"""FIND_NAN: finds the operation that made a NaN which reaches the results of a plan.

The plan first runs on copies of what it overwrites. If its results hold a NaN, a second graph is
run that has, for each element of each value, the operation to blame for it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from uopc import settings
from uopc.dtype import dtypes, from_bfloat16_bits, storage_type
from uopc.engine.locks import LOCK
from uopc.engine.observe.attribution import PlanAtCallSite, op_name, text_of
from uopc.engine.observe.format import printable
from uopc.engine.observe.recorder import unobserved
from uopc.engine.signature import GraphSignature
from uopc.engine.storage import allocate, buffer, size_in_bytes
from uopc.engine.table import Table
from uopc.errors import NanError
from uopc.ir import dag
from uopc.ir import symbolic as sym
from uopc.ir.combiner import terms_of
from uopc.ir.loop import LOOP_RESULTS, iterations_read
from uopc.ir.ops import MOVEMENT, Ops
from uopc.ir.uop import UOp, const, is_fixed, toposort
from uopc.runtime.devices import AnyMemory, copy_from_address, on_host

# Plans and runs a graph on a device, given the addresses and bits of some of its leaves.
Evaluate = Callable[[Sequence[UOp], str, Mapping[UOp, int]], list[AnyMemory]]

# An element's blame is 0 unless it is NaN. The earlier the node that made it, the larger it is.
_GIVEN = 1  # A NaN that was there before the plan ran, or memory that nothing has written.
_BLAME = dtypes.int32
_NONE = const(0, _BLAME)


def check(
    plan: PlanAtCallSite, signature: GraphSignature, table: Table, device: str,
    run: Callable[[Table], bool], evaluate: Evaluate,
) -> None:  # fmt: skip
    """Raises a NanError if running the plan on `table` would make a NaN that reaches a result."""
    if not any(value.dtype.is_float for value in signature.outputs):
        return
    trial, memories = Table(table[: signature.first_free_slot]), {}
    trial.after_reading_a_size = table.after_reading_a_size

    def nbytes_now(value: UOp) -> int:
        scalars = dict(zip(signature.scalars, trial[len(signature.buffers) :], strict=False))
        return sym.evaluate(size_in_bytes(value), scalars)

    outputs = zip(signature.outputs, signature.replaces, strict=True)
    for slot, (value, old) in enumerate(outputs, signature.first_output_slot):
        if old is not None and old >= 0:
            memories[slot] = copy_from_address(device, table[old], nbytes_now(value))
            trial[old] = memories[slot].address
        elif is_fixed(value.shape):
            memories[slot] = allocate(value, device)
        trial[slot] = memories[slot].address if slot in memories else 0
    if not run(trial):
        return  # The real run reports the bad index.
    memories |= trial.allocated
    results = enumerate(signature.outputs, signature.first_output_slot)
    with_nan = {
        value: memories[slot] for slot, value in results if _holds_nan(value, memories[slot])
    }
    table = Table([*table[: len(signature.buffers)], *trial[len(signature.buffers) :]])
    if with_nan and (node_id := _culprit(signature, table, device, with_nan, evaluate)) is not None:
        raise NanError(_message(plan, node_id, signature.nodes_by_id()[node_id]))


def _holds_nan(value: UOp, memory: AnyMemory) -> bool:
    if not value.dtype.is_float:
        return False
    bits = on_host(memory).array(storage_type(value.dtype), memory.nbytes // value.dtype.itemsize)
    return bool(np.isnan(from_bfloat16_bits(bits) if bits.dtype.kind == "u" else bits).any())


def _culprit(
    signature: GraphSignature, table: Sequence[int], device: str, with_nan: dict[UOp, AnyMemory],
    evaluate: Evaluate,
) -> int | None:  # fmt: skip
    """The id of the earliest node that is to blame for a NaN in these results, if any is."""
    nodes, ids = signature.nodes_by_id(), signature.node_ids
    highest = _GIVEN + len(nodes)
    blames: list[UOp] = []
    for node_id, node in enumerate(nodes):
        if node.op in LOOP_RESULTS and node.dtype.is_float and not iterations_read(node):
            given = [_NONE, *(_highest(blames[ids[x]]) for x in _read_by_loop(node))]
            blames.append(_where_nan(node, _worst(given), highest - node_id))
        else:
            blames.append(_blame(node, [blames[ids[s]] for s in node.src], highest - node_id))
    words = dict(zip([*signature.buffers, *signature.scalars], table, strict=False))
    worst = []
    for value, memory in with_nan.items():
        words[result := buffer(None, value.shape, value.dtype)] = memory.address
        # Rounded in another order, the NaN may not recur. Then the result itself is blamed.
        blame = _where_nan(result, blames[ids[value]], highest - ids[value])
        worst.append(_highest(blame))
    with LOCK, unobserved(), settings.Context(BEAM=0):
        found = evaluate(worst, device, words)
    most = max(int(on_host(memory).array(storage_type(_BLAME), 1)[0]) for memory in found)
    return highest - most if most > _GIVEN else None


def _blame(node: UOp, sources: Sequence[UOp], own: int) -> UOp:
    """The blame for each element of `node`, given that for its sources."""
    op, shape = node.op, node.shape
    if not node.dtype.is_float:
        return dag.expand(_NONE, shape)
    if iterations_read(node):  # A loop is blamed as a whole, unless a NaN went into it.
        return dag.expand(_NONE, shape)
    if op is Ops.TRANSFORM:  # Its NaNs are repaired, so only the definition's count.
        return dag.expand(_NONE, shape)
    if op is Ops.HOLE:
        return dag.hole(shape, _BLAME)
    if op in (Ops.BUFFER, Ops.VAR):
        return _where_nan(node, _NONE, _GIVEN)
    if op is Ops.EMPTY:
        return dag.expand(const(_GIVEN, _BLAME), shape)
    if op in (
        Ops.CONST,
        Ops.MEMBER,
    ):  # A constant NaN is blamed on the node that chooses it.
        return _NONE
    if op is Ops.PAD:
        return dag.pad(sources[0], dag.pad_offsets(node), shape, sources[1])
    if op in MOVEMENT:
        return dag.move_like(node, sources[0])
    if op is Ops.GATHER:
        return dag.gather(sources[0], node.index, node.arg.axis)
    if op is Ops.UPDATE:
        return UOp(op, _BLAME, tuple(sources), None, shape)
    if op is Ops.CONTIGUOUS:
        return dag.contiguous(sources[0])
    if op in (Ops.CHECK, Ops.COPY):
        return sources[0]
    if op is Ops.SCATTER:
        combine = node.arg.op and Ops.MAX
        inherited = dag.scatter(sources[0], sources[1], node.index, node.arg.axis, combine)
    elif op is Ops.REDUCE:
        inherited = dag.reduce(_worst(sources[: len(terms_of(node))]), Ops.MAX, node.arg.axes)
    elif op is Ops.REPAIR:
        inherited = dag.reduce(sources[1], Ops.MAX, node.arg.axes)
    elif op is Ops.SCAN:
        inherited = dag.scan(sources[0], Ops.MAX, node.arg.axis)
    elif op is Ops.WHERE:
        inherited = node.condition.where(sources[1], sources[2])
    else:
        inherited = _worst(sources)
    return _where_nan(node, inherited, own)


def _read_by_loop(result: UOp) -> list[UOp]:
    """The floats that go into the loop behind one of its results."""

    def is_inside(node: UOp) -> bool:
        return node is result or node is result.source or bool(iterations_read(node))

    nodes = toposort([result], lambda node: node.src if is_inside(node) else ())
    return [x for x in nodes if not is_inside(x) and x.dtype.is_float]


def _highest(blame: UOp) -> UOp:
    return dag.reshape(dag.reduce(blame, Ops.MAX, range(len(blame.shape))), ())


def _worst(blames: Sequence[UOp]) -> UOp:
    return functools.reduce(lambda a, b: a.alu(Ops.MAX, b), blames)


def _where_nan(value: UOp, inherited: UOp, own: int) -> UOp:
    """Each NaN of `value` gets the blame `inherited` from its sources, or else its `own`."""
    return value.ne(value).where(inherited.eq(0).where(dag.scalar(own, _BLAME), inherited), 0)


def _message(plan: PlanAtCallSite, node_id: int, node: UOp) -> str:
    origin = plan.origins[node_id]
    name = op_name(origin._replace(is_gradient=False))
    combine = node.arg.op if node.op in (Ops.REDUCE, Ops.SCAN, Ops.SCATTER) else None
    inner = (combine or node.op).name.lower()
    what = f"the gradient of {name}" if origin.is_gradient else name
    what += "" if inner == what else f" (in its {inner})"
    # A node with no work of its own, such as a view, is in the first kernel that goes past it.
    launches = [number for number, each in enumerate(plan.sources) if node_id in each.work]
    launches += [number for number, each in enumerate(plan.sources) if max(each.work) >= node_id]
    kernel = plan.kernels[launches[0] if launches else -1].name
    message = printable(f"{what} made a NaN at {origin}, in the kernel {kernel}")
    text = text_of(origin.file, origin.line)
    return f"{message}:\n    {printable(text)}" if text else message
