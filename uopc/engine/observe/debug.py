"""What DEBUG prints, on standard error."""

import os
import re
import sys
import textwrap

from uopc import settings
from uopc.engine.observe.attribution import PlanAtCallSite
from uopc.engine.observe.format import clipped, kernel_details, short_location

# The ANSI colour of each axis letter.
_COLOURS = dict(zip("OtgLwlGRur", (90, 94, 94, 34, 96, 36, 91, 31, 33, 35), strict=True))
_AXIS = re.compile(rf"([{''.join(_COLOURS)}])(?:\d+|\?)")
_NAME_WIDTH, _OPS_WIDTH = 44, 36


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _coloured(name: str) -> str:
    is_terminal = getattr(sys.stderr, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    if not is_terminal or os.environ.get("NO_COLOR"):
        return name
    return _AXIS.sub(lambda axis: f"\x1b[{_COLOURS[axis[1]]}m{axis[0]}\x1b[0m", name)


def show_kernels(plan: PlanAtCallSite) -> None:
    """A kernel that a plan launches again shows its lines again, but its code only once."""
    level, shown = settings.current().debug, set()
    for launch, kernel in enumerate(plan.kernels):
        _say(f"{_coloured(kernel.name)}\n{kernel_details(plan.record(launch))}")
        if kernel in shown:
            continue
        shown.add(kernel)
        _say(textwrap.indent(kernel.nest, "    | "))
        for name, uops in kernel.passes().items() if level >= 5 else ():
            _say(f"{kernel.name} after {name}:\n{uops}")
        if level >= 4:
            _say(kernel.source)


def show_launch(plan: PlanAtCallSite, launch: int, seconds: float, flops: int, nbytes: int) -> None:
    kernel, (line, *others) = plan.kernels[launch], plan.lines[launch]
    name = _coloured(kernel.name) + " " * (_NAME_WIDTH - len(kernel.name))
    _say(
        f"{name} {seconds * 1e6:10.1f} us {flops / seconds / 1e9:8.1f} GFLOP/s "
        f"{nbytes / seconds / 1e9:7.1f} GB/s  {kernel.opts_from:<9}  "
        f"{clipped(', '.join(plan.ops[launch]), _OPS_WIDTH):<{_OPS_WIDTH}}  "
        f"{short_location(line.file, line.line)}{f' +{len(others)}' if others else ''}"
    )
