"""`jit`: traces a function once, then replays its kernels in one native call."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from uopc import settings
from uopc.engine.recent import Recent
from uopc.engine.state import LOCK
from uopc.ir.uop import UOp
from uopc.tensor.autograd import mode
from uopc.tensor.replay import NOT_REPLAYABLE, Replayable
from uopc.tensor.tensor import Tensor
from uopc.tensor.trace import Trace, Variables, signature
from uopc.tensor.trees import map_leaves

P = ParamSpec("P")
R = TypeVar("R")

_MOST_KEYS, _MOST_VARIANTS = 64, 4
_PLAIN = frozenset({int, str, bool, bytes, type(None)})


class _Identity:
    """An argument that is told apart by being the same object. It is kept alive meanwhile."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _key_of(value: Any, tensors: list[Tensor], variables: Variables) -> Any:
    """Visits tensors in the order of `map_leaves`."""
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return variables.shape(value), signature(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, list | tuple):
        return kind, *[_key_of(item, tensors, variables) for item in value]
    if isinstance(value, dict):
        return kind, *[(name, _key_of(item, tensors, variables)) for name, item in value.items()]
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, UOp):
        return variables.unbind(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, _key_of(vars(value), tensors, variables)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return kind, value


class jit(Generic[P, R]):
    """Makes a function of tensors replay its compiled kernels, without running its Python.

    It traces once for each structure, shape and type of its tensor arguments, value of its other
    arguments, and setting. Python side effects, and the names that it closes over, are seen only
    then. The contents of the tensors that it closes over are always current.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        if not callable(function):
            raise TypeError(f"jit: expected a function, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._plans: Recent[Any, list[Replayable]] = Recent(_MOST_KEYS)
        self._name = f"_jit_{getattr(function, '__qualname__', id(function))}"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Each instance has plans of its own, which go when it does."""
        if instance is None:
            return self
        if not hasattr(instance, "__dict__"):
            return types.MethodType(self, instance)
        bound: jit[..., R] = jit(types.MethodType(self._function, instance))
        bound._plans = vars(instance).setdefault(self._name, _InstancePlans()).of(instance)
        return bound

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": Recent(_MOST_KEYS)}

    def reset(self) -> None:
        """Forgets every trace."""
        self._plans.clear()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if mode.trace is not None:
            return self._function(*args, **kwargs)
        tensors: list[Tensor] = []
        variables = Variables()
        described = _key_of((args, kwargs) if kwargs else args, tensors, variables)
        if variables.conflict:
            return self._function(*args, **kwargs)
        key = (described, bool(kwargs), settings.current(), mode.recording)
        with LOCK:
            variants = self._plans.get(key)
            for plan in variants or ():
                if (inputs := plan.gather(tensors)) is not None:
                    break
            else:
                plan, inputs = self._trace(args, kwargs, variables)
                # What a first call leaves behind may be state that later calls only update.
                keep = variants is not None or not plan.left_tensors_behind
                older = [other for other in variants or () if other.is_alive]
                self._plans.put(key, ([plan] * keep + older)[:_MOST_VARIANTS])
            result = plan.run(inputs, variables)
        return self._function(*args, **kwargs) if result is NOT_REPLAYABLE else result  # type: ignore[no-any-return]

    def _trace(self, args: Any, kwargs: Any, variables: Variables) -> tuple[Replayable, list[Tensor]]:
        trace = mode.trace = Trace(variables)
        numbers = itertools.count()

        def stand_in(leaf: Any) -> Any:
            return trace.add(leaf, next(numbers)) if isinstance(leaf, Tensor) else variables.unbind(leaf)

        try:
            args, kwargs = map_leaves(stand_in, (args, kwargs))
            plan = Replayable(trace, self._function(*args, **kwargs))
        except BaseException:
            mode.trace = None
            trace.release()
            raise
        mode.trace = None
        del args, kwargs
        inputs = list(trace.originals)
        plan.left_tensors_behind = trace.release()
        return plan, inputs


class _InstancePlans:
    """Lives in an instance's `__dict__`. A copy of the instance starts afresh."""

    def __init__(self) -> None:
        self._owner = 0
        self._plans: Recent[Any, list[Replayable]] = Recent(_MOST_KEYS)

    def of(self, instance: object) -> Recent[Any, list[Replayable]]:
        if self._owner not in (0, id(instance)):  # A shallow copy shares this object.
            self._plans = Recent(_MOST_KEYS)
        self._owner = id(instance)
        return self._plans

    def __reduce__(self) -> tuple[Any, ...]:
        return _InstancePlans, ()
