"""Products, convolutions, attention and factorisations."""

import numpy as np
import torch
import torch.nn.functional as F

from tests.peers.table import (
    DOUBLE,
    FLOATS,
    INF,
    INTS,
    NAN,
    NUMBERS,
    WIDE,
    elsewhere,
    refusal,
    row,
    values,
)
from uopc import Tensor

EDGES = values([[1, INF, 0], [NAN, 1, 2], [-INF, 0, 1]])

row("matmul", lambda a, b: a @ b, (3, 5), (5, 4), dtypes=NUMBERS)
row("matmul", lambda a, b: a @ b, (2, 1, 3, 4), (2, 4, 2), dtypes=DOUBLE, order=2)
row("matmul", lambda a, b: a @ b, EDGES, (3, 2))
for left, right in [
    ((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((2, 3, 4), (4, 5)), ((3, 1), (1, 2)),
    ((37, 67), (67, 71)), ((0, 3), (3, 2)), ((2, 0), (0, 3)), ((0, 2, 3), (3, 2)),
]:  # fmt: skip
    row("matmul dot", lambda a, b: a.dot(b), left, right, theirs=torch.matmul)
row("matmul", lambda a, b: a.matmul(b, reverse=True), (3, 4), (2, 3), theirs=lambda a, b: b @ a)
row("linear", Tensor.linear, (2, 3, 4), (4, 5), (5,), theirs=lambda x, w, b: F.linear(x, w.T, b))
row("linear", Tensor.linear, (2, 4), (4,), theirs=torch.mul)
for shapes in [(2, 3), (4, 2)], [(), (2,)], [(2, 2, 2), (3, 2, 2)], [(2, 1), (3, 2)]:
    refusal("matmul", lambda a, b: a @ b, *shapes)


def einsum(formula, *shapes, **options):
    ours, theirs = (lambda *xs, f=f: f(formula, *xs) for f in (Tensor.einsum, torch.einsum))
    row("einsum", ours, *shapes, theirs=theirs, **options)


einsum("bij,bjk->bik", (2, 3, 4), (2, 4, 2), dtypes=(*FLOATS, "int32"))
einsum("ij,jk,kl", (2, 3), (3, 4), (4, 2), dtypes=DOUBLE, order=2)
einsum("ii", (3, 3))
einsum("iji->ij", (3, 2, 3))
einsum("jI", (2, 3))
einsum("i,j", (2,), (3,))
einsum(",i->", (), (3,))
einsum("ij,jk", (2, 1), (3, 2))
einsum("ij,jk", (2, 0), (0, 2))
einsum("...i,i...->...", (2, 1, 3), (3, 4))
einsum("a...b->ba", (2, 3, 2, 4))
for formula in "ij->ii", "ij->k", "i", "ii", "ij,j", "i1", "......":
    ours, theirs = (lambda x, f=f, text=formula: f(text, x) for f in (Tensor.einsum, torch.einsum))
    refusal("einsum", ours, (2, 3), theirs=theirs)


def convolution(name, x, weight, bias=(), dtypes=("float32",), order=1, **options):
    peer = getattr(F, name.replace("2d", f"{len(weight) - 2}d"))
    row(
        name,
        lambda *xs: getattr(Tensor, name)(*xs, **options),
        *[x, weight, bias][: 3 if bias else 2],
        theirs=lambda *xs: peer(*xs, **options),
        dtypes=dtypes,
        order=order,
    )


convolution("conv2d", (2, 3, 5, 6), (4, 3, 3, 2), (4,), FLOATS)
convolution("conv2d", (1, 2, 5, 5), (2, 2, 3, 3), dtypes=INTS[:2], padding=1)
convolution("conv2d", (2, 2, 5, 6), (2, 1, 3, 2), (2,), DOUBLE, 2, stride=2, padding=1, groups=2)
convolution("conv2d", (2, 4, 9, 8), (6, 2, 3, 3), groups=2, stride=(2, 3), dilation=(2, 1))
convolution("conv2d", (2, 3, 8, 8), (3, 1, 3, 3), groups=3, padding=(1, 4))
convolution("conv2d", (2, 3, 7, 8), (2, 3, 1, 1), stride=2)
convolution("conv2d", (1, 3, 19, 19), (5, 3, 7, 7), stride=2, padding=3)
convolution("conv2d", (3, 4, 4), (2, 3, 4, 4), (2,))
convolution("conv2d", (2, 2, 11), (3, 2, 4), stride=3, padding=2)
convolution("conv2d", (1, 2, 4, 5, 4), (2, 2, 2, 3, 2), stride=(1, 2, 2), padding=1)
convolution("conv2d", (0, 2, 4, 4), (3, 2, 3, 3))
convolution("conv2d", values([[[1, INF, 2, 3, NAN, 4, 5]]]), (1, 1, 2))
for sides in (0, 2, 1, 0), (-1, 1, 2, -2):
    row(
        "conv2d",
        lambda x, w, sides=sides: x.conv2d(w, stride=2, padding=sides),
        (1, 2, 6, 7),
        (3, 2, 3, 3),
        theirs=lambda x, w, sides=sides: F.conv2d(F.pad(x, sides), w, stride=2),
    )
for weight in (2, 3, 3, 3), (2, 2, 5, 5), (2, 2):
    refusal("conv2d", Tensor.conv2d, (1, 2, 4, 4), weight, theirs=F.conv2d)

TRANSPOSED = "conv_transpose2d"
convolution(TRANSPOSED, (2, 3, 3, 4), (3, 2, 3, 2), (2,), WIDE)
convolution(TRANSPOSED, (1, 2, 3, 2), (2, 2, 3, 3), (), DOUBLE, 2, stride=2, padding=1)
convolution(TRANSPOSED, (2, 4, 3, 3), (4, 3, 3, 3), (6,), groups=2, stride=2, output_padding=1)
convolution(TRANSPOSED, (1, 2, 4, 4), (2, 1, 2, 3), stride=(3, 2), dilation=(1, 3), padding=(0, 3))
convolution(TRANSPOSED, (1, 2, 4), (2, 2, 3), dilation=3, output_padding=2)
convolution(TRANSPOSED, (2, 2, 3, 2), (2, 3, 2, 2, 2), stride=2)


def attention(*inputs, dtypes=("float32",), order=1, **options):
    def theirs(*xs):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(*xs, **options)

    def ours(*xs):
        return Tensor.scaled_dot_product_attention(*xs, **options)

    row("scaled_dot_product_attention", ours, *inputs, theirs=theirs, dtypes=dtypes, order=order)


QKV = (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3)
attention(*QKV, dtypes=FLOATS)
attention(*QKV, is_causal=True, dtypes=DOUBLE, order=2)
attention(*QKV, is_causal=True, scale=300.0, dtypes=DOUBLE)
attention(*QKV, (2, 1, 3, 5), dtypes=DOUBLE, order=2)
attention(*QKV, np.tri(3, 5, -1, dtype=bool))
attention(*QKV, values([[0, -INF, 1, 2, -INF]] * 2 + [[-INF] * 5]))
attention((2, 70, 16), (2, 70, 16), (2, 70, 16), is_causal=True)
attention((5, 4), (2, 4), (2, 3), is_causal=True)
attention((2, 1, 4), (2, 6, 4), (2, 6, 4), is_causal=True)
attention((2, 3, 3, 4), (1, 1, 5, 4), (2, 1, 5, 2))
attention((2, 6, 3, 4), *QKV[1:], enable_gqa=True, is_causal=True)
attention((2, 6, 3, 4), *QKV[1:], (6, 1, 5), enable_gqa=True)
attention((2, 0, 4), (2, 5, 4), (2, 5, 3))
attention((2, 3, 4), (2, 0, 4), (2, 0, 3))

for shape in (4, 4), (2, 5, 3), (2, 4):
    row("qr", Tensor.qr, shape, theirs=lambda x: torch.linalg.qr(x, "complete"), order=0)
row("qr", Tensor.qr, (3, 3), theirs=torch.linalg.qr, dtypes=DOUBLE)


def rebuilt(u, singular, v):
    return singular, u * singular.unsqueeze(-2) @ v


for shape, dtypes in ((2, 6, 5), WIDE), ((2, 4), DOUBLE), ((17, 16), DOUBLE):
    row(
        "svd",
        lambda x: rebuilt(*x.svd(False)),
        shape,
        theirs=lambda x: rebuilt(*torch.linalg.svd(x, False)),
        dtypes=dtypes,
        order=0,
    )
elsewhere("newton_schulz", "nn/test_products.py")
elsewhere("kernels", "nn/test_products.py")
elsewhere("explain", "engine/observe/test_explain.py")
elsewhere(
    "manual_seed rand rand_like randn randn_like randint randperm normal uniform scaled_uniform "
    "glorot_uniform kaiming_uniform kaiming_normal multinomial dropout",
    "nn/test_random.py",
)
