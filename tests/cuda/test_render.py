"""The CUDA C of each op and type gives the CPU's bits, and real NVRTC compiles it."""

import re

import numpy as np
import pytest

from tests.cuda.comparison import (
    FULL,
    GPU,
    any_bits,
    check,
    emulate,
    needs_nvrtc,
    plain_values,
    reference,
    scheduled,
)
from tests.cuda.workloads import LARGE, SMALL, E, attention, places, product
from tools import cuda_emulator as emulator
from tools.cuda_driver import ptxas
from uopc import Tensor, dtypes
from uopc.codegen.cuda import render_cuda
from uopc.dtype import VOID
from uopc.engine import layout
from uopc.ir.kernel import Kernel, load, make_loops, make_range, param, store
from uopc.ir.ops import ELEMENTARY, Axis, AxisType, Ops, Var
from uopc.ir.uop import UOp
from uopc.opt import Opt, OverLimit, Target, WrongAxisType
from uopc.opt.gpu import schedule
from uopc.rangeify import cut_into_kernels
from uopc.runtime.cuda import nvrtc

UNARY = [Ops.NEG, Ops.ABS, Ops.FLOOR, Ops.CEIL, Ops.TRUNC, Ops.ROUND]
BINARY = [Ops.ADD, Ops.SUB, Ops.MUL, Ops.MAX, Ops.MIN, Ops.CMPLT, Ops.CMPLE, Ops.CMPEQ, Ops.CMPNE]
OF_INTEGERS = [Ops.IDIV, Ops.MOD, Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR]
OF_FLOATS = [Ops.DIV, Ops.POW, Ops.FMOD]


def every_op(dtype):
    """One kernel with an output for each op, conversion and kind of constant."""
    i = make_range(Axis(0, 403, AxisType.LOOP))
    x, y = (load(param(number, dtype, 403), i) for number in range(2))
    values = [x.alu(op) for op in UNARY] + [x.cast(other) for other in dtypes.all]
    values += [x.alu(op, y) for op in BINARY + (OF_FLOATS if dtype.is_float else OF_INTEGERS)]
    values += [(x < y).where(dtype.min, x), (x < y).where(y, x.const_like(dtype.max))]
    values += [x.alu(Ops.MAX, -3), i.cast(dtype)]
    values += [x.bitcast(to) for to in dtypes.all[:-1] if to.bitsize == dtype.bitsize]
    if dtype.is_float:
        values += [x.alu(op) for op in sorted({Ops.SQRT, *ELEMENTARY} - {*OF_FLOATS}, key=str)]
    values.append(x + UOp(Ops.VAR, dtype, arg=Var(str(len(values) + 3))))
    stores = [store(param(2 + n, value.dtype, 403), i, value) for n, value in enumerate(values)]
    return Kernel(UOp(Ops.SINK, VOID, (make_loops([i]), *stores)), (i,))


def source_of(tensor, target=GPU):
    """Of the kernel that does the most work."""
    kernel = max(tensor.kernels(target), key=lambda each: each.flops)
    return render_cuda(schedule(kernel, target).get_optimized_ast(), target).source


@pytest.mark.parametrize("dtype", dtypes.all, ids=lambda dtype: dtype.name)
def test_every_op_gives_the_bits_of_the_cpu(dtype):
    check(scheduled(every_op(dtype), Opt.local(0, 32)), any_bits)


@needs_nvrtc
@pytest.mark.parametrize("dtype", dtypes.all, ids=lambda dtype: dtype.name)
def test_every_op_compiles(dtype):
    kernel = scheduled(every_op(dtype), Opt.local(0, 32)).get_optimized_ast()
    assert nvrtc.compile_cubin(render_cuda(kernel, GPU).source, "sm_80").startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", dtypes.all, ids=lambda dtype: dtype.name)
