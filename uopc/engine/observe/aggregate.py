"""Adds up what a profile recorded, by kernel, by line and by plan."""

import functools
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from uopc.engine.backend import backend_for
from uopc.engine.observe import records
from uopc.engine.observe.attribution import PlanAtCallSite, op_name
from uopc.engine.observe.recorder import Recorder
from uopc.engine.observe.scheduled_kernel import link
from uopc.engine.size_formulas import size_evaluator
from uopc.runtime.cpu.roofline import READ_BYTES, Roofline
from uopc.target import Target

Step = tuple[PlanAtCallSite, int]  # A plan, and the number of one of its launches.


@functools.cache
def _roofline_of(target: Target) -> Roofline | None:
    return backend_for(target).roofline(READ_BYTES, seconds=0.1)


def add_up(recorder: Recorder) -> records.ProfileData:
    ended = recorder.ended or time.perf_counter()
    times: dict[Step, list[float]] = defaultdict(list)
    for plan, number, _, seconds in recorder.launches:
        times[plan, number].append(seconds)
    # The steps that run one kernel for the same source lines make one row of the profile.
    groups: dict[object, list[Step]] = defaultdict(list)
    for plan, number in times:
        groups[plan.kernels[number].name, plan.lines[number]].append((plan, number))
    rows = sorted(groups.values(), key=lambda steps: -sum(sum(times[step]) for step in steps))
    row_of = {step: row for row, steps in enumerate(rows) for step in steps}
    targets = sorted({plan.kernels[n].target for plan, n in times}, key=lambda t: t.threads)
    widest = {target.device: target for target in targets}
    rooflines = {device: found for device, t in widest.items() if (found := _roofline_of(t))}
    compiling: dict[str, float] = defaultdict(float)
    for span in recorder.spans:
        compiling[span.name] += span.seconds if span.kind == "compile" else 0
    kernels = []
    for steps in rows:
        (plan, number), each = steps[0], [seconds for step in steps for seconds in times[step]]
        work = zip(*[recorder.work[step] for step in steps], strict=True)
        flops, nbytes = (sum(amounts) // len(each) for amounts in work)
        record, rate = (
            replace(plan.record(number), flops=flops, bytes=nbytes),
            len(each) / sum(each),
        )
        roofline = rooflines.get(record.device)
        share = roofline.share(record.flops * rate, record.bytes * rate) if roofline else None
        timed = records.TimedKernel(
            **vars(record), source=plan.kernels[number].source, calls=len(each), seconds=sum(each),
            compile_seconds=compiling.pop(record.name, 0), roof_share=share,
        )  # fmt: skip
        kernels.append(timed)
        link(timed, plan.kernels[number])
    plans = []
    for plan, runs in recorder.runs.items():
        steps = [(plan, number) for number in range(len(plan.kernels))]
        if steps and all(step in row_of for step in steps):  # Unless a bad index stopped it.
            used, spent = tuple(row_of[s] for s in steps), tuple(sum(times[s]) for s in steps)
            plans.append(records.PlanRecord(used, plan.edges, spent, runs))
    return records.ProfileData(
        kernels=tuple(kernels),
        lines=_by_line(kernels),
        launches=tuple(records.Launch(row_of[p, n], *when) for p, n, *when in recorder.launches),
        plans=tuple(sorted(plans, key=lambda plan: -sum(plan.seconds))),
        spans=tuple(sorted(recorder.spans, key=lambda span: span.start)),
        seconds=ended - recorder.began,
        compile_seconds=sum(span.seconds for span in recorder.spans if span.kind == "plan"),
        peak_bytes=recorder.peak_bytes,
        peak_buffers=_peak_buffers(*recorder.peak_run) if recorder.peak_run else (),
        roofs={device: records.RoofRecord(*roofline) for device, roofline in rooflines.items()},
    )


def _by_line(kernels: Sequence[records.TimedKernel]) -> tuple[records.TimedLine, ...]:
    spent: dict[tuple[str, int, str], dict[int, float]] = defaultdict(dict)
    ops: dict[tuple[str, int, str], dict[str, None]] = defaultdict(dict)
    for row, kernel in enumerate(kernels):
        for line in kernel.lines:
            spent[key := (line.file, line.line, line.text)][row] = kernel.seconds * line.share
            ops[key].update(dict.fromkeys(line.ops))
    lines = []
    for key, by_row in spent.items():
        slowest_first = tuple(sorted(by_row, key=by_row.__getitem__, reverse=True))
        lines.append(records.TimedLine(*key, tuple(ops[key]), sum(by_row.values()), slowest_first))
    return tuple(sorted(lines, key=lambda line: -line.seconds))


def _peak_buffers(plan: PlanAtCallSite, table: list[int]) -> tuple[records.PeakBuffer, ...]:
    if not (held := plan.held):
        return ()
    sizes = size_evaluator([size for each in held for size in each.shape])(table)
    remaining, shapes = iter(sizes), []
    changes = [0] * (max(each.last_step for each in held) + 2)
    for each in held:
        shapes.append(shape := list(itertools.islice(remaining, len(each.shape))))
        changes[each.first_step] += (nbytes := math.prod(shape) * each.dtype.itemsize)
        changes[each.last_step + 1] -= nbytes
    totals = list(itertools.accumulate(changes))
    fullest, counts = totals.index(max(totals)), Counter[tuple[str, int, str, str, int]]()
    for each, shape in zip(held, shapes, strict=True):
        if each.first_step <= fullest <= each.last_step:
            origin, nbytes = plan.origins[each.node_id], math.prod(shape) * each.dtype.itemsize
            counts[
                origin.file, origin.line, op_name(origin), f"{each.dtype.name}{shape}", nbytes
            ] += 1
    found = [records.PeakBuffer(*key[:4], count, count * key[4]) for key, count in counts.items()]
    return tuple(sorted(found, key=lambda buffer: -buffer.bytes))
