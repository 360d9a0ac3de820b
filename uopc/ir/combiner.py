"""Reductions that carry a tuple of accumulators, such as a running maximum and a sum scaled by it.

Such a REDUCE or FOLD has one source for each member of its terms, and then a COMBINER. That holds
scalar expressions of MEMBER placeholders: the identity, the merge of two tuples, and the one
result that the last tuple gives. The merge must be associative and commutative, since schedules
reorder terms.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from uopc.dtype import VOID
from uopc.ir.ops import Member, Ops
from uopc.ir.uop import UOp, toposort

Members = Sequence[UOp]


class Combiner(NamedTuple):
    identity: Members  # Constants.
    merged: Members
    result: UOp  # It reads the first tuple alone.

    def inputs_of(self, member: int) -> set[int]:
        """The members whose terms can reach this one, over any number of merges."""
        found, waiting = {member}, [member]
        while waiting:
            nodes = toposort([self.merged[waiting.pop()]])
            read = {n.arg.position % len(self.merged) for n in nodes if n.op is Ops.MEMBER}
            waiting += read - found
            found |= read
        return found


def make_combiner(
    identity: Members, merge: Callable[[Members, Members], Members], finish: Callable[..., UOp]
) -> UOp:
    both = [UOp(Ops.MEMBER, x.dtype, arg=Member(i)) for i, x in enumerate([*identity, *identity])]
    first, second = both[: len(identity)], both[len(identity) :]
    return UOp(Ops.COMBINER, VOID, (*identity, *merge(first, second), finish(*first)))


def combiner_of(reduction: UOp) -> Combiner | None:
    """None if the REDUCE or FOLD combines plain values by one op."""
    if reduction.arg.op is not None:
        return None
    *parts, result = reduction.src[-1].src
    return Combiner(parts[: len(parts) // 2], parts[len(parts) // 2 :], result)


def terms_of(reduction: UOp) -> Members:
    """What a REDUCE or a FOLD reduces: one value, or one for each member of a tuple."""
    first = int(reduction.op is Ops.FOLD)
    return reduction.src[first:] if reduction.arg.op is not None else reduction.src[first:-1]


def reduces_tuples(node: UOp) -> bool:
    return node.op in (Ops.REDUCE, Ops.FOLD) and node.arg.op is None
