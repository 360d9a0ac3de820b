"""The stand-in cannot run a cubin, so the source behind each is filed under the cubin's hash."""

import ctypes
import hashlib
import json
import re
import struct
import uuid
from typing import NamedTuple

from tools.cuda_emulator.build import CACHE

_FOLDER = CACHE / "sources"


class Origin(NamedTuple):
    source: str
    arch: str
    cuda: int  # The major version of the compiler.

    @property
    def symbols(self):
        plain = re.sub(r"__launch_bounds__\([^)]*\)", "", self.source)
        return re.findall(r'extern\s+"C"\s+__global__\s+void\s+(\w+)', plain)


def record(compiler_class):
    compile_only = compiler_class.compile

    def compile_and_record(self, source, arch, *more):
        cubin, log = compile_only(self, source, arch, *more)
        _FOLDER.mkdir(parents=True, exist_ok=True)
        scratch = _FOLDER / uuid.uuid4().hex
        scratch.write_text(json.dumps(Origin(source, arch, self.version[0])))
        scratch.replace(_path(cubin[: _length(cubin)]))
        return cubin, log

    compiler_class.compile = compile_and_record


def origin_at(address):
    """Of the cubin in memory at `address`, or None if it is none that was recorded."""
    if ctypes.string_at(address, 4) != b"\x7fELF":
        return None
    path = _path(ctypes.string_at(address, _length(ctypes.string_at(address, 64))))
    return Origin(*json.loads(path.read_text())) if path.exists() else None


def _length(elf):
    """The driver is given no length. An ELF file ends with one of its two tables."""
    programs, sections, *sizes = struct.unpack_from("<32xQQ6xHHHH", elf)
    return max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])


def _path(cubin):
    return _FOLDER / f"{hashlib.sha256(cubin).hexdigest()}.json"
