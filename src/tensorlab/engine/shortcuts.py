"""Puts C in the place of the steps that every eager op takes, if the install has it.

The C is in `backends/cpu/csrc/engine_*.h`, and serves every backend. It does only the usual case:
a plan and a block that are cached, with no profile, capture or memory limit. The Python defines
each step, does every other case, and is all that an install without the C kernels runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tensorlab.backends.numpy.backend import HostBlock
from tensorlab.core.layout import Layout
from tensorlab.engine.state import state
from tensorlab.runtime.contract.kernels import Kernel, Launch
from tensorlab.runtime.interface import Runtime
from tensorlab.runtime.memory import Buffer, Lease, Pool
from tensorlab.runtime.observers import attached

_F = TypeVar("_F", bound=Callable[..., Any])
_in_c: dict[str, Any] = {}


def connect(tensor: type) -> None:
    """Tell the C of the objects that it works on. It comes before any use of `shortcut`."""
    classes = (tensor, Layout, Buffer, Lease, Pool, Runtime, Kernel, Launch, HostBlock, np.dtype)
    others = {"state": state, "attached": attached}
    with contextlib.suppress(ImportError):  # an install may lack the C kernels
        from tensorlab.backends.cpu._kernels import shortcuts

        _in_c.update(vars(shortcuts({kind.__name__: kind for kind in classes} | others)))


def shortcut(function: _F) -> _F:
    """The C function of the same name, or else `function`. Its arguments go by position."""
    found: _F = _in_c.get(function.__name__, function)
    return found
