"""A profile as one HTML page that needs nothing else."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterable

from uopc.engine.observe.records import Line, PlanRecord, ProfileData, TimedKernel, TimedLine
from uopc.viz import markup, profiles
from uopc.viz.dag import dag_svg
from uopc.viz.kernels import legend, name_html, nest_html, opts_html
from uopc.viz.markup import Html, amount, counted, duration, figure, folded, join, note, tag
from uopc.viz.profiles import ratio

_MOST_PLANS, _MOST_LAUNCHES, _MOST_LINKS = 20, 200_000, 8
_SECTIONS = {
    "Kernels": "Click a row for its details, or a heading to sort.",
    "Lines": "A kernel's time is divided among its lines by their work.",
    "Timeline": "Drag to zoom in, and double-click to zoom out.",
    "Roofline": "A larger dot took longer. Data in a cache can beat the limit of memory.",
    "Graph": "A stronger colour took longer. Long edges may show for the chosen kernel only.",
}


def report_html(data: ProfileData) -> str:
    script = markup.asset("report.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    policy += f"script-src 'sha256-{digest}'"
    head = Html(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<link rel="icon" href="data:,"><title>uopc profile</title>'
    )
    cards = [tag("div", tag("b", value), note(name)) for value, name in profiles.summary(data)]
    header = tag("header", tag("h1", "uopc profile"), *cards)
    if data.kernels:
        body = [tag("main", header, *_sections(data)), tag("aside"), *_details(data)]
        body.append(tag("script", script))
    else:
        body = [tag("main", header, tag("p", "No kernel ran: nothing was computed in the block."))]
    style = tag("style", markup.asset("drawings.css"), markup.asset("report.css"))
    page = tag("body", tag("div", *body, class_="uopc"))
    return "<!doctype html>\n" + tag("html", tag("head", head, style), page, lang="en")


def _sections(data: ProfileData) -> list[Html]:
    contents = {
        "Kernels": markup.scrolling(profiles.kernel_table(data)),
        "Lines": markup.scrolling(profiles.line_table(data)),
        "Timeline": _timeline(data),
        "Roofline": join(profiles.rooflines(data)),
        "Graph": _graphs(data),
    }
    links, sections = [], []
    for name, hint in _SECTIONS.items():
        links.append(tag("a", name, href=f"#{name.lower()}"))
        title = tag("h2", name, " ", note(hint))
        sections.append(tag("section", title, contents[name], id=name.lower()))
    search = '<input type="search" aria-label="Filter" placeholder="Kernel, file, code or op">'
    return [tag("nav", *links, Html(search)), *sections]


def _timeline(data: ProfileData) -> Html:
    """The script draws it, since a zoom needs every launch. Times are in microseconds."""
    launches = data.launches[:_MOST_LAUNCHES]
    bars = {
        "end": data.seconds * 1e6,
        "names": [kernel.name for kernel in data.kernels],
        "launches": [[index, round(at * 1e6, 1), round(s * 1e6, 1)] for index, at, s in launches],
        "spans": [[kind, name, at * 1e6, s * 1e6] for kind, name, at, s in data.spans],
    }
    text = Html(json.dumps(bars, separators=(",", ":")).replace("<", "\\u003c"))
    parts = [tag("canvas", role="img", aria_label="Timeline")]
    parts.append(tag("script", text, type="application/json", id="bars"))
    if len(launches) < sum(kernel.calls for kernel in data.kernels):
        parts.append(note(f"Only the first {len(launches):,} launches are drawn."))
    return join(parts)


def _graphs(data: ProfileData) -> Html:
    plans = [plan for plan in data.plans if plan.kernels]
    graphs = [_graph(data, plan, shown=not n) for n, plan in enumerate(plans[:_MOST_PLANS])]
    if left := len(plans) - len(graphs):
        graphs.append(note(f"Left out: {counted(left, 'quicker plan')}."))
    return join(graphs)


def _graph(data: ProfileData, plan: PlanRecord, shown: bool) -> Html:
    """The slower a step, the stronger its colour."""
    boxes, slowest = {}, max(plan.seconds, default=0)
    for step, (index, seconds) in enumerate(zip(plan.kernels, plan.seconds, strict=True)):
        box = profiles.kernel_box(data.kernels[index], duration(ratio(seconds, plan.runs)))
        boxes[step] = box._replace(heat=ratio(seconds, slowest), link=index)
    svg = dag_svg(boxes, [(e.producer, e.consumer) for e in plan.edges], "Kernels", wide=3)
    counts = f"{counted(len(plan.kernels), 'kernel')}, {counted(plan.runs, 'run')}"
    return folded(f"{counts}, {duration(sum(plan.seconds))}", markup.scrolling(svg), shown=shown)


def _details(data: ProfileData) -> list[Html]:
    """What the side panel shows, as templates, which cost a browser little until they are used."""
    readers: list[Counter[int]] = [Counter() for _ in data.kernels]
    writers: list[Counter[int]] = [Counter() for _ in data.kernels]
    for plan in data.plans:
        for edge in plan.edges:
            producer, consumer = plan.kernels[edge.producer], plan.kernels[edge.consumer]
            readers[producer][consumer] += edge.bytes
            writers[consumer][producer] += edge.bytes
    sources = {text: n for n, text in enumerate(dict.fromkeys(k.source for k in data.kernels))}
    whole = profiles.kernel_seconds(data)
    panels = [tag("template", text, id=f"source-{index}") for text, index in sources.items()]
    for index, kernel in enumerate(data.kernels):
        near = [
            (name, _links(data, [other for other, _ in others.most_common()]))
            for name, others in (("Reads from", writers[index]), ("Read by", readers[index]))
            if others
        ]
        parts = [
            tag("h2", name_html(kernel.name)),
            _facts([*_kernel_facts(data, kernel, whole), *near]),
            folded("Loops", nest_html(kernel.nest), legend(), shown=True),
            folded("Source", tag("pre", data_source=sources[kernel.source])),
        ]
        panels.append(tag("template", *parts, id=f"kernel-{index}"))
    for index, line in enumerate(data.lines):
        facts = [
            ("Time", f"{duration(line.seconds)}, {ratio(line.seconds, whole):.1%} of all kernels"),
            ("Line", _line(line)),
            ("Kernels", _links(data, line.kernels)),
        ]
        title = tag("h2", profiles.base_location(line))
        panels.append(tag("template", title, _facts(facts), id=f"line-{index}"))
    return panels


def _kernel_facts(data: ProfileData, kernel: TimedKernel, whole: float) -> list[tuple[str, object]]:
    each = duration(ratio(kernel.seconds, kernel.calls))
    gflops, gbytes = profiles.rates(kernel)
    speed = f"{figure(gflops)} GFLOP/s, {figure(gbytes)} GB/s"
    if kernel.roof_share is not None:
        speed = f"{kernel.roof_share:.0%} of the {_limit(data, kernel)}: {speed}"
    share = ratio(kernel.seconds, whole)
    lines = [_line(line, f" {line.share:.0%} of its work") for line in kernel.lines]
    facts: list[tuple[str, object]] = [
        ("Time", f"{counted(kernel.calls, 'call')} of {each}, {share:.1%} of all kernels"),
        ("Speed", speed),
        ("Work", f"{amount(kernel.flops, 'FLOP')} and {amount(kernel.bytes, 'B')} a call"),
        ("Why stored", profiles.boundary_html(kernel)),
        ("Lines", _few(lines, 3)),
        ("Opts", join([opts_html(kernel.opts.split()), note(f"({kernel.opts_from})")], " ")),
    ]
    if kernel.compile_seconds:
        facts.append(("Compiled", f"in {duration(kernel.compile_seconds)}"))
    return facts


def _limit(data: ProfileData, kernel: TimedKernel) -> str:
    if (roof := data.roofs.get(kernel.device)) is None:
        return "roof"
    is_arithmetic = kernel.flops / roof.flops >= kernel.bytes / roof.bandwidth
    return "limit of arithmetic" if is_arithmetic else "limit of memory"


def _line(line: Line | TimedLine, remark: str = "") -> Html:
    code = tag("pre", line.text) if line.text else None
    location, ops = profiles.full_location(line), tag("div", note(profiles.ops_of(line)))
    return tag("div", tag("code", location), note(remark), code, ops, class_="line")


def _facts(pairs: Iterable[tuple[str, object]]) -> Html:
    return tag("dl", *[part for name, fact in pairs for part in (tag("dt", name), tag("dd", fact))])


def _links(data: ProfileData, indices: Iterable[int]) -> Html:
    links = []
    for index in indices:
        name, ops = name_html(data.kernels[index].name), profiles.ops_of(data.kernels[index])
        links.append(tag("button", name, " ", note(ops), data_kernel=index))
    return _few(links, _MOST_LINKS)


def _few(parts: list[Html], most: int) -> Html:
    rest = folded(f"{len(parts) - most} more", *parts[most:]) if len(parts) > most else None
    return join([*parts[:most], rest])
