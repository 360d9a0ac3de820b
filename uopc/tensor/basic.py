"""The last of the basic families of operations."""

from __future__ import annotations

from uopc.tensor.primitives import Primitives


class Basic(Primitives):
    __slots__ = ()
