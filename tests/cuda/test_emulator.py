"""The emulator computes what CUDA specifies, and catches each planted fault."""

import platform

import numpy as np
import pytest

from tools import cuda_emulator as emulator
from tools.cuda_emulator import (
    DivergenceError,
    EmulationError,
    LaunchError,
    MisalignedError,
    OutOfBoundsError,
    RaceError,
    UninitialisedError,
    UnsupportedError,
)

rng = np.random.default_rng(0)


def run(body, *, grid=1, block=32, shared=0, before="", strict=False, **buffers):
    names = {"f4": "float", "f8": "double", "i4": "int", "u4": "unsigned", "u2": "unsigned short"}
    parameters = ", ".join(f"{names[a.dtype.str[1:]]} *{name}" for name, a in buffers.items())
    source = f"""{before}
    extern "C" __global__ void kernel({parameters}) {{
      int t = threadIdx.x, b = blockIdx.x;
      {body}
    }}"""
    emulator.launch(source, "kernel", grid, block, shared, list(buffers.values()), strict=strict)


SOUND = """
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
static __device__ __forceinline__ Pack<float, 4> same(Pack<float, 4> p) { return p; }
extern "C" __global__ void __launch_bounds__(64) sums(float *out, const float *in, long long n) {
  __shared__ __align__(16) float tile[256];
  extern __shared__ float halves[];
  int t = threadIdx.x, b = blockIdx.x;
  float total = 0, kept[4];
  for (int step = 0; step < n; step++) {
    *(Pack<float, 4> *)(tile + 4 * t) = same(*(const Pack<float, 4> *)(in + 256 * b + 4 * t));
    __syncthreads();  // filled
    for (int i = 0; i < 4; i++) kept[i] = tile[255 - t - 64 * i];
    __syncthreads();  // emptied
    total += kept[0] + kept[1] + kept[2] + kept[3];
  }
  for (int lane = 16; lane; lane /= 2) total += __shfl_xor_sync(~0u, total, lane);
  if (t % 32 == 0) halves[t / 32] = total;
  __syncthreads();  // summed
  if (t == 63) out[b] = halves[0] + halves[1];
}"""


def run_sums(source):
    out, values = np.zeros(3, np.float32), np.arange(768, dtype=np.float32)
    values.flags.writeable = False
    emulator.launch(source, "sums", 3, 64, 8, [out, values, 2])
    return out, 2 * values.reshape(3, -1).sum(1)


def test_a_sound_kernel_runs():
    np.testing.assert_array_equal(*run_sums(SOUND))


@pytest.mark.parametrize(
    ("sound", "faulty", "error", "message"),
    [
        ("__syncthreads();  // filled", "", RaceError, "shared tile"),
        ("__syncthreads();  // emptied", "", RaceError, "shared tile"),
        ("__syncthreads();  // summed", "", RaceError, "shared halves"),
        ("__syncthreads();  // summed", "__syncwarp();", RaceError, "shared halves"),
        ("t == 63", "t >= 62", RaceError, "argument 0, which thread 62 of the same block wrote"),
        ("out[b]", "out[b / 2]", RaceError, r"thread 63 of block \(0, 0, 0\) wrote"),
        ("out[b] =", "out[b] = out[2] +", RaceError, r"of block \(0, 0, 0\) read"),
        ("out[b]", "out[b + 1]", OutOfBoundsError, r"byte 12 of argument 0.*\n  line 19: if"),
        ("out[b]", "out[b - 1]", OutOfBoundsError, "byte -4 of argument 0"),
        ("out[b]", "out[1ll << 40]", OutOfBoundsError, "far from any buffer"),
        ("in + 256", "in + 4 + 256", OutOfBoundsError, "reads 16 bytes at byte 3072"),
        ("tile + 4", "tile + 4 + 4", OutOfBoundsError, "writes 16 bytes at byte 1024"),
        ("255 - t", "256 - t", OutOfBoundsError, "index 256|byte 1024"),
        ("halves[1]", "halves[2]", OutOfBoundsError, "byte 8 of shared halves, which has 8"),
        ("kept[4];", "kept[3];", OutOfBoundsError, r"index 3 .*float \[3\]"),
        ("in + 256", "in + 2 + 256", MisalignedError, "byte 8 of argument 1"),
        ("__align__(16)", "", MisalignedError, "shared tile"),
        ("out[b]", "((float *)in)[767]", EmulationError, "read-only"),
        ("__syncthreads();  // summed", "if (t) __syncthreads();", DivergenceError, "returned"),
        ("  // summed", "if (t) __syncthreads(); else __syncthreads();", DivergenceError, "elsew"),
        ("total += __shfl", "if (t != 5) total += __shfl", DivergenceError, "for thread 5"),
        ("~0u", "0xffffu", DivergenceError, "lane 16, which takes no part"),
    ],
)
def test_a_planted_fault_is_caught(sound, faulty, error, message):
    assert SOUND.count(sound) == 1
    with pytest.raises(error, match=message):
        run_sums(SOUND.replace(sound, faulty))
    np.testing.assert_array_equal(*run_sums(SOUND))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm does not trap")
