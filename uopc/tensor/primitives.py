"""The graph's operations on tensors, with gradients. They check nothing, and make no views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from uopc.dtype import DType, Number, dtypes
from uopc.ir import graph
from uopc.ir.ops import COMPARISONS, Ops, Window
from uopc.ir.uop import Dim, Shape, UOp, const, upper
from uopc.tensor import derivatives
from uopc.tensor.arguments import broadcast, resized
from uopc.tensor.autograd import GradientRule, recording, user_line
from uopc.tensor.backward import Differentiable
from uopc.tensor.recurrence import recur


def positions(shape: Shape, axis: int) -> UOp:
    """Each element's own place along `axis`, of type INDEX."""
    along = resized((1,) * len(shape), axis, shape[axis])
    return graph.expand(graph.reshape(graph.iota(shape[axis]), along), shape)


def position_type(size: Dim) -> DType:
    return dtypes.int32 if upper(size) <= dtypes.int32.max else dtypes.int64


def _elementwise_rule(parts: Sequence[derivatives.Part]) -> GradientRule:
    def rule(grad: Any, out: Any, *inputs: Any) -> list[Any]:
        return [
            None if x._node is None else part(grad, out, *inputs)._sum_to(x.shape)
            for part, x in zip(parts, inputs, strict=True)
        ]

    return rule


_ELEMENTWISE_RULES = {op: _elementwise_rule(parts) for op, parts in derivatives.ELEMENTWISE.items()}


