"""Times schedules in a worker process, so that a crash or a hang costs one candidate."""

from __future__ import annotations

import atexit
import math
import os
import pickle
import select
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

from uopc.codegen.llvm import render, symbol_for
from uopc.codegen.lower import lower
from uopc.dtype import INDEX, to_bits
from uopc.engine.state import LOCK
from uopc.engine.worker import BufferSpec, Candidate
from uopc.errors import DeviceError
from uopc.ir.kernel import Kernel, length_of
from uopc.opt.scheduler import Scheduler
from uopc.opt.search import Measurement
from uopc.target import Target

PATIENCE_SECONDS = 20.0  # For any request, on top of what its work could take.
_SLOWEST_FLOPS = 2e7


class WorkerError(Exception):
    """The request failed, and perhaps took the worker with it."""


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._parent = 0
        self.prepared_for: object = None
        atexit.register(self.stop)

    def stop(self) -> None:
        process, self._process, self.prepared_for = self._process, None, None
        if process is not None and self._parent == os.getpid():
            process.kill()
            process.communicate()

    def ask(self, seconds: float, *request: Any) -> Any:
        if self._process is None:
            # Not multiprocessing, which would import the user's script again.
            root = str(Path(__file__).parents[2])
            code = f"import sys; sys.path.insert(0, {root!r})\n"
            code += "from uopc.engine.worker import serve; serve()"
            pipe, self._parent = subprocess.PIPE, os.getpid()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code], stdin=pipe, stdout=pipe
            )
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        try:
            pickle.dump(request, requests)
            requests.flush()
            if not select.select([replies], [], [], seconds)[0]:
                raise WorkerError(f"no answer in {seconds:.1f} s")
            reply = pickle.load(replies)
        except (OSError, EOFError):
            status = self._process.wait()
            self.stop()
            raise WorkerError(f"the worker died with status {status}") from None
        except BaseException:
            self.stop()
            raise
        if isinstance(reply, Exception):
            raise WorkerError(str(reply))
        return reply

    def forget_if_inherited(self) -> None:
        if self._parent != os.getpid():
            self.stop()


_worker = _Worker()


def candidate_of(kernel: Kernel) -> Candidate:
    program = lower(kernel)
    return Candidate(
        render(program), symbol_for(program.name), program.tasks, program.scratch_bytes
    )


class WorkerClock:
    """Measures schedules of one kernel, and checks each against its unscheduled form."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        if target.is_gpu or (target.triple, target.features) != (
            Target.cpu().triple,
            Target.cpu().features,
        ):
            raise DeviceError(f"cannot time kernels for {target.arch}: it is not this machine")
        self._kernel, self._target = kernel, target
        self._candidates: weakref.WeakKeyDictionary[Kernel, Candidate] = weakref.WeakKeyDictionary()
        self._longest = PATIENCE_SECONDS + (kernel.flops + kernel.bytes_moved) / _SLOWEST_FLOPS

    def _candidate(self, scheduler: Scheduler) -> Candidate:
        if scheduler.ast not in self._candidates:
            self._candidates[scheduler.ast] = candidate_of(scheduler.ast)
        return self._candidates[scheduler.ast]

    def _ask(self, seconds: float, *request: Any) -> Any:
        kernel = self._kernel
        with LOCK:
            _worker.forget_if_inherited()
            if _worker.prepared_for != (kernel.ast, self._target):
                outputs = {store.src[0] for store in kernel.ast.src[1:]}
                specs = [BufferSpec(p.dtype, length_of(p), p in outputs) for p in kernel.params]
                # A size below its bound exercises the tails.
                scalars = [
                    var.high - (var.high - var.low) // 5 if var.dtype is INDEX
                    else to_bits(0.75 if var.dtype.is_float else 3, var.dtype)
                    for var in kernel.scalars
                ]  # fmt: skip
                _worker.prepared_for = None
                _worker.ask(
                    2 * self._longest, "prepare", self._target, specs, scalars, candidate_of(kernel)
                )
                _worker.prepared_for = kernel.ast, self._target
            return _worker.ask(seconds, *request)

    def measure(self, scheduler: Scheduler, give_up_after: float = math.inf) -> Measurement:
        seconds = min(self._longest, PATIENCE_SECONDS / 4 + 50 * give_up_after)
        try:
            return Measurement(
                *self._ask(seconds, "measure", self._candidate(scheduler), give_up_after)
            )
        except WorkerError as error:
            return Measurement(math.inf, False, str(error))

    def compare(self, first: Scheduler, second: Scheduler) -> float:
        try:
            return float(
                self._ask(self._longest, "compare", *map(self._candidate, (first, second)))
            )
        except WorkerError:
            return math.inf
