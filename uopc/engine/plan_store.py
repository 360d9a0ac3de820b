"""Plans on disk, so that a later process cuts and schedules nothing."""

from collections.abc import Sequence

from uopc import settings
from uopc.engine import code_cache
from uopc.engine.autotune import location
from uopc.engine.backend import backend_for
from uopc.engine.executable import Executable
from uopc.engine.observe.kernel_names import NAMES
from uopc.engine.plan_spec import PlanSpec
from uopc.engine.table import HostFunction
from uopc.runtime import cache
from uopc.target import Target


def key_for(target: Target, *parts: object) -> str:
    """For `parts`, with all else that has a say in a plan, except the tuning database."""
    now, compiler = settings.current(), backend_for(target).compiler_version()
    choices = now.beam, now.beam_seconds, now.noopt, now.verify, now.autocast, now.wino
    return cache.key_for(target, target.costs, compiler, choices, parts)


def load(
    spec: PlanSpec, target: Target, functions: Sequence[HostFunction] = ()
) -> Executable | None:
    """None if it or a kernel has been tuned since, or its code is no longer cached."""
    stamps = location.stamps([kernel.ast_key for kernel in spec.kernels], target)
    if stamps != [kernel.tuning_stamp for kernel in spec.kernels]:
        return None
    if [*spec.choices_stamp[1:]] != location.stamps([*spec.choices_stamp[:1]], target):
        return None
    kernels = []
    for kernel in spec.kernels:
        if (loaded := code_cache.find(kernel.code_key, target)) is None:
            return None
        kernels.append(loaded)
    for kernel, loaded in zip(spec.kernels, kernels, strict=True):  # As if it had been compiled.
        NAMES.give(loaded.name, kernel.ast_key, target.device, loaded.opts)
    return Executable(spec, kernels, target, functions)
