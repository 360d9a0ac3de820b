"""Traces and plans a function for export.

A trace holds only for the sizes that pass its guards, and the exported code cannot make another.
So it gets several *variants*, and runs the first that fits: one for just the example's sizes, as
`jit` would begin with, one with the varying axes symbolic, and more if that refuses small sizes.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from uopc import settings
from uopc.engine import planner
from uopc.engine.autotune import tune
from uopc.engine.autotune.stored_choices import stored_choices
from uopc.engine.backend import RenderedKernel
from uopc.engine.compile import render, scheduled
from uopc.engine.frozen_graph import FrozenGraph
from uopc.engine.layout import lay_out
from uopc.engine.locks import COMPILER_LOCK, LOCK
from uopc.engine.plan_spec import PlanSpec
from uopc.engine.realize import realize
from uopc.engine.saved_call import CallSpec
from uopc.engine.signature import GraphSignature, PlanForm
from uopc.errors import ExportError, UopcError
from uopc.ir.choices import Choice, Chooser
from uopc.ir.symbolic import evaluate, variables_in
from uopc.ir.uop import UOp
from uopc.target import Target
from uopc.tensor import Tensor
from uopc.tensor.jit.saving import CannotSave, Traced, describe, memory_of_constant, trace_only
from uopc.tensor.pytree import leaves_of, map_leaves
from uopc.tensor.size_guards import value_of
from uopc.util.progress import Progress

Array = np.ndarray[Any, Any]
_SMALL_SIZES = 4, 3, 2, 1  # Slices, windows and broadcasting often treat these apart.


class CannotVary(ExportError):
    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("; ".join(f"{x!r} cannot vary, because {y}" for x, y in reasons.items()))
        self.reasons = reasons


class Example(NamedTuple):
    args: tuple[Any, ...]
    names: Sequence[str]  # Of the tensors among them.
    varying: Sequence[Mapping[int, str]]  # For each of those, a name for each axis that varies.
    is_typical: bool = True  # Whether its sizes are worth a variant of their own.

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves_of(self.args) if isinstance(leaf, Tensor)]

    def variables(self) -> list[UOp]:
        sizes = [leaf for leaf in leaves_of(self.args) if isinstance(leaf, UOp)]
        sizes += [size for x in self.tensors() for size in x.shape if isinstance(size, UOp)]
        return list(dict.fromkeys(variable for size in sizes for variable in variables_in([size])))

    def sizes(self) -> dict[str, int]:
        sizes: dict[str, Any] = {}
        for name, tensor, axes in zip(self.names, self.tensors(), self.varying, strict=True):
            for axis, dimension in axes.items():
                if type(size := tensor.shape[axis]) is not int or size == 0:
                    raise ExportError(f"axis {axis} of {name} cannot vary: its size is {size}")
                if sizes.setdefault(dimension, size) != size:
                    raise ExportError(f"{dimension!r} is both {sizes[dimension]} and {size}")
        return sizes

    def resized(self, sizes: Mapping[str, int]) -> "Example":
        """With new, dense tensors, whose elements repeat the old ones'."""
        varying = iter(self.varying)

        def resize(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            new = leaf.detach().to("CPU")
            for axis, name in next(varying).items():
                new = new[(slice(None),) * axis + (Tensor.arange(sizes[name]) % new.shape[axis],)]
            new = new.contiguous().clone()
            new.requires_grad = leaf.requires_grad
            return new

        return self._replace(args=map_leaves(resize, self.args))


class Port(NamedTuple):
    """An input or an output."""

    name: str
    dtype: str
    example_shape: tuple[int, ...]
    example_value: int | None = None  # If it is a Variable.


class Variant(NamedTuple):
    spec: CallSpec
    kernels: list[RenderedKernel]
    constants: list[Array]
    state: dict[str, Array]
    variable_names: list[str]  # As the user knows them.


class Model(NamedTuple):
    inputs: list[Port]  # The tensors, and then the Variables.
    output_names: Sequence[str]
    variants: list[Variant]
    general: Variant  # The one that the header describes.


def compile_variants(
    function: Callable[..., Any], example: Example, target: Target, output_names: Sequence[str]
) -> Model:
    try:
        traces, general = _traces(function, example)
        written = {
            str(id(tensor)): tensor for traced in traces for tensor in _written_closure(traced)
        }
        variants = [_variant(traced, example, written, target) for traced in traces]
    except CannotSave as reason:
        label = getattr(function, "__qualname__", type(function).__name__)
        raise ExportError(f"cannot export {label}: {reason}") from None
    kinds = {tuple([(x.spec.results[n].dtype) for n in x.spec.returned]) for x in variants}
    if len(kinds) > 1:
        raise ExportError("the number or the types of the results depend on the sizes")
    inputs = [
        Port(name, x.dtype.name, tuple(map(evaluate, x.shape)))
        for name, x in zip(example.names, example.tensors(), strict=True)
    ]
    inputs += [Port(x.arg.name, "int64", (), x.arg.bits) for x in example.variables()]
    names = output_names or traces[0].compiled.result_names()
    return Model(inputs, names, variants, variants[general])


def _traces(function: Callable[..., Any], example: Example) -> tuple[list[Traced], int]:
    """Also returns the index of the most general one."""
    sizes = example.sizes()
    if not sizes:
        return [_trace(function, example.resized(sizes))], 0
    # At a size of 1, code may broadcast or squeeze, and its trace would then serve no other.
    larger = {name: max(size, 2) for name, size in sizes.items()}
    traces = [_trace(function, example.resized(larger))]
    small = [larger | {name: size} for size in _SMALL_SIZES for name in sizes]
    for probe in [sizes, *small, dict.fromkeys(sizes, 1)]:
        if not any(_guards_hold(traced, example, probe) for traced in traces):
            # A function that is not defined at these sizes goes on refusing them.
            with contextlib.suppress(*() if probe == sizes else (UopcError, IndexError)):
                traces.append(_trace(function, example.resized(probe), may_fix=True))
    if not example.is_typical:
        return traces, 0
    fixed = example.resized(sizes)._replace(varying=[{}] * len(example.names))
    return [_trace(function, fixed), *traces], 1


def _trace(function: Callable[..., Any], example: Example, may_fix: bool = False) -> Traced:
    def with_copied_results(*args: Any) -> Any:
        return map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, function(*args))

    pairs = zip(example.tensors(), example.varying, strict=True)
    names = [axes.get(axis) for tensor, axes in pairs for axis in range(tensor.ndim)]
    declared = {position: name for position, name in enumerate(names) if name}
    traced, fixed = trace_only(function, example.args, declared)
    if traced.compiled.returns_aliases and not traced.why_not_kept:
        traced, fixed = trace_only(with_copied_results, example.args, declared)
    if fixed and not may_fix:
        raise CannotVary(fixed)
    compiled = traced.compiled
    if reason := compiled.guard.fallback_reason(traced.inputs, compiled.trace.bindings):
        raise CannotSave(reason)
    return traced


