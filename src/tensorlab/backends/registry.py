"""Backend names, shared instances, the default, and the fallback to the CPU."""

from __future__ import annotations

import enum
import os
import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorlab.backends.factories import GPUS, add, discover, factories
from tensorlab.core import checks, expr
from tensorlab.core.dtypes import float32
from tensorlab.core.errors import (
    BackendFallbackWarning,
    BackendUnavailableError,
    DeviceError,
    DTypeError,
    InvalidValueError,
)
from tensorlab.core.frames import user_stack_level
from tensorlab.core.layout import dense
from tensorlab.core.locks import new_lock
from tensorlab.core.program import Program
from tensorlab.core.scopes import Scope
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.contract.kernels import Launch, Request
from tensorlab.runtime.interface import FORKED, USE_SPAWN, runtime_of
from tensorlab.runtime.observers import attached


class BackendType(enum.StrEnum):
    """The built-in devices. A member is accepted wherever a device's name is.

    >>> tl.ones(2, device=tl.BackendType.CPU).device.name
    'cpu'
    """

    CPU = "cpu"
    METAL = "metal"
    CUDA = "cuda"
    ROCM = "rocm"
    OPENCL = "opencl"
    WEBGPU = "webgpu"


@dataclass(frozen=True)
class BackendInfo:
    """What `list_backends` found out about one backend.

    If it is `available`, `device_name` describes the hardware. If not, `reason` says why, and `fix`
    says what to do about it, where something can be done.
    """

    name: str
    available: bool
    device_name: str | None
    reason: str | None
    fix: str | None


Device: TypeAlias = Backend | str
_Choice: TypeAlias = tuple[str, int]

# What other libraries call our backends.
_OTHER_NAMES = {
    **dict.fromkeys(("mps", "apple"), "metal"),
    **dict.fromkeys(("gpu", "default"), "auto"),
    **dict.fromkeys(("nv", "nvidia", "cupy"), "cuda"),
    **dict.fromkeys(("hip", "amd"), "rocm"),
    **dict.fromkeys(("cl", "xpu", "intel"), "opencl"),
    **dict.fromkeys(("vulkan", "wgpu", "directml"), "webgpu"),
}
_DRY_RUN = "dry-run"

_shared: dict[tuple[_Choice, ...], Backend] = {}
_lock = new_lock()
_default: Backend | None = None
_stand_in: _Choice | None = None  # the dry run that the names of cards mean
# Names whose driver has started and would hang in a forked child, and whether each is an emulator.
_started: dict[str, bool] = {}
_inherited: dict[str, bool] = {}  # those of them that a parent process started


class _Override(threading.local):
    backend: Backend | None = None


_override = _Override()


class _Using(Scope[Backend], on=_override):
    __slots__ = ()


def create_backend(
    name: str = "auto", *, strict: bool = False, memory_limit: int | None = None
) -> Backend:
    """Open a new instance of a device, with its own memory pool and counters.

    `name` is as for `get_backend`. If the device is unavailable, the result is a `cpu` backend and
    there is a `BackendFallbackWarning`. With `strict`, or with `TENSORLAB_STRICT=1` in the
    environment, that raises `BackendUnavailableError` instead. An allocation that would take the
    live tensors past `memory_limit` bytes raises `OutOfMemoryError`.

    >>> device = tl.create_backend("cpu", memory_limit=2**20)
    >>> x = tl.zeros(256, device=device)
    >>> device.stats().live_bytes
    1024
    """
    if memory_limit is not None:
        memory_limit = int(checks.number("create_backend", "memory_limit", memory_limit, minimum=0))
    choices = _parse(name)
    backend = _first_available(choices, _open, strict)
    backend.requested = _spelling(choices)
    runtime_of(backend).pool.limit = memory_limit
    return backend


def get_backend(name: Device | None = None) -> Backend:
    """The instance of a device that the whole process shares, or with no name the current default.

    A name is `"cpu"`, `"numpy"`, `"cuda"`, `"rocm"`, `"metal"`, `"opencl"`, `"webgpu"` or a
    plug-in's, with an optional index as in `"cuda:1"`. `"cuda, opencl"` takes the first that works,
    `"auto"` takes a real GPU or else `cpu`, and `"dry-run:h200"` plans for a card without
    computing. An unavailable device falls back as in `create_backend`, and an unknown name raises
    `InvalidValueError`. A `Backend` is returned as it is.

    >>> tl.get_backend("numpy") is tl.get_backend("numpy")
    True
    """
    if name is None:
        return _override.backend or _default or _initial_default()
    return name if isinstance(name, Backend) else shared_backend(name, strict=False)


