"""The layout of the memory that holds a stage's elements, on any target."""

from collections.abc import Sequence
from typing import NamedTuple

from uopc.ir import symbolic as sym
from uopc.ir.kernel import flat_index, volume
from uopc.ir.uop import UOp


class StageLayout(NamedTuple):
    """A row-major array [*outer, row, *inner]. The stage's own index runs along `row`."""

    outer: Sequence[UOp]  # With `inner`, the enclosing axes that each need their own row at once.
    row: int
    inner: Sequence[UOp]
    itemsize: int
    alignment: int  # In bytes.

    @property
    def length(self) -> int:
        return volume(self.outer) * self.row * volume(self.inner)

    @property
    def nbytes(self) -> int:
        return -(-self.length * self.itemsize // self.alignment) * self.alignment

    def offset(self, index: UOp) -> UOp:
        within_rows = sym.add(sym.mul(flat_index(self.outer), self.row), index)
        return sym.add(sym.mul(within_rows, volume(self.inner)), flat_index(self.inner))
