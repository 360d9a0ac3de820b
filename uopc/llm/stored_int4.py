"""Lets an int4 model take saved weights whose form is not the one that it has at the moment.

That is the symmetric form which earlier versions saved, or else its own, after it has taken those.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any

from uopc.dtype import dtypes
from uopc.llm import int4
from uopc.llm.mapped_weights import Parts
from uopc.llm.weights import Weights
from uopc.nn.loading import Loading
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed

_SYMMETRIC_PARTS, _SYMMETRIC_GROUP = 3, 32


def _other_forms(weights: Weights) -> Iterator[tuple[str, Parts]]:
    """For each matrix, empty parts in the form that it does not have."""
    for name, module in weights.int4_matrices().items():
        outputs, inputs = fixed(name, module.shape)
        parts: tuple[Tensor, ...]
        if len(weights.parts_of(name)) != _SYMMETRIC_PARTS:
            groups = -(-inputs // _SYMMETRIC_GROUP)
            words = Tensor.empty(outputs, groups, 1, 16, dtype=dtypes.int8)
            scales = Tensor.empty(outputs, groups, 1, 1, dtype=dtypes.bfloat16)
            parts = words, scales, Tensor.empty(0, inputs)
        elif weights.architecture.is_sensitive(module):
            parts = Tensor.empty(outputs, inputs, dtype=dtypes.int8), Tensor.empty(outputs)
        else:
            parts = int4.empty(outputs, inputs)
        yield name, {f"{name}.{n}": part for n, part in enumerate(parts)}


def parts_to_load(weights: Weights, loading: Loading) -> dict[str, Parts]:
    """By the names of the matrices that a state has in the other form."""
    return {
        name: parts
        for name, parts in _other_forms(weights)
        if all(map(loading.has, parts)) and not loading.has(f"{name}.{len(parts)}")
    }


def adopt_other_forms(weights: Weights, given: MutableMapping[str, Any]) -> bool:
    """Takes the matrices that `given` has in the other form, and drops its parts left over."""
    found = False
    for name, parts in list(_other_forms(weights)):
        if all(_is_like(given.get(key), part) for key, part in parts.items()):
            for key in set(weights.parts_of(name)) - parts.keys():
                given.pop(key, None)
            weights.replace(name, {key: given[key] for key in parts})
            found = True
    return found


def _is_like(x: object, like: Tensor) -> bool:
    return isinstance(x, Tensor) and (x.shape, x.dtype) == (like.shape, like.dtype)
