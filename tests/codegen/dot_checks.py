"""Products of narrow types against NumPy, for whichever dot instructions the target has.

As a script it takes the instructions that must have been used. With "vdpbf16ps" it runs that one's
definition, written out in plain IR, so that any x86 CPU with AVX2 can check the code around it.
With "{vex}", the mark of AVX-VNNI's forms, it runs their kernels on AVX-512's forms.
"""

import re
import sys
from dataclasses import replace
from unittest import mock

import numpy as np

from uopc import Tensor, autocast, dtypes, jit, target, tuning
from uopc.opt import Opt, Scheduler
from uopc.runtime.cpu import llvm

rng = np.random.default_rng(0)
PAIRS = [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8"), ("bfloat16", "bfloat16")]


def operand(dtype, *shape):
    """The tensor, and its values as float64. Integers reach both ends, to show any saturation."""
    if dtype == "bfloat16":
        tensor = Tensor(rng.standard_normal(shape, np.float32)).cast(dtype).realize()
        return tensor, tensor.float().numpy().astype(np.float64)
    limits = np.iinfo(dtype)
    values = rng.choice([limits.min, limits.max, limits.max, 3, 77], shape).astype(dtype)
    return Tensor(values), values.astype(np.float64)


def assert_same(got, expected):
    np.testing.assert_allclose(got.numpy(), expected, rtol=0, atol=1e-3)


def check_matmuls(left, right):
    wide = dtypes.float32 if left == "bfloat16" else dtypes.int32
    (a, x), (b, w), (c, v) = operand(left, 13, 72), operand(right, 64, 72), operand(right, 35, 21)
    assert_same(a.matmul(b.T, dtype=wide), x @ w.T)
    assert_same(a[:, 1:36].matmul(c, dtype=wide), x[:, 1:36] @ v)  # Unaligned, and with a tail.
    assert_same(a[0].matmul(b.T, dtype=wide), x[0] @ w.T)
    frozen = jit(lambda a: a.matmul(b.T, dtype=wide), varying={"a": {0: "rows"}})
    assert_same(frozen(a), x @ w.T)


def check_schedules(left, right):
    """With an odd row, tails, either operand in the lanes, or lanes along the sum."""
    (a, _), (b, _) = operand(left, 7, 40), operand(right, 10, 40)
    kernel = a.matmul(b.T, dtype=dtypes.int32).kernels()[-1]
    for opts in (
        [Opt.upcast(1, 8), Opt.upcast(0, 3), Opt.unroll(0, 2)],
        [Opt.upcast(0, 4), Opt.upcast(1, 2)],
        [Opt.lanes(2, 4)],
    ):
        scheduler = Scheduler(kernel)
        for opt in Opt.tc(), *opts:
            scheduler.apply_opt(opt)
        assert tuning.measure(scheduler).correct, opts


def check_a_convolution(left, right):
    wide = dtypes.float32 if left == "bfloat16" else dtypes.int32
    (image, x), (weight, w) = operand(left, 2, 8, 7, 6), operand(right, 32, 8, 3, 3)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    convolve = jit(lambda x: x.conv2d(weight, stride=2, padding=1, dtype=wide))
    assert_same(convolve(image), np.einsum("nchwij,ocij->nohw", windows, w))


def check_gradients_and_attention():
    (a, x), (b, w), (c, g) = (operand("bfloat16", *size) for size in [(24, 40), (48, 40), (24, 48)])
    a, b = (each.float().requires_grad_() for each in (a, b))
    with autocast():
        (a @ b.T).backward(c)
        attended = a.scaled_dot_product_attention(b, b).float().numpy()
    np.testing.assert_allclose(a.grad.numpy(), g @ w, rtol=0.01, atol=1e-3)
    np.testing.assert_allclose(b.grad.numpy(), g.T @ x, rtol=0.01, atol=1e-3)
    weights = np.exp(x @ w.T / np.sqrt(40))
    np.testing.assert_allclose(attended, weights @ w / weights.sum(1)[:, None], 0.01, 1e-3)


def definition_of_vdpbf16ps(lanes):
    floats, words, halves = f"<{lanes} x float>", f"<{lanes} x i32>", f"<{2 * lanes} x i16>"
    signature = f"{floats} @dot{32 * lanes}({floats} %sum0, {halves} %x, {halves} %y)"
    lines = [f'define internal {signature} "min-legal-vector-width"="512" {{']
    lines += [f"%{v}words = bitcast {halves} %{v} to {words}" for v in "xy"]
    for n, (op, number) in enumerate([("and", -(1 << 16)), ("shl", 16)]):
        for v in "xy":
            lines.append(f"%{v}bits{n} = {op} {words} %{v}words, splat (i32 {number})")
            lines.append(f"%{v}{n} = bitcast {words} %{v}bits{n} to {floats}")
        lines.append(f"%product{n} = fmul {floats} %x{n}, %y{n}")
        lines.append(f"%sum{n + 1} = fadd {floats} %sum{n}, %product{n}")
    return "\n".join([*lines, f"ret {floats} %sum2", "}"])


def main(expected):
    host, compile_object, listings = target._host(), llvm.compile_object, []
    with_bfloat16 = replace(host, features=f"{host.features},+avx512bf16")

    avx2 = target.Target.cpu("avx2")
    with_avxvnni = replace(avx2, arch="alderlake", features=f"{avx2.features},+avxvnni")
    pretended = {"vdpbf16ps": with_bfloat16, "{vex}": with_avxvnni}.get(expected[0], host)

    def compile_and_list(source, machine):
        if machine.features == with_bfloat16.features:
            listings.append(llvm.assembly(source, replace(machine, arch="znver4", features="")))
            source = re.sub("declare .*dpbf16ps.*", "", source).replace("x bfloat", "x i16")
            source = source.replace("llvm.x86.avx512bf16.dpbf16ps.", "dot")
            definitions = map(definition_of_vdpbf16ps, (4, 8, 16))
            return compile_object("\n".join([source, *definitions]), host)
        listings.append(llvm.assembly(source, machine))
        return compile_object(source, host if machine.arch == "alderlake" else machine)

    emulates = "vdpbf16ps" in expected
    with (
        mock.patch.object(llvm, "compile_object", compile_and_list),
        mock.patch.object(target, "_host", return_value=pretended),
        mock.patch("uopc.engine.compile_pool._MAX_HELPERS", 0),
    ):
        for left, right in PAIRS[-1:] if emulates else PAIRS:
            check_matmuls(left, right)
            check_a_convolution(left, right)
        check_gradients_and_attention()
    if {"smmla", "vpdpbusd"}.intersection(expected):
        check_schedules("uint8", "int8")
    for instruction in expected:
        assert re.search(rf"\s{re.escape(instruction)}\s", "".join(listings)), f"no {instruction}"


if __name__ == "__main__":
    main(sys.argv[1:])
