"""`jit`: traces a function once, then replays its kernels in one native call.

To trace is to run the function on tracers, tensors with a shape but no data, and to compile the
graph that they build. A later call replays a cached trace if it passes all three of these checks.
If no cached trace does, the function is traced again.

1. The cache key is equal (`cache_key.py`). It holds how the arguments are nested, the rank, dtype,
   device and `requires_grad` of each tensor, and all other arguments, but not the values that
   Variables are bound to. `jit.__call__` adds the settings, the grad mode and the default dtypes.
   And the tensors' sizes are the trace's, where it did not make them symbolic (`size_family.py`).
2. The object guard passes (`object_guard.py`). Each attribute or item that the function read from
   an argument, `self` included, still has its value. In the function's closure and globals only
   the paths to tensors are checked, so a changed number there causes no new trace.
3. The tensor guard passes (`tensor_guard.py`). The closure's tensors have the same dtype, device
   and `requires_grad`, and any strides, `.grad` or aliasing that the trace relied on are the same.
   So is each answer that it got from the value of a symbolic size (`tensor/sizes.py`).

A function keeps 64 keys, and 8 traces for each set of sizes. A tensor that was replaced where the
object guard looks costs one new trace, which *lifts* it to an argument. If a replay could not do
what the function does, or after 8 misses in a row, the call falls back to eager execution, with a
warning that the function "runs plainly". DEBUG=1 gives the reason for each trace.

trace_cache.py      The traces for one set of sizes, and the choice to replay, trace or fall back.
trace.py            The tracers, and what the function did to its input tensors.
compiled_call.py    A trace's plan, and how to run it. `call_vjp.py` gives its results a gradient.
watcher.py          What the function read from Python objects, and changed in them.
shortcut.py         The checks and the launch of a brief call, as generated code.
saving.py           A trace as plain data, for the cache and for export. `stored.py` runs one.
members.py          How to inspect those objects without running their code.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, cast

from uopc import settings
from uopc.dtype import default_types
from uopc.engine.locks import COMPILER_LOCK, LOCK
from uopc.errors import JitError
from uopc.ir.kernel import Kernel
from uopc.tensor.autograd.tape import mode
from uopc.tensor.jit.cache_key import FlatArguments, key_of, key_of_each
from uopc.tensor.jit.compiled_call import Replay
from uopc.tensor.jit.members import MISSING
from uopc.tensor.jit.retrace_reason import Report, changed_key, with_sizes
from uopc.tensor.jit.size_family import SizeFamily
from uopc.tensor.jit.trace_cache import Call, EagerFallback
from uopc.tensor.jit.varying import (
    Varying,
    check_varying,
    declared_axes,
    describe_axes,
    positions_of,
)
from uopc.tensor.size_guards import Bindings
from uopc.util.lru import LRUCache
from uopc.util.warn import warn

P = ParamSpec("P")
R = TypeVar("R")

_MAX_KEYS = 64
_CALLS_BEFORE_A_SHORTCUT = 200  # They take about as long in Python as making one does.


class _Plans(LRUCache[Any, SizeFamily]):
    """A function's traces by their cache keys, and the shortcut for its usual call."""

    def __init__(self) -> None:
        super().__init__(_MAX_KEYS)
        self.clear()

    def clear(self) -> None:
        super().clear()
        self.shortcut: Callable[[Any], Any] | None = None
        self.calls_to_shortcut = self._wait = _CALLS_BEFORE_A_SHORTCUT

    def make_shortcut(self, replays: list[Replay], args: Any, result: Any) -> None:
        """Each attempt doubles the wait for the next, in case the calls keep changing."""
        self.calls_to_shortcut = self._wait = 2 * self._wait
        if replays and not settings.local.watched:
            from uopc.tensor.jit.shortcut import make_shortcut

            self.shortcut = make_shortcut(replays[0], args, result) or self.shortcut


