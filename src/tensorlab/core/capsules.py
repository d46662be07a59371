"""NumPy arrays to and from DLPack capsules, bfloat16 included."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tensorlab.core import dtypes
from tensorlab.core.dtypes import Array

HOST = (1, 0)  # kDLCPU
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


def to_capsule(array: Array, max_version: Any) -> Any:
    """A capsule that shares `array`'s memory."""
    if array.dtype != dtypes.bfloat16:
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
        if self.source.__dlpack_device__()[0] != HOST[0]:
            options |= {"dl_device": HOST, "copy": True}
        capsule = self.source.__dlpack__(**options)
        header = _header(capsule)
        if header.code == _BFLOAT:
            self.was_bfloat16, header.code = True, _UINT
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST


def borrowed(source: Any) -> Array:
    """Another library's array on the host. It may share memory with `source`."""
    if isinstance(source, np.ndarray):
        return source
    bridge = _OnHost(source)
    array = np.from_dlpack(bridge)
    return array.view(dtypes.bfloat16) if bridge.was_bfloat16 else array
