"""The weights file: a header, and then each constant and each tensor of state, once.

The header is 16 bytes that name the format and its version, and the SHA-256 of the arrays' own.
The object file knows that header, the file's size and every offset, so it refuses another export's.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from uopc.aot.variants import Array, Variant
from uopc.runtime.cpu.memory import ALIGNMENT

_MAGIC = b"uopc weights v1\n"


class WeightsFile:
    def __init__(self, variants: Sequence[Variant]) -> None:
        self.nbytes = ALIGNMENT
        self._arrays: list[tuple[int, Array]] = []
        self._digest = hashlib.sha256()
        self._by_contents: dict[bytes, int] = {}
        state = {name: x for variant in variants for name, x in variant.state.items()}
        self.state_offsets = {name: self._add(x, shares=False) for name, x in state.items()}
        self.constant_offsets = [[self._add(x, shares=True) for x in v.constants] for v in variants]
        self.header = _MAGIC + self._digest.digest()

    def _add(self, array: Array, shares: bool) -> int:
        contents = hashlib.sha256(array.data).digest()
        if shares and contents in self._by_contents:
            return self._by_contents[contents]
        offset = self.nbytes
        self.nbytes += array.nbytes + -array.nbytes % ALIGNMENT
        self._arrays.append((offset, array))
        self._digest.update(contents)
        return self._by_contents.setdefault(contents, offset) if shares else offset

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(self.header)
            for offset, array in self._arrays:
                file.seek(offset)
                file.write(array.data)
            file.truncate(self.nbytes)
