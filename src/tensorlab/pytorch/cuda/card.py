"""`torch.cuda`, for the card of a dry run or for a real backend."""

from __future__ import annotations

import contextlib
import logging
import time
import types
import uuid
import warnings
from collections import Counter
from typing import Any, Self, cast

import torch

from tensorlab.backends.dry_run.backend import DryRunBackend
from tensorlab.backends.registry import get_backend
from tensorlab.core.frames import user_stack_level
from tensorlab.pytorch.cuda.names import CUDA, real_device
from tensorlab.pytorch.device import module
from tensorlab.pytorch.forecast.allocator import CachingPool
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.observers import attached

# A real backend is no NVIDIA card. With this capability, libraries ask for no special kernels.
_PLAIN_CAPABILITY, _PLAIN_GBPS = 7.0, 100.0
_SHARED = (
    *("is_available", "is_initialized", "device_count", "current_device", "synchronize"),
    *("empty_cache", "manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state"),
    *("seed", "seed_all", "initial_seed"),
)
# These tune or mark what only a real card has.
_IDLE = (
    "init",
    "set_stream",
    "ipc_collect",
    "reset_accumulated_memory_stats",
    "set_sync_debug_mode",
)


class Stream:
    """A backend has one queue, so every stream is that one."""

    device, cuda_stream = CUDA, 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return other is self or type(other) is type(self) is Stream

    def __hash__(self) -> int:
        return 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        """There is one priority."""
        return 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        pass

    def synchronize(self) -> None:
        """Wait for the device."""
        module.synchronize()

    def query(self) -> bool:
        """Always true, so that a loop that polls ends."""
        return True

    def wait_stream(self, other: Any = None) -> None:
        """Nothing to do: the work is in order already."""

    wait = wait_event = wait_stream

    def record_event(self, event: Event | None = None) -> Event:
        """Record `event`, or a new one."""
        event = event or Event()
        event.record()
        return event


class Event(Stream):
    """Takes its times from the forecast, or from the host once a real backend has finished."""

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._time, self._waits = 0.0, enable_timing and get_backend().holds_data

    def record(self, stream: Any = None) -> None:
        """Note the time."""
        if self._waits:
            module.synchronize()
        clocks = (observer.clock(get_backend()) for observer in attached.observers)
        self._time = next((x for x in clocks if x is not None), time.perf_counter())

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        return (end_event._time - self._time) * 1e3


class AnyEvent(Event):
    """`torch.Event`, which takes a device first."""

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **options: Any) -> None:
        super().__init__(enable_timing)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def report(backend: Backend, pool: CachingPool | None) -> None:
    """Make `torch.cuda` describe `backend`. `pool` is the allocator of a dry run."""
    card = _properties(backend, is_dry=pool is not None)
    rng = {
        "get_rng_state_all": lambda: [module.get_rng_state()],
        "set_rng_state_all": lambda states: module.set_rng_state(states[0]),
    }
    shared = {name: getattr(module, name) for name in _SHARED} | rng
    memory = _memory_functions(backend, pool)
    vars(torch.cuda).update(
        shared | memory | dict.fromkeys(_IDLE, _nothing),
        set_device=lambda device: real_device(device) and None,
        is_bf16_supported=lambda including_emulation=True: including_emulation or card.major >= 8,
        is_current_stream_capturing=lambda: False,
        get_device_name=lambda device=None: card.name,
        get_device_properties=lambda device=None: card,
        get_device_capability=lambda device=None: (card.major, card.minor),
        Event=Event,
        Stream=Stream,
        **dict.fromkeys(("stream", "current_stream", "default_stream"), Stream),
    )
    vars(torch).update(Event=AnyEvent, Stream=Stream)
    vars(torch.accelerator).update(current_stream=Stream, set_stream=_nothing)
    for part, functions in ((torch.cuda.random, shared), (torch.cuda.memory, memory)):
        vars(part).update({name: x for name, x in functions.items() if hasattr(part, name)})
    torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = lambda *_: False
    torch.cuda.profiler.start = torch.cuda.profiler.stop = _nothing
    vars(torch.cuda.nvtx).update(
        dict.fromkeys(("range_push", "range_pop", "mark"), lambda *_: 0),
        range=lambda *args, **kwargs: contextlib.nullcontext(),
    )
    if pool is not None:  # libraries allow TF32 only from CUDA 11 on
        torch.version.cuda = torch.version.cuda or "12.8"
        logging.getLogger("torch.utils.flop_counter").disabled = True  # it would miss Triton
    torch.Tensor.record_stream = lambda tensor, stream: None


