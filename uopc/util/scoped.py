"""Changes to a thread's state that last for one `with` block, even if Ctrl-C cuts it short.

Python may raise KeyboardInterrupt on entering any function, `__exit__` included, and the change
would then stay for good. But a `with` statement holds its `__exit__` only until the block is left,
so the death of an `__exit__` that has not run to its end is the signal to undo the change.
"""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import ContextDecorator
from typing import Any, TypeVar, cast

from uopc.util.warn import warn

Function = TypeVar("Function", bound=Callable[..., Any])


class _WatchedExit:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = self.__func__ = method  # Under the name by which tools unwrap a method.

    def __get__(self, scope: Scoped | None, owner: type) -> Callable[..., None]:
        if scope is None:
            return self._method
        depth = len(saved := scope._saved_by_this_thread())
        watch: list[object] = []
        bound = functools.partial(self._run, scope, watch)
        watch.append(weakref.ref(bound, lambda _: scope._unwind(saved, depth)))
        return bound

    def _run(self, scope: Scoped, watch: list[object], *exception: object) -> None:
        self._method(scope, *exception)
        watch.clear()


def _watched(method: Function) -> Function:
    return cast(Function, _WatchedExit(method))


class Scoped(ContextDecorator):
    """A context manager and decorator. It may be nested in itself, and shared among threads."""

    def _get(self) -> Any:
        """This thread's state."""
        raise NotImplementedError

    def _set(self, state: Any) -> None:
        raise NotImplementedError

    def _changed(self, state: Any) -> Any:
        """The state inside the block, given that outside it."""
        raise NotImplementedError

    def _saved_by_this_thread(self) -> list[Any]:
        saved: dict[int, list[Any]] = vars(self).setdefault("_saved", {})
        return saved.setdefault(threading.get_ident(), [])

    def _unwind(self, saved: list[Any], depth: int) -> None:
        if len(saved) > depth:
            self._set(saved[depth])
            del saved[depth:]

    def __call__(self, function: Function) -> Function:
        """A generator has the changed state whenever it runs, and its caller does not."""
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            warn("this decorator does not reach the body of a coroutine: use a `with` block in it")
        if not inspect.isgeneratorfunction(function):
            return super().__call__(function)

        @functools.wraps(function)
        def inner(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume: Callable[[], Any] = generator.__next__
            while True:
                try:
                    with self:
                        item = resume()
                except StopIteration as end:
                    return end.value
                try:
                    resume = functools.partial(generator.send, (yield item))
                except BaseException as error:
                    resume = functools.partial(generator.throw, error)

        return cast(Function, inner)

    def __enter__(self) -> None:
        self._saved_by_this_thread().append(state := self._get())
        self._set(self._changed(state))

    @_watched
    def __exit__(self, *exception: object) -> None:
        self._unwind(saved := self._saved_by_this_thread(), len(saved) - 1)


class override(Scoped):
    """Gives an attribute of a thread-local object another value."""

    def __init__(self, owner: threading.local, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value

    def _get(self) -> Any:
        return getattr(self._owner, self._name)

    def _set(self, state: Any) -> None:
        setattr(self._owner, self._name, state)

    def _changed(self, state: Any) -> Any:
        return self._value
