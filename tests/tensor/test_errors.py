"""Bad input is refused at the user's line, with a message that says what was wrong."""

import inspect
import operator

import numpy as np
import pytest

from uopc import Tensor, jit
from uopc.errors import ArgumentError, AxisError, DeviceError, DTypeError, JitError, ShapeError

MISTAKES = [
    (lambda x: x + x.T, ShapeError, r"add: cannot broadcast \(2, 3\) with \(3, 2\)"),
    (lambda x: x.add("1"), DTypeError, "add: expected a tensor or a number, got str"),
    (lambda x: x * None, TypeError, "unsupported operand"),
    (lambda x: x & x, DTypeError, "bitwise_and: expected integers"),
    (lambda x: x.where(1, 2), DTypeError, "where: the condition must be bool"),
    (lambda x: operator.iadd(x[0], x), ShapeError, r"\+=: the result \(2, 3\) does not fit"),
    (lambda x: operator.itruediv(x.int(), 2), DTypeError, "/=: cannot store"),
    (lambda x: x.div(2, rounding_mode="up"), ArgumentError, "div: rounding_mode must be one of"),
    (lambda x: x.cast("complex64"), DTypeError, "unsupported dtype complex64"),
    (lambda x: x.bitcast("int64"), ShapeError, "bitcast: the last axis"),
    (lambda x: x.sum(2), AxisError, r"sum: axis 2 is out of range for shape \(2, 3\)"),
    (lambda x: x.sum((1, -1)), ShapeError, "sum: an axis appears twice"),
    (lambda x: x.sum(0.5), TypeError, "sum: an axis must be an integer"),
    (lambda x: x.sum(axis=0, dim=1), TypeError, "sum: got both axis and dim"),
    (lambda x: x[:0].max(), ShapeError, "max: cannot reduce an axis of size 0"),
    (lambda x: x.topk(4), ShapeError, "topk: expected k from 0 to 3"),
    (lambda x: x.reshape(4, -1), ShapeError, r"reshape: cannot turn \(2, 3\) into \(4, -1\)"),
    (lambda x: x.reshape(1.5, 4), TypeError, "reshape: a size"),
    (lambda x: x.expand(4, 3), ShapeError, r"expand: cannot broadcast \(2, 3\) to \(4, 3\)"),
    (lambda x: x.expand(2**40, 2**40, 2, 3), ShapeError, "too many elements"),
    (lambda x: x.repeat(2**40, 2**40), ShapeError, "too many elements"),
    (lambda x: x.permute(0), ShapeError, "permute: expected an order of all axes"),
    (lambda x: x.shrink((None, (1, 4))), ShapeError, "shrink: the ranges"),
    (lambda x: x.pad((3, 0), "reflect"), ShapeError, "pad: reflect can add at most 2"),
    (lambda x: x.pad(1), ShapeError, "pad: expected up to 2 pairs"),
    (lambda x: x.pad(((1,), None)), ShapeError, "pad: expected a pair or None"),
    (lambda x: x.shrink((0, 1)), ShapeError, "shrink: expected a range"),
    (lambda x: x.pad_to(1, 3), ShapeError, "pad_to: the shape"),
    (lambda x: x.cat(x.T), ShapeError, "cat: the shapes"),
    (lambda x: x.cat(x, 1), DTypeError, "cat: expected tensors, got int"),
    (lambda x: x.split([1, 2]), ShapeError, "split: cannot cut"),
    (lambda x: x.rearrange("a b -> a"), ArgumentError, "once on each side"),
    (lambda x: x.rearrange("a (b c) -> a b c", b=2), ShapeError, "cannot read the size 3"),
    (lambda x: x.rearrange("a ((b)) -> a b"), ArgumentError, "parentheses"),
    (lambda x: x[2], IndexError, r"2 is out of range for axis 0 of \(2, 3\)"),
    (lambda x: x[:, [0, -4]], IndexError, "-4 is out of range for an axis of size 3"),
    (lambda x: x[0, 0, 0], IndexError, "too many"),
    (lambda x: x[..., ...], IndexError, "one ellipsis"),
    (lambda x: x[x], IndexError, "expected integers"),
    (lambda x: x[x.T > 0], IndexError, r"a mask of shape \(3, 2\)"),
    (lambda x: x.gather(0, Tensor([0])), ShapeError, "gather: the index"),
    (lambda x: x[0].assign(x), ShapeError, "assign: cannot broadcast"),
    (lambda x: x.replace(x[0]), ShapeError, "replace: expected the shape"),
    (lambda x: x.expand(2, 2, 3).assign(0), ShapeError, "share one place"),
    (lambda x: x.item(), ShapeError, "item: expected exactly one element"),
    (bool, ShapeError, "bool: expected exactly one element"),
    (lambda x: len(x.sum()), TypeError, "0-d"),
    (lambda x: x.to("TPU"), DeviceError, "no device 'TPU'"),
    (jit(lambda x: x.tolist()), JitError, "cannot read"),
    (lambda _: Tensor([[1], [2, 3]]), ShapeError, "unequal lengths"),
    (lambda _: Tensor("text"), DTypeError, "got str"),
    (lambda _: Tensor([1, None]), DTypeError, "got NoneType"),
    (lambda _: Tensor(["1"], dtype=float), DTypeError, "expected bools, integers or floats"),
    (lambda _: Tensor(np.array([1j])), DTypeError, "complex128"),
    (lambda _: Tensor([2**64]), OverflowError, "64-bit"),
    (lambda _: Tensor(b"abc", dtype="int16"), ShapeError, "3 bytes"),
    (lambda _: Tensor.zeros(2, -1), ShapeError, "zeros: sizes cannot be negative"),
    (lambda _: Tensor.arange(300, dtype="int8"), OverflowError, "does not fit"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistakes_raise_at_once(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(Tensor.ones(2, 3))


@pytest.mark.parametrize("bad", [3, -4, 2**32])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: x[index],
        lambda x, index: x.gather(0, index),
        lambda x, index: x.scatter(0, index, 1.0),
        lambda x, index: index.one_hot(3),
    ],
)
def test_a_bad_index_in_data_names_its_line(use, bad):
    x = Tensor([1.0, 2, 3])
    result = use(x, Tensor([0, bad], dtype="int64")).sum()
    with pytest.raises(IndexError, match=f"size 3, at {__file__}:{inspect.getsourcelines(use)[1]}"):
        result.item()
    assert x.sum().item() == 6
