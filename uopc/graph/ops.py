"""The built-in ops that have no parameters."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from uopc.dtype import dtypes, storage_type, to_dtype
from uopc.graph.registry import OpContext, built_in
from uopc.ir.uop import UOp
from uopc.tensor import Tensor


def _reduction(name: str) -> None:
    @built_in(name)
    def reduce(x: Tensor, *, dims: int | Sequence[int] = (), keepdim: bool = False) -> Any:
        return getattr(x, name)(None if dims == () else dims, keepdim)


def _unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    built_in(name)(lambda x: function(x))  # The lambda hides the method's optional parameters.


def _binary(name: str, function: Callable[[Tensor, Tensor], Any]) -> None:
    built_in(name)(lambda a, b: function(a, b))


for _name in "neg", "relu", "silu", "sigmoid", "tanh", "exp", "log", "sqrt":
    _unary(_name, getattr(Tensor, _name))
for _name in "add", "sub", "mul", "mod", "pow", "matmul", "eq", "ne", "lt", "le", "gt", "ge":
    _binary(_name, getattr(operator, _name))
for _name in "sum", "mean", "max", "min":
    _reduction(_name)
_binary("div", operator.truediv)
built_in("identity")(lambda x: x)
built_in("transpose")(lambda x: x.transpose(-2, -1))
built_in("not")(lambda x: x.eq(0))
built_in("and")(lambda a, b: a.ne(0) & b.ne(0))
built_in("or")(lambda a, b: a.ne(0) | b.ne(0))
built_in("fused_add_relu")(lambda a, b: (a + b).relu())
built_in("fused_sub_relu")(lambda a, b: (a - b).relu())
built_in("fused_matmul_relu")(lambda a, b: (a @ b).relu())
built_in("fused_matmul_add")(lambda a, b, c: a @ b + c)


@built_in("gelu")
def _gelu(x: Tensor, *, approximate: str = "tanh") -> Tensor:
    return x.gelu(approximate)


@built_in("var")
def _var(
    x: Tensor, *, dims: int | Sequence[int] = (), keepdim: bool = False, correction: int = 1
) -> Tensor:
    return x.var(None if dims == () else dims, keepdim, correction)


@built_in("softmax")
def _softmax(x: Tensor, *, dim: int = -1) -> Tensor:
    return x.softmax(dim)


@built_in("cast")
def _cast(x: Tensor, *, dtype: str) -> Tensor:
    return x.cast(dtype)


def _sizes(context: OpContext, shape: Any) -> list[Any]:
    if not isinstance(shape, tuple):
        raise ValueError(f"expected a list of sizes, got {shape!r}")
    return [context.size(size) for size in shape]


@built_in("reshape", context=True)
@built_in("view", context=True)
def _reshape(context: OpContext, x: Tensor, *, shape: Any) -> Tensor:
    return x.reshape(_sizes(context, shape))


@built_in("expand", context=True)
def _expand(context: OpContext, x: Tensor, *, shape: Any) -> Tensor:
    return x.expand(_sizes(context, shape))


@built_in("permute")
def _permute(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


@built_in("concat")
def _concat(first: Tensor, *others: Tensor, dim: int = 0) -> Tensor:
    if any(other is None for other in others):
        raise ValueError("no input of concat can be left out")
    return first.cat(*others, dim=dim)


def _chunks(attributes: Mapping[str, Any], _: object) -> int | None:
    return chunks if type(chunks := attributes["chunks"]) is int else None


@built_in("split", outputs=_chunks)
def _split(x: Tensor, *, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    if len(parts := x.chunk(chunks, dim)) != chunks:
        raise ValueError(f"an axis of size {x.shape[dim]} does not split into {chunks} chunks")
    return parts


@built_in("embedding")
def _embedding(indices: Tensor, table: Tensor) -> Tensor:
    if not indices.dtype.is_int or table.ndim != 2:
        got = f"{indices.dtype.name} indices and a table of shape {table.shape}"
        raise ValueError(f"expected integer indices and a table with two axes, got {got}")
    return table[indices._checked_index("embedding", table.shape[0], negatives=False)]


@built_in("linear")
def _linear(x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    return x @ w if b is None else x @ w + b


@built_in("layer_norm")
def _layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    ranks = [part.ndim for part in (weight, bias) if part is not None]
    x = x.layernorm(tuple(range(-max([1, *ranks]), 0)), eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@built_in("dropout")
def _dropout(x: Tensor, *, p: float = 0.5) -> Tensor:
    return x.dropout(p)


@built_in("cross_entropy")
def _cross_entropy(
    logits: Tensor, labels: Tensor, *, reduction: str = "mean", ignore_index: int = -100
) -> Tensor:
    if logits.ndim > 2:  # Tensor's method wants the classes on axis 1.
        order = 0, -1, *range(1, logits.ndim - 1)
        logits = logits.permute(order)
        labels = labels.permute(order) if labels.ndim == logits.ndim else labels
    return logits.cross_entropy(labels, reduction, ignore_index=ignore_index)


@built_in("mse_loss")
def _mse_loss(predicted: Tensor, target: Tensor) -> Tensor:
    if predicted.shape != target.shape:
        raise ValueError(f"the shapes {predicted.shape} and {target.shape} differ")
    return (predicted - target).square().mean()


@built_in("constant", context=True)
def _constant(
    context: OpContext, *, value: Any, dtype: str | None = None, shape: Any = None
) -> Any:
    tensor = Tensor(given := context.size(value) if isinstance(value, str) else value)
    # A size is int32 if it fits, but a symbolic one has to take the type that its bound needs.
    if dtype is None and isinstance(given, UOp) and dtypes.from_py(given.low) is not tensor.dtype:
        raise ValueError(f"{value!r} varies, and may or may not fit int32: give a dtype")
    if dtype is not None or (tensor.dtype.is_float and not isinstance(value, np.ndarray)):
        wanted = context.default_dtype if dtype is None else to_dtype(dtype)
        if isinstance(value, str):
            tensor = tensor.cast(wanted)
        elif _holds(wanted, np.asarray(value)):
            tensor = Tensor(value, dtype=wanted)
        else:
            raise ValueError(f"{wanted.name} cannot hold the value")
    return (tensor if shape is None else tensor.expand(_sizes(context, shape))).detach()


def _holds(dtype: Any, values: np.ndarray[Any, Any]) -> bool:
    """Whether `dtype` can represent the values. A float may be rounded, but not to infinity."""
    with np.errstate(all="ignore"):
        held = values.astype(storage_type(dtype) if dtype is not dtypes.bfloat16 else np.float32)
    if dtype.is_float:
        return np.array_equal(np.isinf(held), np.isinf(values))
    return np.array_equal(held, values)


@built_in("range", context=True)
def _range(context: OpContext, *, stop: int | str, start: int | str = 0, step: int = 1) -> Tensor:
    return Tensor.arange(context.size(start), context.size(stop), step, dtype=dtypes.int64)
