"""`InferenceSession`, as in onnxruntime, and `load`, which gives a model that can be trained."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto, ValueInfoProto

from uopc import settings
from uopc.errors import GraphError
from uopc.graph import Executor, Input, RuntimeConfig
from uopc.graph.inputs import Unchecked
from uopc.onnx import options
from uopc.onnx.elements import element_of, name_of, numpy_type, widened
from uopc.onnx.loading.const_fold import fold_constants
from uopc.onnx.loading.importer import MAIN, import_model
from uopc.onnx.loading.protos import initializers_of
from uopc.onnx.loading.reader import ModelSource, read_model
from uopc.tensor import Tensor, no_grad

_IR_WITH_OVERRIDES = 4  # Before this version of the format, every initializer had to be an input.


class NodeArg(NamedTuple):
    """An input or an output. A size is a number, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def load(source: ModelSource, config: RuntimeConfig | None = None) -> Executor:
    """The model as a Program with the graph "forward", whose float weights have gradients."""
    program, weights = import_model(read_model(source), trainable=True)
    return Executor(program, config, params={key: Tensor(data) for key, data in weights.items()})


class InferenceSession:
    """Runs a model from a path, bytes or a ModelProto, on NumPy arrays.

    It runs on the first of `providers` that is available, or else on the default device. The
    dimensions named in `varying` are symbolic from the first run, not only once they have changed.
    """

    def __init__(
        self, path_or_bytes: ModelSource, sess_options: options.SessionOptions | None = None,
        providers: Sequence[Any] | None = None, provider_options: Any = None, *,
        varying: Sequence[str] = (), **others: Any,
    ) -> None:  # fmt: skip
        self._model, self._config = read_model(path_or_bytes), RuntimeConfig(varying=varying)
        self._options = sess_options or options.SessionOptions()
        self._device = options.device_for(providers, provider_options)
        options.warn_unless_among("argument", others, options.KEYWORD_HINTS)
        graph = self._model.proto.graph
        constants = initializers_of(graph)
        self._inputs = {i.name: i for i in graph.input if i.name not in constants}
        may_override = self._model.proto.ir_version >= _IR_WITH_OVERRIDES
        self._overridable = {i.name: i for i in graph.input if may_override and i.name in constants}
        self._outputs = {info.name: info for info in graph.output}
        self._executor = self._executor_for(())
        self._executors: dict[frozenset[str], Executor] = {frozenset(): self._executor}
        self._renamed: dict[tuple[Executor, tuple[Input, ...]], Executor] = {}

    def get_inputs(self) -> list[NodeArg]:
        return [*map(_node_arg, self._inputs.values())]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(_node_arg, self._model.proto.graph.output)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*map(_node_arg, self._overridable.values())]

    def get_providers(self) -> list[str]:
        return options.providers_for(self._device)

    def get_session_options(self) -> options.SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        model = self._model.proto
        custom = {entry.key: entry.value for entry in model.metadata_props}
        return ModelMetadata(
            model.producer_name, model.graph.name, model.graph.doc_string, model.domain,
            model.doc_string, model.model_version, custom,
        )  # fmt: skip

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any],
        run_options: options.RunOptions | None = None,
    ) -> list[Any]:  # fmt: skip
        """The named outputs, or all. A sequence is a list, and an empty optional is None."""
        names = output_names or [info.name for info in self._model.proto.graph.output]
        if isinstance(names, str) or not isinstance(input_feed, Mapping):
            raise TypeError("run: expected a list of the outputs' names, and a dict of the inputs")
        if unknown := [name for name in names if name not in self._outputs]:
            raise GraphError(f"there is no output {unknown[0]!r}: there are {list(self._outputs)}")
        fed = frozenset(input_feed.keys() & self._overridable.keys())
        if fed not in self._executors:
            self._executors[fed] = self._executor_for(fed)
        with no_grad(), self._settings():
            feeds = self._feeds(input_feed)
            values = self._unaliased(self._executors[fed], feeds)._outputs(MAIN, feeds)
            results = dict(zip(self._outputs, values, strict=True))
            return [_fetch(results[name], element_of(self._outputs[name].type)) for name in names]

    def _settings(self) -> settings.Context:
        threads = self._options.intra_op_num_threads
        return settings.Context(DEV=self._device, **{"THREADS": threads} if threads > 0 else {})

    def _executor_for(self, fed: Collection[str]) -> Executor:
        with no_grad(), self._settings():
            program, params = fold_constants(*import_model(self._model, fed=fed))
            return Executor(program, self._config, params=params)

    def _unaliased(self, executor: Executor, feeds: Mapping[str, Unchecked]) -> Executor:
        """If sizes with one name differ in these feeds, an Executor that names them apart."""
        main, sizes, inputs = executor.program.graphs[MAIN], dict[str, list[int]](), []
        for spec in main.inputs.values():
            names, shape = list(spec.shape or ()), getattr(feeds[spec.name].value, "shape", ())
            for axis, (name, size) in enumerate(zip(names, shape, strict=False)):
                if isinstance(name, str) and (seen := sizes.setdefault(name, [size]))[0] != size:
                    seen += [size] * (size not in seen)
                    names[axis] = f"{name}#{seen.index(size)}"
            inputs.append(spec._replace(shape=spec.shape and tuple(names)))
        if all(len(seen) == 1 for seen in sizes.values()):
            return executor
        if (key := (executor, tuple(inputs))) not in self._renamed:
            program, main = copy.copy(executor.program), copy.copy(main)
            main.inputs = {spec.name: spec for spec in inputs}
            program.graphs = program.graphs | {MAIN: main}
            self._renamed[key] = Executor(program, self._config, params=executor.named_params())
        return self._renamed[key]

    def _feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        optional = [name for name, i in self._inputs.items() if i.type.HasField("optional_type")]
        feeds = dict.fromkeys(optional) | dict(given)
        errors = [f"the input {name!r} is missing" for name in self._inputs if name not in feeds]
        known = self._inputs | self._overridable
        errors += [f"the model has no input {name!r}" for name in feeds if name not in known]
        if errors:
            raise GraphError(", and ".join(errors))
        return {name: Unchecked(_feed(name, known[name].type, x)) for name, x in feeds.items()}


def _feed(name: str, kind: TypeProto, value: Any) -> Any:
    if kind.HasField("optional_type"):
        return None if value is None else _feed(name, kind.optional_type.elem_type, value)
    if kind.HasField("sequence_type"):
        if not isinstance(value, list | tuple):
            raise GraphError(f"input {name!r}: expected a list, got {type(value).__name__}")
        return [_feed(name, kind.sequence_type.elem_type, item) for item in value]
    wanted = numpy_type(element_of(kind))
    try:
        array = np.asarray(value, wanted if isinstance(value, list | tuple) else None)
    except (ValueError, TypeError, OverflowError) as error:
        raise GraphError(f"input {name!r}: {error}") from None
    if array.dtype.name != wanted.name:
        raise GraphError(f"input {name!r}: expected {_type_name(kind)}, got {array.dtype.name}")
    return Tensor(widened(array))


def _fetch(value: Any, element: int) -> Any:
    if not isinstance(value, Tensor):
        return value and [_fetch(item, element) for item in value]
    return value.numpy().astype(numpy_type(element) if element else value.dtype.name, copy=False)


def _type_name(kind: TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    return f"tensor({name_of(element_of(kind))})"


def _node_arg(info: ValueInfoProto) -> NodeArg:
    dims = info.type.tensor_type.shape.dim
    shape = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in dims]
    return NodeArg(info.name, _type_name(info.type), shape)
