"""What a notebook shows for a profile, and for an explanation."""

from collections.abc import Sequence

from uopc.engine.observe.records import ExplanationData, KernelRecord, ProfileData
from uopc.viz import profiles
from uopc.viz.dag import dag_svg
from uopc.viz.kernels import name_html
from uopc.viz.markup import Html, counted, drawing, folded, heading, note, row, scrolling, table

_TOP_ROWS = 10


def profile_html(data: ProfileData) -> Html:
    title = heading("Profile", *map(" ".join, profiles.summary(data)))
    if not data.kernels:
        return drawing(title, note("No kernel ran."))

    def top(things: int, noun: str) -> str:
        return f"The slowest {_TOP_ROWS} of " * (things > _TOP_ROWS) + counted(things, noun)

    kernels, lines = profiles.kernel_table(data, _TOP_ROWS), profiles.line_table(data, _TOP_ROWS)
    return drawing(
        title,
        folded(top(len(data.kernels), "kernel"), scrolling(kernels), shown=True),
        folded(top(len(data.lines), "line"), scrolling(lines), shown=True),
        folded("Why they are stored", scrolling(_reasons(data.kernels[:_TOP_ROWS]))),
        folded("Roofline", *profiles.rooflines(data)),
        note("save_html(path) writes the whole report."),
    )


def explanation_html(data: ExplanationData) -> Html:
    if not data.kernels:
        return drawing(note("No kernel would run."))
    boxes = {}
    for step, kernel in enumerate(data.kernels):
        box = profiles.kernel_box(kernel)
        kind = "reduce" if kernel.name.startswith("r_") else ""
        boxes[step] = box._replace(title=f"{step}: {box.title}", kind=kind)
    title = heading(f"{counted(len(boxes), 'kernel')} would run")
    svg = dag_svg(boxes, [(e.producer, e.consumer) for e in data.edges], "Kernels", wide=3)
    return drawing(title, scrolling(svg), scrolling(_reasons(data.kernels)))


def _reasons(kernels: Sequence[KernelRecord]) -> Html:
    rows = []
    for step, kernel in enumerate(kernels):
        source = profiles.line_html(kernel.lines[0]), profiles.ops_of(kernel)
        rows.append(row(step, name_html(kernel.name), *source, profiles.boundary_html(kernel)))
    return table(["", "Kernel", "Line", "Ops", "Why its result is stored"], rows)
