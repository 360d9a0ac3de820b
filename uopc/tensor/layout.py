"""The strides and offset of a view, which is a chain of movement ops on a HOLE.

Strides decide whether `reshape` and `contiguous` give a view or a copy, so they follow the values
of symbolic sizes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from uopc.ir.dag import view_steps
from uopc.ir.ops import Ops
from uopc.ir.symbolic import evaluate, product
from uopc.ir.uop import Dim, Shape, UOp, upper

# In elements. None where no strides can describe a view, so that PyTorch would have copied.
Strides: TypeAlias = "Shape | None"
LayoutTest: TypeAlias = Callable[[UOp], bool]

_GAP = (1 << 40) + 1
# Remembered, so that a long chain of views takes linear time to make.
_strides: WeakKeyDictionary[UOp, Strides] = WeakKeyDictionary()


class _BaseStrides(NamedTuple):
    """The argument of a HOLE whose base is not dense."""

    strides: Strides


def strided_hole(like: UOp, strides: Strides) -> UOp:
    return UOp(Ops.HOLE, like.dtype, (), _BaseStrides(strides), like.shape)


def row_major(shape: Shape) -> Shape:
    strides: list[Dim] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = product([strides[axis], shape[axis]])
    return tuple(strides)


def strides_of(view: UOp) -> Strides:
    """The strides that hold for every value of the view's Variables."""
    moves = []
    while view.op is not Ops.HOLE and view not in _strides:
        moves.append(view)
        view = view.src[0]
    if view.op is not Ops.HOLE:
        strides = _strides[view]
    else:
        strides = row_major(view.shape) if view.arg is None else view.arg.strides
    for move in reversed(moves):
        strides = _strides[move] = None if strides is None else _strides_after(move, strides)
    return strides


def _strides_after(move: UOp, strides: Shape) -> Strides:
    before = move.source.shape
    if move.op is Ops.PERMUTE:
        return tuple([strides[axis] for axis in move.arg.order])
    if move.op is Ops.EXPAND:
        sizes = zip(strides, before, move.shape, strict=True)
        return tuple([stride if old == new else 0 for stride, old, new in sizes])
    if move.op is Ops.SLICE:
        return tuple(map(product, zip(strides, move.arg.steps, strict=True)))
    if move.op is Ops.WINDOW:
        axis, hop, dilation = move.arg
        along, within = product([strides[axis], hop]), product([strides[axis], dilation])
        return (*strides[:axis], along, *strides[axis + 1 :], within)
    if move.op is Ops.BITCAST:
        return _bitcast_strides(move, strides)
    return _reshape_strides(before, strides, move.shape)


