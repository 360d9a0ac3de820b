"""`jit`: traces a function once, then replays its kernels in one native call.

To trace is to run the function on tracers, tensors with a shape but no data, and to compile the
graph that they build. A later call replays a cached trace if it passes all three of these checks.
If no cached trace does, the function is traced again.

1. The cache key is equal (`cache_key.py`). It holds how the arguments are nested, the shape, dtype,
   device and `requires_grad` of each tensor, and all other arguments, but not the values that
   Variables are bound to. `jit.__call__` adds the settings, the grad mode and the default dtypes.
2. The object guard passes (`object_guard.py`). Each attribute or item that the function read from
   an argument, `self` included, still has its value. In the function's closure and globals only
   the paths to tensors are checked, so a changed number there causes no new trace.
3. The tensor guard passes (`tensor_guard.py`). The closure's tensors have the same dtype, device
   and `requires_grad`, and any strides, `.grad` or aliasing that the trace relied on are the same.
   So is each answer that it got from the value of a Variable (`tensor/sizes.py`).

A function keeps 64 keys, and 8 traces under each. A tensor that was replaced where the object guard
looks costs one new trace, which *lifts* it to an argument. If a replay could not do what the
function does, or after 8 misses in a row under one key, the call falls back to eager execution,
with a warning that the function "runs plainly". DEBUG=1 gives the reason for each trace.

trace_cache.py      The traces under one key, and the choice to replay, trace or fall back.
trace.py            The tracers, and what the function did to its input tensors.
compiled_call.py    A trace's plan, and how to run it. `call_vjp.py` gives its results a gradient.
watcher.py          What the function read from Python objects, and changed in them.
members.py          How to inspect those objects without running their code.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, cast

from uopc import settings
from uopc.dtype import default_types
from uopc.engine.storage import LOCK
from uopc.tensor.autograd.tape import mode
from uopc.tensor.jit.cache_key import Bindings, FlatArguments, key_of, key_of_each
from uopc.tensor.jit.members import MISSING
from uopc.tensor.jit.retrace_reason import changed_key
from uopc.tensor.jit.trace_cache import EagerFallback, TraceCache
from uopc.util.lru import LRUCache
from uopc.util.warn import warn

P = ParamSpec("P")
R = TypeVar("R")

_MAX_KEYS = 64


class jit(Generic[P, R]):
    """Makes a function of tensors replay its compiled kernels, without running its Python.

    It traces again when anything that it read from its arguments has changed, or a setting that
    affects results. Of what it closes over, the tensors are always current, but other values and
    side effects are seen only when it traces. `prune` changes nothing: unused work never runs.
    """

    _guards_objects = True

    def __init__(self, function: Callable[P, R], prune: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"jit: expected a function, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._plans: LRUCache[Any, TraceCache] = LRUCache(_MAX_KEYS)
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
        return type(self), (self._function,)

    def reset(self) -> None:
        """Forgets every trace."""
        with LOCK:
            self._plans.clear()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if mode.trace is not None:
            return self._function(*args, **kwargs)
        flat = FlatArguments([], [self._function], Bindings())
        arguments_key = key_of_each(args, flat), key_of(kwargs, flat) if kwargs else None
        key = arguments_key, settings.local.for_traces, mode.recording, default_types()
        try:
            with LOCK:
                cache = self._plans.get(key) or self._plans.put(
                    key, TraceCache(self._guards_objects)
                )
                result = cache.replay(flat)
            if result is MISSING:  # Not under the lock: the function may wait for other threads.
                if settings.current().debug:
                    self._say_why_it_traces(cache, key)
                result = cache.trace_and_run(flat, args, kwargs, arguments_key)
            return cast(R, result)
        except EagerFallback as fallback:
            reason = str(fallback)
        if reason not in self._explained:
            self._explained.add(reason)
            warn(f"jit: {self._name()} runs plainly, and so more slowly: {reason}")
        return self._function(*args, **kwargs)

    def _name(self) -> str:
        return getattr(self, "__qualname__", type(self._function).__name__)

    def _say_why_it_traces(self, cache: TraceCache, key: Any) -> None:
        with LOCK:
            latest = next((other for other in self._plans.latest_keys() if other != key), None)
        reason = cache.miss_reason or changed_key(latest, key)
        print(f"trace: {self._name()}, because {reason}", file=sys.stderr)


class unguarded_jit(jit[P, R]):
    """Has no object guard. For uopc's own functions, whose objects change only in their tensors."""

    _guards_objects = False


class _InstancePlans:
    """The traces of an instance's jitted methods, kept in its `__dict__`. A copy has none."""

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner  # The id of the instance.
        self._plans: dict[object, LRUCache[Any, TraceCache]] = {}

    def of(self, method: object) -> LRUCache[Any, TraceCache]:
        return self._plans.get(method) or self._plans.setdefault(method, LRUCache(_MAX_KEYS))

    def __reduce__(self) -> tuple[Any, ...]:
        return _InstancePlans, ()
