"""Turns a trace into a `SavedCall`, and runs one on tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from uopc import settings
from uopc.dtype import by_name
from uopc.engine import plan_store
from uopc.engine.backend import target_of
from uopc.engine.bound_plan import BoundPlan
from uopc.engine.locks import CLAIMS, LOCK, run_unlocked, wait_for_memory
from uopc.engine.observe.recorder import RECORDERS
from uopc.engine.plan_spec import PlanSpec
from uopc.engine.realize import fetch, prepare_to_overwrite, realize
from uopc.engine.saved_call import ArraySpec, CallSpec, SavedCall
from uopc.engine.signature import GraphSignature, check_error
from uopc.engine.size_formulas import formula_of
from uopc.engine.storage import buffer, nbytes_of
from uopc.engine.transfer import transferred
from uopc.ir.symbolic import variables_in
from uopc.ir.uop import Dim, UOp, is_fixed
from uopc.tensor.autograd.tape import mode
from uopc.tensor.jit import unguarded_jit
from uopc.tensor.jit.cache_key import FlatArguments, key_of_each
from uopc.tensor.jit.compiled_call import CompiledCall
from uopc.tensor.jit.retrace_reason import Report
from uopc.tensor.jit.size_family import SizeFamily
from uopc.tensor.jit.trace_cache import Call, EagerFallback
from uopc.tensor.pytree import leaves_of
from uopc.tensor.size_guards import Bindings
from uopc.tensor.tensor import Tensor


class CannotSave(Exception):
    """The call needs Python. The message says why."""


class Traced(NamedTuple):
    """What `jit` tells of a new trace."""

    compiled: CompiledCall
    inputs: list[Tensor]
    why_not_kept: str


class _Intercepted(EagerFallback):
    """Takes a trace away before it runs, which undoes what it did to Python objects."""


def trace_only(
    function: Callable[..., Any], args: Sequence[Any], declared: Mapping[int, str]
) -> tuple[Traced, dict[str, str]]:
    """Traces a call, and changes nothing. Also returns why any `declared` size had to be fixed."""

    def intercept(*fields: Any) -> None:
        raise _Intercepted(Traced(*fields))

    flat, report = FlatArguments([], [function], Bindings(), [], None), Report("", "", (), declared)
    call = Call(flat, args, {}, (key_of_each(args, flat), None), False, False, True, intercept)
    try:
        SizeFamily(guards_objects=True, may_guess=False).trace_and_run(call, declared, report)
    except _Intercepted as intercepted:
        return intercepted.args[0], report.fixed
    except EagerFallback as fallback:
        raise CannotSave(str(fallback)) from None
    raise AssertionError("a trace has run")


def generator_state() -> dict[str, Tensor]:
    return {f"generator.{name}": x for name, x in Tensor._generator._asdict().items()}


def describe(
    traced: Traced, signature: GraphSignature, plan: PlanSpec, sizes: Sequence[int],
    state: Mapping[str, Tensor],
) -> tuple[CallSpec, list[UOp | Tensor]]:  # fmt: skip
    """The call, and its constants: BUFFERs of the `signature`, and the closure but for `state`.

    `plan` is that of the signature, and `sizes` are those of its pattern.
    """
    compiled, inputs, why_not_kept = traced
    if reason := why_not_kept or compiled.why_not_standalone():
        raise CannotSave(reason)
    trace, graph = compiled.trace, compiled.graph()
    variables = list(dict.fromkeys([*trace.bindings, *trace.sizes.from_data]))

    def formula(size: Dim) -> Any:
        if not set(variables_in([size])) <= set(variables):
            raise CannotSave("a size depends on a Variable that is no argument")
        return formula_of(size, variables.index)

    def array(value: UOp) -> ArraySpec:
        return ArraySpec(value.dtype.name, value.dtype.itemsize, tuple(map(formula, value.shape)))

    names, closure = {id(x): name for name, x in state.items()}, compiled.guard.closure_indices
    named = {i: names[id(inputs[i])] for i in trace.placeholders if id(inputs[i]) in names}
    tracers = [x for i, x in trace.placeholders.items() if i not in closure]
    tracers += [trace.placeholders[i] for i in sorted(closure & named.keys())]
    if not set(graph.writes) <= set(tracers):
        raise CannotSave("it writes to a tensor that has no name")
    tensor_of = {x: inputs[i] for i, x in trace.placeholders.items()}
    numbers = {node: ("input", n) for n, node in enumerate(tracers)}
    constants = [node for node in signature.buffers if node not in numbers]
    numbers |= {node: ("constant", n) for n, node in enumerate(constants)}
    words = [numbers[node] for node in signature.buffers]
    for node in signature.scalars:
        is_bound = node.arg.bits is not None
        words.append(("bits", node.arg.bits) if is_bound else ("variable", formula(node)[1]))
    words += [("scratch", nbytes_of(call.sent)) for call in graph.host_calls]
    words += [("result", number) for number in range(len(graph.results))]
    words += [*map(numbers.__getitem__, graph.writes), *(("bits", size) for size in sizes)]
    guards = [[(formula(x), n) for x, n in each.items()] for each in compiled.guard.size_answers]
    spec = CallSpec(
        tuple(map(array, tracers)), tuple([named[i] for i in sorted(closure & named.keys())]),
        tuple(map(tracers.index, graph.writes)), tuple(map(array, graph.results)),
        compiled.returned(), tuple([(x.arg.name, x.low, x.high) for x in variables]),
        tuple(map(variables.index, compiled.guard.sizes_read)), tuple(map(tuple, guards)),
        tuple(words), tuple([str(check_error(check)) for check in signature.checks]), plan,
    )  # fmt: skip
    return spec, [tensor_of.get(node, node) for node in constants]


def saved_call(traced: Traced, state: Mapping[str, Tensor]) -> SavedCall | None:
    """Of a trace that has run. The rest of its closure, beside `state`, must never change."""
    bound: BoundPlan | None = traced.compiled.plan
    if bound is None or bound.graph.device != "CPU" or not bound.plan.is_settled:
        return None
    executable, state = bound.plan.executable, {**state, **generator_state()}
    try:
        spec, constants = describe(
            traced, bound.signature, executable.spec, bound.plan.sizes, state
        )
    except CannotSave:
        return None
    with LOCK:
        memories: Any = [
            # A constant of the graph may be the value of a tensor, which can still be overwritten.
            bound.hoisted.memory.get(x) or transferred(x, "CPU", "CPU").arg.memory
            if isinstance(x, UOp)
            else fetch(x._realized_value(), "CPU")
            for x in constants
        ]
    return SavedCall(spec, executable, memories)


def run_on_tensors(
    call: SavedCall, arguments: Sequence[Tensor], state: Mapping[str, Tensor],
    given: Mapping[str, int],
) -> list[Tensor] | None:  # fmt: skip
    """None if the call does not fit them. It raises what `SavedCall.run` does."""
    state = {**state, **generator_state()}
    tensors = [*arguments, *map(state.__getitem__, call.spec.state)]
    storages = [tensor._storage for tensor in tensors]
    with LOCK:
        for tensor, array in zip(tensors, call.spec.inputs, strict=True):
            is_plain = tensor._view is None and tensor.device == "CPU" and is_fixed(tensor.shape)
            if not is_plain or tensor.dtype.name != array.dtype:
                return None
        shapes: Any = [tensor.shape for tensor in tensors]
        if (values := call.bind(shapes, given)) is None:
            return None
        realize(storages)
        written = [storages[number] for number in call.spec.written]
        if aliased := [storage for storage in written if storage.may_be_aliased]:
            prepare_to_overwrite(aliased)
        reads, writes = ([storage.memory for storage in each] for each in (storages, written))
        if CLAIMS:
            wait_for_memory(reads, writes)
        results = run_unlocked(lambda: call.run([x.address for x in reads], values), reads, writes)
    return [
        Tensor._on("CPU", buffer(memory, shape, by_name(array.dtype)), None, True)
        for memory, array, shape in results
    ]


class stored_jit:
    """Like `unguarded_jit`, but a later process finds the trace in the cache, and makes none.

    `identity` must name all that decides the function's graph, or else be None. Every tensor in
    its closure has to be in `state`. It takes pytrees of tensors and bound Variables, gives
    tensors, and records no gradients. A call returns the leaves of its result.
    """

    def __init__(
        self, function: Callable[..., Any], identity: Callable[[], object],
        state: Mapping[str, Tensor],
    ) -> None:  # fmt: skip
        self._live, self._identity, self._state = unguarded_jit(function), identity, state
        self._live._freezes = False  # A packed copy would double the memory of a language model.
        self._calls: dict[object, tuple[str | None, SavedCall | None]] = {}

    def __call__(self, *args: Any) -> list[Tensor]:
        leaves, now = leaves_of(args), settings.local.for_traces
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        variables = [x.arg for x in leaves if isinstance(x, UOp)]
        kinds = *[(x.dtype, x.shape) for x in tensors], *[x._replace(bits=None) for x in variables]
        if (kinds, now) not in self._calls:
            self._calls[kinds, now] = self._find(kinds)
        key, call = self._calls[kinds, now]
        is_observed = RECORDERS or settings.local.watched or mode.trace is not None
        given = {variable.name: variable.bits for variable in variables}
        if call is not None and not is_observed:
            results = run_on_tensors(call, tensors, self._state, given)
            if results is not None:
                return results
        traces: list[Traced] = []
        self._live._on_trace = lambda *fields: traces.append(Traced(*fields))
        result = self._live(*args)
        if traces and key and call is None and (new := saved_call(traces.pop(), self._state)):
            new.store(key)
        return [x for x in leaves_of(result) if x is not None]

    def _find(self, kinds: object) -> tuple[str | None, SavedCall | None]:
        if settings.current().dev != "CPU" or (identity := self._identity()) is None:
            return None, None
        state = [(name, x.dtype, x.shape, x.device) for name, x in self._state.items()]
        target = target_of("CPU")
        key = plan_store.key_for(target, identity, kinds, state, settings.current().dynamic)
        return key, SavedCall.load(key, target)
