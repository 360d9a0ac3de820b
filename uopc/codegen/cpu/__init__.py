"""The CPU backend: `lower` a kernel to SSA over vectors, then `render` that as LLVM IR.

Each block has at most one vector axis (`Kernel.vector_axis_of`). It is an unrolled axis whose index
in a Position is ALL_LANES, so one evaluation gives a vector of all its elements.
"""

from dataclasses import replace

from uopc.codegen.cpu.blocks import CpuLowering
from uopc.codegen.cpu.float16 import CONVERT_IN_SOFTWARE
from uopc.codegen.cpu.llvm import render, symbol_for
from uopc.codegen.decompose import to_machine_ops
from uopc.codegen.ssa import SsaKernel
from uopc.ir.kernel import Kernel
from uopc.ir.rewrite import rewrite
from uopc.ir.verify import verify_kernel

__all__ = ["decompose", "lower", "render", "symbol_for"]


def lower(kernel: Kernel, converts_float16: bool = True) -> SsaKernel:
    decomposed = decompose(kernel, converts_float16)
    verify_kernel(decomposed, "decompose", decomposed=True)
    return CpuLowering(decomposed).lower(kernel.name)


def decompose(kernel: Kernel, converts_float16: bool = True) -> Kernel:
    """`converts_float16` says whether the CPU has instructions that convert float16."""
    kernel = to_machine_ops(kernel)
    if converts_float16:
        return kernel
    return replace(kernel, ast=rewrite(kernel.ast, CONVERT_IN_SOFTWARE))
