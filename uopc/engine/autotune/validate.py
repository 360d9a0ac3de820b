"""Checks a stored schedule on its first use by each version of the compiler, and reports faults."""

import contextlib
import hashlib
from collections.abc import Sequence

from uopc import settings
from uopc.engine import kernel_file
from uopc.engine.autotune import database
from uopc.engine.autotune.client import TOO_SLOW, WorkerMeasurer, is_this_machine
from uopc.engine.code_cache import code_key
from uopc.engine.compile import scheduled
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.opt.errors import OptError
from uopc.opt.replay import follows_from_opts
from uopc.opt.scheduler import Scheduler
from uopc.runtime import cache
from uopc.target import Target
from uopc.util.lru import LRUCache
from uopc.util.warn import warn

_CORRECT, _OUTDATED = b"right", b"slower than the heuristics"
_MUCH_SLOWER, _MEASURABLE = 1.1, 20e-6

_approved: LRUCache[str, bytes] = LRUCache(4096)  # In case the cache cannot be written.


def _key(kernel: Kernel, target: Target, opts: Sequence[Opt]) -> str:
    return f"{code_key(kernel, target, tuple(opts))}-verdict"


def approve(kernel: Kernel, target: Target, opts: Sequence[Opt]) -> None:
    _approved.put(key := _key(kernel, target, opts), _CORRECT)
    cache.write(key, _CORRECT)


def is_usable(kernel: Kernel, target: Target, entry: database.TuningEntry) -> bool:
    if entry.opts is None:
        return False
    key = _key(kernel, target, entry.opts)
    outcome = _approved.get(key) or cache.read(key)
    if outcome is not None:
        return outcome == _CORRECT or entry.pinned
    try:
        scheduler = scheduled(kernel, target, entry.opts)
    except OptError as error:
        database.warn_of_skipping(database.path_of(kernel, target), error)
        return False
    if not is_this_machine(target):  # It can be inspected here, but never run.
        return True
    measurer = WorkerMeasurer(kernel, target)
    if not (measured := measurer.measure(scheduler)).correct:
        reason = measured.error + _way_to_reproduce(scheduler)
        database.warn_of_skipping(database.path_of(kernel, target), reason)
        return False
    if not entry.pinned and entry.seconds is not None and measured.seconds > _MEASURABLE:
        default = scheduled(kernel, target, None)  # The heuristics may have improved since.
        if all(measurer.compare(scheduler, default) > _MUCH_SLOWER for _ in range(3)):
            cache.write(key, _OUTDATED)
            return False
    approve(kernel, target, entry.opts)
    return True


def report_fault(scheduler: Scheduler, error: str) -> None:
    if error != TOO_SLOW:
        text = f"uopc rejects {scheduler!r} of {scheduler.ast.unscheduled.name}: {error}"
        warn(text + _way_to_reproduce(scheduler))


def _way_to_reproduce(scheduler: Scheduler) -> str:
    if not follows_from_opts(scheduler):  # A kernel file holds only opts.
        return ""
    described = scheduler.ast.unscheduled.ast.key + repr(scheduler).encode()
    name = hashlib.blake2b(described, digest_size=6).hexdigest()
    with contextlib.suppress(OSError):
        kernel_file.write(scheduler, path := settings.cache_folder() / "faults" / f"{name}.json")
        cache.account_for(path.stat().st_size)
        return f". To reproduce it: uopc tuning measure {path}"
    return ""
