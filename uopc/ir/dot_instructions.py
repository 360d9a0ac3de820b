"""The dot instructions of CPUs, and which of them a target has."""

import functools
from typing import NamedTuple

from uopc.target import Target


class DotInstruction(NamedTuple):
    """Adds to each 32-bit lane the products of the narrow elements in that lane of two vectors.

    A matrix instruction instead has two 64-bit words in each vector, and fills its four lanes with
    the dot products of each word of the first and each of the second.
    """

    name: str
    lhs: str  # The names of the two types. Floats add up in float32, and integers in int32.
    rhs: str
    feature: str
    intrinsics: tuple[tuple[int, str], ...]  # LLVM's, for each number of lanes, the least first.
    accumulates: bool = True  # If not, an addition follows.
    is_matrix: bool = False


def _x86(template: str, most_lanes: int) -> tuple[tuple[int, str], ...]:
    return tuple([(n, f"x86.{template}.{32 * n}") for n in (4, 8, 16) if n <= most_lanes])


def _mmla(name: str, lhs: str, rhs: str) -> DotInstruction:
    return DotInstruction(name, lhs, rhs, "i8mm", _neon(name, "v4i32.v16i8"), is_matrix=True)


def _neon(name: str, types: str) -> tuple[tuple[int, str], ...]:
    return ((4, f"aarch64.neon.{name}.{types}"),)


_PMADDWD = (4, "x86.sse2.pmadd.wd"), (8, "x86.avx2.pmadd.wd"), (16, "x86.avx512.pmaddw.d.512")
# The fastest first. `vpmaddubsw` is left out, because it saturates.
_DOT_INSTRUCTIONS = (
    DotInstruction("vpdpbusd", "uint8", "int8", "avx512vnni", _x86("avx512.vpdpbusd", 16)),
    DotInstruction("vpdpbusd", "uint8", "int8", "avxvnni", _x86("avx512.vpdpbusd", 8)),
    DotInstruction("vpdpwssd", "int16", "int16", "avx512vnni", _x86("avx512.vpdpwssd", 16)),
    DotInstruction("vpdpwssd", "int16", "int16", "avxvnni", _x86("avx512.vpdpwssd", 8)),
    DotInstruction("vpmaddwd", "int16", "int16", "avx512bw", _PMADDWD, accumulates=False),
    DotInstruction("vpmaddwd", "int16", "int16", "avx2", _PMADDWD[:2], accumulates=False),
    DotInstruction("pmaddwd", "int16", "int16", "sse2", _PMADDWD[:1], accumulates=False),
    DotInstruction(
        "vdpbf16ps", "bfloat16", "bfloat16", "avx512bf16", _x86("avx512bf16.dpbf16ps", 16)
    ),
    _mmla("smmla", "int8", "int8"),
    _mmla("ummla", "uint8", "uint8"),
    _mmla("usmmla", "uint8", "int8"),
    DotInstruction("sdot", "int8", "int8", "dotprod", _neon("sdot", "v4i32.v16i8")),
    DotInstruction("udot", "uint8", "uint8", "dotprod", _neon("udot", "v4i32.v16i8")),
    DotInstruction("usdot", "uint8", "int8", "i8mm", _neon("usdot", "v4i32.v16i8")),
    DotInstruction("bfdot", "bfloat16", "bfloat16", "bf16", _neon("bfdot", "v4f32.v8bf16")),
)


@functools.cache
def dot_instructions(target: Target) -> tuple[DotInstruction, ...]:
    listed = target.features.split(",")
    if target.arch == "skylake-avx512" and "-avx512bw" not in listed:
        listed.append("+avx512bw")
    return tuple([x for x in _DOT_INSTRUCTIONS if f"+{x.feature}" in listed])
