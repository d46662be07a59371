"""Allocation, views and copies. They work for every dtype, also for one that the backend lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorlab.aten import private
from tensorlab.aten.bridge import DTYPES, aten
from tensorlab.backends.registry import get_backend
from tensorlab.core import dtypes
from tensorlab.core.dtypes import Array
from tensorlab.core.layout import dense, strided
from tensorlab.engine.formula import copy_into
from tensorlab.engine.tensor import view
from tensorlab.ops.arrays.writes import apart
from tensorlab.ops.transfer import upload
from tensorlab.pytorch.device import DEVICE, kernel, library
from tensorlab.pytorch.lines import charged
from tensorlab.pytorch.replays import Replayed
from tensorlab.pytorch.tensors import attach, over, unwrap
from tensorlab.runtime.interface import runtime_of


def _span(size: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from the first of a tensor to its last."""
    if min((*size, *stride), default=0) < 0:
        raise RuntimeError(f"sizes {list(size)} and strides {list(stride)} must not be negative")
    return strided(dtypes.uint8, tuple(size), tuple(stride)).extent()[1]


def _strides(size: Sequence[int], memory_format: Any) -> Sequence[int]:
    return torch.empty(size, device="meta", memory_format=memory_format).stride()  # type: ignore[no-any-return]


@kernel(aten.empty_strided.default)
def empty_strided(size: Sequence[int], stride: Sequence[int], dtype: Any = None, **_: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    buffer = runtime_of(get_backend()).allocate(_span(size, stride) * dtype.itemsize)
    is_usual = tuple(stride) == dense(dtypes.uint8, tuple(size)).strides
    return over(buffer, dtype, tuple(size), None if is_usual else tuple(stride))


@kernel(aten.empty.memory_format)
def empty_dense(size: Sequence[int], dtype: Any = None, memory_format: Any = None, **_: Any) -> Any:
    if memory_format not in (None, torch.contiguous_format) or min(size, default=0) < 0:
        return empty_strided(size, _strides(size, memory_format), dtype)
    dtype = dtype or torch.get_default_dtype()
    buffer = runtime_of(get_backend()).allocate(math.prod(size) * dtype.itemsize)
    return over(buffer, dtype, tuple(size))


# The CPU kernels of these touch only metadata, so they serve any device.
for _op in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage,
    aten.set_.source_Tensor,
    aten.is_set_to.default,
):
    library.impl(_op, private.cpu_kernel(_op), "PrivateUse1")

# Without this, Module.to makes new Parameters, which unties tied weights without a word.
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    library.impl(
        "_has_compatible_shallow_copy_type", lambda a, b: not (a.is_meta or b.is_meta), _key
    )


def _resize_storage(storage: Any, nbytes: int) -> Any:
    """Move the storage to a buffer of this size. The tensors that view it follow."""
    old = storage.buffer
    new = old.runtime.allocate(nbytes)
    if count := min(old.nbytes, nbytes):
        copy_into(*[view(buffer, dense(dtypes.uint8, (count,)), 0) for buffer in (new, old)])
    private.swap_memory(storage, private.storage_at(0, DEVICE, 0))
    attach(storage, new)
    return storage


@kernel(aten.set_.source_Storage_storage_offset)
def _set(t: Any, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()) -> Any:
    stride = stride or _strides(size, None)
    span = _span(size, stride)
    needed = (offset + span) * t.element_size() if span else 0
    if needed > storage.nbytes() and storage.device == DEVICE:
        _resize_storage(storage, needed)
    return private.set_storage(t, storage, offset, size, stride)


@kernel(aten.set_.default)
def _set_empty(t: Any) -> Any:
    return _set(t, empty_dense([0], t.dtype).untyped_storage(), 0, [0])


@kernel(aten.resize_.default)
def _resize(t: Any, size: Sequence[int], memory_format: Any = None) -> Any:
    if list(t.shape) == list(size) and memory_format is None:
        return t
    return _set(t, t.untyped_storage(), t.storage_offset(), size, _strides(size, memory_format))


@kernel(aten.record_stream.default)
def _record_stream(t: Any, stream: Any) -> None:
    """A backend has one queue, so memory is never in use on another."""


# Copies.


def _is_native(t: Any) -> bool:
    """Whether the backend's kernels can read the tensor as it stands."""
    has_dtype = DTYPES.get(t.dtype) in t.untyped_storage().buffer.backend.dtypes
    return t.dtype in DTYPES and has_dtype and not t.is_neg()


def _to_numpy(t: Any) -> Array:
    is_bfloat16 = t.dtype == torch.bfloat16
    array: Array = (t.view(torch.int16) if is_bfloat16 else t).numpy()
    return array.view(dtypes.bfloat16) if is_bfloat16 else array


def _read_span(t: Any) -> tuple[Array, Any]:
    """The bytes from the tensor's first element to its last, and the tensor as a view of them."""
    buffer, size = t.untyped_storage().buffer, t.element_size()
    data = torch.zeros(_span(t.shape, t.stride()), dtype=t.dtype, device="cpu")
    array: Array = data.view(torch.uint8).numpy()
    buffer.runtime.download(buffer, t.storage_offset() * size, array)
    return array, data.as_strided(t.shape, t.stride())