def is_dry_run(name: str | None = None) -> bool:
    """Whether the backend of this name, or the default, holds no data. This opens no device."""
    backend = _override.backend or _default
    if name is None and backend is not None:
        return not backend.holds_data
    return (name or os.environ.get("TENSORLAB_BACKEND", "")).strip().lower().startswith(_DRY_RUN)


def shared_backend(name: str, *, strict: bool) -> Backend:
    """`get_backend` for a name. If `strict`, an unavailable device raises."""
    choices = _parse(name)
    with _lock:
        backend = _shared.get(choices)
        if backend is None or (backend.fallback_reason and (strict or _strict_by_environment())):
            backend = _shared[choices] = _first_available(choices, _open_shared, strict)
            if backend.fallback_reason or backend is _shared.get((("cpu", 0),)):
                runtime_of(backend).mixes = True
        return backend


def register_backend(name: str, factory: Callable[..., Backend]) -> None:
    """Make `name` a device. `factory(index)`, or `factory()`, returns a new `Backend` for it.

    The factory is called when the name is first opened. Registering a name again replaces it, and
    tensors that exist keep the instance that they have. The name of a built-in backend raises
    `InvalidValueError`. An installed package declares a `tensorlab.backends` entry point instead.
    """
    with _lock:
        _forget(add(name, factory))


def _forget(name: str) -> None:
    _started.pop(name, None)
    for choices in list(_shared):
        if any(choice[0] == name for choice in choices):
            del _shared[choices]


def set_default_backend(backend: Device) -> None:
    """Make `backend`, an instance or a name, the device of new tensors in every thread.

    Until this is called, the default is `$TENSORLAB_BACKEND`, or else `"auto"`. Tensors that exist
    stay where they are, and a `use_backend` block takes precedence in its own thread.
    """
    global _default
    _default = get_backend(backend)


def stand_in_for_cards() -> None:
    """From now on `"cuda"`, `"rocm"` and `"auto"` mean the default backend, a dry run."""
    global _stand_in
    (_stand_in,) = _parse(get_backend().name)


def use_backend(backend: Device) -> Scope[Backend]:
    """Make `backend`, an instance or a name, this thread's default inside a `with` block.

    >>> with tl.use_backend("numpy") as device:
    ...     x = tl.ones(3)
    >>> x.device is device
    True
    """
    chosen = get_backend(backend)
    return _Using(chosen, {"backend": chosen})


def list_backends() -> list[BackendInfo]:
    """Try every built-in backend and plug-in with a real kernel, and report on each.

    This opens each device, so it can take seconds. A backend that fails is reported as unavailable,
    and nothing is raised. `tensorlab devices` shows the same list.
    """
    infos = []
    discover()
    for name in list(factories):
        try:
            infos.append(BackendInfo(name, True, _open((name, 0)).device_name, None, None))
        except BackendUnavailableError as error:
            infos.append(BackendInfo(name, False, None, error.reason, error.fix))
    return infos


def _initial_default() -> Backend:
    global _default
    with _lock:
        if _default is None:
            try:
                _default = get_backend(os.environ.get("TENSORLAB_BACKEND", "").strip() or "auto")
            except InvalidValueError as error:
                raise InvalidValueError(f"$TENSORLAB_BACKEND: {error}") from None
        return _default


def _parse(name: str) -> tuple[_Choice, ...]:
    if not isinstance(name, str):
        raise DTypeError(
            f"a device is a Backend or a name such as 'cpu', not {type(name).__name__}"
        )
    kind, _, card = (piece.strip() for piece in name.partition(":"))
    if kind.lower() == _DRY_RUN and _DRY_RUN not in factories:  # a card's file keeps its case
        return ((f"{_DRY_RUN}:{card if '.' in card else card.lower()}", 0),)
    choices: list[_Choice] = []
    for part in name.lower().split(","):
        base, colon, index = (piece.strip() for piece in part.partition(":"))
        if base != "auto" and base not in factories:
            if base == _DRY_RUN:
                raise InvalidValueError(
                    f"backend: a dry run computes nothing, so it is no fallback in {name!r}"
                )
            discover()
            known = ["auto", *factories, _DRY_RUN]
            checks.choice("backend", "name", base, known, _OTHER_NAMES.get(base))
        if colon and (base == "auto" or not re.fullmatch("[0-9]+", index)):
            raise InvalidValueError(f"backend: bad device index in {name!r}; write it as 'cuda:1'")
        if _stand_in is not None and base in ("cuda", "rocm", "auto"):
            if not choices:
                return (_stand_in,)
            choices.append(_stand_in)
        else:
            choices.append((base, int(index or 0)))
    return tuple(choices)


