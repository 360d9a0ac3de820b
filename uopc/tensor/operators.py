"""Python's operators: plain, reflected and in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

from uopc.dtype import dtypes
from uopc.errors import DTypeError, ShapeError
from uopc.ir.ops import Ops
from uopc.tensor.binary import Binary
from uopc.tensor.cast import OPERAND_TYPES, Operand

AnyTensor = TypeVar("AnyTensor", bound=Binary)
_Method = Callable[[Any, Any, bool], Any]


def _operator(method: _Method, reverse: bool = False) -> Callable[[AnyTensor, Operand], AnyTensor]:
    def apply(self: Binary, other: Operand) -> Any:
        return method(self, other, reverse) if isinstance(other, OPERAND_TYPES) else NotImplemented

    return apply


def _in_place(method: _Method, symbol: str) -> Callable[[AnyTensor, Operand], AnyTensor]:
    def apply(self: Binary, other: Operand) -> Any:
        if not isinstance(other, OPERAND_TYPES):
            return NotImplemented
        result = method(self, other, False)
        if result.shape != self.shape:
            raise ShapeError(f"{symbol}: the result {result.shape} does not fit in {self.shape}")
        if (result.dtype.is_float, result.dtype.is_int) != (self.dtype.is_float, self.dtype.is_int):
            raise DTypeError(f"{symbol}: cannot store a result of {result.dtype} in {self.dtype}")
        self._write(result._cast(self.dtype))
        return self

    return apply


def _floor_divide(x: Binary, other: Operand, reverse: bool) -> Binary:
    return x.div(other, reverse, "floor")


def _comparison(name: str, op: Ops) -> _Method:
    return lambda x, other, reverse: x._compare(name, op, other, reverse)


class Operators(Binary):
    __slots__ = ()
    __array_priority__ = 1000  # Makes a NumPy operand on the left defer to the tensor.

    __add__, __radd__ = _operator(Binary.add), _operator(Binary.add, True)
    __sub__, __rsub__ = _operator(Binary.sub), _operator(Binary.sub, True)
    __mul__, __rmul__ = _operator(Binary.mul), _operator(Binary.mul, True)
    __truediv__, __rtruediv__ = _operator(Binary.div), _operator(Binary.div, True)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide), _operator(_floor_divide, True)
    __mod__, __rmod__ = _operator(Binary.mod), _operator(Binary.mod, True)
    __pow__, __rpow__ = _operator(Binary.pow), _operator(Binary.pow, True)
    __and__, __rand__ = _operator(Binary.bitwise_and), _operator(Binary.bitwise_and, True)
    __or__, __ror__ = _operator(Binary.bitwise_or), _operator(Binary.bitwise_or, True)
    __xor__, __rxor__ = _operator(Binary.bitwise_xor), _operator(Binary.bitwise_xor, True)
    __lshift__, __rlshift__ = _operator(Binary.lshift), _operator(Binary.lshift, True)
    __rshift__, __rrshift__ = _operator(Binary.rshift), _operator(Binary.rshift, True)

    __iadd__ = _in_place(Binary.add, "+=")
    __isub__ = _in_place(Binary.sub, "-=")
    __imul__ = _in_place(Binary.mul, "*=")
    __itruediv__ = _in_place(Binary.div, "/=")
    __ifloordiv__ = _in_place(_floor_divide, "//=")
    __imod__ = _in_place(Binary.mod, "%=")
    __ipow__ = _in_place(Binary.pow, "**=")
    __iand__ = _in_place(Binary.bitwise_and, "&=")
    __ior__ = _in_place(Binary.bitwise_or, "|=")
    __ixor__ = _in_place(Binary.bitwise_xor, "^=")
    __ilshift__ = _in_place(Binary.lshift, "<<=")
    __irshift__ = _in_place(Binary.rshift, ">>=")

    __lt__ = _operator(_comparison("<", Ops.CMPLT))
    __gt__ = _operator(_comparison(">", Ops.CMPLT), True)
    __le__ = _operator(_comparison("<=", Ops.CMPLE))
    __ge__ = _operator(_comparison(">=", Ops.CMPLE), True)

    def __eq__(self, other: object) -> Self:  # type: ignore[override]
        return self.eq(other) if isinstance(other, OPERAND_TYPES) else NotImplemented

    def __ne__(self, other: object) -> Self:  # type: ignore[override]
        return self.ne(other) if isinstance(other, OPERAND_TYPES) else NotImplemented

    __hash__ = object.__hash__

    def __divmod__(self, other: Operand) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Self, Self]:
        return self.div(other, True, "floor"), self.mod(other, True)

    def neg(self) -> Self:
        """`-self`."""
        if self.dtype is dtypes.bool:
            raise DTypeError("neg: cannot negate bools: use ~ or logical_not()")
        return self._alu(Ops.NEG)

    def abs(self) -> Self:
        """The magnitudes."""
        return self._alu(Ops.ABS) if self.dtype.min < 0 else self._copy()

    def bitwise_not(self) -> Self:
        """`~self`."""
        if self.dtype.is_float:
            raise DTypeError(f"bitwise_not: expected integers or bools, got {self.dtype}")
        return self._alu(Ops.XOR, -1)

    __neg__, __abs__, __invert__ = neg, abs, bitwise_not

    def __pos__(self) -> Self:
        return self
