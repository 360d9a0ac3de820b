"""Turns a trace into plain data: a `CallSpec` for an export, or a `SavedCall` for the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from uopc.engine.bound_plan import BoundPlan
from uopc.engine.locks import LOCK
from uopc.engine.plan_spec import PlanSpec
from uopc.engine.realize import fetch
from uopc.engine.saved_call import ArraySpec, CallSpec, SavedCall
from uopc.engine.signature import GraphSignature, check_error
from uopc.engine.size_formulas import formula_of
from uopc.engine.storage import nbytes_of
from uopc.engine.transfer import transferred
from uopc.ir.symbolic import variables_in
from uopc.ir.uop import Dim, UOp
from uopc.tensor.jit.cache_key import FlatArguments, key_of_each
from uopc.tensor.jit.compiled_call import CompiledCall
from uopc.tensor.jit.retrace_reason import Report
from uopc.tensor.jit.size_family import SizeFamily
from uopc.tensor.jit.trace_cache import Call, EagerFallback
from uopc.tensor.size_guards import Bindings
from uopc.tensor.tensor import Tensor


class CannotSave(Exception):
    """The call needs Python. The message says why."""


class Traced(NamedTuple):
    """What `jit` tells of a new trace."""

    compiled: CompiledCall
    inputs: list[Tensor]
    why_not_kept: str

    def require_standalone(self) -> None:
        if self.why_not_kept:
            raise CannotSave(f"{self.why_not_kept}. If only its first call does, make that first")
        if reason := self.compiled.why_not_standalone():
            raise CannotSave(reason)


class _Intercepted(EagerFallback):
    """Takes a trace away before it runs, which undoes what it did to Python objects."""


def trace_only(
    function: Callable[..., Any], args: Sequence[Any], declared: Mapping[int, str]
) -> tuple[Traced, dict[str, str]]:
    """Traces a call, and changes nothing. Also returns why any `declared` size had to be fixed."""

    def intercept(*fields: Any) -> None:
        raise _Intercepted(Traced(*fields))

    flat, report = FlatArguments([], [function], Bindings(), [], None), Report("", "", (), declared)
    key = key_of_each(args, flat), None
    call = Call(
        flat, args, {}, key, may_share=False, splits=False, freezes=True, on_trace=intercept
    )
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
    traced.require_standalone()
    compiled, inputs, _ = traced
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
    plan = executable.spec._replace(choices_stamp=bound.choices_stamp)
    try:
        spec, constants = describe(traced, bound.signature, plan, bound.plan.sizes, state)
    except CannotSave:
        return None
    return SavedCall(
        spec, executable, [memory_of_constant(x, bound.hoisted.memory) for x in constants]
    )


def memory_of_constant(constant: UOp | Tensor, hoisted: Mapping[UOp, Any]) -> Any:
    """For one of those that `describe` gives."""
    with LOCK:
        if isinstance(constant, Tensor):
            return fetch(constant._realized_value(), "CPU")
        # A constant of the graph may be the value of a tensor, which can still be overwritten.
        return hoisted.get(constant) or transferred(constant, "CPU", "CPU").arg.memory
