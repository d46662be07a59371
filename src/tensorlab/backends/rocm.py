"""AMD GPUs, through CuPy's ROCm build."""

from __future__ import annotations

from tensorlab.backends.base import Backend
from tensorlab.backends.cupy_discovery import AMD, open_cupy_device


def open_device(index: int) -> Backend:
    return open_cupy_device(AMD, index)
