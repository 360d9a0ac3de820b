"""Turns graphs into results: plans, compiles, caches, tunes and runs. Private.

A tensor is a `Storage` whose value is a graph (storage.py). To compute it, `realize` takes the
graph's `GraphSignature`, which leaves out the buffers and scalars, and looks up a `Plan` by it. On
a miss, plan_cache.py tries the plan of a graph that differs only in its sizes, and plan.py the
disk. Otherwise planner.py makes a `PlanSpec` and its kernels. A run is one `Table` of addresses and
sizes handed to an `Executable`. `jit` keeps its plan in a `BoundPlan`, and so skips the signature
too, and a `SavedCall` runs without any graph. All that differs between devices is in backend.py.

Building graphs loads only the modules that need no compiler. lazy.py is the way to the others.
"""