def _with_signs(values: Any, t: Any) -> Any:
    """Apply the negation and the conjugation that the view `t` has pending. Each undoes itself."""
    values = values.conj_physical() if t.is_conj() else values
    return values.neg() if t.is_neg() else values


def read(t: Any) -> Any:
    """The values of `t` in a CPU tensor. It is one transfer, and a wait."""
    if not _is_native(t):
        return _with_signs(_read_span(t)[1], t)
    array = unwrap(t).numpy()
    if t.dtype == torch.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def write(target: Any, source: Any) -> None:
    """Copy a CPU tensor to the device."""
    source = source.detach().resolve_conj().resolve_neg().to(target.dtype)
    buffer = target.untyped_storage().buffer
    buffer.version += 1
    if not _is_native(target):
        if target.is_contiguous():
            values = torch.empty(target.shape, dtype=target.dtype, device="cpu")
            array = values.view(-1).view(torch.uint8).numpy()
        else:
            array, values = _read_span(target)
        values.copy_(_with_signs(source, target))
        buffer.runtime.upload(buffer, target.storage_offset() * target.element_size(), array)
        return
    x, array = unwrap(target), _to_numpy(source.contiguous())
    if x._layout.contiguous and x.shape == array.shape:
        buffer.runtime.upload(buffer, x._offset, array)
    else:
        copy_into(x, upload(x.device, array))


def _copying(op: Any, function: Any) -> None:
    """Copies alone are given views with a pending negation, which a replay would not notice."""
    fast = Replayed(function)

    @kernel(op)
    def run(*args: Any, **options: Any) -> Any:
        is_negated = any(t.is_neg() for t in args[:2] if isinstance(t, torch.Tensor))
        return (function if is_negated else fast)(*args, **options)


def _copy(source: Any, target: Any, non_blocking: bool = False) -> Any:
    if source.shape != target.shape:
        source.expand(target.shape)  # raises if it does not broadcast
    if not target.numel():
        return target
    if target.is_cpu:
        return target.copy_(read(source))
    if not target.is_contiguous() and any(
        n > 1 and not step for n, step in zip(target.shape, target.stride(), strict=True)
    ):
        raise RuntimeError(OVERLAPS)
    if source.is_cpu:
        write(target, source)
    elif _is_native(source) and _is_native(target):
        x = unwrap(target)
        copy_into(x, apart(unwrap(source), x))
    else:
        target.untyped_storage().buffer.runtime.count_fallback()
        write(target, read(source))
    return target


_usual_to_copy = private.cpu_kernel(aten._to_copy.default)


def _to_copy(t: Any, **options: Any) -> Any:
    """A download that does not block would ask for pinned memory, which there is none of."""
    return _usual_to_copy(t, **options | {"non_blocking": False})


_copying(aten._copy_from.default, _copy)
_copying(aten._to_copy.default, _to_copy)
_copying(aten.clone.default, private.cpu_kernel(aten.clone.default))

OVERLAPS = (
    "unsupported operation: more than one element of the written-to tensor refers to a single "
    "memory location. Please clone() the tensor before performing the operation."
)

# PyTorch would resolve a pending sign by a copy, which would come back here for ever.
for _key in ("Conjugate", "Negative"):
    library.impl("_copy_from", torch.library.fallthrough_kernel, _key)


def _item(t: Any) -> Any:
    return unwrap(t).item() if _is_native(t) else read(t).item()


library.impl("_local_scalar_dense", charged("item", _item), "PrivateUse1")

# A device that is written in Python has no allocator, so PyTorch can neither make its storages nor
# pin memory for it.


def _storage_like(storage: Any) -> Any:
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return data.to(DEVICE, copy=True).untyped_storage()


_usual_storage = torch.UntypedStorage.__new__


def _new_storage(cls: Any, *args: Any, **options: Any) -> Any:
    if torch.device(options.get("device") or "cpu").type != DEVICE.type:
        return _usual_storage(cls, *args, **options)
    if args and isinstance(args[0], int):
        return empty_dense(args, torch.uint8).untyped_storage()
    return _storage_like(_usual_storage(cls, *args))


def _on_device(name: str, function: Any) -> None:
    """Have a method of storages call `function` for those of the device."""
    usual = getattr(torch.UntypedStorage, name)

    def method(storage: Any, *args: Any) -> Any:
        return (function if storage.device == DEVICE else usual)(storage, *args)

    setattr(torch.UntypedStorage, name, method)


def _write_storage(storage: Any, *args: Any) -> None:
    getattr(storage.cpu(), private.STORAGE_TO_FILE)(*args)


def _read_storage(storage: Any, *args: Any) -> Any:
    read_file = getattr(torch.UntypedStorage(storage.nbytes()), private.STORAGE_FROM_FILE)
    return storage.copy_(read_file(*args))


torch.UntypedStorage.__new__ = staticmethod(_new_storage)
_on_device(private.STORAGE_TO_FILE, _write_storage)
_on_device(private.STORAGE_FROM_FILE, _read_storage)
_on_device("clone", _storage_like)
_on_device("resize_", _resize_storage)
torch.serialization.register_package(
    5,  # before PyTorch's own, which would ask for an allocator
    lambda storage: None,
    lambda storage, place: _storage_like(storage) if place.startswith("tensorlab") else None,
)
torch.Tensor.pin_memory = lambda t, device=None: t
