"""Turns graphs into results: plans, compiles, caches, tunes and runs. Private.

A tensor is a `Storage` whose value is a graph (storage.py). To compute it, `realize` takes the
graph's `GraphSignature`, which leaves out the buffers and scalars, and looks up a `Plan` by it. On
a miss, plan_cache.py tries the plan of a graph that differs only in its sizes. Otherwise plan.py
cuts the graph into kernels, orders them (ordering.py), packs the temporaries (arena.py), picks
each kernel's schedule (select.py, autotune/) and compiles it (compile.py). A run is then one table
of addresses and sizes handed to a launch list. `jit` keeps its plan in a `BoundPlan`, and so
skips the signature too. All that differs between devices is in backend.py.

`import uopc` loads only the modules that need no compiler. lazy.py is the way to the others.
"""
