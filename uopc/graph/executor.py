"""Runs the graphs of a Program, and owns its parameters."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from uopc import settings
from uopc.dtype import DTypeLike, dtypes
from uopc.engine.locks import LOCK
from uopc.errors import GraphError
from uopc.graph.check import CheckedGraph
from uopc.graph.dims import bind, names_in
from uopc.graph.inputs import input_tensors
from uopc.graph.interpreter import Interpreter
from uopc.graph.parameters import Parameters, set_frozen
from uopc.graph.program import Program
from uopc.graph.records import Param, checked_dims, checked_dtype
from uopc.graph.segments import CompiledGraph, outputs_of, own_tensor
from uopc.graph.shape_inference import infer_params
from uopc.nn.state import safe_load, safe_save
from uopc.tensor import Tensor
from uopc.tensor.autograd.tape import mode, recording
from uopc.tensor.ops.random import Generator, RandomOps
from uopc.util.warn import warn


@dataclass
class RuntimeConfig:
    """Settings that may change between runs. `training` turns on dropout and batch statistics.

    A dimension that changes turns symbolic. Those named in `varying` are so from the first run.
    """

    dims: dict[str, int] = field(default_factory=dict)
    default_dtype: DTypeLike = dtypes.float32
    training: bool = False
    varying: Sequence[str] = ()


class Result:
    """The outputs of one run, by name. `values` recomputes any value of that run on demand."""

    def __init__(self, outputs: dict[str, Tensor], values: Mapping[str, Tensor]) -> None:
        self.outputs, self.values = outputs, values

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.outputs:
            raise KeyError(f"there is no output {name!r}: the outputs are {list(self.outputs)}")
        return self.outputs[name]

    def output(self, name: str | None = None) -> Tensor:
        """The output of that name, or the first."""
        return self[next(iter(self.outputs), "") if name is None else name]

    def keys(self) -> list[str]:
        """The names of the outputs."""
        return list(self.outputs)

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)

    def __repr__(self) -> str:
        parts = [f"{name}: {x.dtype.name}{list(x.shape)}" for name, x in self.outputs.items()]
        return f"<Result {', '.join(parts)}>"


class Executor:
    """Runs a Program as it is now. It makes the parameters, or adopts those in `params`."""

    def __init__(
        self, program: Program, config: RuntimeConfig | None = None, *,
        params: Mapping[str, Tensor] | None = None,
    ) -> None:  # fmt: skip
        if not isinstance(program, Program):
            raise TypeError(f"Executor: expected a Program, got {type(program).__name__}")
        self.program, self.config = program, RuntimeConfig() if config is None else config
        self._graphs, self._defaults = program._checked(), checked_dims(program.dims, "Program")
        self._params = Parameters(params or {})
        self._compiled: dict[str, CompiledGraph] = {}
        self._seen_dims = set(self._defaults)
        called = {callee for graph in self._graphs.values() for callee in graph.callees}
        self._pending = sorted(self._graphs.keys() - called)  # Graphs that still lack parameters.
        self._make_params(now=False)

    def run(self, graph: str, inputs: Mapping[str, Any] | None = None) -> Result:
        """Runs a graph on tensors or arrays. A first run compiles, and later ones replay."""
        interp, tensors, decided = self._prepare(graph, {} if inputs is None else inputs)
        with settings.Context(TRAINING=self.config.training):
            if mode.trace is not None:  # It becomes part of the caller's plan.
                values = interp.run(tensors)
                built = _Intermediates(interp.graph, lambda: values)
                return Result(outputs_of(interp.graph, values), built)
            rerun = _snapshot(interp, tensors, self._params.tensors)
            outputs = self._compiled[graph].run(interp, tensors, decided, self.config.varying)
        named = dict(zip(interp.graph.outputs, outputs, strict=True))
        return Result(named, _Intermediates(interp.graph, rerun))

    def _outputs(self, graph: str, inputs: Mapping[str, Any], on_trace: Any = None) -> list[Any]:
        """A run that keeps nothing for `Result.values`. `on_trace` is that of `jit`."""
        interp, values, decided = self._prepare(graph, inputs)
        self._compiled[graph].on_trace = on_trace
        with settings.Context(TRAINING=self.config.training):
            return self._compiled[graph].run(interp, values, decided, self.config.varying)

    def named_params(self) -> dict[str, Tensor]:
        """Every parameter, frozen or not, sorted by key."""
        self._make_params(now=True)
        return dict(self._params.tensors)

    def all_params(self) -> list[Tensor]:
        """The tensors of `named_params`. Optimisers skip the frozen ones."""
        return list(self.named_params().values())

    def graph_params(self, graph: str) -> list[Tensor]:
        """The parameters whose keys begin with this graph's name."""
        start = f"{self._interpreter(graph).graph.name}/"
        return [tensor for key, tensor in self.named_params().items() if key.startswith(start)]

    def set_param_by_key(self, key: str, value: Any) -> None:
        """Writes a tensor or an array of the same shape into one parameter."""
        self.update_params({key: value})

    def update_params(self, values: Mapping[str, Any] | Sequence[Any]) -> None:
        """Writes values by key, or one for each of `all_params`. A bad one changes nothing."""
        keys = self.named_params()
        if not isinstance(values, Mapping):
            if len(values) != len(keys):
                raise GraphError(f"update_params: expected {len(keys)} values, got {len(values)}")
            values = dict(zip(keys, values, strict=True))
        self._params.update(values)

    def freeze(self, *keys: str, frozen: bool = True) -> None:
        """Stops or resumes the gradients of these parameters."""
        self._make_params(now=True)
        for tensor in [self._params.named(key) for key in keys]:
            set_frozen(tensor, frozen)

    def save_params(self, path: str | os.PathLike[str]) -> None:
        """Writes every parameter to a safetensors file, under its key."""
        safe_save(self.named_params(), path)

    def load_params(self, path: str | os.PathLike[str]) -> None:
        """Reads what `save_params` wrote. A parameter that only a run can size is loaded then."""
        stored, params = safe_load(path), self._params
        with contextlib.suppress(GraphError):
            self._make_params(now=True)
        if missing := [key for key in params.tensors if key not in stored]:
            raise GraphError(f"{path} lacks {len(missing)} parameters, such as {missing[0]!r}")
        unmade = stored.keys() - params.tensors.keys()
        later = unmade if self._pending else unmade & self._declared_keys()
        params.update({key: value for key, value in stored.items() if key not in later})
        params.unclaimed |= {key: stored[key].clone().realize() for key in sorted(later)}
        params.file = path if self._pending else None

    def _prepare(
        self, graph: str, inputs: Mapping[str, Any]
    ) -> tuple[Interpreter, list[Tensor], list[str]]:
        """Makes the parameters. Also returns the inputs, and the dimensions that they decide."""
        interp = self._interpreter(graph)
        tensors = input_tensors(interp.graph, inputs, interp.default_dtype)
        shapes = [getattr(tensor, "shape", None) for tensor in tensors]
        dims, decided = bind(graph, interp.graph.inputs, shapes, interp.fixed, self._defaults)
        interp = replace(interp, dims=dims)
        if graph not in self._compiled:
            self._make(infer_params(interp, tensors), [graph])
            self._compiled[graph] = CompiledGraph(interp)
        return interp, tensors, decided

    def _interpreter(self, graph: str) -> Interpreter:
        if not isinstance(graph, str) or graph not in self._graphs:
            raise GraphError(f"there is no graph {graph!r}: the graphs are {list(self._graphs)}")
        fixed = checked_dims(self.config.dims, "RuntimeConfig")
        if isinstance(varying := self.config.varying, str) or not isinstance(varying, Collection):
            raise GraphError(f"RuntimeConfig: `varying` is a list of dimensions, got {varying!r}")
        if both := fixed.keys() & varying:
            raise GraphError(f"RuntimeConfig: {min(both)!r} is both in `dims` and in `varying`")
        for name in {*fixed, *varying} - self._seen_dims:
            self._seen_dims.add(name)
            if not any(checked.mentions(name) for checked in self._graphs.values()):
                warn(f"RuntimeConfig: nothing in the program names the dimension {name!r}")
        dtype = checked_dtype(self.config.default_dtype, "RuntimeConfig")
        if dtype is None or not dtype.is_float:
            raise GraphError(f"RuntimeConfig: default_dtype must be a float type, got {dtype}")
        dims = self._defaults | fixed
        return Interpreter(self._graphs, self._graphs[graph], dims, fixed, dtype, self._params.find)

    def _make_params(self, now: bool) -> None:
        """Makes the pending parameters. Unless `now`, skips graphs whose inputs could size them."""
        specs: dict[str, Param] = {}
        done, tolerated = [], () if now else (GraphError,)
        for name in self._pending:
            interp = self._interpreter(name)
            if not now:
                if any(spec.shape is None for spec in interp.graph.inputs):
                    continue
                free = {dim for spec in interp.graph.inputs for dim in names_in(spec.shape)}
                known = {d: n for d, n in interp.dims.items() if d in interp.fixed or d not in free}
                interp = replace(interp, dims=known)
            with contextlib.suppress(*tolerated):
                specs |= infer_params(interp)
                done.append(name)
        self._make(specs, done)

    def _make(self, specs: Mapping[str, Param], done: Sequence[str]) -> None:
        self._params.make(specs)
        self._pending = [name for name in self._pending if name not in done]
        if not self._pending:
            self._params.file = None
            if unknown := sorted(self._params.unclaimed.keys() - self._declared_keys()):
                raise GraphError(f"Executor: the program has no parameter {unknown[0]!r}")

    def _declared_keys(self) -> set[str]:
        return {f"{g.name}/{p.name}" for g in self._graphs.values() for p in g.params}


