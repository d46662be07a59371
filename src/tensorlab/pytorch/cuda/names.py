"""Translates the device's name: "cuda" to "tensorlab" in arguments, and back in `x.device`.

A CPU build of PyTorch aborts in autograd on any tensor that claims to be on CUDA, and refuses
"cuda" as the name of a plug-in device. Yet programs choose their precision and their kernels by
`device.type`. So the script sees "cuda", and PyTorch's own code sees the real device.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorlab.aten import private
from tensorlab.core.errors import UnsupportedError
from tensorlab.pytorch.device import DEVICE
from tensorlab.pytorch.forecast import weights
from tensorlab.pytorch.generators import Generator

CUDA = torch.device("cuda", 0)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_Tensor = torch.Tensor
_ANSWERS = {_Tensor.device.__get__: CUDA, _Tensor.is_cuda.__get__: True}
_TEXTS = {_Tensor.__repr__, _Tensor.__format__, _Tensor.type}  # which name the device
_TYPED = {
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
    "ShortTensor": torch.int16,
    "CharTensor": torch.int8,
    "LongTensor": torch.int64,
    "IntTensor": torch.int32,
    "ByteTensor": torch.uint8,
    "BoolTensor": torch.bool,
}


class _TypedTensor(type):
    """Such as `torch.cuda.FloatTensor`, which older scripts call or pass to `x.type`."""

    dtype: Any

    def __call__(cls, *args: Any) -> Any:
        return getattr(torch, cls.__name__)(*args).to(DEVICE)

    def __instancecheck__(cls, t: Any) -> bool:
        return isinstance(t, _Tensor) and not t.is_cpu and t.dtype == cls.dtype


_BY_NAME = {
    f"torch.cuda.{name}": _TypedTensor(name, (), {"dtype": dtype}) for name, dtype in _TYPED.items()
}


def real_device(value: Any) -> Any:
    """Our device for a CUDA device or its number. Any other value is returned as it is."""
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        value = torch.device(value)
    is_cuda = isinstance(value, torch.device) and value.type == "cuda"
    if not is_cuda and type(value) is not int:
        return value
    if index := value.index if is_cuda else value:
        raise UnsupportedError(f'the script asks for "cuda:{index}", and has one card, "cuda:0"')
    return DEVICE


class _AsCuda(TorchFunctionMode):  # type: ignore[misc]
    lightens = False  # whether large weights on the host are left unwritten

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _ANSWERS:
            # PyTorch's own code is told the truth, since it also runs where the mode is off.
            caller: Any = sys._getframe(1)
            while caller.f_code.co_name == "__torch_function__":  # as in `with torch.device(...)`
                caller = caller.f_back
            is_torch = caller.f_code.co_filename.startswith(_TORCH)
            return function(*args) if is_torch or args[0].device != DEVICE else _ANSWERS[function]
        if function is _Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], _BY_NAME.get(args[1], args[1]), *args[2:])
        if function is _Tensor.cuda:
            function, args, kwargs = _Tensor.to, args[:1], _as_move(*args[1:], **kwargs)
        elif function is _Tensor.type and isinstance(args[-1], _TypedTensor):
            function, args = _Tensor.to, (args[0], DEVICE, args[-1].dtype)
        elif function is _Tensor.to and len(args) > 1:
            args = (args[0], real_device(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs = kwargs | {"device": real_device(kwargs["device"])}
        if kwargs.get("pin_memory"):  # the device has no such memory, and does not need it
            kwargs = kwargs | {"pin_memory": False}
        if self.lightens and (result := weights.unwritten(function, args, kwargs)) is not None:
            return result
        result = function(*args, **kwargs)
        return _as_on_a_card(result) if function in _TEXTS and type(result) is str else result


def _as_on_a_card(text: str) -> str:
    return text.replace(f"'{DEVICE}'", f"'{CUDA}'").replace(f"torch.{DEVICE.type}.", "torch.cuda.")


def _as_move(device: Any = None, non_blocking: bool = False, **options: Any) -> dict[str, Any]:
    return {"device": device or DEVICE, "non_blocking": non_blocking, **options}


def _in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _AsCuda():
            return function(*args, **kwargs)

    return run


def _renaming(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which takes the type of a device or a whole device."""

    def renamed(value: Any) -> Any:
        if isinstance(value, str) and value == "cuda":
            return DEVICE.type
        return real_device(value) if isinstance(value, (str, torch.device)) else value

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return function(*map(renamed, args), **{k: renamed(v) for k, v in kwargs.items()})

    return run


def translate(*, lighten: bool) -> None:
    """Start translating. With `lighten`, weights take no memory on the host."""
    _AsCuda.lightens = lighten
    _AsCuda().__enter__()
    # A mode belongs to one thread, and is off inside its own handler, which is where backward runs.
    private.wrap_backward(_in_mode)
    start = threading.Thread.start

    def start_in_mode(thread: Any) -> None:
        thread.run = _in_mode(thread.run)
        start(thread)

    threading.Thread.start = start_in_mode  # type: ignore[method-assign, assignment]

    for kind in (torch.autocast, private.DeviceContext):
        kind.__init__ = _renaming(kind.__init__)
    for name in ("get_autocast_dtype", "set_autocast_dtype", "set_autocast_enabled"):
        setattr(torch, name, _renaming(getattr(torch, name)))
    torch.nested.nested_tensor = _renaming(torch.nested.nested_tensor)
    is_enabled = _renaming(torch.is_autocast_enabled)
    torch.is_autocast_enabled = lambda device_type="cuda": is_enabled(device_type)
    torch.get_autocast_gpu_dtype = functools.partial(torch.get_autocast_dtype, "cuda")
    Generator.__new__ = staticmethod(_renaming(Generator.__new__))  # type: ignore[method-assign]
    Generator.device = CUDA
    torch.nn.DataParallel.forward = _on_one_card
    # Checkpoints name "cuda:0", as the script's would on a card.
    torch.serialization.register_package(4, _saved_place, _restored)
    torch.UntypedStorage.cuda = _moved_storage  # as a function for `map_location` calls it
    vars(torch.cuda).update({kind.__name__: kind for kind in _BY_NAME.values()})
    torch.set_default_tensor_type = _taking_cuda_types(torch.set_default_tensor_type)


def _taking_cuda_types(set_default: Callable[[Any], None]) -> Callable[[Any], None]:
    def run(t: Any) -> None:
        kind = _BY_NAME.get(t, t)
        is_cuda = isinstance(kind, _TypedTensor)
        set_default(getattr(torch, kind.__name__) if is_cuda else kind)
        torch.set_default_device(DEVICE if is_cuda else None)

    return run


def _moved_storage(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    real_device(device)  # refuses any but the first
    return storage if storage.device == DEVICE else _restored(storage, "cuda")


def _on_one_card(parallel: Any, *args: Any, **kwargs: Any) -> Any:
    for number in parallel.device_ids:
        real_device(number)  # refuses any but the first
    args, kwargs = private.tree_map_only(_Tensor, lambda t: t.to(DEVICE), (args, kwargs))
    return parallel.module(*args, **kwargs)


def _saved_place(storage: Any) -> str | None:
    return str(CUDA) if storage.device == DEVICE else None


def _restored(storage: Any, place: str) -> Any:
    if place.startswith("cuda"):
        return torch.serialization.default_restore_location(storage, DEVICE.type)
    return None
