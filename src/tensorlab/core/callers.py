"""Tells the user's stack frames from tensorlab's own."""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType

_OWN = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


def is_own(frame: FrameType) -> bool:
    """Whether `frame` runs tensorlab's code, or the context managers that wrap it."""
    return frame.f_code.co_filename.startswith(_OWN)


def user_stack_level() -> int:
    """The `stacklevel` that makes the caller's warning name the user's line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and is_own(frame):
        level, frame = level + 1, frame.f_back
    return level
