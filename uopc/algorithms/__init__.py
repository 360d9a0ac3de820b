"""Rewrites a graph's reductions into other algorithms with the same results, up to rounding.

This comes before work on frozen tensors is hoisted, so that a weight is transformed, stacked or
packed only once. Each rewrite is a choice (`ir/choices.py`):

- ALGORITHM: a convolution is `direct`, reads its image with `channels_last`, reads a copy of its
  windows (`im2col`), or uses `winograd` with tiles of some size.
- PACK: a matmul reads its `left` or `right` operand from panels of some width.
- MERGE: sibling reductions stay `apart`, or run `together`.
"""

from collections.abc import Callable, Container, Sequence

from uopc.algorithms import siblings, winograd
from uopc.algorithms.convolution import Convolution, convolution_in
from uopc.ir import dag
from uopc.ir import symbolic as sym
from uopc.ir.choices import Chooser
from uopc.ir.contraction import Contraction, matmul_in_graph
from uopc.ir.narrow_products import before_widening
from uopc.ir.ops import Ops
from uopc.ir.panels import packed_operand, unbroadcast
from uopc.ir.uop import UOp, is_empty, toposort
from uopc.params.choices import CHOICES
from uopc.target import Target, has_fma

_MAX_COPY_BYTES = 1 << 28  # Of the windows that im2col stores.


def choose_algorithms(
    nodes: Sequence[UOp], inputs_of: Callable[[UOp], Sequence[UOp]], frozen: Container[UOp],
    target: Target, chooser: Chooser,
) -> dict[UOp, UOp]:  # fmt: skip
    """The new form of each of `nodes` that changes. A node without `inputs_of` it is a leaf."""
    sums = [x for x in nodes if x.op is Ops.REDUCE and x not in frozen and inputs_of(x) is x.inputs]
    sums = [node for node in sums if not is_empty(node.source.shape) and not target.is_gpu]
    groups = siblings.find_siblings(nodes, set(sums)) if chooser.minds("MERGE") else []
    group_of = {node: group for group in groups if _merges(group, chooser) for node in group}
    rewrites = {x: _rewrite_for(x, frozen, target, chooser) for x in sums if x not in group_of}
    if not group_of and not any(rewrites.values()):
        return {}

    def needed_first(node: UOp) -> Sequence[UOp]:
        return [x for member in group_of.get(node, [node]) for x in inputs_of(member)]

    new: dict[UOp, UOp] = {}

    def rebuilt(node: UOp) -> UOp:
        if inputs_of(node) is not node.inputs:
            return node
        return node.with_inputs(tuple([new.get(source, source) for source in node.inputs]))

    for node in toposort(nodes, needed_first):
        if node in new:
            continue
        members = group_of.get(node, [node])
        olds, rewrite = [*map(rebuilt, members)], rewrites.get(node)
        results = siblings.merged(olds) if node in group_of else [*map(rewrite or _same, olds)]
        if results != olds:
            _stamp(results, [source for old in olds for source in old.src], node)
        new.update(zip(members, results, strict=True))
    return new


def _same(node: UOp) -> UOp:
    return node


def _stamp(results: Sequence[UOp], sources: Sequence[UOp], replaced: UOp) -> None:
    """What was added belongs to the user's line that asked for the reduction."""
    for node in toposort(results, lambda x: () if x in sources or x.origin else x.src):
        node.origin = node.origin or replaced.origin


def _merges(group: Sequence[UOp], chooser: Chooser) -> bool:
    terms = sym.elements(group[0].source.shape) * len(group)
    is_matmul = matmul_in_graph(group[0]) is not None
    stake = CHOICES.merge_gain * CHOICES.seconds(terms) if is_matmul else CHOICES.seconds(0, terms)
    return chooser.pick("MERGE", group[0], "apart", lambda: ["together"], stake) == "together"


def _rewrite_for(
    node: UOp, frozen: Container[UOp], target: Target, chooser: Chooser
) -> Callable[[UOp], UOp] | None:
    """It is decided on the graph as given, and applied once the node's inputs are rewritten."""
    if node.source.op is not Ops.MUL or (matmul := matmul_in_graph(node)) is None:
        return None
    if not node.dtype.is_float:  # Integers are laid out for dot instructions.
        return None
    seconds = CHOICES.seconds(sym.elements(node.source.shape))
    algorithm = "direct"
    if matmul.is_convolution and (conv := convolution_in(node, matmul)) is not None:
        usual = _usual_algorithm(conv, conv.terms.src[1 - conv.side] in frozen, target)
        stake = CHOICES.algorithm_gain * seconds
        algorithm = chooser.pick("ALGORITHM", node, usual, lambda: _algorithms(conv, target), stake)
    packing = "usual"
    if not algorithm.startswith("winograd"):
        stake = CHOICES.pack_gain * seconds
        packing = chooser.pick("PACK", node, packing, lambda: _packings(matmul, target), stake)
    if (algorithm, packing) == ("direct", "usual"):
        return None
    return lambda new: _packed(_with_algorithm(new, algorithm), packing)


def _usual_algorithm(conv: Convolution, is_frozen: bool, target: Target) -> str:
    channels, outputs = conv.count(conv.channels), conv.count(conv.outputs)
    is_3x3 = [conv.terms.shape[slide.tap] for slide in conv.slides] == [3, 3]
    is_plain = is_3x3 and not (conv.is_weight_gradient or conv.groups)
    is_narrow = all(map(before_widening, conv.terms.src))
    if not (is_frozen and is_plain and has_fma(target)) or is_narrow:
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


def _algorithms(conv: Convolution, target: Target) -> list[str]:
    """The likeliest to win come first."""
    sizes = winograd.tile_sizes(conv) if has_fma(target) else []
    found = [f"winograd{m}" for m in sorted(sizes, key=lambda m: abs(m - 4.1))]
    windows = unbroadcast(conv.terms.src[conv.side])
    found += ["channels_last"] * bool(conv.channels or conv.groups)
    return [*found, *["im2col"] * (sym.typical_bytes(windows) <= _MAX_COPY_BYTES), "direct"]


def _with_algorithm(node: UOp, algorithm: str) -> UOp:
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


def _packings(matmul: Contraction[int], target: Target) -> list[str]:
    lanes = target.vector_bytes // max(matmul.lhs.value.dtype.itemsize, 4)
    return [
        f"{name}{width}"
        for side, name in ((1, "right"), (0, "left"))
        for width in (4 * lanes, 2 * lanes)
        if matmul.free_axes[side] and packed_operand(matmul, side, width) is not None
    ]


def _packed(node: UOp, packing: str) -> UOp:
    if packing == "usual" or (matmul := matmul_in_graph(node)) is None:
        return node
    side, terms = int(packing.startswith("right")), node.source
    width = int(packing.removeprefix(("left", "right")[side]))
    if (packed := packed_operand(matmul, side, width)) is None:
        return node
    factors = [packed if n == side else x for n, x in enumerate(terms.src)]
    return node.with_inputs((terms.with_inputs((*factors, *terms.inputs[2:])), *node.inputs[1:]))
