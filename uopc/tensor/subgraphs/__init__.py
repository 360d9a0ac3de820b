"""Functions that trace another function, and use its graph: loops and `checkpoint`."""

from uopc.tensor.subgraphs.checkpoint import checkpoint
from uopc.tensor.subgraphs.loops import scan, while_loop

__all__ = ["checkpoint", "scan", "while_loop"]