def test_division_by_zero_raises():
    with pytest.raises(EmulationError, match="divides an integer by zero"):
        run("x[t] = 7 / x[t];", x=np.zeros(32, np.int32))


def test_only_syncwarp_orders_the_memory_of_a_warp():
    body = "__shared__ int s[64]; s[t] = t; {}; out[t] = s[t ^ 1];"
    run(body.format("__syncwarp()"), block=64, out=(out := np.zeros(64, np.int32)))
    np.testing.assert_array_equal(out, np.arange(64) ^ 1)
    for weaker in "__shfl_sync(~0u, t, 0)", "__syncwarp(0x55555555u << t % 2)":
        with pytest.raises(RaceError):
            run(body.format(weaker), block=64, out=out)


def test_a_race_is_found_behind_many_readers():
    body = "int seen = x[0]; __syncwarp(); if (t == 63) x[0] = seen;"
    with pytest.raises(RaceError, match="same block read"):
        run(body, block=64, x=np.zeros(1, np.int32))


def test_races_are_told_apart_by_the_byte():
    words = np.zeros(8, np.uint32)
    run("((unsigned char *)x)[t] = t;", x=words)
    np.testing.assert_array_equal(words.view(np.uint8), np.arange(32))
    with pytest.raises(RaceError, match="byte 3 "):
        run("if (t == 0) x[0] = 1; if (t == 1) ((char *)x)[3] = 1;", x=words)


def test_arguments_that_overlap_are_one_buffer():
    values = np.arange(33, dtype=np.int32)
    with pytest.raises(RaceError):
        run("x[t] = y[t];", x=values[:-1], y=values[1:])


def test_unwritten_shared_memory_is_nan_or_an_error():
    body = "if (b == 0) s[t] = 1; out[32 * b + t] = s[t];"
    options = {"grid": 2, "shared": 128, "before": "extern __shared__ float s[];"}
    run(body, out=(out := np.zeros(64, np.float32)), **options)
    np.testing.assert_array_equal(out, [1] * 32 + [np.nan] * 32)
    with pytest.raises(UninitialisedError, match=r"block \(1, 0, 0\)"):
        run(body, out=out, strict=True, **options)


def test_atomics_race_only_with_plain_accesses():
    body = """atomicAdd(x, t); atomicMax(x + 1, t * b); atomicMin(x + 2, -t); atomicExch(x + 3, 9);
    int seen = *(volatile int *)(x + 4); atomicCAS(x + 4, seen, seen + 1); atomicCAS(x, -1, 5);"""
    run(body, grid=3, x=(x := np.zeros(5, np.int32)))
    assert x.tolist() == [3 * 496, 62, -31, 9, 96]
    with pytest.raises(RaceError):
        run("atomicAdd(x, 1); if (t == 31) x[1] = x[0];", x=x)


