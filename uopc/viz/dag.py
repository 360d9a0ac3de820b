"""Draws a directed acyclic graph as SVG, in layers from top to bottom."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from uopc.viz.layers import Layout, Point, lay_out
from uopc.viz.markup import Html, shortened, tag

Key = TypeVar("Key", bound=Hashable)

_CHARACTER, _LINE, _PADDING, _GAP = 6.7, 14, 7, 26  # In pixels, for the 11 px font of a box.
_LONGEST_LINE = 36
_ALWAYS_ROUTED = 60  # Boxes. In a larger graph the longest edges would crowd out the rest.
_LONGEST_ROUTE = 8


class Box(NamedTuple):
    """A vertex. All of it is plain text, which is escaped and shortened when it is drawn."""

    title: str
    lines: tuple[str, ...] = ()
    tip: str = ""  # Shown under the pointer. The default is the title and the lines, in full.
    kind: str = ""  # Its colour: "input", "param", "move", "reduce", "output", or none.
    heat: float | None = None  # From 0 to 1. In a report it gives the colour.
    link: int | None = None  # The kernel that it stands for in a report.


def dag_svg(
    boxes: Mapping[Key, Box], edges: Iterable[tuple[Key, Key]], label: str = "graph", wide: int = 6
) -> Html:
    """`edges` lead from a source to its reader. A layer has about `wide` boxes at most."""
    numbers = {key: number for number, key in enumerate(boxes)}
    arrows = list(dict.fromkeys((numbers[source], numbers[reader]) for source, reader in edges))
    full_texts = [(box.title, *box.lines) for box in boxes.values()]
    texts = [[shortened(line, _LONGEST_LINE) for line in lines] for lines in full_texts]
    widths = [max(map(len, lines)) * _CHARACTER + 2 * _PADDING for lines in texts]
    height = max(map(len, texts), default=1) * _LINE + _PADDING
    longest = len(boxes) if len(boxes) <= _ALWAYS_ROUTED else _LONGEST_ROUTE
    layout = lay_out(widths, arrows, wide, longest)
    shapes = [_arrow(arrow, layout, height) for arrow in arrows]
    for n, box in enumerate(boxes.values()):
        shapes.append(_box(box, n, texts[n], layout.points[n], widths[n], height))
    size = round(layout.width), max(layout.depth * (height + _GAP) - _GAP, 0) + 2
    return tag(
        "svg", *shapes, class_="dag", width=size[0], height=size[1], role="img", aria_label=label,
        viewBox=f"0 -1 {size[0]} {size[1]}",
    )  # fmt: skip


def _box(box: Box, number: int, lines: list[str], at: Point, width: float, height: int) -> Html:
    top = (height - len(lines) * _LINE) / 2 + _LINE - 3
    return tag(
        "g",
        tag("title", box.tip or "\n".join((box.title, *box.lines))),
        tag("rect", x=-width / 2, width=width, height=height, rx=5),
        *[tag("text", line, y=top + row * _LINE) for row, line in enumerate(lines)],
        class_=f"box {box.kind if box.heat is None else 'hot'}".strip(),
        style=None if box.heat is None else f"--heat:{box.heat:.2f}",
        transform=f"translate({at.x:.0f} {at.layer * (height + _GAP)})",
        data_box=number,
        data_kernel=box.link,
    )


def _arrow(arrow: tuple[int, int], layout: Layout, height: int) -> Html:
    first, last = (layout.points[end] for end in arrow)
    route = layout.routes.get(arrow)
    x, y = first.x, first.layer * (height + _GAP) + height
    path = f"M{x:.0f} {y}"
    for point in (*(route or ()), last):
        top = point.layer * (height + _GAP)
        path += f"C{x:.0f} {y + _GAP // 2} {point.x:.0f} {top - _GAP * 2 // 3} {point.x:.0f} {top}"
        path += "m-3 -5l3 5l3 -5" if point is last else f"v{height}"
        x, y = point.x, top + height
    kind = "edge far" if route is None else "edge"
    return tag("path", d=path, class_=kind, data_from=arrow[0], data_to=arrow[1])
