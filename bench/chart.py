"""Draws each workload's speed as a bar."""

import math
from pathlib import Path

AHEAD, BEHIND, INK, GRID = "#2b7bba", "#d9822b", "#24292f", "#e4e7eb"
STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "uopc", "text.color": INK}


def draw_chart(speeds: dict[str, float], path: Path) -> None:
    """The scale is logarithmic, so that twice as fast and twice as slow look alike."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    exponents = [math.log2(speed) for speed in speeds.values()]
    low, high = min(-1, *exponents) - 0.4, max(1, *exponents) + 0.4
    ticks = range(math.ceil(low), math.floor(high) + 1)
    with rc_context(STYLE):
        figure = Figure(figsize=(8, 0.9 + 0.19 * len(speeds)), layout="constrained")
        axes = figure.subplots()
        colours = [AHEAD if exponent >= 0 else BEHIND for exponent in exponents]
        bars = axes.barh(list(speeds), exponents, height=0.7, color=colours)
        axes.bar_label(bars, [f"{speed:.2f}" for speed in speeds.values()], padding=3, fontsize=8)
        axes.axvline(0, color=INK, linewidth=1)
        axes.set_xticks(ticks, [f"{2**tick:g}" for tick in ticks])
        axes.set(xlim=(low, high), ylim=(len(speeds) - 0.3, -0.7), axisbelow=True)
        axes.set_title("Speed of uopc: the fastest peer's time over uopc's", fontsize=10)
        axes.grid(axis="x", color=GRID)
        axes.tick_params(length=0, labeltop=True)
        axes.spines[:].set_visible(False)
        figure.savefig(path, metadata={"Date": None})