def _spelling(choices: tuple[_Choice, ...]) -> str:
    return ", ".join(f"{name}:{index}" if index else name for name, index in choices)


def _strict_by_environment() -> bool:
    return os.environ.get("TENSORLAB_STRICT", "").strip().lower() in ("1", "true", "yes", "on")


def _first_available(
    choices: tuple[_Choice, ...], opener: Callable[..., Backend], strict: bool
) -> Backend:
    errors = []
    for choice in choices:
        try:
            return _automatic(opener) if choice[0] == "auto" else opener(choice)
        except BackendUnavailableError as error:
            if choice[0] in _inherited or choice[0] == "auto":  # the device is there
                raise
            errors.append(error)
    reason = "; ".join(
        f"{_spelling((choice,))}: {error.reason}" if len(choices) > 1 else error.reason
        for choice, error in zip(choices, errors, strict=True)
    )
    fix = "; or ".join(error.fix for error in errors if error.fix)
    problem = f"{_spelling(choices)} is unavailable ({reason})"
    if strict or _strict_by_environment():
        raise BackendUnavailableError(problem, fix or None)
    backend = _open(("cpu", 0))
    backend.requested, backend.fallback_reason = _spelling(choices), reason
    message = f"{problem}, so using cpu" + (f". Fix: {fix}" if fix else "")
    warnings.warn(message, BackendFallbackWarning, stacklevel=user_stack_level())
    return backend


def _automatic(opener: Callable[..., Backend]) -> Backend:
    for name in GPUS:
        try:
            return opener((name, 0), real_only=True)
        except BackendUnavailableError:
            if _inherited.get(name) is False:  # a real GPU, which the parent process would use
                raise
    return opener(("cpu", 0))


def _open_shared(choice: _Choice, real_only: bool = False) -> Backend:
    backend = _shared.get((choice,))
    if backend is None or backend.fallback_reason:
        backend = _shared[choice,] = _open(choice, real_only)
    elif real_only and backend.is_emulator:
        raise BackendUnavailableError(f"{backend.device_name} is a software emulator")
    return backend


def _open(choice: _Choice, real_only: bool = False) -> Backend:
    """Open a device and prove it with a kernel. Any failure means that it is unavailable."""
    name, index = choice
    if name.startswith(f"{_DRY_RUN}:"):  # it has nothing to prove, and nothing stands in for it
        from tensorlab.backends.dry_run.backend import open_card

        return open_card(name.partition(":")[2])
    if name in _inherited:
        raise BackendUnavailableError(f"{name}: {FORKED}", USE_SPAWN)
    try:
        backend = factories[name](index)
        if not backend.survives_fork:
            _started[name] = backend.is_emulator
        if real_only and backend.is_emulator:
            raise BackendUnavailableError(f"{backend.device_name} is a software emulator")
        if not runtime_of(backend).proven:
            _prove(backend)
            backend.requested = _spelling((choice,))
    except BackendUnavailableError:
        raise
    except InvalidValueError as error:  # a setting, such as $TENSORLAB_NUM_THREADS
        raise BackendUnavailableError(str(error), "correct that setting, or unset it") from error
    except Exception as error:
        raise BackendUnavailableError(
            f"{type(error).__name__}: {error}", f"reinstall the driver and package behind {name}"
        ) from error
    return backend


def _prove(backend: Backend) -> None:
    """Double a number on the device, and leave no trace in the counters or with observers."""
    layout, x = dense(float32, (1,)), expr.load(0, float32)
    double = Program("double", [x + x], [float32])
    kernel = backend.plan(Request("elementwise", (layout,), (layout,), double))
    if kernel is None:
        raise DeviceError("the backend has no elementwise kernel")
    value = np.array([21], float32)
    watching = attached.observers, attached.untold
    try:
        attached.observers, attached.untold = (), None
        buffers = [runtime_of(backend).allocate(n) for n in (4, 4, kernel.scratch) if n]
        runtime_of(backend).upload(buffers[0], 0, value)
        runtime_of(backend).submit(Launch(kernel, buffers, [0] * len(buffers)))
        runtime_of(backend).download(buffers[1], 0, value)
        del buffers
    finally:
        attached.observers, attached.untold = watching
    if value[0] != 42:
        raise DeviceError(f"the first kernel gave {value[0]} for 21 + 21")
    backend.empty_cache()
    backend.reset_stats()
    runtime_of(backend).proven = True


def _after_fork() -> None:
    global _lock
    _lock = new_lock()
    _inherited.update(_started)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