def test_shuffles_and_votes():
    body = """int *row = out + 6 * t;
    row[0] = __shfl_sync(~0u, t, 11, 8); row[1] = __shfl_up_sync(~0u, t, 3, 16);
    row[2] = __shfl_down_sync(~0u, t, 5); row[3] = __shfl_xor_sync(~0u, t * 0x1p40, 6) / 0x1p40;
    row[4] = __ballot_sync(~0u, t % 32 < t / 32 + 2);
    row[5] = 2 * __any_sync(~0u, t == 40) + __all_sync(~0u, t < 40);"""
    run(body, block=64, out=(out := np.zeros((64, 6), np.int32)))
    for t, row in enumerate(out.tolist()):
        moved = [t // 8 * 8 + 3, t - 3 * (t % 16 >= 3), t + 5 * (t % 32 < 27), t ^ 6]
        assert row == moved + ([3, 1] if t < 32 else [7, 2])


def test_three_dimensions():
    body = """int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + b;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t;
    out[30 * block + thread] = 30 * block + __shfl_sync(0x3fffffff, thread, thread);"""
    run(body, grid=(2, 3, 4), block=(5, 3, 2), out=(out := np.zeros(720, np.int32)))
    np.testing.assert_array_equal(out, np.arange(720))


@pytest.mark.parametrize(
    ("grid", "block", "shared", "count"),
    [(0, 64, 8, 3), ((1, 65536), 64, 8, 3), (1, 65, 8, 3), (1, 64, 1 << 18, 3), (1, 64, 8, 2)],
)
def test_impossible_launches(grid, block, shared, count):
    with pytest.raises(LaunchError):
        emulator.launch(SOUND, "sums", grid, block, shared, [0] * count)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('asm("brev.b32 %0, %0;" : "+r"(t));', "unknown PTX instruction `brev.b32`"),
        ('asm("cvt.f32.f16 %0, %1;" : "=f"(x[0]) : "h"(t));', "constraint h"),
        ('asm("ldmatrix.sync.aligned.m8n8.x2.b16 {%0}, [0];" : "=r"(t));', "2 registers"),
        ("no_such_builtin();", "no_such_builtin"),
    ],
)
def test_what_is_unknown_is_an_error(body, message):
    with pytest.raises(UnsupportedError, match=message):
        run(body, x=np.zeros(1, np.float32))


