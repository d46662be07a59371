"""Tells whether a call may have NumPy parse a date, which for "now" and "today" reads the clock.

That happens inside `np.array`, `astype` or an assignment, whose arguments Python does not show. But
each needs a date's dtype, and the call has to read that, or its name, from somewhere.
"""

from __future__ import annotations

import datetime
import re
from typing import Any

import numpy as np

EFFECT = 'uses NumPy\'s dates, which read the clock for "now" and "today"'
_DTYPE = re.compile(r"datetime64|(?<![A-Za-z])M8(?:$|[\[,])")
_LETTER = re.compile(r"[<>=|]?M")
_PRESENT = re.compile(r"\b(?:now|today)\b", re.IGNORECASE)


class Dates:
    """The dtype "M", and Python's dates in `np.arange`, count only beside one of those words."""

    def __init__(self) -> None:
        self._has_hint = self._has_word = False

    def are_used(self, value: Any) -> bool:
        """Whether the call uses NumPy's dates, now that it has read `value` too."""
        kind = type(value)
        if issubclass(kind, (str, bytes)):
            text = value if issubclass(kind, str) else bytes.decode(value, "latin-1")
            if _DTYPE.search(text):
                return True
            self._has_hint = self._has_hint or bool(_LETTER.fullmatch(text))
            self._has_word = self._has_word or bool(_PRESENT.search(text))
        elif issubclass(kind, datetime.date):
            self._has_hint = True
        elif issubclass(kind, (np.ndarray, np.generic, np.dtype)):
            return _has_dates(value if issubclass(kind, np.dtype) else np.asarray(value).dtype)
        else:
            return False
        return self._has_hint and self._has_word


def _has_dates(dtype: np.dtype[Any]) -> bool:
    fields: Any = dtype.base.fields or {}
    return dtype.base.kind == "M" or any(_has_dates(field[0]) for field in fields.values())