def _bitcast_strides(move: UOp, strides: Shape) -> Strides:
    old, new = move.source.dtype.itemsize, move.dtype.itemsize
    if old == new:
        return strides
    outer = [stride * old for stride in strides[:-1] if isinstance(stride, int)]
    if strides[-1] != 1 or len(outer) < len(strides) - 1 or any(nbytes % new for nbytes in outer):
        return None
    return (*[nbytes // new for nbytes in outer], 1)


def _reshape_strides(before: Shape, strides: Shape, after: Shape) -> Strides:
    if 0 in before:
        return row_major(after)
    runs: list[tuple[Dim, Dim]] = []  # The size and stride of each group of mergeable axes.
    for size, stride in zip(before, strides, strict=True):
        if size != 1 and runs and runs[-1][1] == product([size, stride]):
            runs[-1] = (product([runs[-1][0], size]), stride)
        elif size != 1:
            runs.append((size, stride))
    if len(runs) == 1:  # Any shape fits, even if only the values show that the counts are equal.
        return tuple([product([runs[0][1], stride]) for stride in row_major(after)])
    result: list[Dim] = []
    taken: Dim = 1  # Of the last run. Each new axis has to lie within one run.
    for size in reversed(after):
        result.append(product([runs[-1][1], taken]) if runs else 1)
        if runs and (taken := product([taken, size])) == runs[-1][0]:
            runs.pop()
            taken = 1
    return None if runs else tuple(result[::-1])


class Nesting(NamedTuple):
    """Strides without their numbers: all that decides which axes can merge, whatever the sizes."""

    inner: tuple[int | str, ...]  # For each axis, the one that it steps over whole, or a word.

    def example(self, shape: Shape) -> Shape:
        """Strides that nest in this way. Each gap is a number that no other stride leads to."""

        def stride(axis: int) -> Dim:
            if isinstance(inner := self.inner[axis], int):
                return product([stride(inner), shape[inner]])
            return {"broadcast": 0, "unit": 1}.get(inner, _GAP + 2 * axis)

        return tuple(map(stride, range(len(shape))))


def nesting_of(shape: Shape, strides: Shape) -> Nesting:
    known: dict[Dim, int | str] = {0: "broadcast", 1: "unit"}
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if size != 1:
            known.setdefault(product([size, stride]), axis)
    return Nesting(tuple([known.get(stride, "gap") for stride in strides]))


def has_a_bitcast(view: UOp) -> bool:
    return any(move.op is Ops.BITCAST for move in view_steps(view))


def has_strides(view: UOp) -> bool:
    return strides_of(view) is not None


def is_dense(view: UOp) -> bool:
    """Whether the view is contiguous and row-major in its base."""
    strides = strides_of(view)
    return strides is not None and all(
        size == 1 or stride == dense
        for size, stride, dense in zip(view.shape, strides, row_major(view.shape), strict=True)
    )


def _chain(view: UOp) -> list[UOp]:
    """The HOLE of a view, and then its movement ops."""
    moves = view_steps(view)
    return [moves[0].source if moves else view, *moves]


def is_symbolic(view: UOp) -> bool:
    hole = (chain := _chain(view))[0]
    base = hole.arg and hole.arg.strides
    return any(UOp in map(type, sizes) for sizes in [base or (), *[move.shape for move in chain]])


def with_sizes(view: UOp, size_of: Callable[[Dim], Dim]) -> UOp:
    """The view with each symbolic size replaced by `size_of(size)`."""
    hole, *moves = _chain(view)
    base = hole.arg and _BaseStrides(hole.arg.strides and tuple(map(size_of, hole.arg.strides)))
    view = UOp(Ops.HOLE, hole.dtype, (), base, tuple(map(size_of, hole.shape)))
    for move in moves:
        shape = tuple(map(size_of, move.shape))
        view = UOp(move.op, move.dtype, (view, *move.src[1:]), move.arg, shape)
    return view


def holds_now(test: LayoutTest, view: UOp, values: Mapping[UOp, int] | None = None) -> bool:
    """Whether a view passes `test` at the present values of its sizes, if they have any."""
    try:
        return test(with_sizes(view, lambda size: evaluate(size, values)))
    except ValueError:
        return False


def offset_of(view: UOp) -> int:
    """The byte offset of the first element, in a view that has strides and concrete sizes."""
    offset = 0
    for move in view_steps(view):
        if move.op is Ops.SLICE:
            starts = zip(move.src[1:], strides_of(move.source) or (), strict=True)
            offset += move.dtype.itemsize * sum(evaluate(at) * evaluate(by) for at, by in starts)
    return offset


def address_in_base(view: UOp) -> int | None:
    """The offset in bytes at which the base's memory can serve as a buffer for the view, if any."""
    if is_symbolic(view):
        view = with_sizes(view, evaluate)
    # Even from an empty buffer, a masked load reads the first element.
    return offset_of(view) if 0 not in view.shape and is_dense(view) else None


def without_ones(shape: Shape) -> Sequence[Dim]:
    return [size for size in shape if size != 1]


def overlaps(view: UOp) -> bool:
    """Whether two elements of the view may be one element of its base."""
    for move in view_steps(view):
        if move.op is Ops.EXPAND:
            return True
        if move.op is Ops.WINDOW and move.shape[move.arg.axis] != 1:
            extent = (upper(move.shape[-1]) - 1) * move.arg.dilation
            if extent >= move.arg.step:
                return True
    return False
