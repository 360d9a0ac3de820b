"""Turns a scheduled kernel into source code: LLVM IR for a CPU, CUDA C for a GPU. Private.

Both targets take the same three steps:

1. `decompose.py` rewrites the ops that hardware lacks into those that it has.
2. Lowering turns the kernel's loop nests into explicit loops around SSA instructions (`ssa.py`).
   It is built in layers: `expressions.py`, then `loops.py`, then `lower.py`, which explains it.
3. A renderer prints the SSA as text, one instruction at a time. It does not optimise.

The modules at this level are the same for both targets. `cpu/` and `cuda/` each subclass the
lowering, add a renderer, and have their entry point in their `__init__`.
"""
