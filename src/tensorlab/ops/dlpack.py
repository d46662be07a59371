"""DLPack exchange with NumPy, PyTorch and CuPy. Data is copied, as one counted transfer."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tensorlab.backends.registry import Device, get_backend
from tensorlab.core import dtypes
from tensorlab.core.errors import DTypeError
from tensorlab.engine.table import listed
from tensorlab.engine.tensor import Tensor
from tensorlab.ops.transfer import download, host_array, tensor, upload

_HOST = (1, 0)  # kDLCPU
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode


class _DLTensor(ctypes.Structure):
    """The start of dlpack.h's DLTensor, up to its type code."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of DLManagedTensorVersioned. The unversioned struct starts with its DLTensor."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def _header(capsule: Any) -> _DLTensor:
    """NumPy has no bfloat16, so such data crosses it as uint16, with the type code changed here."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )(capsule)
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, name)
    return _DLTensor.from_address(
        address + (_Versioned.tensor.offset if b"versioned" in name else 0)
    )


@listed
def to_dlpack(x: Tensor, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    if copy is False or (dl_device is not None and tuple(dl_device) != _HOST):
        raise BufferError("a tensor is exported only as a copy on the host")
    array = download(x)
    if x.dtype != dtypes.bfloat16:
        return array.__dlpack__(max_version=max_version)
    capsule = array.view(np.uint16).__dlpack__(max_version=max_version)
    _header(capsule).code = _BFLOAT
    return capsule


class _OnHost:
    """Hands NumPy another library's array, on the host and with bfloat16 shown as uint16."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        if self.source.__dlpack_device__()[0] != _HOST[0]:
            options |= {"dl_device": _HOST, "copy": True}
        capsule = self.source.__dlpack__(**options)
        header = _header(capsule)
        if header.code == _BFLOAT:
            self.was_bfloat16, header.code = True, _UINT
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST


def from_dlpack(source: Any, *, device: Device | None = None) -> Tensor:
    """Copy any array that speaks DLPack, keeping its dtype."""
    if isinstance(source, Tensor):
        return tensor(source, device=device)
    if not hasattr(source, "__dlpack__"):
        raise DTypeError(f"from_dlpack: {type(source).__name__} has no __dlpack__; use tl.tensor")
    if isinstance(source, np.ndarray):
        array = source
    else:
        bridge = _OnHost(source)
        array = np.from_dlpack(bridge)
        array = array.view(dtypes.bfloat16) if bridge.was_bfloat16 else array
    dtype = dtypes.as_dtype("from_dlpack", array.dtype.newbyteorder("="))
    return upload(get_backend(device), host_array("from_dlpack", array, dtype))
