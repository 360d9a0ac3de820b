"""Warnings that point at the user's line, however deep in uopc they arise."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

# Cached properties put a frame of functools between two of uopc's.
_NOT_THE_USER = ("uopc", "functools")


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)  # noqa: TID251


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that may be misspelt. Empty if nothing is close."""
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f": is it {close[0]!r}?" if close else ""
