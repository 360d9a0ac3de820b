"""Builds HTML and SVG. Text is escaped unless it is `Html`, so no name can become markup."""

import functools
import html
import math
from collections.abc import Iterable, Sequence
from importlib import resources


class Html(str):
    """Text that is markup already."""

    __slots__ = ()


def escape(value: object) -> Html:
    if isinstance(value, Html):
        return value
    # A path may hold bytes that are not UTF-8. MathJax and nbconvert typeset between dollars.
    text = str(value).encode(errors="backslashreplace").decode()
    return Html(html.escape(text.replace("\0", "\\0")).replace("$", "&#36;"))


def join(parts: Iterable[object], between: str = "") -> Html:
    return Html(escape(between).join(escape(part) for part in parts if part is not None))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. `class_` and `data_x` give `class` and `data-x`, and None gives nothing."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{spelled}>{join(children)}</{name}>")


def _attribute(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else escape(str(value))


@functools.cache
def asset(name: str) -> Html:
    return Html((resources.files("uopc.viz") / name).read_text("utf-8"))


def drawing(*children: object) -> Html:
    """What a notebook shows: `children`, with the styles that they need."""
    # The last two classes keep MathJax away from names with dollars or backslashes.
    classes = "uopc tex2jax_ignore mathjax_ignore"
    return tag("div", tag("style", asset("drawings.css")), *children, class_=classes)


def heading(title: object, *remarks: object) -> Html:
    return tag("div", tag("b", title), " ", note(join(remarks, " · ")), class_="heading")


def note(*children: object) -> Html:
    return tag("span", *children, class_="note")


def scrolling(*children: object) -> Html:
    return tag("div", *children, class_="scrolls")


def folded(title: str, *children: object, shown: bool = False) -> Html:
    return tag("details", tag("summary", title), *children, open="" if shown else None)


def table(columns: Sequence[str], rows: Iterable[Html], **attributes: object) -> Html:
    """A column whose name starts with ">" holds numbers."""
    names = [
        tag("th", column.lstrip(">"), class_="number" if column.startswith(">") else None)
        for column in columns
    ]
    return tag("table", tag("thead", tag("tr", *names)), tag("tbody", *rows), **attributes)


def row(*cells: object, **attributes: object) -> Html:
    """Cells from `number` stand as they are, and anything else is put in one."""
    return tag("tr", *[c if isinstance(c, _Cell) else tag("td", c) for c in cells], **attributes)


class _Cell(Html):
    __slots__ = ()


def number(value: float, text: object, bar: float | None = None) -> Html:
    """A cell that shows `text` and sorts by `value`. A `bar` from 0 to 1 lies behind it."""
    style = None if bar is None else f"--bar:{100 * min(bar, 1):.1f}%"
    return _Cell(tag("td", text, class_="number", data_value=float(value), style=style))


def shortened(text: str, most: int) -> str:
    """The end stays, since it may be all that tells two names apart."""
    return text if len(text) <= most else f"{text[: most - 9]}…{text[-8:]}"


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def figure(value: float) -> str:
    """Three digits or so, and never an exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 4)}f}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def amount(count: float, unit: str) -> str:
    """Such as 1.50 MB."""
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= scale:
            return f"{figure(count / scale)} {prefix}{unit}"
    return f"{count:.0f} {unit}"