class jit(Generic[P, R]):
    """Makes a function of tensors replay its compiled kernels, without running its Python.

    It traces again when anything that it read from its arguments has changed, or a setting that
    affects results. Of what it closes over, the tensors are always current, but other values and
    side effects are seen only when it traces. `prune` changes nothing: unused work never runs.

    An axis whose size changes turns symbolic, so that one more plan serves all its sizes. To have
    that plan from the first call, name such axes by parameter: `varying={"x": {0: "batch"}}`.
    """

    _guards_objects = True
    _splits = False  # Whether the caller splits the function where it has to read a value.
    _freezes = True  # Whether work on the tensors that it closes over is hoisted.
    _on_trace: Any = None  # Sees each new trace before it runs: see `Call`.

    def __init__(
        self, function: Callable[P, R], prune: bool = False, *, varying: Varying | None = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"jit: expected a function, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        check_varying(function, {} if varying is None else varying)
        self._function, self._varying = function, varying
        self._plans = _Plans()
        self._explained: set[str] = set()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it keeps separate traces for each instance, and frees them with it."""
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        if mode.trace is not None:
            return self._function.__get__(instance, owner)
        if not isinstance(attributes := getattr(instance, "__dict__", None), dict):
            return types.MethodType(self, instance)
        plans = attributes.get("_jit_plans")
        if plans is None or plans.owner != id(instance):  # `copy.copy` shares the attribute.
            plans = attributes["_jit_plans"] = _InstancePlans(id(instance))
        method = self._function.__get__(instance, owner)
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), _function=method, __wrapped__=method, _plans=plans.of(self))
        return bound

    def __reduce__(self) -> Any:
        """A copy has no traces. A decorated function is pickled by name, as any function is."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self._function,), {"_varying": self._varying}

    def reset(self) -> None:
        """Forgets every trace."""
        with LOCK:
            self._plans.clear()

    def kernels(self) -> list[Kernel]:
        """The different kernels of all its plans so far, unscheduled, for `uopc.tuning`."""
        with LOCK, COMPILER_LOCK:
            families = filter(None, map(self._plans.peek, reversed(self._plans.latest_keys())))
            calls = [x for family in families for cache in family.caches() for x in cache.calls()]
            if not (plans := [call.plan for call in calls if call.plan is not None]):
                raise JitError(f"kernels: {self._name()} has no plan yet: call it first")
            layouts = [bound.plan.layout(bound.signature) for bound in plans]
        return list({kernel.ast: kernel for x in layouts for kernel in x.kernels()}.values())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if mode.trace is not None:
            return self._function(*args, **kwargs)
        plans = self._plans
        if plans.shortcut is not None and not kwargs:
            with LOCK:
                if (made := plans.shortcut((self._function, args))) is not None:
                    return made  # type: ignore[no-any-return]
        plans.calls_to_shortcut -= 1
        replays: list[Replay] | None = None if plans.calls_to_shortcut > 0 or kwargs else []
        flat = FlatArguments([], [self._function], Bindings(), [], replays)
        arguments_key = key_of_each(args, flat), key_of(kwargs, flat) if kwargs else None
        key = arguments_key, settings.local.for_traces, mode.recording, default_types()
        try:
            with LOCK:
                family = plans.get(key) or plans.put(key, SizeFamily(self._guards_objects))
                result = family.replay(flat)
                if replays is not None:
                    plans.make_shortcut(replays, args, result)
            if result is MISSING:  # Not under the lock: the function may wait for other threads.
                result = self._trace(family, key, flat, args, kwargs)
            return cast(R, result)
        except EagerFallback as fallback:
            reason = str(fallback)
        result = self._function(*args, **kwargs)  # If the reason was an error, it raises that.
        if reason not in self._explained:
            self._explained.add(reason)
            warn(f"jit: {self._name()} runs plainly, and so more slowly: {reason}")
        return result

    def _name(self) -> str:
        return getattr(self, "__qualname__", type(self._function).__name__)

    def _trace(
        self, family: SizeFamily, key: Any, flat: FlatArguments, args: Any, kwargs: Any
    ) -> Any:
        with LOCK:
            others = [other for other in self._plans.latest_keys() if other != key]
            reason = (
                self._why_it_traces(family, key, others, flat) if settings.current().debug else ""
            )
        declared = positions_of(self._declared_axes(args, kwargs), args, kwargs)
        report = Report(
            self._name(), reason, describe_axes(args, kwargs) if reason else (), declared
        )
        # A function's first trace gets a plan for its own sizes, whatever other functions have run.
        may_share = bool(others) or family.has_traced
        call = Call(
            flat, args, kwargs, key[0], may_share, self._splits, self._freezes, self._on_trace
        )
        return family.trace_and_run(call, declared, report)

    def _declared_axes(self, args: Any, kwargs: Any) -> dict[tuple[int, int], str]:
        return declared_axes(self._function, self._varying, args, kwargs) if self._varying else {}

    def _why_it_traces(
        self, family: SizeFamily, key: Any, others: list[Any], flat: FlatArguments
    ) -> str:
        if family.miss_reason or not (family.has_traced or others):
            return family.miss_reason or "it is the first call"
        old_key = key if family.has_traced else others[0]
        old_sizes = (self._plans.peek(old_key) or family).last_sizes
        return changed_key(with_sizes(old_key, iter(old_sizes)), with_sizes(key, iter(flat.sizes)))


TinyJit = jit


class unguarded_jit(jit[P, R]):
    """Has no object guard. For uopc's own functions, whose objects change only in their tensors."""

    _guards_objects = False


class splittable_jit(unguarded_jit[P, R]):
    """For a caller that handles the JitError of a read, and wants that instead of a fallback."""

    _splits = True


class _InstancePlans:
    """The traces of an instance's jitted methods, kept in its `__dict__`. A copy has none."""

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner  # The id of the instance.
        self._plans: dict[object, _Plans] = {}

    def of(self, method: object) -> _Plans:
        return self._plans.get(method) or self._plans.setdefault(method, _Plans())

    def __reduce__(self) -> tuple[Any, ...]:
        return _InstancePlans, ()
