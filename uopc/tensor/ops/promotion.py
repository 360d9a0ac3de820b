"""Type promotion: the dtype of an operation's result, and the dtype that it is computed in."""

from collections.abc import Sequence
from typing import Any

from uopc.dtype import INDEX, DType, Number, default_float, dtypes, integer_type, promote
from uopc.ir import dag
from uopc.ir.symbolic import as_dim, as_uop
from uopc.ir.uop import Dim, UOp
from uopc.tensor.core import Core
from uopc.tensor.sizes import is_within_limit


def is_number(value: UOp) -> bool:
    """Whether it is what arithmetic on a Variable gives."""
    return value.dtype in (INDEX, dtypes.float64, dtypes.bool) and not value.shape


def fits_in(number: Any, dtype: DType) -> bool:
    """Whether an integer type holds a whole number, which may be symbolic."""
    return is_within_limit(number, int(dtype.max)) and is_within_limit(-number, -int(dtype.min))


def number_type(number: Number | UOp) -> DType:
    if isinstance(number, UOp) and number.dtype is not INDEX:
        return default_float() if number.dtype.is_float else dtypes.bool
    if isinstance(number, UOp):
        return default if fits_in(number, default := dtypes.from_py(0)) else dtypes.int64
    return dtypes.from_py(number)


def number_as(number: Number | UOp, dtype: DType) -> UOp:
    """A user's number, or a symbolic one, as a 0-d value."""
    if isinstance(number, UOp):
        return as_uop(as_dim(number)).cast(dtype)
    return dag.scalar(number, dtype)


def common_type(operands: Sequence[Core | Number | UOp], wraps: bool = False) -> DType:
    """Tensors decide the type. A number changes it only if it is of a higher kind or too large.

    With `wraps`, a 32-bit integer never counts as too large: the arithmetic is modular anyway.
    """
    dtype = dtypes.bool
    for operand in operands:
        if isinstance(operand, Core):
            dtype = promote(dtype, operand.dtype)
    for operand in operands:
        if dtype.is_float or isinstance(operand, Core):
            continue
        own = number_type(operand)
        if own.is_int and dtype.is_int:
            limits = [dtypes.int32, dtype] if wraps else [dtype]
            if any(fits_in(operand, limit) for limit in limits):
                continue
        dtype = promote(dtype, own)
    return dtype


def float_type(dtype: DType) -> DType:
    return dtype if dtype.is_float else default_float()


def working_type(dtype: DType) -> DType:
    """The type in which a result of `dtype` is computed: float32 for fp16 and bf16."""
    return dtypes.float32 if dtype.is_float and dtype.itemsize == 2 else dtype


def sum_type(dtype: DType, terms: Dim = 1, factors: int = 1) -> DType:
    """Narrow integers add up in 32 bits, or in 64 if that many `terms` could overflow those.

    Each term is a product of `factors` elements.
    """
    if dtype.is_float or dtype.itemsize >= 4:
        return dtype
    narrow, wide = (integer_type(size, signed=dtype.kind != "unsigned") for size in (4, 8))
    largest_term = int(max(dtype.max, -dtype.min)) ** factors
    return narrow if is_within_limit(terms, int(narrow.max) // largest_term) else wide


def accumulator(dtype: DType) -> DType:
    """The accumulator's type, for a sum whose result has `dtype`."""
    return sum_type(working_type(dtype))
