"""Unpacks quantised weights that are stored several to a byte."""

from uopc.tensor import Tensor


def unpack_fields(packed: Tensor, bits: int = 4) -> Tensor:
    """Splits (..., bytes) into int32 (..., 8 // bits, bytes), unsigned and lowest field first.

    The fields of a byte go on the outer axis, so that a vector of bytes unpacks with a shift and a
    mask, and no shuffle.
    """
    words = packed.unsqueeze(-2).int()
    return (words >> Tensor.arange(0, 8, bits)[:, None]) & ((1 << bits) - 1)
