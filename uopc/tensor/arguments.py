"""Checks of the axes and shapes that users pass, with errors that name the operation."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from uopc.dtype import INDEX
from uopc.errors import ArgumentError, AxisError, ShapeError
from uopc.ir.symbolic import as_dim, maximum, product
from uopc.ir.uop import Dim, Shape, UOp, upper
from uopc.settings import current, device_name
from uopc.tensor.size_proxy import unwrapped
from uopc.tensor.sizes import at_most, fix_automatic, is_within_limit, lower, same_size, with_value
from uopc.util.warn import warn

Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = "Dim | Sequence[Dim | None] | None"
Method = TypeVar("Method", bound=Callable[..., Any])

_MAX_ELEMENTS = 1 << 59  # So that a size in bytes fits a signed 64-bit word.
_SYNONYMS = (
    ("axis", "dim", "dims", "axes"),
    ("keepdim", "keepdims"),
    ("min_", "min"),
    ("max_", "max"),
    ("sorted_", "sorted"),
    ("src", "value"),
    ("neg_slope", "negative_slope"),
)


def either_spelling(method: Method) -> Method:
    """Lets a method take `dim` and `axis` alike, and the other synonyms above."""
    own = inspect.signature(method).parameters
    renames = {
        other: name for names in _SYNONYMS for name in names if name in own for other in names
        if other not in own
    }  # fmt: skip

    @functools.wraps(method)
    def renamed(*args: Any, **keywords: Any) -> Any:
        for other in keywords.keys() & renames.keys() if keywords else ():
            if (name := renames[other]) in keywords:
                raise TypeError(f"{method.__name__}: got both {name} and {other}")
            keywords[name] = keywords.pop(other)
        return method(*args, **keywords)

    return cast(Method, renamed)


def integer(op: str, name: str, value: Any) -> int:
    if type(value) is UOp:
        fix_automatic(f"{op} needs it as a number", value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}") from None


def warn_if_trained(op: str, **numbers: Any) -> None:
    """Warns if a tensor that requires a gradient is passed where only its number is used."""
    for name, value in numbers.items():
        if getattr(value, "requires_grad", False):
            warn(f"{op}: {name} is read as a number, so it gets no gradient")


def one_of(op: str, name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentError(f"{op}: {name} must be one of {listed}, got {value!r}")


def axis_of(op: str, axis: int, shape: Shape, extra: int = 0) -> int:
    """`axis` counted from the front, once `extra` axes are added. A 0-d tensor accepts axis 0."""
    axis, count = integer(op, "an axis", axis), max(len(shape) + extra, 1)
    if not -count <= axis < count:
        raise AxisError(
            f"{op}: axis {axis} is out of range for shape {shape}: expected {-count} to {count - 1}"
        )
    return axis % count


def axes_of(op: str, axes: Axes, shape: Shape) -> tuple[int, ...]:
    """Distinct axes, in the order given. None means all of them, and a 0-d tensor gives none."""
    if axes is None:
        return tuple(range(len(shape)))
    found = [axis_of(op, axis, shape) for axis in (axes if isinstance(axes, Sequence) else [axes])]
    if len(set(found)) < len(found):
        raise ShapeError(f"{op}: an axis appears twice in {axes}")
    return tuple(found) if shape else ()


def unpacked(op: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The items of `f(a, b)` or of `f((a, b))`."""
    if not arguments or not isinstance(arguments[0], tuple | list):
        return tuple(arguments)
    if len(arguments) > 1:
        raise ShapeError(f"{op}: expected one sequence or separate values, got {tuple(arguments)}")
    return tuple(arguments[0])


def is_one_pair_per_axis(items: Sequence[Any], rank: int) -> bool:
    """None counts as a pair."""
    pairs = [item is None or (isinstance(item, Sequence) and len(item) == 2) for item in items]
    return len(pairs) == rank and all(pairs)


def dim_of(op: str, size: Any) -> Dim:
    """An integer, or a symbolic one in its normal form."""
    if type(size) is int:
        return size
    if isinstance(size := unwrapped(size), UOp) and size.dtype is INDEX:
        return as_dim(size)
    return integer(op, "a size or position", size)


def shape_of(op: str, sizes: Sequence[Any]) -> Shape:
    """The checked shape that a user passed as `f(2, 3)` or `f((2, 3))`."""
    shape = tuple([dim_of(op, size) for size in unpacked(op, sizes)])
    elements = 1
    for size in shape:
        if lower(size) < 0:
            if not all(at_most(0, each) for each in shape):
                raise ShapeError(f"{op}: sizes cannot be negative, got {with_value(shape)}")
            return shape_of(op, [maximum(each, 0) for each in shape])
        elements *= max(upper(size), 1)
    if elements > _MAX_ELEMENTS and not is_addressable(shape, _MAX_ELEMENTS):
        raise ShapeError(f"{op}: the shape {shape} has too many elements to address")
    return shape


def is_addressable(shape: Shape, most: int) -> bool:
    """Whether it has at most so many elements, were its empty axes of size 1."""
    return is_within_limit(product([maximum(size, 1) for size in shape]), most)


def fixed(op: str, sizes: Sequence[Dim]) -> tuple[int, ...]:
    """`sizes`, for an operation that cannot take symbolic ones."""
    numbers = tuple([size for size in sizes if isinstance(size, int)])
    if len(numbers) < len(sizes):
        fix_automatic(f"{op} takes only fixed sizes", *sizes)
        raise ShapeError(f"{op}: expected fixed sizes, but {tuple(sizes)} depends on a Variable")
    return numbers


def replace_axis(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with one axis replaced by `sizes`. With no sizes, the axis is removed."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast(op: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    result: Shape = ()
    for shape in shapes:
        if shape == result or not shape:
            continue
        if not result:
            result = shape
            continue
        rank, sizes = max(len(result), len(shape)), []
        for old, new in zip(_with_rank(result, rank), _with_rank(shape, rank), strict=True):
            if old != 1 and new != 1 and not same_size(old, new):
                raise ShapeError(
                    f"{op}: cannot broadcast {' with '.join(map(str, shapes))}: "
                    f"the sizes {old} and {new} differ and neither is 1"
                )
            sizes.append(new if old == 1 or (new != 1 and type(new) is int) else old)
        result = shape_of(op, sizes)
    return result


def try_broadcast(*shapes: Shape) -> Shape | None:
    """`broadcast`, or None if it fails, for callers that raise an error of their own."""
    try:
        return broadcast("", *shapes)
    except ShapeError:
        return None


def check_broadcasts_to(op: str, shape: Shape, target: Shape) -> None:
    if shape == target:
        return
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(old != 1 and not same_size(old, new) for old, new in pairs):
        raise ShapeError(
            f"{op}: cannot broadcast {shape} to {target}: each size must be equal or 1"
        )


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def device_of(device: str | None) -> str:
    """The canonical name of a device. None means the default device."""
    return current().dev if device is None else device_name(device)