def test_conversions_round_as_specified():
    # Every tie of the three formats, over every exponent, and the neighbours of each.
    bits = (np.arange(0, 1 << 20, 61, dtype=np.uint32) << 12)[:16384, None] + np.uint32([0, 1])
    edges = np.float32([65519.99, 65520, 2**-25, 1.5 * 2**-24, np.inf, -np.inf, -0.0, 3.4e38])
    values = np.concatenate([edges, bits.view(np.float32).ravel(), (bits[1:, 0] - 1).view("f4")])
    values = values[~np.isnan(values)][: 1500 * 32].copy()
    body = r"""int i = 32 * b + t; unsigned short h, g;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x[i]));
    asm("cvt.f32.f16 %0, %1;" : "=f"(half[i]) : "h"(h));
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(g) : "f"(x[i]));
    asm("{ .reg .b16 low;\n mov.b16 low, 0; mov.b32 %0, {low, %1}; }" : "=r"(brain[i]) : "h"(g));
    asm volatile("cvt.rna.tf32.f32 %0, %1;"
                 : "=r"(tf32[i]) : "f"(x[i]) : "memory");"""
    bits = values.view(np.uint32)
    half, brain, tf32 = np.zeros_like(values), np.zeros_like(bits), np.zeros_like(bits)
    run(body, grid=1500, x=values, half=half, brain=brain, tf32=tf32)
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(half.view(np.uint32), expected.view(np.uint32))
    np.testing.assert_array_equal(brain, (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000)
    np.testing.assert_array_equal(tf32, (bits + 0x1000) & 0xFFFFE000)


def dealt(matrix, width):
    """Each lane's registers, as the figures of the PTX manual draw them, not from its formulas.

    The matrix is cut into tiles of eight rows and 16 bytes, taken down and then across. Each tile
    is one register of every lane, dealt out in reading order, `width` elements to a lane.
    """
    rows, columns = matrix.shape
    tiles = [
        matrix[top : top + 8, left : left + 4 * width].reshape(32, width)
        for left in range(0, columns, 4 * width)
        for top in range(0, rows, 8)
    ]
    return np.concatenate(tiles, axis=1)


def registers(matrix, kind):
    lanes = np.ascontiguousarray(dealt(matrix, 1 if kind == "tf32" else 2), np.float32)
    if kind == "bf16":
        lanes = (lanes.view(np.uint32) >> 16).astype(np.uint16)
    return (lanes.astype(np.float16) if kind == "f16" else lanes).view(np.uint32)


def mma(depth, kind, total, a_count, c_count):
    numbers, counts = iter(range(10)), (c_count, a_count, a_count // 2)
    c, a, b = (",".join(f"%{next(numbers)}" for _ in range(count)) for count in counts)
    sums = ", ".join(f'"+r"(c[{c_count} * t + {i}])' for i in range(c_count))
    factors = [f'"r"(x[{a_count} * t + {i}])' for i in range(a_count)]
    factors += [f'"r"(y[{a_count // 2} * t + {i}])' for i in range(a_count // 2)]
    return f"""asm("mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kind}.{kind}.{total} "
        "{{{c}}}, {{{a}}}, {{{b}}}, {{{c}}};" : {sums} : {", ".join(factors)});"""


@pytest.mark.parametrize(
    ("depth", "kind", "total"),
    [
        *((depth, kind, "f32") for depth in (8, 16) for kind in ("f16", "bf16")),
        (8, "tf32", "f32"),
        (16, "f16", "f16"),
    ],
)
def test_mma_follows_the_fragment_layouts(depth, kind, total):
    a, b, c = (rng.integers(-9, 10, shape) for shape in [(16, depth), (depth, 8), (16, 8)])
    x, y, sums = registers(a, kind), registers(b.T, kind), registers(c, total)
    if kind == "tf32":
        x |= 0x1FFF * (x != 0).astype(np.uint32)  # Bits that the instruction ignores.
    body = mma(depth, kind, total, x.shape[1], sums.shape[1])
    run(body, x=x, y=y, c=sums)
    np.testing.assert_array_equal(sums, registers(a @ b + c, total))
    with pytest.raises(DivergenceError, match="partial warp"):
        run(body, block=16, x=x, y=y, c=sums)


def load_matrices(count, suffix, between="__syncwarp();", shift=0):
    outputs = ", ".join(f'"=r"(out[{count} * t + {i}])' for i in range(count))
    body = f"""__shared__ __align__(16) unsigned short s[32][24];
    for (int i = 0; i < 8; i++) s[31 - t][i] = x[8 * (31 - t) + i];
    {between}
    asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{suffix}.shared.b16 "
        "{{{",".join(f"%{i}" for i in range(count))}}}, [%{count}];"
        : {outputs} : "r"((unsigned)__cvta_generic_to_shared(&s[t][{shift}])) : "memory");"""
    matrices, out = np.arange(256, dtype=np.uint16).reshape(4, 8, 8), np.zeros((32, count), "u4")
    run(body, x=matrices, out=out)
    return matrices[:count], out.view(np.uint16)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("suffix", ["", ".trans"])
def test_ldmatrix_follows_its_layout(count, suffix):
    matrices, loaded = load_matrices(count, suffix)
    tiles = matrices.mT if suffix else matrices
    np.testing.assert_array_equal(loaded, dealt(np.concatenate(tiles), 2))


def test_ldmatrix_is_checked():
    with pytest.raises(RaceError):
        load_matrices(4, "", between="")
    with pytest.raises(MisalignedError):
        load_matrices(4, "", shift=4)
