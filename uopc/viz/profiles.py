"""The parts of a profile's drawing, which the report and the notebook share."""

import math
import os
from collections.abc import Sequence

from uopc.engine.observe.format import cell_name
from uopc.engine.observe.records import KernelRecord, Line, ProfileData, TimedKernel, TimedLine
from uopc.viz.dag import Box
from uopc.viz.kernels import name_html
from uopc.viz.markup import Html, amount, counted, duration, figure, note, number, row, table, tag
from uopc.viz.plot import Plot, Scale


def kernel_seconds(data: ProfileData) -> float:
    return sum(kernel.seconds for kernel in data.kernels)


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def base_location(line: Line | TimedLine) -> str:
    """Without the folder: "model.py:12", or "In[3]:2" for a line of a notebook."""
    if not line.line:
        return line.place
    return f"{cell_name(line.file) or os.path.basename(line.file)}:{line.line}"


def full_location(line: Line | TimedLine) -> str:
    return base_location(line) if cell_name(line.file) else line.place


def line_html(line: Line | TimedLine) -> Html:
    tip = f"{full_location(line)}\n{line.text}"
    return tag("code", base_location(line), class_="text place", title=tip)


def text_html(text: str) -> Html:
    """On one line, and cut short if it is long."""
    return tag("code", text, class_="text", title=text)


def ops_of(user: KernelRecord | Line | TimedLine) -> str:
    return " ".join(dict.fromkeys(user.ops))


def boundary_html(kernel: KernelRecord) -> Html:
    return tag("div", *[tag("div", sentence) for sentence in kernel.boundary.splitlines()])


def rates(kernel: TimedKernel) -> tuple[float, float]:
    """GFLOP/s and GB/s."""
    calls = ratio(kernel.calls, kernel.seconds) / 1e9
    return kernel.flops * calls, kernel.bytes * calls


def summary(data: ProfileData) -> list[tuple[str, str]]:
    """Figures, and what they are."""
    launches = sum(kernel.calls for kernel in data.kernels)
    return [
        (duration(data.seconds), "in all"),
        (duration(kernel_seconds(data)), f"in {counted(launches, 'launch')}"),
        (duration(data.compile_seconds), "compiling"),
        (amount(data.peak_bytes, "B"), "at the peak"),
    ]


def _time_cells(seconds: float, whole: float) -> tuple[Html, Html]:
    share = ratio(seconds, whole)
    return number(share, f"{share:.1%}", bar=share), number(seconds, duration(seconds))


def kernel_table(data: ProfileData, most: int | None = None) -> Html:
    rows, whole = [], kernel_seconds(data)
    for index, kernel in enumerate(data.kernels[:most]):
        times = *_time_cells(kernel.seconds, whole), number(kernel.calls, kernel.calls)
        about = name_html(kernel.name), line_html(kernel.lines[0]), text_html(ops_of(kernel))
        speeds = [number(rate, f"{rate:,.1f}") for rate in rates(kernel)]
        share = kernel.roof_share
        roof = number(share or 0, "" if share is None else f"{share:.0%}")
        rows.append(row(*times, *about, *speeds, roof, data_kernel=index))
    names = [">Share", ">Time", ">Calls", "Kernel", "Line", "Ops", ">GFLOP/s", ">GB/s", ">Roof"]
    return table(names, rows, class_="kernels")


def line_table(data: ProfileData, most: int | None = None) -> Html:
    rows, whole = [], kernel_seconds(data)
    for index, line in enumerate(data.lines[:most]):
        times = *_time_cells(line.seconds, whole), number(len(line.kernels), len(line.kernels))
        about = line_html(line), text_html(line.text), text_html(ops_of(line))
        rows.append(row(*times, *about, data_line=index))
    return table([">Share", ">Time", ">Kernels", "Line", "Code", "Ops"], rows, class_="lines")


def kernel_box(kernel: KernelRecord, *remarks: str) -> Box:
    line, ops = kernel.lines[0], ops_of(kernel)
    tip = f"{kernel.name}\n{ops}\n{full_location(line)}\n{line.text}\n{kernel.boundary}"
    return Box(kernel.name, (ops, " · ".join([*remarks, base_location(line)])), tip)


def rooflines(data: ProfileData) -> list[Html]:
    """A plot for each device. A dot's area follows the kernel's time."""
    plots = []
    for device in dict.fromkeys(kernel.device for kernel in data.kernels):
        points = {
            index: (kernel.flops / kernel.bytes, rates(kernel)[0])
            for index, kernel in enumerate(data.kernels)
            if kernel.device == device and kernel.flops and kernel.bytes and kernel.seconds
        }
        if points:
            plots.append(_roofline(data, device, points))
    return plots or [note("No kernel did arithmetic.")]


def _roofline(data: ProfileData, device: str, points: dict[int, tuple[float, float]]) -> Html:
    roof, corners = data.roofs.get(device), list(points.values())
    if roof is not None:
        corners.append((roof.flops / roof.bandwidth, roof.flops / 1e9))
    across = _decades("FLOP a byte", [x for x, _ in corners])
    up = _decades(f"GFLOP/s on {device}", [y for _, y in corners])
    plot = Plot(across, up, width=720, height=340)
    marks = []
    if roof is not None:
        (ridge, peak), slope = corners[-1], roof.bandwidth / 1e9
        start = max(plot.across.low, plot.up.low / slope)
        label = f"{figure(slope)} GB/s from memory, {figure(peak)} GFLOP/s"
        marks = [
            plot.line([(start, start * slope), (ridge, peak), (plot.across.high, peak)], "curve"),
            tag("text", label, x=plot.x(plot.across.high) - 4, y=plot.y(peak) - 6, class_="end"),
        ]
    slowest = max(data.kernels[index].seconds for index in points)
    for index, point in points.items():
        kernel = data.kernels[index]
        tip = f"{kernel.name}\n{full_location(kernel.lines[0])}\n{duration(kernel.seconds)}"
        radius = max(11 * math.sqrt(kernel.seconds / slowest), 2.5)
        marks.append(plot.dot(*point, radius, tip, data_kernel=index))
    return plot.svg(f"The roofline of {device}", *marks)


def _decades(title: str, values: Sequence[float]) -> Scale:
    """Kernels on a few scalars would stretch it, so they are drawn at its lower end."""
    return Scale(title, max(min(values), max(values) / 1e4) / 2, max(values) * 2.5, log=True)
