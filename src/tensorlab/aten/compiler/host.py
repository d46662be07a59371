"""What PyTorch and tensorlab share on the host: its memory and its cores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tensorlab.aten import private
from tensorlab.aten.bridge import DTYPES
from tensorlab.backends.numpy.sharing import HostSharing
from tensorlab.core.dtypes import DType
from tensorlab.core.layout import Layout, Shape, channels_last, strided
from tensorlab.engine.tensor import Tensor, empty, view
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.interface import runtime_of
from tensorlab.runtime.memory import ALIGNMENT
from tensorlab.runtime.sharing import Borrowed

_TORCH_TYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def layout_of(dtype: DType, shape: Shape, strides: Shape) -> Layout:
    """Marked as channels last if it is, so that elementwise ops keep that order."""
    if len(shape) > 2:
        image = channels_last(dtype, shape)
        if all(n == 1 or a == b for n, a, b in zip(shape, strides, image.strides, strict=True)):
            return image
    return strided(dtype, shape, strides)


class Borrower:
    """Gives one operand of a segment as our tensor over the same memory, which it does not hold.

    Parameters stay where they are, so the last answer is usually right again.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._place: tuple[Any, ...] = ()

    def __call__(self, t: Any) -> Tensor:
        address, shape, strides = place = t.data_ptr(), t.shape, t.stride()
        if place != self._place:
            layout = layout_of(DTYPES[t.dtype], tuple(shape), strides)
            self._tensor, self._place = self._at(address, layout), place
        return self._tensor

    def _at(self, address: int, layout: Layout) -> Tensor:
        if not layout.size:
            return empty(self._backend, layout.dtype, layout.shape)
        width, start = layout.dtype.itemsize, address - address % ALIGNMENT
        nbytes = address + layout.extent()[1] * width - start
        block = HostSharing().block_at(start, nbytes)
        buffer = Borrowed(runtime_of(self._backend), block, nbytes, nbytes)
        buffer.shared = range(address, start + nbytes)
        return view(buffer, layout, (address - start) // width)


class _Loan(np.ndarray):
    """A buffer's bytes. While PyTorch holds them, the buffer stays out of the pool."""

    buffer: Any


def lend(x: Tensor) -> Any:
    """A torch tensor that takes over the memory of `x`."""
    layout, buffer = x._layout, x._buffer
    dtype = _TORCH_TYPES[layout.dtype]
    if not layout.size:
        return torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device="cpu")
    loan = buffer.block.bytes[: buffer.nbytes].view(_Loan)
    loan.buffer = buffer
    return torch.frombuffer(loan, dtype=dtype).as_strided_(layout.shape, layout.strides, x._offset)


@functools.cache
def _openmp() -> Any:
    return ctypes.CDLL(private.openmp_library())


@functools.cache
def _team() -> list[int | None]:
    """The addresses of OpenMP's functions that our kernels need, where it exports them."""
    found = [getattr(_openmp(), name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    return [function and ctypes.cast(function, ctypes.c_void_p).value for function in found]


@contextlib.contextmanager
def sharing_cores(backend: Backend) -> Iterator[None]:
    """Run the kernels on PyTorch's threads, which would otherwise spin on the cores that ours need.

    Windows' OpenMP has no such entry. Its workers are stopped, and its next loop starts them again.
    """
    use_team = getattr(backend, "use_team", None)  # absent in an install without the C kernels
    if use_team and all(_team()):
        torch.get_num_threads()  # gives a new Python thread's team PyTorch's size
        use_team(*_team())
        try:
            yield
        finally:
            use_team(0, 0)
    else:
        if pause := getattr(_openmp(), "omp_pause_resource_all", None):
            pause(1)  # omp_pause_soft, which keeps every setting
        yield
