"""A progress bar that appears only in a long wait, and only where somebody is looking."""

import sys
import threading
import time
import warnings
from typing import Any

from uopc.util.notebook import running_shell

DELAY_SECONDS = 2.0
_SAME_WAIT_SECONDS = 0.5  # Work that follows other work this closely is a part of the same wait.


def progress_bar(**options: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Without ipywidgets, a text bar will do.
        from tqdm.auto import tqdm  # Slow to import, and most runs show none.
    return tqdm(**options)


class Progress:
    _wait_began = _last_ended = -_SAME_WAIT_SECONDS

    def __init__(self, description: str, unit: str) -> None:
        self._options = {"desc": description, "unit": unit, "leave": False}
        self._done = self._total = 0
        self._bar: Any = None
        self._lock, self._is_open = threading.Lock(), True
        if (now := time.monotonic()) - Progress._last_ended > _SAME_WAIT_SECONDS:
            Progress._wait_began = now
        # A short piece of a long wait is not worth a bar that vanishes at once.
        delay = max(Progress._wait_began + DELAY_SECONDS - now, DELAY_SECONDS / 8)
        self._timer = threading.Timer(delay, self._show)
        self._timer.daemon = True
        if running_shell() is not None or getattr(sys.stderr, "isatty", bool)():
            self._timer.start()

    def _show(self) -> None:
        with self._lock:
            if self._is_open:
                self._bar = progress_bar(initial=self._done, total=self._total, **self._options)

    def expect(self, count: int) -> None:
        self._total += count
        self._draw()

    def advance(self) -> None:
        self._done += 1
        self._draw()

    def _draw(self) -> None:
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.update(self._done - self._bar.n)

    def close(self) -> None:
        self._timer.cancel()
        with self._lock:
            bar, self._bar, self._is_open = self._bar, None, False
        if bar is not None:
            bar.close()
        Progress._last_ended = time.monotonic()
