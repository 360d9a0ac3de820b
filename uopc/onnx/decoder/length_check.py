"""Builds a decoder's graph on caches that grow in place, and checks that no output can change.

Caches and the mask reach the nodes as views of their filled part, whose length is symbolic. So no
node reads the spare capacity, and a node that cannot be built for every length fails the check.
The rest is a taint analysis: the length may flow into shapes, positions and masks, but into no
other value that reaches an output.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from uopc.errors import GraphError
from uopc.graph.interpreter import Interpreter, ReadsAValueError
from uopc.graph.records import Node
from uopc.graph.registry import Op
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp, toposort
from uopc.onnx.decoder.kv_rewrite import Declined, Past, rewrite_appends
from uopc.onnx.registry import producers_of, type_of_op
from uopc.onnx.values import AnyValue, is_symbolic
from uopc.tensor import Tensor
from uopc.tensor.sizes import at_most

# The inputs at which a length is a size, a position, or the angle of a position.
_SIZES_AND_POSITIONS = {
    "Attention": {6}, "ConstantOfShape": {0}, "Cos": {0}, "Expand": {1}, "Gather": {1},
    "GatherElements": {1}, "GatherND": {1}, "GroupQueryAttention": {5, 6, 9},
    "MultiHeadAttention": {4}, "Pad": {1}, "Range": {0, 1}, "Reshape": {1},
    "RotaryEmbedding": {1, 3}, "ScatterElements": {1}, "ScatterND": {1}, "Shape": {0}, "Sin": {0},
    "Size": {0}, "Slice": {1, 2}, "Split": {1}, "Tile": {1}, "Trilu": {1},
}  # fmt: skip
# Combined with a position by one of these, the length gives another position, or a mask.
_WITH_A_POSITION = {"Add", "Sub", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# Applied to constants, these count the elements that they reduce.
_COUNTING = {
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSum",
    "ReduceSumSquare",
}  # fmt: skip


def check_length_independent(
    interp: Interpreter, pasts: Mapping[str, Past], inputs: dict[str, AnyValue], length: UOp
) -> dict[str, AnyValue]:
    """Returns the outputs other than the presents, after `length` tokens, or raises `Declined`."""
    interp = replace(interp, graph=rewrite_appends(interp.graph, pasts))
    passing = {node.name: past for past in pasts.values() for node in past.passthroughs}
    values = interp.declared_params() | inputs
    taint = _LengthTaint(values, inputs, length)
    for number, (node, op) in enumerate(interp.graph.steps):
        try:
            interp.run_steps(values, range(number, number + 1))
        except ReadsAValueError:
            why = "it needs values on the host, so that what it does may change with each token"
            raise Declined.at(node, taint.suspect(node), why) from None
        except GraphError as error:
            why = f"it cannot be built for every length of the cache: {error.__cause__}"
            raise Declined.at(node, taint.suspect(node), why) from None
        past = passing.get(node.name)
        if past is not None:
            if not _is_same(given := values[node.inputs[0] or ""], values[node.outputs[0]]):
                raise Declined.at(node, node.inputs[0], past.mismatch)
            values[node.outputs[0]] = given
        taint.propagate(node, op)
    producers = producers_of(node for node, _ in interp.graph.steps)
    for output, name in interp.graph.outputs.items():
        taint.require_independent(output, name, producers.get(name))
    return {output: values[name] for output, name in interp.graph.outputs.items()}


def _is_same(a: Tensor, b: Tensor) -> bool:
    """A slice that now takes everything counts. A size guard notices when it no longer does."""
    whole, part = a.uop, b.uop
    if part.op is Ops.SLICE and part.source is whole and set(part.arg.steps) == {1}:
        return all(map(at_most, a.shape, b.shape))
    return whole is part or (0 in a.shape and (a.shape, a.dtype) == (b.shape, b.dtype))


class _LengthTaint:
    def __init__(self, values: dict[str, AnyValue], inputs: Iterable[str], past: UOp) -> None:
        self._values = values
        self._varies = functools.cache(lambda size: past in toposort([size]))
        self._fed: set[str | None] = set(inputs)  # Values that depend on the inputs' elements.
        self._positions: set[str | None] = {"position_ids"}
        self._tainted: dict[str | None, Declined] = {}  # With the node where the length entered.

    def _any_varies(self, sizes: Iterable[object]) -> bool:
        return any(isinstance(size, UOp) and self._varies(size) for size in sizes)

    def _in_shape(self, name: str | None) -> bool:
        value = self._values.get(name or "")
        items = value if isinstance(value, list) else [value]
        return any(self._any_varies(getattr(item, "shape", ())) for item in items)

    def _in_elements(self, name: str | None) -> bool:
        value = self._values.get(name or "")
        if isinstance(value, np.ndarray) and is_symbolic(value) and name not in self._positions:
            return self._any_varies(value.flat)
        return name in self._tainted

    def suspect(self, node: Node) -> str | None:
        """The input that most likely brought the length to a node."""
        for test in self._in_elements, self._in_shape, self._fed.__contains__, bool:
            for name in filter(test, node.inputs):
                return name
        return None

    def propagate(self, node: Node, op: Op) -> None:
        kind, result = type_of_op(node.op), self._values[node.outputs[0]]
        elements_read = () if kind in ("Shape", "Size") else node.inputs
        if is_fed := not self._fed.isdisjoint(elements_read):
            self._fed.update(node.outputs)
        has_position = not self._positions.isdisjoint(elements_read)
        is_int = isinstance(result, Tensor) and result.dtype.is_int
        if kind in ("Range", "CumSum") or (has_position and (is_int or not is_fed)):
            self._positions.update(node.outputs)
        if has_position and kind in _WITH_A_POSITION:
            return
        if (reason := self._taint_reason(node, op, kind, is_fed)) is not None:
            for name in node.outputs:
                if not isinstance(self._values[name], np.ndarray):  # A host array shows its sizes.
                    self._tainted[name] = reason

    def _taint_reason(self, node: Node, op: Op, kind: str, is_fed: bool) -> Declined | None:
        """How the length got into the elements of a node's results, if it did."""
        for index, name in enumerate(node.inputs):
            if self._in_elements(name) and index not in _SIZES_AND_POSITIONS.get(kind, ()):
                why = "it takes the cache's length as a number"
                return self._tainted.get(name) or Declined.at(node, name, why)
        if op.subgraphs:
            for name in filter(self._in_shape, node.inputs):
                return Declined.at(node, name, "it shows the cache's length to a subgraph")
        counts = kind == "ReduceMean" or (kind in _COUNTING and not is_fed)
        if counts and self._growing_axes(node.inputs[0]) > self._growing_axes(node.outputs[0]):
            return Declined.at(node, node.inputs[0], "it counts the positions of the cache")
        return None

    def _growing_axes(self, name: str | None) -> int:
        return sum(self._any_varies([size]) for size in self._values[name or ""].shape)

    def require_independent(self, output: str, name: str, node: Node | None) -> None:
        if name in self._tainted:
            raise Declined(f"{self._tainted[name]}, and the output {output!r} depends on that")
        if self._in_elements(name) or self._in_shape(name):
            where = "shape" if self._in_shape(name) else "value"
            why = f"the cache's length is in the {where} of the output {output!r}"
            raise Declined(why) if node is None else Declined.at(node, self.suspect(node), why)