def _properties(backend: Backend, *, is_dry: bool) -> types.SimpleNamespace:
    name, capability, processors, cache_mib = backend.device_name, _PLAIN_CAPABILITY, 1, 0.0
    gbps = _PLAIN_GBPS
    if is_dry:
        card = cast(DryRunBackend, backend).card
        name, capability, processors = card.name, card.capability, card.processors
        cache_mib, gbps = card.cache_mib or 0, card.bandwidth_gbps
    major, minor = divmod(round(10 * capability), 10)
    return types.SimpleNamespace(
        name=name,
        total_memory=backend.total_memory or 0,
        major=major,
        minor=minor,
        multi_processor_count=processors,
        L2_cache_size=int(cache_mib * 2**20),
        warp_size=32,
        uuid=uuid.UUID(int=0),
        is_integrated=0,
        # Libraries multiply these, in kHz and bits, to learn the bandwidth. Only that is right.
        memory_clock_rate=int(gbps * 1e6 / 1024),
        memory_bus_width=4096,
    )


def _memory_functions(backend: Backend, pool: CachingPool | None) -> dict[str, Any]:
    highest = floor = 0  # on a real backend: the peak before the last reset, and the bytes then

    def stats(device: Any = None) -> Counter[str]:
        counts = backend.stats()
        live = reserved = counts.live_bytes
        peak = counts.peak_bytes if counts.peak_bytes > highest else max(floor, live)
        most_reserved = peak
        if pool is not None:
            reserved, most_reserved, peak = pool.reserved, pool.most_reserved, pool.most_allocated
        found: Counter[str] = Counter()
        for kind in ("allocated", "active"):
            found.update({f"{kind}_bytes.all.current": live, f"{kind}_bytes.all.peak": peak})
        found["reserved_bytes.all.current"] = reserved
        found["reserved_bytes.all.peak"] = most_reserved
        return found

    def reset(device: Any = None) -> None:
        nonlocal highest, floor
        counts = backend.stats()  # the backend's own peak is for the report, and stays
        highest, floor = counts.peak_bytes, counts.live_bytes
        if pool is not None:
            pool.reset_peaks()

    def mem_get_info(device: Any = None) -> tuple[int, int]:
        total = backend.total_memory or 0
        usable = total if pool is None else cast(DryRunBackend, backend).usable_memory
        return max(usable - stats()["reserved_bytes.all.current"], 0), total

    def set_fraction(fraction: float, device: Any = None) -> None:
        message = "set_per_process_memory_fraction: it is left out, so all the memory can be used"
        warnings.warn(message, RuntimeWarning, stacklevel=user_stack_level())

    return {
        "set_per_process_memory_fraction": set_fraction,
        "memory_stats": stats,
        "memory_allocated": lambda device=None: stats()["allocated_bytes.all.current"],
        "max_memory_allocated": lambda device=None: stats()["allocated_bytes.all.peak"],
        "memory_reserved": lambda device=None: stats()["reserved_bytes.all.current"],
        "max_memory_reserved": lambda device=None: stats()["reserved_bytes.all.peak"],
        "memory_summary": lambda *_, **__: "\n".join(f"{k}: {v:,}" for k, v in stats().items()),
        "mem_get_info": mem_get_info,
        "reset_peak_memory_stats": reset,
        "reset_max_memory_allocated": reset,
        "empty_cache": module.empty_cache,
    }