class Primitives(Differentiable):
    """Each method gives a new tensor, unless it says otherwise."""

    __slots__ = ()

    def _const(self, value: Number) -> Self:
        """One of the library's own numbers, 0-d and of this type. It is compiled into kernels."""
        return self._wrap(const(value, self.dtype))

    def _size(self, size: Dim) -> Self:
        """A fixed or symbolic size, 0-d and of this type."""
        return self._const(size) if isinstance(size, int) else self._wrap(size.cast(self.dtype))

    def _filled(self, value: Number) -> Self:
        """A constant of this shape and type."""
        return self._wrap(graph.expand(const(value, self.dtype), self.shape))

    def _positions(self, axis: int) -> Self:
        return self._wrap(positions(self.shape, axis).cast(position_type(self.shape[axis])))

    def _copy(self) -> Self:
        return self._apply(lambda x: x, lambda grad, *_: [grad])

    def _frozen(self) -> Self:
        """The present value, with no record."""
        return self._wrap(self._read()[0])

    def _composite(self, forward: Callable[..., Self], rule: GradientRule, *others: Self) -> Self:
        """`forward(self, *others)`, recorded as one step whose gradient is `rule`."""

        def build(*values: UOp) -> UOp:
            with recording(False):
                return forward(*map(self._wrap, values))._read()[0]

        return self._apply(build, rule, *others)

    def _alu(self, op: Ops, *others: Self | Number) -> Self:
        """An elementwise operation on operands of one type, which it broadcasts.

        Numbers become constants. For WHERE this tensor is the condition.
        """
        operands = [x if isinstance(x, Primitives) else self._const(x) for x in others]

        def build(*values: UOp) -> UOp:
            shape = broadcast(op.name.lower(), *[value.shape for value in values])
            src = tuple([graph.expand(x, shape) if x.shape else x for x in values])
            return UOp(op, dtypes.bool if op in COMPARISONS else src[-1].dtype, src, None, shape)

        return self._apply(build, _ELEMENTWISE_RULES.get(op), *operands)

    def _matches(self, extreme: Self) -> Self:
        """Where this is the maximum or minimum `extreme`, which any NaN is."""
        equal = self._alu(Ops.CMPEQ, extreme)
        return equal._alu(Ops.OR, self._alu(Ops.CMPNE, self)) if self.dtype.is_float else equal

    def _cast(self, dtype: DType) -> Self:
        """This very tensor, if it has the type already."""
        if dtype is self.dtype:
            return self
        return self._apply(lambda x: x.cast(dtype), lambda grad, _, x: [grad._cast(x.dtype)])

    def _widened(self) -> Self:
        """In float32 if it is a 16-bit float, else this very tensor."""
        dtype = self.dtype
        return self._cast(dtypes.float32) if dtype.is_float and dtype.itemsize == 2 else self

    def _moved(self, move: Callable[[UOp], UOp]) -> Self:
        """The copy that `_viewed(move)` would be a view of."""
        return self._apply(move, lambda g, _, x: [g._unview(move(graph.hole(x.shape, x.dtype)))])

    def _reshape(self, shape: Sequence[Dim]) -> Self:
        target = tuple(shape)
        return self._apply(
            lambda x: graph.reshape(x, target), lambda grad, _, x: [grad._reshape(x.shape)]
        )

    def _permute(self, order: Sequence[int]) -> Self:
        return self._moved(lambda x: graph.permute(x, order))

    def _expand(self, shape: Sequence[Dim]) -> Self:
        target = tuple(shape)
        return self._apply(lambda x: graph.expand(x, target), lambda g, _, x: [g._sum_to(x.shape)])

    def _slice(self, starts: Sequence[Dim], shape: Shape, steps: Sequence[int] = ()) -> Self:
        return self._moved(lambda x: graph.slice_(x, starts, shape, steps))

    def _narrow(self, axis: int, start: Dim, size: Dim) -> Self:
        shape = self.shape
        return self._slice(resized((0,) * len(shape), axis, start), resized(shape, axis, size))

    def _flip(self, axes: Sequence[int]) -> Self:
        shape = self.shape
        steps = [-1 if axis in axes and upper(size) > 1 else 1 for axis, size in enumerate(shape)]
        starts = [size - 1 if step < 0 else 0 for size, step in zip(shape, steps, strict=True)]
        return self._apply(
            lambda x: graph.slice_(x, starts, shape, steps), lambda grad, *_: [grad._flip(axes)]
        )

    def _pad(self, before: Sequence[int], shape: Sequence[Dim], fill: Number | UOp = 0) -> Self:
        """This tensor at the offsets `before` within `shape`, and `fill` around it."""
        return self._apply(
            lambda x: graph.pad(x, before, tuple(shape), x.const_like(fill)),
            lambda grad, _, x: [grad._slice(before, x.shape)],
        )

    def _shifted(self, axis: int, fill: Number) -> Self:
        """Each element one place later on `axis`, with `fill` first."""
        shape = self.shape
        if not isinstance(size := shape[axis], int):  # A pad needs a fixed size.
            earlier = self._positions(axis)._alu(Ops.SUB, 1)
            is_first = earlier._alu(Ops.CMPLT, 0)
            moved = self._gather(earlier._alu(Ops.MAX, 0), axis)
            return is_first._alu(Ops.WHERE, self._const(fill), moved)
        if size <= 1:
            return self._filled(fill)
        before = [int(other == axis) for other in range(len(shape))]
        return self._narrow(axis, 0, size - 1)._pad(before, shape, fill)

    def _window(self, axis: int, taps: int, step: int = 1, dilation: int = 1) -> Self:
        """Sliding windows: `axis` counts them, and a new last axis has each one's `taps`."""
        return self._moved(lambda x: graph.window(x, axis, taps, step, dilation))

    def _spread(self, layout: Window, size: Dim) -> Self:
        """Each tap at the place that it came from on an axis of `size`, and 0 elsewhere."""

        def rule(grad: Self, _: Self, x: Self) -> list[Self]:
            index = positions(x.shape, layout.axis) * layout.step
            index += positions(x.shape, len(x.shape) - 1) * layout.dilation
            return [grad._gather(grad._wrap(index.cast(position_type(size))), layout.axis)]

        return self._apply(lambda x: graph.unwindow(x, layout, size), rule)

    def _unwindow(self, layout: Window, size: Dim) -> Self:
        """The transpose of `_window`: the sum of the taps that read each of `size` places."""
        axis, step, dilation = layout
        last, shape = len(self.shape) - 1, resized(self.shape[:-1], axis, size)
        count, taps = self.shape[axis], upper(self.shape[-1])
        if dilation == 1 and taps <= step and isinstance(count, int) and isinstance(size, int):
            tiles = self._permute([*range(axis + 1), last, *range(axis + 1, last)])
            tiles = tiles._pad([0] * (last + 1), resized(shape, axis, count, step))
            line = tiles._reshape(resized(shape, axis, count * step))
            return line._narrow(axis, 0, min(size, count * step))._pad([0] * last, shape)
        return self._spread(layout, size)._reduce(Ops.ADD, [last])._reshape(shape)

    def _update(self, values: Self, view: UOp) -> Self:
        """This tensor with `values` in `view`, which names no element twice."""

        def rule(grad: Self, _: Self, base: Self, part: Self) -> list[Self | None]:
            kept = None if base._node is None else grad._update(part._filled(0), view)
            return [kept, grad._moved(lambda x: graph.apply_view(view, x))]

        return self._apply(lambda base, part: graph.update(base, part, view), rule, values)

    def _sum_to(self, shape: Shape) -> Self:
        """The transpose of broadcasting from `shape`. This very tensor, if it has that shape."""
        if shape == self.shape:
            return self
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        axes = [axis for axis, size in enumerate(padded) if size == 1]
        return self._reduce(Ops.ADD, axes)._reshape(shape)

    def _unview(self, view: UOp) -> Self:
        grad = self
        for step in reversed(graph.view_steps(view)):
            shape = step.src[0].shape
            if step.op is Ops.RESHAPE:
                grad = grad._reshape(shape)
            elif step.op is Ops.PERMUTE:
                grad = grad._permute([*map(step.arg.order.index, range(len(shape)))])
            elif step.op is Ops.EXPAND:
                grad = grad._sum_to(shape)
            elif step.op is Ops.WINDOW:
                grad = grad._unwindow(step.arg, shape[step.arg.axis])
            else:
                grad = grad._unslice(step)
        return grad

    def _unslice(self, step: UOp) -> Self:
        shape, starts = step.src[0].shape, step.src[1:]
        is_fixed = all(isinstance(size, int) for size in shape + step.shape)
        if is_fixed and set(step.arg.steps) == {1} and all(s.op is Ops.CONST for s in starts):
            return self._pad([start.arg for start in starts], shape)  # Unlike an update, it fuses.
        zeros = self._wrap(graph.expand(const(0, self.dtype), shape))
        return zeros._update(self, graph.move_like(step, graph.hole(shape, self.dtype)))

    def _reduce(self, op: Ops, axes: Sequence[int]) -> Self:
        """ADD, MUL, MAX or MIN over `axes`, which stay with size 1. Halves add up in float32."""
        over = tuple(axes)
        wide = self._widened() if op in (Ops.ADD, Ops.MUL) else self
        return wide._apply(
            lambda x: graph.reduce(x, op, over),
            lambda *tensors: [derivatives.of_reduce(op, over, *tensors)],
        )._cast(self.dtype)

    def _scan(self, op: Ops, axis: int) -> Self:
        """An inclusive running ADD, MUL, MAX or MIN."""
        wide = self._widened() if op in (Ops.ADD, Ops.MUL) else self
        return wide._apply(
            lambda x: graph.scan(x, op, axis),
            lambda *tensors: [derivatives.of_scan(op, axis, *tensors)],
        )._cast(self.dtype)

    def _latest_match(self, running: Self, axis: int) -> Self:
        """The place that each element of a running maximum or minimum came from."""
        places = self._positions(axis)
        return self._matches(running)._alu(Ops.WHERE, places, places._const(0))._scan(Ops.MAX, axis)

    def _recur(self, factors: Self, axis: int) -> Self:
        """`y[i] = self[i] + factors[i] * y[i - 1]`."""

        def rule(grad: Self, out: Self, _: Self, factor: Self) -> list[Self]:
            flowing = grad._recur_backwards(factor, axis)
            return [flowing, flowing._alu(Ops.MUL, out._shifted(axis, 0))]

        return self._apply(lambda terms, gains: recur(terms, gains, axis), rule, factors)

    def _recur_backwards(self, factors: Self, axis: int) -> Self:
        """The transpose of `_recur`: `y[i] = self[i] + factors[i + 1] * y[i + 1]`."""
        later = factors._flip([axis])._shifted(axis, 0)
        return self._flip([axis])._recur(later, axis)._flip([axis])

    def _gather(self, index: Self, axis: int) -> Self:
        """The elements at `index` on `axis`. Its other axes are this tensor's."""

        def rule(grad: Self, _: Self, x: Self, places: Self) -> list[Self | None]:
            return [x._filled(0)._scatter(grad, places, axis, Ops.ADD), None]

        return self._apply(lambda x, places: graph.gather(x, places, axis), rule, index)

    def _scatter(self, values: Self, index: Self, axis: int, op: Ops | None = None) -> Self:
        """This tensor with `values` written at `index`, or combined by ADD, MUL, MAX or MIN."""
        base = self._widened() if op in (Ops.ADD, Ops.MUL) else self
        return base._apply(
            lambda *sources: graph.scatter(sources[0], sources[1], sources[2], axis, op),
            lambda *tensors: derivatives.of_scatter(op, axis, *tensors),
            values._cast(base.dtype),
            index,
        )._cast(self.dtype)

    def _check(self, failed: Self, message: str) -> Self:
        """This tensor, but computing it raises IndexError(message) if any of `failed` is true."""

        def build(x: UOp, flags: UOp) -> UOp:
            any_failed = graph.reduce(flags, Ops.MAX, range(len(flags.shape)))
            checked = graph.check(x, graph.reshape(any_failed, ()), message)
            checked.origin = user_line()
            return checked

        return self._apply(build, lambda grad, *_: [grad, None], failed)

    def _checked_index(self, op: str, size: Dim, negatives: bool = True) -> Self:
        """These integers as checked places on an axis of `size`. `negatives` count from its end."""
        is_narrow = self.dtype.max <= dtypes.int32.max
        index = self._cast(position_type(size) if is_narrow else dtypes.int64)
        end = index._size(size)
        if negatives and self.dtype.kind == "signed":
            index = index._alu(Ops.CMPLT, 0)._alu(Ops.WHERE, index._alu(Ops.ADD, end), index)
        failed = index._alu(Ops.CMPLT, 0)._alu(Ops.OR, end._alu(Ops.CMPLE, index))
        return index._check(failed, f"{op}: an index is out of range for an axis of size {size}")

    def _stored(self) -> Self:
        """The same value, at a boundary between kernels."""
        return self._apply(graph.contiguous, lambda grad, *_: [grad])
