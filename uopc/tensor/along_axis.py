"""Indices and slices along one axis of a graph's UOp."""

from uopc.dtype import DType, dtypes
from uopc.ir import dag
from uopc.ir.uop import Dim, Shape, UOp
from uopc.tensor.arguments import replace_axis
from uopc.tensor.sizes import is_within_limit


def positions(shape: Shape, axis: int) -> UOp:
    """Each element's own index along `axis`, of type INDEX."""
    along = replace_axis((1,) * len(shape), axis, shape[axis])
    return dag.expand(dag.reshape(dag.iota(shape[axis]), along), shape)


def position_type(size: Dim) -> DType:
    return dtypes.int32 if is_within_limit(size, int(dtypes.int32.max)) else dtypes.int64


def size_as(size: Dim, dtype: DType) -> int | UOp:
    """A size as an operand for values of `dtype`."""
    return size if isinstance(size, int) else size.cast(dtype)


def narrow(x: UOp, axis: int, start: Dim, size: Dim) -> UOp:
    starts = replace_axis((0,) * len(x.shape), axis, start)
    return dag.slice_(x, starts, replace_axis(x.shape, axis, size))


def runtime_start(start: Dim, size: Dim, whole: Dim) -> Dim:
    """A slice's start as a kernel argument, so that a different start reuses the same kernel."""
    if isinstance(start, int) and isinstance(size, int) and isinstance(whole, int):
        return dag.offset(start, whole - size) if size else 0
    return start
