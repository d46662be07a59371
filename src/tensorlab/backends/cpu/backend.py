"""NumPy storage with compiled SIMD kernels."""

from __future__ import annotations

from tensorlab.backends.base import Backend
from tensorlab.backends.numpy_backend import NumpyBackend, check_single_device


class CpuBackend(NumpyBackend):
    def __init__(self) -> None:
        super().__init__("cpu", "plain NumPy (the compiled kernels are not built)")


def open_device(index: int) -> Backend:
    check_single_device("cpu", index)
    return CpuBackend()
