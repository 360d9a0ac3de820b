"""Builds contractions over labelled axes, as einsum does. Every matmul and convolution is one.

There is no matmul op: both operands are broadcast over all the labels, multiplied and summed.
`ir/contraction.py` recognises that pattern again, for the scheduler.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from uopc.ir import dag
from uopc.ir.ops import Ops
from uopc.ir.uop import Dim, Shape, UOp, const
from uopc.tensor.ops.base import T, needs_grad

Labels: TypeAlias = tuple[Hashable, ...]
Mask: TypeAlias = Callable[[Labels, Shape], UOp]  # Where terms count, from `index_along`.


def _aligned(x: UOp, labels: Labels, order: Sequence[Hashable], shape: Shape) -> UOp:
    """`x`, whose axes have `labels`, permuted and broadcast to the axes `order` of `shape`."""
    permutation, unexpanded = _alignment(x.shape, labels, tuple(order))
    return dag.expand(dag.reshape(dag.permute(x, permutation), unexpanded), shape)


@functools.lru_cache(maxsize=1024)
def _alignment(shape: Shape, labels: Labels, order: Labels) -> tuple[list[int], Shape]:
    sizes = {label: size for label, size in zip(labels, shape, strict=True) if size != 1}
    wanted = iter([labels.index(label) for label in order if label in sizes])
    permutation = [axis if size == 1 else next(wanted) for axis, size in enumerate(shape)]
    return permutation, tuple([sizes.get(label, 1) for label in order])


def index_along(label: Hashable, labels: Sequence[Hashable], shape: Shape) -> UOp:
    """The index along an axis. The compiler turns comparisons of these into loop bounds."""
    if label not in labels:
        return const(0)
    return _aligned(dag.iota(shape[labels.index(label)]), (label,), labels, shape)


def contraction(
    a: UOp, left: Labels, b: UOp, right: Labels, out: Labels, shape: Shape,
    visible: Mask | None = None,
) -> UOp:  # fmt: skip
    """Sums `a * b` into the axes `out` of `shape`. Axes of size 1 broadcast, or are summed into.

    `left` and `right` label the axes of `a` and `b`.
    """
    axes = zip(left + right, a.shape + b.shape, strict=True)
    sizes: dict[Hashable, Dim] = {}
    for label, size in axes:  # Of two equal sizes, a number is better than an expression.
        if size != 1 and not isinstance(sizes.get(label), int):
            sizes[label] = size
    kept = [label for label, size in zip(out, shape, strict=True) if size != 1 and label in sizes]
    order = kept + [label for label in sizes if label not in kept]
    whole = tuple([sizes[label] for label in order])
    terms = _aligned(a, left, order, whole) * _aligned(b, right, order, whole)
    if visible is not None and (mask := visible(tuple(order), whole)).shape:
        terms = mask.where(terms, 0)
    summed = dag.reduce(terms, Ops.ADD, range(len(kept), len(order)))
    summed = dag.reshape(summed, tuple([sizes[label] if label in kept else 1 for label in out]))
    return dag.expand(summed, shape)


def contract(
    a: T, left: Labels, b: T, right: Labels, out: Labels, shape: Shape, visible: Mask | None = None
) -> T:
    """`contraction` of two tensors of one type. Each gradient is another contraction."""

    def rule(grad: T, _: T, a: T, b: T) -> list[T | None]:
        return [
            contract(grad, out, b, right, left, a.shape, visible) if needs_grad(a) else None,
            contract(a, left, grad, out, right, b.shape, visible) if needs_grad(b) else None,
        ]

    return a._apply(lambda a, b: contraction(a, left, b, right, out, shape, visible), rule, b)


def batch_labels(count: int) -> Labels:
    """Labels for leading axes, counted from the right, since broadcasting aligns them so."""
    return tuple(range(-count, 0))
