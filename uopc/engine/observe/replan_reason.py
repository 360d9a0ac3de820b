"""Tells DEBUG why no cached plan could serve a graph."""

from collections.abc import Sequence
from typing import Any

from uopc.ir.ops import Ops


def why_new(key: Any, cached: Sequence[Any]) -> str:
    """Compares a key of `plan_for` with the `cached` ones, of which the latest is first."""
    signature, device, settings, _ = key
    if same := next((other for other in cached if other[0] == signature), None):
        if same[1] != device:
            return "a known graph on another device"
        return "a known graph " + ("with other settings" if same[2] != settings else "newly tuned")
    nodes = signature[0]
    for (others, *_), *_ in cached:
        if len(others) == len(nodes) and all(map(_is_same_step, nodes, others)):
            return "a known graph " + _first_difference(nodes, others)
    return "a new graph"


def _is_same_step(node: Any, other: Any) -> bool:
    """Whether two entries of a signature apply one op to the same sources."""
    return bool(node[0] is other[0] and node[4:] == other[4:])


def _first_difference(nodes: Sequence[Any], others: Sequence[Any]) -> str:
    for (op, dtype, arg, shape, *_), (_, old_dtype, old_arg, old_shape, *_) in zip(
        nodes, others, strict=True
    ):
        if shape != old_shape:
            return f"with the shape {_shown(shape)}, not {_shown(old_shape)}"
        if dtype is not old_dtype:
            return f"with {dtype.name}, not {old_dtype.name}"
        if arg != old_arg:
            what = {Ops.CONST: "the constant", Ops.VAR: "the bounds"}.get(op, op.name)
            return f"with {what} {arg}, not {old_arg}"
    return "whose results are stored differently"


def _shown(shape: Sequence[int]) -> str:
    return str(shape).replace("-1", "?")  # A signature has -1 for a symbolic size.
