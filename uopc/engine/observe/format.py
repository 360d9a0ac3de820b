"""Profiles and kernels as text."""

import os
import re
import textwrap
from collections.abc import Sequence

from uopc.engine.observe.records import KernelRecord, Line, ProfileData, TimedKernel, TimedLine
from uopc.util.notebook import running_shell

_WIDEST_OPS, _WIDEST_CODE, _WIDEST_PROSE = 44, 60, 96
_MIN_LISTED_PEAK = 1 << 22  # Bytes. Less is not worth a table.


def duration(seconds: float) -> str:
    if not seconds:
        return "0 s"
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def size(nbytes: float) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def printable(text: str) -> str:
    """Escapes control characters: labels come from files, and must not steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def cell_name(file: str) -> str | None:
    """Such as "In[3]", if `file` stands for a notebook's cell."""
    cell = (shell := running_shell()) and shell.compile.format_code_name(file)
    return cell[1] if cell else None


def short_location(file: str, line: int) -> str:
    """A file in the working folder goes by its relative path, and a cell by its number."""
    if not line:
        return printable(file) or "an unknown line"
    name = cell_name(file) or file.removeprefix(os.path.abspath("") + os.sep)
    return printable(f"{name}:{line}")


def clipped(text: str, width: int = _WIDEST_OPS) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def _aligned(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def _line_cells(line: Line | TimedLine) -> list[str]:
    location = short_location(line.file, line.line)
    return [location, clipped(", ".join(line.ops)), clipped(line.text, _WIDEST_CODE)]


def kernel_details(kernel: KernelRecord) -> str:
    """A kernel's source lines, opts and fusion boundaries, indented to go under its name."""
    rows = [[f"{line.share:.0%}", *_line_cells(line)] for line in kernel.lines]
    parts = [*_aligned(rows, "><<<"), f"Opts ({kernel.opts_from}): {kernel.opts or 'none'}"]
    for text in kernel.boundary.splitlines():
        parts += textwrap.wrap(text, _WIDEST_PROSE, break_long_words=False, break_on_hyphens=False)
    return textwrap.indent("\n".join(parts), "    ")


def profile_table(data: ProfileData, most: int | None) -> str:
    total = sum(kernel.seconds for kernel in data.kernels)
    launches = counted(len(data.launches), "launch")
    parts = [
        f"{duration(total)} in {launches}, of {duration(data.seconds)} in all.",
        f"Compile time {duration(data.compile_seconds)}. Peak memory {size(data.peak_bytes)}.",
    ]
    for device, roof in data.roofs.items():
        limits = f"{roof.flops / 1e9:.0f} GFLOP/s and {roof.bandwidth / 1e9:.0f} GB/s"
        parts.append(f"The {device}'s roof is {limits}.")
    if not total:
        return "\n".join(parts)

    def table(heads: str, sides: str, rows: list[tuple[float, list[str]]]) -> None:
        """Each row is its seconds, which give the first two columns, and its other cells."""
        shown = [[f"{time / total:.1%}", duration(time), *cells] for time, cells in rows[:most]]
        parts.extend(["", *_aligned([["share", "time", *heads.split()], *shown], ">>" + sides)])
        if rest := [time for time, _ in rows[len(shown) :]]:
            parts.append(f"and {len(rest)} more, with {sum(rest) / total:.1%}")

    by_kernel = [(kernel.seconds, _kernel_cells(kernel)) for kernel in data.kernels]
    table("calls GFLOP/s GB/s roof compile opts line kernel ops", ">>>>><<<<", by_kernel)
    by_line = [(line.seconds, [str(len(line.kernels)), *_line_cells(line)]) for line in data.lines]
    table("kernels line ops code", "><<<", by_line)
    if data.peak_bytes >= _MIN_LISTED_PEAK and data.peak_buffers:
        parts += ["", *_peak_table(data, most)]
    return "\n".join(parts)


def _peak_table(data: ProfileData, most: int | None) -> list[str]:
    listed, rows = data.peak_buffers[:most], [["peak", "memory", "values", "type", "line", "op"]]
    for each in listed:
        amounts = f"{each.bytes / data.peak_bytes:.1%}", size(each.bytes), str(each.values)
        rows.append([*amounts, each.type, short_location(each.file, each.line), clipped(each.op)])
    rest = max(data.peak_bytes - sum(each.bytes for each in listed), 0)
    return [*_aligned(rows, ">>><<<"), f"and {size(rest)} in other tensors and in gaps"]


def _kernel_cells(k: TimedKernel) -> list[str]:
    rates = [f"{amount * k.calls / k.seconds / 1e9:.1f}" for amount in (k.flops, k.bytes)]
    roof = "-" if k.roof_share is None else f"{k.roof_share:.0%}"
    compiling = duration(k.compile_seconds) if k.compile_seconds else "-"
    location, ops = short_location(k.lines[0].file, k.lines[0].line), clipped(", ".join(k.ops))
    return [str(k.calls), *rates, roof, compiling, k.opts_from, location, k.name, ops]
