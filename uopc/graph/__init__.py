"""Models as data: a `Program` of named graphs, and an `Executor` that compiles and runs them.

A node names an op, which is a Python function of tensors (`registry.py`). An Executor validates
the graphs and sorts their nodes (`check.py`). To run one it interprets the nodes under `jit`, so
the first run traces and compiles and later runs replay (`segments.py`). The same interpreter, on
empty tensors, finds the shapes of parameters (`shape_inference.py`). Nothing here looks inside an
op: fusion, scheduling and gradients are those of any other code on tensors.
"""

from uopc.graph import calls, layers, ops  # noqa: F401  They register the built-in ops.
from uopc.graph.executor import Executor, Result, RuntimeConfig
from uopc.graph.program import Graph, Program, Value
from uopc.graph.records import Input, Node, Param
from uopc.graph.registry import OpContext, register_op

__all__ = [
    "Executor",
    "Graph",
    "Input",
    "Node",
    "OpContext",
    "Param",
    "Program",
    "Result",
    "RuntimeConfig",
    "Value",
    "register_op",
]
