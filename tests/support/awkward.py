"""A profile in which every name would be markup if it were not escaped."""

from uopc.engine.observe import records

NAME = "</script></title><!--\"' planted=1><blink>&amp; $x$ 名\udcff.py"


def awkward_profile():
    lines = (records.Line(NAME, 0, (NAME,), 0.5, NAME), records.Line(NAME, 3, (NAME,), 0.5, NAME))
    named = dict.fromkeys(("name", "device", "opts", "opts_from", "nest", "boundary"), NAME)
    kernels = tuple(
        records.TimedKernel(
            **named, ops=(NAME,), lines=lines, flops=flops, bytes=400, source=NAME, calls=1,
            seconds=seconds, compile_seconds=0.01, roof_share=share,
        )
        for flops, seconds, share in [(1000, 1e-3, 0.5), (0, 0.0, None)]
    )  # fmt: skip
    return records.ProfileData(
        kernels=kernels,
        lines=(records.TimedLine(NAME, 3, NAME, (NAME,), 1e-3, (0, 1)),),
        launches=(records.Launch(0, 0.02, 1e-3), records.Launch(1, 0.022, 0.0)),
        plans=(records.PlanRecord((0, 1), (records.Edge(0, 1, 4),), (1e-3, 0.0), 1),),
        spans=(records.Span("compile", NAME, 0.0, 0.02),),
        seconds=0.03,
        roofs={NAME: records.RoofRecord(1e11, 1e10)},
    )