class _Intermediates(Mapping[str, Tensor]):
    """`Result.values`. A compiled run keeps only outputs, so the others are built on demand."""

    def __init__(self, graph: CheckedGraph, build: Callable[[], dict[str, Any]]) -> None:
        self._graph, self._build = graph, functools.cache(build)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(f"graph {self._graph.name!r} has no value {name!r}")
        values = self._build()
        tensor: Tensor = own_tensor(values[name if name in values else self._graph.outputs[name]])
        return tensor

    @functools.cached_property
    def _names(self) -> dict[str, None]:
        graph = self._graph
        declared = [*(i.name for i in graph.inputs), *(p.name for p in graph.params)]
        made = [value for node, _ in graph.steps for value in node.outputs]
        return dict.fromkeys([*declared, *made, *graph.outputs])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _snapshot(
    interp: Interpreter, inputs: Sequence[Tensor], params: Mapping[str, Tensor]
) -> Callable[[], dict[str, Any]]:
    """A function that runs the graph on the inputs, parameters and random state as they are now.

    Nothing is copied, unless one of the tensors is written while the function lives.
    """
    tensors = *Tensor._generator, *inputs, *params.values()
    reads = [(x._storage.device, *x._read()) for x in tensors]
    count, was_training, was_recording = len(inputs), settings.current().training, mode.recording

    def rerun() -> dict[str, Any]:
        seed, counter, *copies = [Tensor._on(*read) for read in reads]
        old_params = dict(zip(params, copies[count:], strict=True))

        def find(key: str, spec: Param) -> Tensor:
            return old_params[key] if key in old_params else interp.find_param(key, spec)

        with LOCK, settings.Context(TRAINING=was_training), recording(was_recording):
            current, RandomOps._generator = RandomOps._generator, Generator(seed, counter)
            try:
                return replace(interp, find_param=find).run(copies[:count])
            finally:
                RandomOps._generator = current

    return rerun
