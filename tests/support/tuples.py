"""Programs with reductions of tuples, small enough for tests."""

import math
from unittest import mock

from uopc import dtypes
from uopc.ir import dag
from uopc.ir.combiner import make_combiner
from uopc.ir.ops import Ops
from uopc.ir.uop import const
from uopc.tensor.ops import attention_passes


def short_blocks():
    """Attention goes in blocks of 8, and recomputes its scores, at any length."""
    limits = {"_MAX_WHOLE_ROW": 0, "_MAX_STORED_LENGTH": 0, "_MIN_BLOCKED_ROWS": 0}
    return mock.patch.multiple(attention_passes, _BLOCK_LENGTH=8, **limits)


def one_pass_argmax(x, axis):
    """It carries a float and an integer. The axis stays."""

    def merge(first, second):
        (top, index), (other_top, other_index) = first, second
        wins = (top > other_top) | (top.eq(other_top) & (index < other_index))
        return [top.alu(Ops.MAX, other_top), wins.where(index, other_index)]

    identity = [const(-math.inf, x.dtype), const(dtypes.int64.max, dtypes.int64)]
    combiner = make_combiner(identity, merge, lambda top, index: index.cast(dtypes.int32))
    positions = dag.expand(x._positions(axis).uop.cast(dtypes.int64), x.shape)
    return x._wrap(dag.reduce_tuples([x.uop, positions], combiner, axis))
