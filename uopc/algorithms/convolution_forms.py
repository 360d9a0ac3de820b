"""The algorithms that can serve a convolution, and the one that it gets without a search."""

from uopc import settings
from uopc.algorithms import winograd
from uopc.algorithms.convolution import Convolution, convolution_in
from uopc.ir import dag
from uopc.ir import symbolic as sym
from uopc.ir.contraction import matmul_in_graph
from uopc.ir.narrow_products import before_widening
from uopc.ir.panels import unbroadcast
from uopc.ir.uop import UOp
from uopc.params.choices import CHOICES
from uopc.target import Target, has_fma

_MAX_COPY_BYTES = 1 << 28  # Of the windows that im2col stores.
_LIKELIEST_TILE = 4


def _allows_winograd(target: Target) -> bool:
    return settings.current().wino and has_fma(target)


def usual_algorithm(conv: Convolution, is_frozen: bool, target: Target) -> str:
    channels, outputs = conv.count(conv.channels), conv.count(conv.outputs)
    is_3x3 = [conv.terms.shape[slide.tap] for slide in conv.slides] == [3, 3]
    is_plain = is_3x3 and not (conv.is_weight_gradient or conv.groups)
    is_narrow = all(map(before_widening, conv.terms.src))
    if not (is_frozen and is_plain and _allows_winograd(target)) or is_narrow:
        return "direct"
    if min(channels, outputs) < CHOICES.min_winograd_channels:
        return "direct"
    sizes = [conv.count([slide.position]) for slide in conv.slides]
    for m in [m for m in (4, 2) if m in winograd.tile_sizes(conv)]:
        tiles = conv.count(conv.batch) * -(-sizes[0] // m) * -(-sizes[1] // m)
        nbytes = (m + 2) ** 2 * channels * outputs * conv.terms.dtype.itemsize
        if tiles >= CHOICES.min_winograd_tiles and nbytes <= CHOICES.max_winograd_weight_bytes:
            return f"winograd{m}"
    return "direct"


def algorithms_for(conv: Convolution, target: Target) -> list[str]:
    """The likeliest to win come first."""
    sizes = winograd.tile_sizes(conv) if _allows_winograd(target) else []
    found = [f"winograd{m}" for m in sorted(sizes, key=lambda m: (abs(m - _LIKELIEST_TILE), -m))]
    windows = unbroadcast(conv.terms.src[conv.side])
    found += ["channels_last"] * bool(conv.channels or conv.groups)
    return [*found, *["im2col"] * (sym.typical_bytes(windows) <= _MAX_COPY_BYTES), "direct"]


def with_algorithm(node: UOp, algorithm: str) -> UOp:
    matmul = matmul_in_graph(node)
    if algorithm == "direct" or not matmul or (conv := convolution_in(node, matmul)) is None:
        return node
    if algorithm.startswith("winograd"):
        return winograd.by_winograd(conv, int(algorithm.removeprefix("winograd")))
    if algorithm == "channels_last":
        last = [conv.image_axes[axis] for axis in (*conv.groups, *conv.channels)]
        order = sorted(range(len(conv.image.shape)), key=last.__contains__)
        return conv.with_factor(dag.apply_steps(dag.stored_in_order(conv.image, order), conv.steps))
    windows, last = unbroadcast(conv.terms.src[conv.side]), [x.tap for x in conv.slides]
    order = [axis for axis in range(len(windows.shape)) if axis not in (*last, *conv.channels)]
    stored = dag.stored_in_order(windows, [*order, *last, *conv.channels])
    return conv.with_factor(dag.expand(stored, conv.terms.shape))
