"""The CUDA backend: `render_cuda` gives a kernel's CUDA C, and the shape of its launch.

`ir/gpu_layout.py` first maps axes to threads. Lowering then emits the scalar code of one thread.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from uopc.codegen.cuda.blocks import CudaLowering
from uopc.codegen.cuda.render import CudaRenderer
from uopc.codegen.decompose import to_machine_ops
from uopc.errors import CompileError
from uopc.ir.gpu_layout import map_to_threads
from uopc.ir.kernel import Kernel
from uopc.ir.symbolic import product
from uopc.ir.uop import Dim
from uopc.ir.verify import verify_kernel
from uopc.target import Target


class CudaKernel(NamedTuple):
    """The parameters are the buffers, the scalars, and then scratch memory if it needs any."""

    name: str
    symbol: str
    source: str
    grid: tuple[Dim, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    scratch_bytes: Dim


def render_cuda(kernel: Kernel, target: Target) -> CudaKernel:
    if not target.is_gpu:
        raise CompileError(f"CUDA C is for a GPU, and {target.arch} is a {target.device}")
    decomposed = to_machine_ops(threaded := map_to_threads(kernel))
    verify_kernel(decomposed, "decompose", decomposed=True)
    lowering = CudaLowering(replace(threaded, ast=decomposed.ast, order=decomposed.order), target)
    program = lowering.lower(kernel.name)
    # A name that the user chose gets a prefix, or it might be a keyword or a CUDA function.
    symbol = re.sub(r"[^A-Za-z0-9_]", "_", kernel.name)
    symbol = symbol if symbol.startswith(("r_", "E_")) else f"uopc_{symbol}"
    renderer = CudaRenderer(lowering.kernel, target, lowering.placement)
    source = renderer.module(program, symbol, kernel.unscheduled)
    return CudaKernel(
        kernel.name, symbol, source, (program.tasks, 1, 1), (lowering.kernel.threads, 1, 1),
        lowering.placement.shared_bytes, product([program.tasks, program.scratch_bytes]),
    )  # fmt: skip
