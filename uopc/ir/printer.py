"""UOps as text: a listing of any graph, and a kernel's loop nest as pseudo-code."""

from __future__ import annotations

from collections.abc import Iterable

from uopc.ir.combiner import reduces_tuples, terms_of
from uopc.ir.kernel import Kernel, is_unrolled, own_guards, own_ranges, trip_count
from uopc.ir.ops import BLOCKS, Ops
from uopc.ir.uop import INFIX, UOp, toposort

_LONGEST_INLINE = 60


def listing(roots: Iterable[UOp]) -> str:
    """One line per UOp, each after its sources."""
    numbers: dict[UOp, int] = {}
    lines = []
    for node in toposort(roots):
        numbers[node] = len(numbers)
        sizes = ",".join(f"%{numbers[s]}" if isinstance(s, UOp) else str(s) for s in node.shape)
        parts = [f"%{numbers[source]}" for source in node.src]
        parts += [] if node.arg is None else [repr(node.arg)]
        kind = node.dtype.name + (f"[{sizes}]" if sizes else "")
        lines.append(f"%{numbers[node]}: {kind} = {node.op.name} {', '.join(parts)}".rstrip())
    return "\n".join(lines)


def _spell(node: UOp, parts: list[str]) -> str:
    op = node.op
    if op is Ops.CONST:
        return str(node.arg)
    if op is Ops.RANGE:
        return f"{node.arg.type.value}{node.arg.id}"
    if op is Ops.PARAM:
        return f"buf{node.arg.number}"
    if op is Ops.VAR:
        return f"arg{node.arg.name}" if node.arg.name.isdigit() else str(node.arg.name)
    if op is Ops.AFFINE:
        weighted = zip(node.arg.weights, parts, strict=True)
        terms = [part if weight == 1 else f"{weight}*{part}" for weight, part in weighted]
        text = " + ".join(terms + [str(node.arg.offset)] * bool(node.arg.offset))
        return f"({text.replace('+ -1*', '- ').replace('+ -', '- ')})"
    if op is Ops.LOAD:
        access = f"{parts[0]}[{_bare(parts[1])}]"
        return f"({access} if {_bare(parts[2])})" if parts[2:] else access
    if op in INFIX:
        return f"({parts[0]} {INFIX[op]} {parts[1]})"
    name = node.dtype.name if op is Ops.CAST else op.name.lower()
    return f"{name}({', '.join(map(_bare, parts))})"


def _bare(text: str) -> str:
    """Without its outer parentheses."""
    return text[1:-1] if text.startswith("(") else text


def nest(kernel: Kernel) -> str:
    """The loop nest. A statement stands for all its copies along the unrolled axes."""
    texts: dict[UOp, str] = {}
    placed: dict[UOp | None, list[UOp]] = {}
    definitions: dict[UOp, str] = {}

    def innermost(ranges: Iterable[UOp]) -> UOp | None:
        loops = [rng for rng in ranges if not is_unrolled(rng)]
        return max(loops, key=kernel.ranks.__getitem__, default=None)

    for node in toposort([kernel.ast], lambda node: () if node.op is Ops.COMBINER else node.inputs):
        if node.op in BLOCKS:
            kind = "acc" if node.op is Ops.FOLD else "tmp"
            texts[node] = f"{kind}{kernel.blocks.index(node)}"
            placed.setdefault(kernel.nest_of(node).parent, []).append(node)
        elif node.op not in (Ops.LOOPS, Ops.STORE, Ops.COMBINER):
            texts[node] = _spell(node, [texts[source] for source in node.src])
            if len(texts[node]) > _LONGEST_INLINE:
                name = f"v{len(texts)}"
                definitions[node] = f"{name} = {_bare(texts[node])}"
                placed.setdefault(innermost(node.ranges), []).append(node)
                texts[node] = name

    def statements(block: UOp) -> list[str]:
        if reduces_tuples(block):
            terms = ", ".join(_bare(texts[term]) for term in terms_of(block))
            return [f"{texts[block]} merge= ({terms})"]
        if block.op is Ops.FOLD:
            return [f"{texts[block]} {block.arg.op.name.lower()}= {_bare(texts[block.value])}"]
        if block.op is Ops.STAGE:
            writes = [(texts[block], block.index, block.value, block.arg.scan)]
        else:
            writes = [(texts[s.buffer], s.index, s.value, s.arg.op) for s in block.stores]
        return [
            f"{name}[{_bare(texts[at])}] {op.name.lower() if op else ''}= {_bare(texts[value])}"
            for name, at, value, op in writes
        ]

    def inside(block: UOp, rng: UOp) -> list[UOp]:
        """What a block computes at the top of a loop, which other blocks may run too."""
        if rng not in placed:
            return []
        runners = {other for other in kernel.blocks if rng in kernel.nest_of(other).loops}
        read = set(toposort(block.src, lambda node: () if node in runners else node.src))
        return [node for node in placed[rng] if node in read]

    lines: list[str] = []
    stack: list[tuple[int, str | UOp]] = [(0, node) for node in reversed(placed[None])]
    while stack:  # Each entry is a depth, and a line, a definition or a block to be written there.
        depth, item = stack.pop()
        if isinstance(item, str) or item in definitions:
            lines.append("  " * depth + (item if isinstance(item, str) else definitions[item]))
            continue
        steps: list[tuple[int, str | UOp]] = []
        for rng in kernel.nest_of(item).loops + [r for r in own_ranges(item) if is_unrolled(r)]:
            word = "unroll" if is_unrolled(rng) else "for"
            trips = _bare(texts[rng.source]) if rng.src else trip_count(rng)
            steps.append((depth, f"{word} {texts[rng]} < {trips}:"))
            depth += 1
            steps += [(depth, node) for node in inside(item, rng)]
        guards = [f"skip unless {_bare(texts[guard])} < 0" for guard in own_guards(item)]
        steps += [(depth, line) for line in guards + statements(item)]
        stack += reversed(steps)
    return "\n".join(lines)
