"""The frame of a chart: two scales, their ticks and their titles."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from uopc.viz.markup import Html, tag

_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 22, 10, 38


class Scale(NamedTuple):
    title: str
    low: float
    high: float
    log: bool = False
    spell: Callable[[float], str] = "{:g}".format

    def share(self, value: float) -> float:
        """How far along it a value lies. One beyond an end lies at that end."""
        value = min(max(value, self.low), self.high)
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        if self.log and self.high > 5 * self.low:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            factors = (1,) if self.high > 300 * self.low else (1, 2, 5)
            values = [factor * 10.0**power for power in powers for factor in factors]
        else:
            least = (self.high - self.low) / 7
            unit = 10.0 ** math.floor(math.log10(least))
            step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
            values = [step * (self.low // step + count) for count in range(9)]
        return [value for value in values if self.low <= value <= self.high]


class Plot(NamedTuple):
    across: Scale
    up: Scale
    width: int = 560
    height: int = 260

    def x(self, value: float) -> float:
        return round(_LEFT + self.across.share(value) * (self.width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(_TOP + (1 - self.up.share(value)) * (self.height - _TOP - _BOTTOM), 1)

    def line(self, points: Iterable[tuple[float, float]], kind: str) -> Html:
        spelled = " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)
        return tag("polyline", points=spelled, class_=kind)

    def dot(self, x: float, y: float, radius: float, tip: str, **attributes: object) -> Html:
        return tag("circle", tag("title", tip), cx=self.x(x), cy=self.y(y), r=radius, **attributes)

    def svg(self, label: str, *marks: Html) -> Html:
        across, up, floor = self.across, self.up, self.height - _BOTTOM
        frame = []
        for x in across.ticks():
            frame.append(self.line([(x, up.low), (x, up.high)], "grid"))
            frame.append(tag("text", across.spell(x), x=self.x(x), y=floor + 15))
        for y in up.ticks():
            frame.append(self.line([(across.low, y), (across.high, y)], "grid"))
            frame.append(tag("text", up.spell(y), x=_LEFT - 6, y=self.y(y) + 4, class_="end"))
        frame.append(tag("text", across.title, x=(self.width + _LEFT) / 2, y=self.height - 5))
        frame.append(tag("text", up.title, transform=f"translate(12 {floor / 2}) rotate(-90)"))
        return tag(
            "svg", *frame, *marks, class_="plot", width=self.width, role="img", aria_label=label,
            viewBox=f"0 0 {self.width} {self.height}",
        )  # fmt: skip
