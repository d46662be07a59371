"""NVIDIA GPUs, through CuPy."""

from __future__ import annotations

from tensorlab.backends.base import Backend
from tensorlab.backends.cupy_discovery import NVIDIA, open_cupy_device


def open_device(index: int) -> Backend:
    return open_cupy_device(NVIDIA, index)
