"""Finds shapes by tracing a graph on empty tensors, so that ops need no shape rules."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from uopc.dtype import DType, dtypes
from uopc.errors import GraphError
from uopc.graph.dims import names_in, resolve
from uopc.graph.interpreter import Interpreter, ReadsAValueError
from uopc.graph.records import Param
from uopc.ir.symbolic import variable
from uopc.ir.uop import Dim
from uopc.tensor import Tensor
from uopc.tensor.autograd.tape import outside_the_trace
from uopc.tensor.jit import splittable_jit

_TRIAL_SIZE = 840  # Divisible by 1 to 8, so that most reshapes accept it.
_MAX_DTYPE_GUESSES = 16


class _AbandonTrace(BaseException):
    """A trace that raises compiles nothing and writes nothing."""


def infer_shapes(interp: Interpreter, inputs: Sequence[Tensor]) -> dict[str, Param]:
    """Traces the graph, up to the first op that reads a value. Returns the parameters it uses."""
    specs: dict[str, Param] = {}

    def empty_param(key: str, spec: Param) -> Tensor:
        if (first := specs.setdefault(key, spec)) != spec._replace(name=first.name):
            raise ValueError(f"the parameter {key!r} is used both as {first} and as {spec}")
        shape: Any = spec.shape
        return Tensor.empty(shape, dtype=spec.dtype)

    @splittable_jit
    def trace(given: list[Tensor], dims: dict[str, Dim]) -> None:
        with contextlib.suppress(ReadsAValueError):
            replace(interp, find_param=empty_param, dims=dims).run(given)
        raise _AbandonTrace

    with outside_the_trace(), contextlib.suppress(_AbandonTrace):
        empties = [Tensor.empty(x.shape, dtype=x.dtype, device=x.device) for x in inputs]
        trace(empties, dict(interp.dims))
    return specs


def infer_params(interp: Interpreter, inputs: Sequence[Tensor] | None = None) -> dict[str, Param]:
    """A graph's parameters by key. Those that nodes make take their sizes from the inputs."""
    if not interp.graph.has_inner_params:
        specs: dict[str, Param] = {}
        replace(interp, find_param=specs.setdefault).declared_params()  # type: ignore[arg-type]
        return specs
    with Tensor.train(False):  # Batch statistics would reject a batch of 1.
        return _guess_params(interp) if inputs is None else infer_shapes(interp, inputs)


def _guess_params(interp: Interpreter) -> dict[str, Param]:
    """Without inputs, unknown sizes are symbolic, or else two trial sizes must give one answer."""
    inputs = interp.graph.inputs
    shapes = [
        [f"{i.name}[{axis}]" if size is None else size for axis, size in enumerate(i.shape or ())]
        for i in inputs
    ]
    free = [name for shape in shapes for name in names_in(shape) if name not in interp.dims]

    def infer(types: Sequence[DType], sizes: Mapping[str, Dim]) -> dict[str, Param]:
        bound = interp.with_dims(sizes)
        resolved = [[resolve(size, bound.dims) for size in shape] for shape in shapes]
        empties = [Tensor.empty(s, dtype=dtype) for s, dtype in zip(resolved, types, strict=True)]
        return infer_shapes(bound, empties)

    # An input without a dtype holds either floats or indices.
    choices = [[i.dtype] if i.dtype else [interp.default_dtype, dtypes.int32] for i in inputs]
    errors = []
    for types in itertools.islice(itertools.product(*choices), _MAX_DTYPE_GUESSES):
        try:
            return infer(types, {name: variable(name, 1, _TRIAL_SIZE).bind(1) for name in free})
        except GraphError as error:
            errors.append(error)
        with contextlib.suppress(GraphError):
            one, other = (infer(types, dict.fromkeys(free, n * _TRIAL_SIZE)) for n in (1, 2))
            if one == other:
                return one
    raise GraphError(f"{errors[0]} (if its inputs decide its parameters, run the graph first)")
