"""Compiles CUDA C to a library for the CPU, with every access instrumented."""

import functools
import hashlib
import itertools
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from . import ptx
from .errors import UnsupportedError

HERE = Path(__file__).parent
_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("UOPC_EMULATOR_CACHE") or _HOME / "uopc-emulator").absolute()

_COMMON = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-ffp-contract=off")
# Without optimisation every access of the source is made, once, and compilation is quickest.
# -nostdlib keeps the sanitizers' own libraries out: the machine answers their calls.
_KERNEL = (
    "-O0", "-w", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fwrapv",
    "-fsigned-char", "-ftrivial-auto-var-init=pattern", "-fsanitize=thread,bounds-strict,alignment",
    "--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0",
    "-D__CUDA_ARCH__=800",
)  # fmt: skip
_ALIGNMENT = re.compile(r"(?:__align__|alignas)\((\w+)\)|__attribute__\(\(aligned\((\w+)\)\)\)")
_SHARED = re.compile(rf"((?:(?:extern|static|{_ALIGNMENT.pattern}) +)*__shared__\b[^;]*);")


def compile_library(name, text, *options):
    """The library that g++ makes of C++ `text`, from the cache if it is there."""
    key = hashlib.sha256(repr((text, options, _COMMON, platform.machine())).encode()).hexdigest()
    path = CACHE / f"{name}-{key[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            command = ["g++", *_COMMON, "-xc++", "-", "-xnone", *options, "-o", f"{scratch}/out"]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
            if done.returncode:
                raise UnsupportedError(f"g++ rejects the {name}:\n{done.stderr[:3000]}")
            os.replace(f"{scratch}/out", path)
    return path


@functools.cache
def machine_library():
    parts = [path.read_bytes() for path in sorted(HERE.glob("*.h")) if path.name != "builtins.h"]
    text = f"{(HERE / 'machine.cpp').read_text()}// {hashlib.sha256(b''.join(parts)).hexdigest()}"
    return compile_library("machine", text, "-O2", "-fcf-protection=none", "-I", str(HERE), "-ldl")


def kernel_library(source, symbol, *options):
    text = f"""{(HERE / "builtins.h").read_text()}
#line 1 "kernel.cu"
{_place_shared(ptx.translate(_without_comments(source)))}
#line 1 "entry"
#pragma GCC visibility push(default)
extern "C" const int emu_parameters = emu_count({symbol});
extern "C" void emu_entry(const emu_word *words) {{ emu_call({symbol}, words); }}
"""
    return compile_library("kernel", text, *_KERNEL, *options, str(machine_library()))


def describe_site(source, symbol, offset):
    """The lines that hold a return address. Debug information moves no code."""
    library = kernel_library(source, symbol, "-gdwarf-4", "-g1")
    command = ["addr2line", "-i", "-e", library, hex(offset - 1)]
    places = subprocess.run(command, capture_output=True, text=True).stdout
    numbers, lines = map(int, re.findall(r"kernel\.cu:(\d+)", places)), source.split("\n")
    return "".join(f"\n  line {number}: {lines[number - 1].strip()}" for number in numbers)


def _without_comments(source):
    def blank(found):
        return found[1] or " " + "\n" * found[0].count("\n")

    return re.sub(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/', blank, source, flags=re.DOTALL)


def _place_shared(source):
    """Makes each __shared__ variable a reference to a region of its own in the machine."""
    slots, hoisted = itertools.count(1), []

    def place(found):
        aligned = _ALIGNMENT.search(found[1])
        plain = re.sub(r"\b(extern|static|__shared__)\b", "", _ALIGNMENT.sub("", found[1]))
        if not (parts := re.fullmatch(r"([^,]*?)(\w+)\s*((?:\[[^]]*\]\s*)*)", plain.strip())):
            raise UnsupportedError(f"declare one shared variable at a time: {found[0]}")
        element, name, extents = parts.groups()
        alignment = (aligned[1] or aligned[2]) if aligned else f"alignof({element})"
        slot = 0 if re.search(r"\bextern\b", found[1]) else next(slots)
        size = f"sizeof({element}{extents})" if slot else 0
        address = f'emu_shared({slot}, "shared {name}", {size}, {alignment})'
        variable = f"(*({element}(*){extents}){address})"
        if source.count("{", 0, found.start()) == source.count("}", 0, found.start()):
            hoisted.append(f"#define {name} {variable}\n")  # No thread runs at file scope.
            return ""
        return f"auto &{name} = {variable};"

    placed = _SHARED.sub(place, source)
    return f'{"".join(hoisted)}#line 1 "kernel.cu"\n{placed}'