def test_vectors_are_128_bits_wide_and_keep_to_their_tails(dtype):
    x, y = (Tensor.ones(1003, dtype=dtype).contiguous().realize() for _ in range(2))
    (kernel,) = x.maximum(y).kernels(GPU)
    cuda = check(scheduled(kernel, Opt.upcast(0, 16 // dtype.itemsize), Opt.local(0, 8)), any_bits)
    assert (
        len(re.findall(rf"\(const Pack<[a-z ]+, {2 if dtype.itemsize == 8 else 4}>", cuda.source))
        == 2
    )


@pytest.mark.parametrize("dtype", dtypes.all if FULL else dtypes.all[::3], ids=str)
def test_threads_combine_each_type(dtype):
    for tensor in E(3, 150, dtype=dtype).min(1), E(3, 150, dtype=dtype).cummax(1)[0]:
        check(scheduled(tensor.kernels(GPU)[-1], Opt.group(0, 128)), any_bits)


def test_an_output_can_be_the_memory_of_an_input():
    (kernel,) = (E(9, 37) + E(9, 50).sum(1, keepdim=True)).kernels(GPU)
    scheduler = scheduled(kernel, Opt.group(0, 64), Opt.local(0, 2))
    scheduler.apply_opt(Opt.local(scheduler.full_shape.index(37), 8))
    inputs, scalars, expected = reference(kernel, plain_values)
    shared, other = inputs[1].copy(), inputs[2].copy()
    emulate(render_cuda(scheduler.get_optimized_ast(), GPU), [shared, shared, other], scalars)
    np.testing.assert_array_equal(shared, expected[0])


def test_each_barrier_of_a_product_is_needed():
    (kernel,) = product(32, 64, 32).kernels(GPU)
    cuda = check(schedule(kernel, GPU))
    inputs, scalars, _ = reference(kernel, plain_values)
    barriers = list(re.finditer(r"__syncthreads\(\);", cuda.source))
    assert len(barriers) == 2
    for found in barriers:
        source = cuda.source[: found.start()] + cuda.source[found.end() :]
        with pytest.raises(emulator.RaceError):
            emulate(cuda._replace(source=source), [array.copy() for array in inputs], scalars)


def test_indices_are_wide_only_where_they_must_be():
    assert "typedef int Index" in source_of(E(1 << 20) + 1)
    assert "typedef long long Index" in source_of(E(1 << 16, 1) + E(1 << 16))


def test_more_blocks_than_a_grid_has_take_turns():
    (kernel,) = (E(1 << 17, 1) + E(1 << 17)).kernels(GPU)
    assert render_cuda(scheduled(kernel).get_optimized_ast(), GPU).grid == (GPU.blocks, 1, 1)


def test_attention_keeps_one_row_of_scores_for_each_query():
    (kernel,) = attention(256, 8, heads=1).kernels(GPU)
    cuda = check(schedule(kernel, GPU))
    rows = 256 // cuda.grid[0]
    assert cuda.scratch_bytes == 0
    assert rows * 256 * 4 < cuda.shared_bytes < rows * 256 * 4 + 128 * 8 * 5


def test_a_name_becomes_a_symbol():
    (kernel,) = (E(8) + 1).kernels(GPU)
    assert render_cuda(scheduled(kernel).get_optimized_ast("2 sin"), GPU).symbol == "uopc_2_sin"


def test_scatters_and_scans_are_parallel():
    histogram = E(1000).scatter_reduce(0, places(50000), E(50000), "sum")
    for tensor in histogram, E(1 << 20).cumsum(), E(1 << 20).sum():
        kernel = max(tensor.kernels(GPU)[::-1], key=lambda k: (k.bytes_moved, len(k.order)))
        cuda = render_cuda(schedule(kernel, GPU).get_optimized_ast(), GPU)
        assert cuda.grid[0] >= 8
        assert cuda.block[0] >= 128


def test_graphs_that_are_cut_for_a_gpu_keep_their_values(monkeypatch):
    monkeypatch.setattr(layout, "cut_into_kernels", lambda roots, *_: cut_into_kernels(roots, GPU))
    rng = np.random.default_rng(0)
    x, image = rng.integers(-9, 9, (2, 40013)) / 4, rng.integers(-9, 9, (1, 2, 7, 7)) / 4
    along_rows, along_columns = Tensor(x.astype("f4")), Tensor(x.T.astype("i2"))
    np.testing.assert_array_equal(along_rows.cumsum(1).numpy(), x.cumsum(1))
    highest = np.maximum.accumulate(x.T.astype("i2"), 0)
    np.testing.assert_array_equal(along_columns.cummax(0)[0].numpy(), highest)
    np.testing.assert_array_equal(along_rows.sum(1).numpy(), x.sum(1))
    sums = Tensor(image.astype("f2")).conv2d(Tensor.ones(1, 2, 3, 3).half(), padding=1)
    padded = np.pad(image[0].sum(0), 1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3))
    np.testing.assert_array_equal(sums.numpy()[0, 0], windows.sum((2, 3)))


@pytest.mark.parametrize(
    ("opts", "error", "words"),
    [
        ([Opt.local(0, 64), Opt.local(1, 32)], OverLimit, "threads"),
        ([Opt.local(0, 33), Opt.local(1, 17)], OverLimit, "threads"),
        ([Opt.upcast(0, 16), Opt.upcast(1, 16)], OverLimit, "registers"),
        (
            [Opt.upcast(0, 16), Opt.upcast(1, 8), Opt.local(0, 32), Opt.local(1, 32)],
            OverLimit,
            "64",
        ),
        ([Opt.local(0, 64), Opt.stage(3, 1)], OverLimit, "shared memory"),
        ([Opt.nolocals(), Opt.stage(2, 1)], OverLimit, "NOLOCALS"),
        ([Opt.stage(0, 1)], WrongAxisType, "g axis"),
        ([Opt.thread(0, 2)], WrongAxisType, "not L"),
    ],
)
def test_the_limits_of_the_target_are_kept(opts, error, words):
    scheduler = scheduled(product(1024, 1024, 1024).kernels(GPU)[0], *opts[:-1])
    with pytest.raises(error, match=words):
        scheduler.apply_opt(opts[-1])


def test_shared_memory_depends_on_the_architecture():
    (kernel,), opts = product(64, 1024, 64).kernels(GPU), [Opt.local(0, 32), Opt.stage(3, 1)]
    assert check(scheduled(kernel, *opts)).shared_bytes > 128 * 1024
    with pytest.raises(OverLimit, match="shared memory"):
        scheduled(kernel, *opts, target=Target.cuda("sm_86"))


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", LARGE if FULL else list(LARGE)[:9])
def test_products_spill_nothing(name, arch):
    source = source_of(LARGE[name](), Target.cuda(arch))
    assert ptxas.resources(source, arch).spill_bytes == 0
    is_16_bit = re.search("(half|bfloat16) (product|convolution)", name) is not None
    assert ("mma.sync" in source) == is_16_bit


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize(
    "name", SMALL if FULL else ["half product", "ragged half product", "scan", "attention"]
)
def test_other_architectures_compile(name, arch):
    source = source_of(SMALL[name](), Target.cuda(arch))
    assert nvrtc.compile_cubin(source, arch).startswith(b"\x7fELF")
