"""Draws kernels and Schedulers: their axes coloured by type, their opts and their loops."""

import re
from collections.abc import Iterable, Sequence

from uopc.ir.kernel import Kernel
from uopc.ir.ops import AxisType
from uopc.ir.printer import nest
from uopc.opt.scheduler import Scheduler
from uopc.viz.markup import Html, amount, drawing, heading, join, note, tag

_LETTERS = "".join(kind.value for kind in AxisType)
_IN_A_NAME = re.compile(rf"([{_LETTERS}](?:\d+|\?))")
_IN_A_NEST = re.compile(rf"\b([{_LETTERS}]\d+)\b")


def _coloured(text: str, axes: re.Pattern[str]) -> Html:
    parts = axes.split(text)
    return join(
        tag("span", part, class_=_class_of(AxisType(part[0]))) if index % 2 else part
        for index, part in enumerate(parts)
    )


def _class_of(kind: AxisType) -> str:
    return f"axis {kind.name.lower()}"


def name_html(name: str) -> Html:
    return tag("code", _coloured(name, _IN_A_NAME), class_="name", title=name)


def nest_html(text: str) -> Html:
    return tag("pre", _coloured(text, _IN_A_NEST))


def opts_html(opts: Iterable[object]) -> Html:
    return join([tag("code", opt, class_="opt") for opt in opts] or [note("no opts")], " ")


def legend() -> Html:
    keys = [tag("span", f"{t.value} {t.name.lower()}", class_=_class_of(t)) for t in AxisType]
    return join(keys, " ")


def kernel_html(kernel: Kernel) -> Html:
    opts = None if kernel.info is None else kernel.info.applied_opts
    return _drawn(kernel, ["kernel"], opts)


def scheduler_html(scheduler: Scheduler) -> Html:
    return _drawn(scheduler.ast, [f"for {scheduler.target.arch}"], scheduler.applied_opts)


def _drawn(kernel: Kernel, remarks: list[str], opts: Sequence[object] | None) -> Html:
    work = kernel.unscheduled
    remarks += [amount(work.flops, "FLOP"), amount(work.bytes_moved, "B")]
    axes = []
    for index, (rng, name) in enumerate(zip(kernel.rngs, kernel.axis_names(), strict=True)):
        parts = note(index), tag("b", name), note(rng.arg.type.name.lower())
        axes.append(tag("span", *parts, class_=f"chip {_class_of(rng.arg.type)}"))
    return drawing(
        heading(name_html(kernel.name), *remarks),
        tag("div", *axes, class_="chips"),
        None if opts is None else tag("div", opts_html(opts)),
        nest_html(nest(kernel)),
    )
