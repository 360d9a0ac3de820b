"""Unpacks quantised weights that are stored several to a byte."""

from uopc.tensor import Tensor


def unpack_fields(packed: Tensor, bits: int = 4, *, left_aligned: bool = False) -> Tensor:
    """Splits (..., bytes) into int32 (..., 8 // bits, bytes), unsigned and lowest field first.

    The fields of a byte go on the outer axis, so that a vector of bytes unpacks with a shift and a
    mask, and no shuffle. `left_aligned` saves the mask too: each field, highest first, moves to the
    top of its int32, where it is signed, scaled by 2 ** (32 - bits), and has lower fields below it.
    """
    words = packed.unsqueeze(-2).int()
    if left_aligned:
        return words << (24 + bits * Tensor.arange(8 // bits)[:, None])
    return (words >> Tensor.arange(0, 8, bits)[:, None]) & ((1 << bits) - 1)
