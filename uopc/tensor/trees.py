"""Nested containers of arguments and results."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of lists, tuples, dicts and dataclasses, with `function` of everything else."""
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        mapped.update({name: map_leaves(function, item) for name, item in tree.items()})
        return mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        mapped = copy.copy(tree)
        vars(mapped).update(map_leaves(function, vars(tree)))
        return mapped
    return function(tree)
