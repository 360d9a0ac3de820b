"""Runs a model on an Executor, which traces and compiles it. `session.py` avoids that if it can."""

import copy
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from uopc.engine.locks import LOCK
from uopc.engine.observe.recorder import unobserved
from uopc.errors import GraphError
from uopc.graph import Executor, Input, Program, RuntimeConfig
from uopc.graph.inputs import Unchecked
from uopc.onnx import ops, stored_model  # noqa: F401  It registers the operators.
from uopc.onnx.elements import widened
from uopc.onnx.interface import Interface
from uopc.onnx.loading import MAIN
from uopc.onnx.source import Source
from uopc.onnx.stored_model import StoredModel
from uopc.tensor import Tensor, no_grad


def imported(
    source: Source, fed: Collection[str] = ()
) -> tuple[Program, dict[str, Any], Interface, dict[str, str | None]]:
    """The Program for inference, its weights as arrays, its interface and its external files."""
    from uopc.onnx.loading.importer import import_model
    from uopc.onnx.loading.inference import prepare_for_inference
    from uopc.onnx.loading.protos import interface_of
    from uopc.onnx.loading.reader import read_model

    program, weights = import_model(model := read_model(source), fed=fed)
    prepare_for_inference(program, weights)
    used = {key: weights[key] for key in (f"{MAIN}/{x}" for x in program.graphs[MAIN].params)}
    return program, used, interface_of(model.proto), model.external_files


class Runner:
    def __init__(
        self, source: Source, digest: str | None, stored: StoredModel | None, varying: Sequence[str]
    ) -> None:
        """`digest` is the one that the source had when the session began."""
        self._source, self._digest, self._config = source, digest, RuntimeConfig(varying=varying)
        self._identity = stored and stored.identity  # Of the model with its external data.
        if stored is not None and (found := _restored(stored)) is not None:
            self.interface, (program, params) = stored.interface, found
        else:
            program, weights, self.interface, external = (
                self._import_again(()) if stored else imported(source)
            )
            # Kernels rely on every byte of a bool being 0 or 1.
            arrays = {
                k: x.view(np.uint8) != 0 if x.dtype == bool else x for k, x in weights.items()
            }
            stored = None if digest is None else stored_model.store(
                source, digest, external, self.interface, program._json().encode(), arrays
            )  # fmt: skip
            if digest is not None and self.interface.overridable and not self._identity:
                self._identity = stored_model.identity_of(source, digest, external)
            params = (
                _mapped(program, stored) if stored else {k: Tensor(x) for k, x in arrays.items()}
            )
        self.stored = stored
        self.executor = Executor(program, self._config, params=params)
        self._executors = {frozenset[str](): self.executor}
        self._renamed: dict[tuple[Executor, tuple[Input, ...]], Executor] = {}

    def _import_again(self, fed: Collection[str]) -> Any:
        source, digest = self._source, self._digest
        if source.digest() == digest:
            *_, external = parts = imported(source, fed)
            if not digest or stored_model.identity_of(source, digest, external) == self._identity:
                return parts
        why = "it has been overwritten since the session read it: make a new session"
        raise GraphError(f"cannot import {source.label} again: {why}")

    def run(self, feeds: Mapping[str, Any], on_trace: Callable[..., None] | None) -> dict[str, Any]:
        """Takes checked feeds. `on_trace` sees only traces of the whole, unchanged graph."""
        fed = frozenset([info.name for info in self.interface.overridable if info.name in feeds])
        if fed not in self._executors:
            program, weights, *_ = self._import_again(fed)
            params = {key: Tensor(array) for key, array in weights.items()}
            self._executors[fed] = Executor(program, self._config, params=params)
        with no_grad():
            inputs = {name: Unchecked(_as_tensors(value)) for name, value in feeds.items()}
            executor = self._unaliased(self._executors[fed], inputs)
            values = executor._outputs(
                MAIN, inputs, on_trace if executor is self.executor else None
            )
            return dict(zip(executor.program.graphs[MAIN].outputs, values, strict=True))

    @property
    def is_one_plan(self) -> bool:
        compiled = self.executor._compiled.get(MAIN)
        return compiled is None or not compiled.splits

    def rehearse(self, feeds: Mapping[str, Any]) -> None:
        """A run that leaves no trace but `jit`'s: nothing observes it, and it draws no numbers."""
        with LOCK, unobserved():
            state = [(x, x._frozen()) for x in Tensor._generator]
            try:
                self.run(feeds, None)
            finally:
                for tensor, before in state:
                    tensor._write(before)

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


def _restored(stored: StoredModel) -> tuple[Program, dict[str, Tensor]] | None:
    """None if the weights are damaged, or the Program has arrays that JSON cannot hold."""
    for memory in stored.weights.values():
        if not memory.is_checked:
            if not memory.is_intact():
                return None
            memory.release_pages()  # Most are only read to be packed, which the cache has done.
    try:
        program = Program._from_document(json.loads(stored.program))
    except GraphError:
        return None
    return program, _mapped(program, stored)


def _mapped(program: Program, stored: StoredModel) -> dict[str, Tensor]:
    specs: dict[str, Any] = {f"{MAIN}/{n}": x for n, x in program.graphs[MAIN].params.items()}
    return {
        key: Tensor._from_mapped(x, f"{stored.identity} {key}", specs[key].shape, specs[key].dtype)
        for key, x in stored.weights.items()
    }


def _as_tensors(value: Any) -> Any:
    if value is None or isinstance(value, list):
        return value and [*map(_as_tensors, value)]
    return Tensor(widened(value))
