"""Matrix multiplication and Einstein summation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Self, cast

from uopc.dtype import DTypeLike, to_dtype
from uopc.errors import ShapeError
from uopc.ir.symbolic import elements, product
from uopc.ir.uop import Dim
from uopc.tensor.arguments import try_broadcast
from uopc.tensor.mixed_precision import narrowed
from uopc.tensor.ops.base import T, TensorBase, require_tensors
from uopc.tensor.ops.contraction import Labels, batch_labels, contract
from uopc.tensor.ops.promotion import accumulator, common_type, sum_type
from uopc.tensor.sizes import same_size


class MatmulOps(TensorBase):
    def dot(self, w: Self, dtype: DTypeLike | None = None) -> Self:
        """The matrix product, as NumPy's `matmul`: leading axes broadcast, and 1-d is a vector."""
        require_tensors("matmul", other=w)
        problem = ""
        if not (self.shape and w.shape):
            problem = "each needs at least one axis"
        elif not same_size(inner := self.shape[-1], other := w.shape[-min(w.ndim, 2)]):
            problem = f"the inner sizes {inner} and {other} differ"
        elif (batch := try_broadcast(self.shape[:-2], w.shape[:-2])) is None:
            problem = "the leading axes do not broadcast"
        if problem or batch is None:
            raise ShapeError(f"matmul: cannot multiply {self.shape} by {w.shape}: {problem}")
        rows, columns = self.shape[-2:-1], w.shape[-1:] if w.ndim > 1 else ()
        row, column = ("row",) * len(rows), ("column",) * len(columns)
        left = (*batch_labels(self.ndim - 2), *row, "inner")
        right = (*batch_labels(w.ndim - 2), "inner", *column)
        out, shape = batch_labels(len(batch)) + row + column, batch + rows + columns
        x, w = narrowed(self, w) if dtype is None else (self, w)
        work = accumulator(result := common_type([x, w]) if dtype is None else to_dtype(dtype))
        product: Self = contract(x.cast(work), left, w.cast(work), right, out, shape)
        return product.cast(result)

    def matmul(self, x: Self, reverse: bool = False, dtype: DTypeLike | None = None) -> Self:
        """`self @ x`, or `x @ self` if `reverse`. The sum is formed in `dtype`, if given."""
        require_tensors("matmul", other=x)
        return x.dot(self, dtype) if reverse else self.dot(x, dtype)

    def __matmul__(self, other: Any) -> Self:
        return self.dot(self._as_tensor("matmul", other))

    def __rmatmul__(self, other: Any) -> Self:
        return self._as_tensor("matmul", other).dot(self)

    def __imatmul__(self, other: Any) -> Self:
        result = self @ other
        return self.assign(result) if result.shape == self.shape else result

    def linear(
        self, weight: Self, bias: Self | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """`self @ weight + bias`, with `weight` of shape (in, out). A 1-d weight scales instead."""
        require_tensors("linear", weight=weight)
        x = self
        if dtype is not None:
            x, weight = x.cast(dtype), weight.cast(dtype)
            bias = None if bias is None else bias.cast(dtype)
        elif weight.ndim > 1:
            x, weight, bias = narrowed(x, weight, bias)
        x = x * weight if weight.ndim == 1 else x.dot(weight, dtype)
        return x if bias is None else x + bias

    @staticmethod
    def einsum(formula: str, *operands: T | Sequence[T], dtype: DTypeLike | None = None) -> T:
        """Sums products over labelled axes, as `"bij,bjk->bik"` does. `...` is any other axes."""
        is_list = len(operands) == 1 and isinstance(operands[0], list | tuple)
        tensors = cast(Sequence[T], operands[0] if is_list else operands)
        for tensor in tensors:
            require_tensors("einsum", operand=tensor)
        tensors = narrowed(*tensors) if dtype is None and len(tensors) > 1 else tensors
        inputs, out = _parse_formula(formula, tensors)
        sizes = _label_sizes(formula, inputs, tensors)
        count = product([size for label, size in sizes.items() if label not in out])
        summed = sum_type(common_type(tensors), count, len(tensors))
        work = accumulator(result := summed if dtype is None else to_dtype(dtype))
        terms = list(map(_diagonals, [x.cast(work) for x in tensors], inputs))
        if len(terms) == 1:
            terms.append((tensors[0].full((), 1, work, tensors[0].device), ()))
        while len(terms) > 1:
            terms = _contract_cheapest_pair(terms, out, sizes)
        ((contracted, _),) = terms
        return contracted.cast(result)


def _parse_labels(formula: str, text: str, ndim: int) -> Labels:
    before, dots, after = text.partition("...")
    if (letters := before + after) and not letters.isalpha():
        raise ShapeError(f"einsum: {formula!r}: expected letters and one `...` at most in {text!r}")
    return (*before, *batch_labels(ndim - len(letters) if dots else 0), *after)


def _parse_formula(formula: str, tensors: Sequence[T]) -> tuple[list[Labels], Labels]:
    given, arrow, wanted = formula.replace(" ", "").partition("->")
    if len(texts := given.split(",")) != len(tensors):
        raise ShapeError(f"einsum: {formula!r} names {len(texts)} operands, got {len(tensors)}")
    inputs = [_parse_labels(formula, text, x.ndim) for text, x in zip(texts, tensors, strict=True)]
    for text, labels, x in zip(texts, inputs, tensors, strict=True):
        if len(labels) != x.ndim:
            raise ShapeError(f"einsum: {formula!r}: {text!r} does not fit the shape {x.shape}")
    every = [label for labels in inputs for label in labels]
    if not arrow:
        once = [label for label in every if isinstance(label, str) and every.count(label) == 1]
        wanted = "..." + "".join(sorted(once))
    unnamed = len({label for label in every if isinstance(label, int)})
    out = _parse_labels(formula, wanted, len(wanted.replace("...", "")) + unnamed)
    if len(set(out)) != len(out) or not set(out) <= set(every):
        raise ShapeError(f"einsum: {formula!r}: each output letter must be an input's, and unique")
    return inputs, out


def _label_sizes(formula: str, inputs: list[Labels], tensors: Sequence[T]) -> dict[Hashable, Dim]:
    sizes: dict[Hashable, Dim] = {}
    for labels, x in zip(inputs, tensors, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            joint = try_broadcast((sizes.get(label, 1),), (size,))
            if joint is None or size != x.shape[labels.index(label)]:
                name = label if isinstance(label, str) else "..."
                shapes = ", ".join(str(x.shape) for x in tensors)
                raise ShapeError(f"einsum: {formula!r}: the sizes of {name} differ in {shapes}")
            sizes[label] = joint[0]
    return sizes


def _diagonals(x: T, labels: Labels) -> tuple[T, Labels]:
    """Takes the diagonal along each label that is repeated."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        x = x.diagonal(0, first, second)
        others = [label for axis, label in enumerate(labels) if axis not in (first, second)]
        labels = (*others, repeated[0])
    return x, labels


def _contract_cheapest_pair(
    terms: list[tuple[T, Labels]], out: Labels, sizes: dict[Hashable, Dim]
) -> list[tuple[T, Labels]]:
    """Contracts the two operands whose result is the smallest."""

    def labels_left(pair: tuple[int, int]) -> Labels:
        if len(terms) == 2:
            return out
        needed = set(out).union(*[labels for i, (_, labels) in enumerate(terms) if i not in pair])
        (_, left), (_, right) = (terms[i] for i in pair)
        return tuple([label for label in dict.fromkeys(left + right) if label in needed])

    def shape_of(labels: Labels) -> tuple[Dim, ...]:
        return tuple([sizes[label] for label in labels])

    pairs = [(i, j) for j in range(len(terms)) for i in range(j)]
    pair = min(pairs, key=lambda pair: elements(shape_of(labels_left(pair))))
    (first, second), labels = pair, labels_left(pair)
    joined = contract(*terms[first], *terms[second], labels, shape_of(labels))
    return [(joined, labels), *[term for i, term in enumerate(terms) if i not in pair]]
