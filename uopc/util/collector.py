"""Pauses Python's cycle collector, which takes a quarter of the time of building many objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():  # Perhaps by another thread, which will start it again.
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
