"""Draws the result of a search: the best time so far, and the fastest trials."""

import itertools
from collections.abc import Sequence

from uopc.opt.search.session import SearchResult, Trial
from uopc.viz.kernels import name_html, opts_html
from uopc.viz.markup import Html, counted, drawing, duration, heading, note, number, row, table, tag
from uopc.viz.plot import Plot, Scale

_TOP_TRIALS = 5


def search_html(found: SearchResult) -> Html:
    timed = [trial for trial in found.trials if trial.correct and trial.seconds > 0]
    remarks = [counted(len(found.trials), "trial")]
    if failed := sum(not trial.correct for trial in found.trials):
        remarks.append(f"{failed} failed")
    if found.interrupted:
        remarks.append("interrupted")
    if not timed:
        return drawing(heading("Search", *remarks, "no correct schedule was timed"))
    first = timed[0]
    remarks.insert(0, f"from {duration(first.seconds)} to {duration(found.seconds)}")
    fastest = sorted(timed, key=lambda trial: (trial.scheduler is not found.best, trial.seconds))
    rows = []
    for index, trial in enumerate(fastest):
        if index < _TOP_TRIALS or trial is first:
            scheduler, gain = trial.scheduler, first.seconds / trial.seconds
            label = note("best" if scheduler is found.best else "first" if trial is first else "")
            speed = number(trial.seconds, duration(trial.seconds)), number(gain, f"{gain:.2f}")
            opts = opts_html(scheduler.applied_opts)
            rows.append(row(label, *speed, name_html(str(scheduler)), opts))
    return drawing(
        heading(tag("span", "Search of ", name_html(found.best.ast.unscheduled.name)), *remarks),
        _curve(found, timed),
        table(["", ">Time", ">Speed-up", "Schedule", "Opts"], rows),
    )


def _curve(found: SearchResult, timed: Sequence[Trial]) -> Html:
    times, end = [trial.seconds for trial in timed], found.trials[-1].elapsed
    plot = Plot(
        Scale("seconds of search", 0, max(end * 1.03, 1e-3)),
        Scale("µs a launch", min(times) * 0.85e6, max(times) * 1.15e6, log=True),
    )
    corners, dots = [], []
    untils = [*[trial.elapsed for trial in timed[1:]], end]
    for trial, best, until in zip(timed, itertools.accumulate(times, min), untils, strict=True):
        corners += [(trial.elapsed, best * 1e6), (until, best * 1e6)]
        radius, kind = (5, "chosen") if trial.scheduler is found.best else (2.5, None)
        tip = f"{trial.scheduler}\n{duration(trial.seconds)}"
        dots.append(plot.dot(trial.elapsed, trial.seconds * 1e6, radius, tip, class_=kind))
    return plot.svg("The best time so far", plot.line(corners, "curve"), *dots)
