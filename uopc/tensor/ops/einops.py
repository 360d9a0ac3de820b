"""Applies an einops formula, such as "b (h w) c -> b c h w", as two reshapes and a permute."""

import re
from collections.abc import Mapping

from uopc.errors import ArgumentError, ShapeError
from uopc.ir.symbolic import as_dim, floordiv, product
from uopc.ir.uop import Dim, upper
from uopc.tensor.ops.base import T
from uopc.tensor.size_proxy import unwrapped
from uopc.tensor.sizes import value_now

_GROUP = re.compile(r"\(([^()]*)\)|([^\s()]+)")


def _groups(formula: str, side: str, rest: list[str]) -> list[list[str]]:
    """The names in each axis, with `rest` in place of the ellipsis."""
    if _GROUP.sub("", side).strip():
        raise ArgumentError(f"rearrange: {formula!r} has nested or unbalanced parentheses")
    groups = []
    for inner, bare in _GROUP.findall(side):
        words = [word for word in (inner or bare).split() if word != "1"]
        if bad := [word for word in words if word != "..." and not word.isidentifier()]:
            raise ArgumentError(f"rearrange: {bad[0]!r} in {formula!r} is not a name")
        names = [name for word in words for name in (rest if word == "..." else [word])]
        groups += [[name] for name in names] if bare == "..." else [names]
    return groups


def rearranged(x: T, formula: str, given: Mapping[str, Dim]) -> T:
    shape, sides = x.shape, formula.replace("\N{HORIZONTAL ELLIPSIS}", "...").split("->")
    if len(sides) != 2:
        raise ArgumentError(f"rearrange: expected one '->' in {formula!r}")
    if not sides[0].count("...") == sides[1].count("...") <= 1:
        raise ArgumentError(f"rearrange: {formula!r} needs one '...' on each side, or none")
    if re.search(r"\([^)]*\.\.\.", sides[0]):
        raise ArgumentError(f"rearrange: {formula!r} has '...' in parentheses on the left")
    rest = [f".{axis}" for axis in range(len(shape) - len(_groups(formula, sides[0], [])))]
    before, after = (_groups(formula, side, rest) for side in sides)
    names, wanted = ([name for group in side for name in group] for side in (before, after))
    if len(set(names)) < len(names) or sorted(names) != sorted(wanted):
        raise ArgumentError(f"rearrange: each name must appear once on each side of {formula!r}")
    if unused := given.keys() - set(names):
        raise ArgumentError(f"rearrange: {formula!r} has no axis named {min(unused)}")
    if len(before) != len(shape):
        raise ShapeError(f"rearrange: {formula!r} takes {len(before)} axes, got the shape {shape}")
    sizes = {name: unwrapped(size) for name, size in given.items()}
    for group, size in zip(before, shape, strict=True):
        unknown = [name for name in group if name not in sizes]
        if len(unknown) > 1:
            raise ArgumentError(f"rearrange: give the sizes of all but one of {', '.join(unknown)}")
        known = product(sizes.get(name, 1) for name in group)
        for name in unknown:
            sizes[name] = as_dim(floordiv(size, known)) if upper(known) else 0
        if value_now(product(sizes[name] for name in group) - size):
            raise ShapeError(
                f"rearrange: cannot read the size {size} in {shape} as ({' '.join(group)}) "
                f"with {dict(given)}"
            )
    permuted = x.reshape([sizes[name] for name in names]).permute([*map(names.index, wanted)])
    return permuted.reshape([product(sizes[name] for name in group) for group in after])
