"""A decoder's inputs besides its past: their defaults, and which of their axes count tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from uopc.errors import GraphError
from uopc.graph.records import Input
from uopc.ir.symbolic import as_dim, evaluate
from uopc.ir.uop import Dim, UOp
from uopc.onnx.values import Host
from uopc.tensor import Tensor

_MASK, TOTAL_LENGTH = "attention_mask", "total_sequence_length"


class Feeds:
    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self._inputs = inputs
        usual = [name for name in ("input_ids", "inputs_embeds") if name in inputs]
        self.tokens = [*usual, *inputs][0]

    def completed(
        self, given: Mapping[str, Any], before: Host, capacity: int
    ) -> tuple[dict[str, Host], Host]:
        """Adds defaults to `given`. Also returns `before`, the mask so far, with the new tokens."""
        if unknown := [name for name in given if name not in self._inputs]:
            raise GraphError(f"Decoder: {unknown[0]!r} is not among {list(self._inputs)}")
        mask = self._mask(given, before, capacity)
        counts, length = mask.cumsum(1), before.shape[1]
        defaults = {
            _MASK: mask,
            "position_ids": np.maximum(counts[:, length:] - 1, 0),
            "cache_position": np.arange(length, mask.shape[1]),
            "seqlens_k": counts[:, -1] - 1,
            TOTAL_LENGTH: mask.shape[1],
            "use_cache_branch": length > 0,
        }
        feeds = {}
        for name, declared in self._inputs.items():
            if name not in given and name not in defaults:
                raise GraphError(f"Decoder: the input {name!r} is missing")
            value = given[name] if name in given else _to_declared_rank(declared, defaults[name])
            feeds[name] = _to_declared_type(declared, value)
        return feeds, mask

    def _mask(self, given: Mapping[str, Any], before: Host, capacity: int) -> Host:
        if len(shape := np.shape(given.get(self.tokens, ()))) < 2 or 0 in shape[:2]:
            raise GraphError(f"Decoder: expected {self.tokens!r} as (batch, tokens), got {shape}")
        (batch, new), (rows, length) = shape[:2], before.shape
        if length and batch != rows:
            raise GraphError(f"Decoder: the batch had {rows} rows and now has {batch}: reset first")
        if length + new > capacity:
            raise GraphError(
                f"Decoder: the cache is full: it holds {length} of {capacity} tokens, and cannot "
                f"take {new} more: reset it, or make a Decoder with a larger capacity"
            )
        mask = np.ones((batch, length + new), np.int64)
        mask[:, :length] = before if length else 1
        if _MASK in given and len(self._inputs[_MASK].shape or mask.shape) == 2:
            if np.shape(given[_MASK]) != mask.shape:
                raise GraphError(
                    f"Decoder: {_MASK!r} covers the old and the new tokens: expected the shape "
                    f"{mask.shape}, got {np.shape(given[_MASK])}"
                )
            mask[:] = np.asarray(given[_MASK]) != 0
        return mask

    def symbolic(self, feeds: Mapping[str, Host], past: UOp, new: Dim) -> dict[str, Tensor | Dim]:
        """Converts `feeds` to tensors, with symbolic sizes on the axes that seem to count tokens.

        A size is replaced only by one that now equals it, so a wrong guess costs only speed.
        """
        total = as_dim(past + new)
        inputs: dict[str, Tensor | Dim] = {}
        for name, array in feeds.items():
            if name == TOTAL_LENGTH and array.tolist() in (evaluate(total), [evaluate(total)]):
                inputs[name] = total
                continue
            shape: list[Dim] = []
            for axis, size in enumerate(array.shape):
                guess = self._guess_size(name, axis, array.ndim, total, new)
                shape.append(guess if guess is not None and evaluate(guess) == size else size)
            inputs[name] = Tensor._from_array(array, tuple(shape))
        return inputs

    def _guess_size(self, name: str, axis: int, rank: int, total: Dim, new: Dim) -> Dim | None:
        size = (self._inputs[name].shape or [None] * rank)[axis]
        if isinstance(size, int) or (axis == 0 and name != "cache_position") or "encoder" in name:
            return None
        if "mask" in name or "bias" in name:
            return total if axis == rank - 1 else new if axis == rank - 2 else None
        is_named_alike = size is not None and size in (self._inputs[self.tokens].shape or ())[1:2]
        counts_new = is_named_alike or "position" in name or (name, axis) == (self.tokens, 1)
        return new if counts_new else None


def _to_declared_rank(declared: Input, value: Any) -> Host:
    """Models differ on whether a length is a scalar, a vector or a column."""
    array = np.asarray(value)
    more = len(declared.shape or ()) - array.ndim if array.ndim < 2 else 0
    return array.reshape(array.shape + (1,) * more)


def _to_declared_type(declared: Input, value: Any) -> Host:
    """Checks the shape, and casts to the declared dtype unless that would change an integer."""
    array = np.asarray(value)
    dtype = np.dtype(declared.dtype.name) if declared.dtype else array.dtype
    sizes = zip(declared.shape or (), array.shape, strict=False)
    fits = declared.shape is None or len(declared.shape) == array.ndim
    fits = fits and all(size == given for size, given in sizes if isinstance(size, int))
    if fits and (array.dtype == dtype or array.dtype.kind in "biuf"):
        converted = array.astype(dtype, copy=False)
        if converted is array or dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise GraphError(
        f"Decoder: the input {declared.name!r} must be {dtype}{list(declared.shape or ())}, got "
        f"{array.dtype}{list(array.shape)}"
    )
