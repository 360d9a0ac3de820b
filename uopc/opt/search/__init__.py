"""Search over whole schedules of one kernel.

A strategy, such as `beam`, draws candidates from the heuristics (`seeds`) and from random changes
to good schedules (`mutations`). A cost model (`model`) ranks them by their `features`, and the most
promising are measured. `session` keeps the budget and decides which is best. Nothing here compiles
or runs a kernel: the engine supplies a `Measurer` for that.
"""
