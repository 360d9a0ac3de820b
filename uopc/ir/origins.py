"""Finds the user's line on the stack."""

import contextlib
import os
import sys
from types import FrameType

from uopc.ir.uop import Origin

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_NOT_THE_USERS = (_PACKAGE, contextlib.ContextDecorator.__call__.__code__.co_filename)
# Functions that only pass a call on. The operation is named after the function that they call.
_WRAPPERS = frozenset({"apply", "renamed", "inner", "sequential", "<lambda>", "<listcomp>"})
# Profiles name the ops inside the layers of this file.
_COMPOSITE_LAYERS = os.path.join(_PACKAGE, "nn", "transformer.py")
# Every operation comes here, and these are faster than `startswith` and the constructor.
_ours: set[str] = set()
_new = tuple.__new__


def calling_line() -> Origin:
    """The innermost line on the stack that is not uopc's, and what it called."""
    frame: FrameType | None = sys._getframe(2)
    op = ""
    while frame is not None:
        code = frame.f_code
        if (file := code.co_filename) not in _ours:
            if not file.startswith(_NOT_THE_USERS):
                return _new(Origin, (file, frame.f_lineno, op, False, ""))
            _ours.add(file)
        if code.co_name not in _WRAPPERS and file != _COMPOSITE_LAYERS:
            op = code.co_qualname
        frame = frame.f_back
    return Origin()


def is_user_calling(frame: FrameType) -> bool:
    """Whether the function that runs in `frame` was called from outside uopc."""
    caller = frame.f_back
    while caller is not None and caller.f_code.co_qualname == "either_spelling.<locals>.renamed":
        caller = caller.f_back
    return caller is None or not caller.f_code.co_filename.startswith(_PACKAGE)
