"""Rotary position embedding (RoPE): rotates pairs of channels by angles that encode position."""

from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed


def apply_rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, select_sign: bool = False
) -> Tensor:
    """`cos` and `sin` are (..., pairs) and broadcast against `x`, which is (..., depth).

    Channel i pairs with i + pairs, or if `interleaved`, 2i with 2i + 1. The rest pass through.
    `select_sign` changes only the fusion: it can save a kernel where `sin` is gathered from a
    table, and cost one where `sin` is already stored.
    """
    pairs, depth = fixed("rotary positions", [cos.shape[-1], x.shape[-1]])
    if cos.shape != sin.shape or 2 * pairs > depth:
        raise ValueError(f"cannot rotate {x.shape} by cosines {cos.shape} and sines {sin.shape}")
    # Flipping an axis of size 2 swaps the members of each pair, which needs no concatenation.
    axis, layout = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    paired = x[..., : 2 * pairs].unflatten(-1, layout)._widened()
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    member = Tensor.arange(2) if interleaved else Tensor.arange(2).unsqueeze(1)
    signed_sin = member.eq(0).where(-sin, sin) if select_sign else sin * (member.float() * 2 - 1)
    rotated = (paired * cos + paired.flip(axis) * signed_sin).flatten(-2).cast(x.dtype)
    return rotated if 2 * pairs == depth else rotated.cat(x[..., 2 * pairs :], dim=-1)