def _varying_axes(traced: Traced, example: Example) -> Iterator[tuple[Any, str]]:
    """The size that the trace has for each, and its name."""
    placeholders = traced.compiled.trace.placeholders
    for index, axes in enumerate(example.varying):
        yield from [(placeholders[index].shape[axis], name) for axis, name in axes.items()]


def _guards_hold(traced: Traced, example: Example, sizes: Mapping[str, int]) -> bool:
    values, answers = traced.compiled.trace.bindings.numbers(), traced.compiled.guard.size_answers
    for size, name in _varying_axes(traced, example):
        if isinstance(size, UOp):
            values[size] = sizes[name]
        elif size != sizes[name]:
            return False
    return all(value_of(size, values) == answer for size, answer in answers[0].items())


def _written_closure(traced: Traced) -> list[Tensor]:
    compiled, writes = traced.compiled, traced.compiled.graph().writes
    closure, placeholders = compiled.guard.closure_indices, compiled.trace.placeholders
    return [traced.inputs[i] for i, x in placeholders.items() if i in closure and x in writes]


def _variant(
    traced: Traced, example: Example, state: Mapping[str, Tensor], target: Target
) -> Variant:
    """What `BoundPlan` does, for any CPU. The hoisted values are computed on this one."""
    traced.require_standalone()
    compiled, inputs, _ = traced
    graph = compiled.graph()
    frozen = {x: inputs[i] for i, x in compiled.frozen().items() if str(id(inputs[i])) not in state}
    whole = FrozenGraph(graph._replace(device="CPU"), frozen, target)
    with LOCK:
        choices = stored_choices(whole.key(), target)
        signature, hoisted = whole.split(Chooser(choices))
        realize([frozen[source]._storage for source in hoisted.sources])
        hoisted.refresh({source: frozen[source]._storage.read() for source in hoisted.sources})
    with COMPILER_LOCK:
        plan, rendered = _compile(signature, target, choices)
    spec, constants = describe(traced, signature, plan, (), state)

    def bytes_of(x: UOp | Tensor) -> Array:
        return np.asarray(memory_of_constant(x, hoisted.memory))

    names = {x.arg.name: name for x, name in _varying_axes(traced, example) if isinstance(x, UOp)}
    return Variant(
        spec, rendered, [*map(bytes_of, constants)], {x: bytes_of(state[x]) for x in spec.state},
        [names.get(name, name) for name, _, _ in spec.variables],
    )  # fmt: skip


def _compile(
    signature: GraphSignature, target: Target, choices: tuple[Choice, ...]
) -> tuple[PlanSpec, list[RenderedKernel]]:
    form = PlanForm(signature.hints(), choices=choices, has_algorithms=True)
    layout, now, rendered = lay_out(signature, target, form), settings.current(), []
    if now.beam and not now.noopt and target == Target.cpu():
        tune.tune_plan([call.kernel for call in layout.launches.values()], target, now.beam, False)
    plan, kernels = planner.describe(signature, layout, target)
    with contextlib.closing(Progress("uopc is exporting", "kernel")) as progress:
        progress.expect(len(kernels))
        for kernel, opts in kernels:
            rendered.append(render(scheduled(kernel, target, opts)))
            progress.advance()
    return plan, rendered
