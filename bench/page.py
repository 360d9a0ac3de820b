"""Writes a run's table into the performance page."""

import contextlib
import platform
import re
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from bench.processes import ROOT
from bench.results import Result, headings, summary
from uopc.runtime.cpu.roofline import Roofline
from uopc.target import Target

PAGE = ROOT / "docs" / "performance.md"
START, END = "<!-- bench -->", "<!-- /bench -->"


def around_table(page: Path) -> tuple[str, str]:
    """The text before the first marker and after the second."""
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the markers {START} and {END}")
    return before, after


def write_table(
    page: Path, results: Sequence[Result], libraries: Sequence[str], roof: Roofline, command: str
) -> None:
    target = Target.cpu()
    packages = dict.fromkeys(library.partition(".")[0] for library in libraries)
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    caption = (
        f"Measured by `{command}` on {_cpu_name()} ({target.arch}) with {target.threads} threads, "
        f"whose roof is {roof}. Versions: {versions}. {summary(results)}"
    )
    rows = [headings(libraries), ["---", *["---:"] * (len(libraries) + 2)]]
    rows += [result.cells(libraries, roof) for result in results]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    caption = textwrap.fill(caption, 100, break_on_hyphens=False)
    before, after = around_table(page)
    page.write_text(f"{before}{START}\n{caption}\n\n{table}\n{END}{after}", encoding="utf-8")


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return platform.processor() or platform.machine()
