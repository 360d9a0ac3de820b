"""LLVM's code generator. Run as a script, this file is a helper process of `compile_pool.py`.

It imports nothing of uopc, so that a helper starts in a fifth of the time.
"""

import contextlib
import functools
import pickle
import sys
import time
from collections.abc import Iterator
from typing import Any

import llvmlite
import llvmlite.binding as llvm


@contextlib.contextmanager
def parsed(source: str, triple: str, cpu: str, features: str) -> Iterator[tuple[Any, Any]]:
    """A target machine, and the module for it. Bad IR is a RuntimeError."""
    machine = _machine(triple, cpu, features)
    # A context keeps every constant and type that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        yield machine, module


@functools.cache
def initialise(foreign: bool = False) -> None:
    """Setting up every back end pages in megabytes of LLVM that most runs never use."""
    if foreign:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    else:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    initialise(foreign=triple != llvm.get_process_triple())
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def _serve() -> None:
    """Says which llvmlite it has, then answers each request with object code and the seconds."""
    reply: object = llvmlite.__file__
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            request, began = pickle.load(sys.stdin.buffer), time.perf_counter()
            with parsed(*request) as (machine, module):
                reply = bytes(machine.emit_object(module)), time.perf_counter() - began


if __name__ == "__main__":
    _serve()
