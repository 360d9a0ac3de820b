"""Cuts a graph of whole-array operations into kernels: loops (*ranges*) over scalar expressions.

`prepare.py` rewrites the graph, for example to split a long reduction. `fuse.py` decides which
values are stored, and drafts a kernel for each. Movements such as reshape disappear there, into the
indices at which a kernel reads (`indexing.py`). `build.py` turns each draft into UOps, and
`canonicalize.py` brings its loops to a normal form, so that equal kernels are identical.
"""

from collections.abc import Sequence
from typing import NamedTuple

from uopc.dtype import INDEX
from uopc.ir import dag
from uopc.ir import symbolic as sym
from uopc.ir.kernel import Kernel
from uopc.ir.ops import PARTIAL_WRITES, Ops
from uopc.ir.rewrite import rewrite_all
from uopc.ir.uop import UOp, toposort
from uopc.ir.verify import verify_graph, verify_kernel
from uopc.params.cpu import CPU
from uopc.params.gpu import GPU
from uopc.rangeify.build import KernelBuilder, Layouts
from uopc.rangeify.canonicalize import canonicalize
from uopc.rangeify.fuse import Fuser
from uopc.rangeify.kernel_draft import Computed, Staged
from uopc.rangeify.prepare import PREPARE_FOR_CPU, PREPARE_FOR_GPU
from uopc.target import Target

_ASKED_FOR = "contiguous() asks for it, in your code or inside the operation"
_SPLIT = "a long reduction with few results is done in parts, which threads can share"


class KernelCall(NamedTuple):
    """A kernel and its arguments. A buffer is named by the graph's UOp for its contents."""

    kernel: Kernel
    buffers: tuple[UOp, ...]
    scalars: tuple[UOp, ...]
    writes: tuple[UOp, ...]
    base: UOp | None  # What its one output must hold beforehand, if it writes only a part.
    items: Sequence[Computed | Staged] = ()  # What it computes, readers first.
    reasons: tuple[str, ...] = ()  # Why each of `writes` is stored.

    @property
    def reads(self) -> list[UOp]:
        return [value for value in self.buffers if value not in self.writes]

    def may_overwrite(self, read: UOp, written: UOp) -> bool:
        """Whether the two can be one buffer: each element is read only where it is written."""
        source, target = (self.kernel.params[self.buffers.index(v)] for v in (read, written))
        (write,) = [store for store in self.kernel.ast.stores if store.buffer is target]
        loads = [n for n in self.kernel.nodes if n.op is Ops.LOAD and n.buffer is source]
        in_blocks = set(toposort(self.kernel.blocks[:-1]))
        in_order = any(rng.arg.ordered for rng in self.kernel.order)
        return not in_order and all(n.index is write.index and n not in in_blocks for n in loads)


class KernelGraph(NamedTuple):
    calls: list[KernelCall]  # In an order in which they can run.
    outputs: list[UOp]  # All different, and none an input.
    checks: dict[int, UOp]  # The flag of each CHECK, by its number.
    images: dict[UOp, UOp]  # What each UOp of the given graph has become.


def cut_into_kernels(
    outputs: Sequence[UOp], target: Target | None = None, early: int = 0
) -> KernelGraph:
    """The first `early` outputs are computed before all else, each before the next."""
    is_gpu = target is not None and target.is_gpu
    params, rules = (GPU.fusion, PREPARE_FOR_GPU) if is_gpu else (CPU.fusion, PREPARE_FOR_CPU)
    verify_graph(outputs, "building the graph")
    nodes = toposort(outputs)
    numbers = [node.arg.number for node in nodes if node.op is Ops.CHECK]
    roots = [*outputs, *(node.failed for node in nodes if node.op is Ops.CHECK)]
    rewritten = rewrite_all([*roots, *nodes], rules)
    prepared = dict(zip(nodes, rewritten[len(roots) :], strict=True))
    roots = rewritten[: len(roots)]
    verify_graph(roots, "prepare")
    lifted, reasons = _lift_boundaries(roots, set(prepared.values()))
    roots, own_kernel = [lifted[root] for root in roots], set(reasons)
    images = {node: lifted[image] for node, image in prepared.items() if image in lifted}
    results: dict[UOp, None] = {}
    for number, value in enumerate(roots[: len(outputs)]):
        is_taken = value.op is Ops.PARAM or value in results
        results[dag.distinct(value, f"output {number}") if is_taken else value] = None
    flags = roots[len(outputs) :]
    nodes = toposort([*list(results)[:early], *flags, *results])
    row_major = set(results)
    for node in nodes:
        if node.op in PARTIAL_WRITES:
            parts = [part for part in (node, node.base) if part.op is not Ops.EMPTY]
            row_major.update(parts)
            own_kernel.update(parts)
            reasons[node.base] = "a part of it is overwritten later"
            reasons[node] = "a write to a part of a tensor is a kernel of its own"
        elif node.op is Ops.SCAN:
            own_kernel.add(node)
            reasons[node] = "a scan is a kernel of its own"
    own_kernel.update([*list(results)[:early], *flags])
    reasons |= dict.fromkeys(flags, "it checks indices, before anything is overwritten")
    reasons = dict.fromkeys(results, "it is a result, which a tensor holds") | reasons

    layouts: Layouts = {}
    calls = []
    fuser = Fuser(nodes, own_kernel | row_major, own_kernel, params)
    reasons |= fuser.reasons
    for draft in fuser.drafts:
        builder = KernelBuilder(draft, layouts, row_major)
        kernel, arguments = canonicalize(builder.build())
        verify_kernel(kernel, "rangeify")
        values = list(builder.params)
        buffers = tuple([values[a.arg.number] for a in arguments if a.op is Ops.PARAM])
        has_base = draft.root.op in PARTIAL_WRITES and draft.root.base.op is not Ops.EMPTY
        writes = tuple([write.buffer for write in draft.writes])
        base = draft.root.base if has_base else None
        scalars, why = tuple(arguments[len(buffers) :]), tuple([reasons[v] for v in writes])
        calls.append(KernelCall(kernel, buffers, scalars, writes, base, draft.items, why))
    return KernelGraph(calls, list(results), dict(zip(numbers, flags, strict=True)), images)


def _lift_boundaries(
    roots: Sequence[UOp], given: set[UOp]
) -> tuple[dict[UOp, UOp], dict[UOp, str]]:
    """Removes CONTIGUOUS nodes. Gives each node's new form, and why each marked one is stored."""
    done: dict[UOp, UOp] = {}
    marked = {}
    for node in toposort(roots):
        if node.op is Ops.CONTIGUOUS:
            done[node] = done[node.source]
            marked[done[node]] = _ASKED_FOR if node in given else _SPLIT
        else:
            rebuilt = node.with_inputs(tuple([done[source] for source in node.inputs]))
            is_size = not node.shape and node.dtype is INDEX
            done[node] = sym.SIMPLIFY.step(rebuilt) if is_size else rebuilt
    return done, marked
