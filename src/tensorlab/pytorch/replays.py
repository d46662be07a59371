"""An op that is called again in the same way repeats its launches, with no checks or planning.

The second call with the same shapes, strides, offsets and numbers is recorded, and later ones are
replayed on their own operands. Profiles and budgets always get the whole path, which they label.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from tensorlab.aten.table import Function
from tensorlab.engine.recordings import Place, Recorder, Recording, play
from tensorlab.engine.replays import PATIENCE, has_come_back, keep
from tensorlab.engine.state import state
from tensorlab.pytorch.tensors import over, unwrap
from tensorlab.runtime.memory import Buffer
from tensorlab.runtime.observers import attached, observing

_SAVING = PATIENCE  # so the second call is recorded
_TorchTensor, _default_dtype = torch.Tensor, torch.get_default_dtype


def _form(t: Any) -> tuple[Any, ...]:
    """What `over` needs besides the buffer."""
    is_dense = t.stride() == torch.empty(t.shape, device="meta").stride()
    return t.dtype, tuple(t.shape), None if is_dense else t.stride()


def _record(function: Function, args: Any, kwargs: Any, operands: list[Buffer]) -> tuple[Any, Any]:
    """The call's result, and None or its recording with how to make that result.

    That is an argument's position, the `_form` of the one result, or a list of those and None.
    """
    recorder = Recorder(operands, [0] * len(operands))
    with observing(recorder):
        result = function(*args, **kwargs)
    if not recorder.can_repeat:
        return result, None

    def place_of(t: Any) -> Place:
        return recorder.place_of(t.untyped_storage().buffer, unwrap(t)._layout, 0)

    how: Any = next((position for position, x in enumerate(args) if x is result), None)
    recording: Recording | None
    if how is not None:
        recording = recorder.recording([None], None)
    elif type(result) is tuple:
        how = [t if t is None else _form(t) for t in result]
        recording = recorder.recording([t if t is None else place_of(t) for t in result], tuple)
    else:
        how, recording = _form(result), recorder.recording([place_of(result)], None)
    return result, recording and (recording, how)


def _describe(values: Iterable[Any], key: list[Any], buffers: list[Any]) -> bool:
    """Add all that decides an op's launches to `key`. False if a tensor is on the host."""
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif isinstance(value, _TorchTensor):
            try:
                buffer = value.untyped_storage().buffer
            except (AttributeError, NotImplementedError):  # a sparse one has no storage
                return False
            # Memory that an earlier operand has is described by its place, and new by its runtime.
            owner = buffers.index(buffer) if buffer in buffers else buffer.runtime
            buffers.append(buffer)
            key += value.dtype, owner, value.storage_offset(), value.shape, value.stride()
        elif kind is list:
            key += kind, len(value)
            if not _describe(value, key, buffers):
                return False
        else:
            key += kind, value or repr(value)  # -0.0 equals 0.0
    return True


class Replayed:
    """`function` is a kernel that draws no random numbers, and gives new tensors or an argument."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(args, kwargs)

    def apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call, for a caller that has its arguments packed already."""
        key: list[Any] = [self, _default_dtype(), *kwargs]
        buffers: list[Any] = []
        if (
            attached.observers
            or state.interceptor is not None
            or state.autocast is not None
            or not _describe((*args, *kwargs.values()) if kwargs else args, key, buffers)
            or not buffers
        ):
            return self._function(*args, **kwargs)
        runtime, call = buffers[0].runtime, tuple(key)
        replay = runtime.replays.get(call)
        if replay is None:
            if call in runtime.replays or not has_come_back(runtime, call, _SAVING):
                return self._function(*args, **kwargs)
            result, replay = _record(self._function, args, kwargs, buffers)
            keep(runtime, call, replay)
            return result
        recording, how = replay
        made = play(recording, tuple(buffers))
        if type(how) is tuple:
            dtype, shape, strides = how
            return over(made._buffer, dtype, shape, strides)
        if type(how) is int:
            return args[how]
        return tuple([form and over(x._buffer, *form) for x, form in zip(made, how, strict=True)])
