"""The engine's way to a device: it allocates, transfers, launches and waits, and counts each."""

from __future__ import annotations

import gc
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorlab.core.dtypes import Array, DType
from tensorlab.core.errors import DeviceError, OutOfMemoryError, UnsupportedError
from tensorlab.core.locks import new_lock
from tensorlab.core.stats import COUNTERS, RuntimeStats, format_bytes
from tensorlab.runtime.batch import Batch
from tensorlab.runtime.contract.kernels import Kernel, Launch, Request
from tensorlab.runtime.memory import Buffer, Lease, Pool, size_class
from tensorlab.runtime.observers import (
    Event,
    attached,
    live_runtimes,
    notify,
    runtimes,
    tell_releases,
)

if TYPE_CHECKING:
    from tensorlab.runtime.backend import Backend
    from tensorlab.runtime.sharing import Sharing

FORKED = "this device was opened before fork and cannot be used in the child"
USE_SPAWN = "start processes with multiprocessing's 'spawn' method"


class _Issued(threading.local):
    work = False  # whether this thread has issued an op since it last waited


#: Each gives up memory that is kept only for speed. They are called when a device is full.
reclaimers: list[Callable[[], None]] = []


def runtime_of(backend: Backend) -> Runtime:
    """The runtime of `backend`. A buffer has it as `buffer.runtime`."""
    return backend._runtime


def common_backend(backends: Iterable[Backend]) -> Backend | None:
    """The one that runs an op with operands on `backends`, or None if they cannot share an op.

    The shared `cpu` and the shared stand-ins for missing devices mix. The work goes to the first
    stand-in, as it would go to the device.
    """
    distinct = list(dict.fromkeys(backends))
    if len(distinct) > 1 and not all(runtime_of(backend).mixes for backend in distinct):
        return None
    return min(distinct, key=lambda backend: backend.fallback_reason is None, default=None)


class Runtime:
    """One for each backend. The layers above use this, and never a backend's raw methods."""

    __slots__ = (
        "__weakref__", "backend", "counts", "failure", "issued", "lock", "mixes", "plans", "pool",
        "proven", "replays", "sharing", "sightings",
    )  # fmt: skip

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.pool = Pool()
        self.counts = dict.fromkeys(COUNTERS, 0)
        self.lock = new_lock()  # reentrant: a finalizer in a collection may run ops
        self.issued = _Issued()
        self.plans: dict[Any, Any] = {}  # the engine's cache of checks and kernels
        self.replays: dict[Any, Any] = {}  # its recordings of whole calls; see `engine.replays`
        self.sightings: dict[Any, int] = {}  # what replays would have saved the other calls
        self.proven = False  # whether the registry has run its first kernel
        self.mixes = False  # see `common_backend`
        self.failure: str | None = None
        self.sharing: Sharing | None = None  # of a device whose memory other libraries can use
        runtimes.add(weakref.ref(self, runtimes.discard))

    def stats(self) -> RuntimeStats:
        with self.lock:
            self.take_back()
            return RuntimeStats(**self.counts)

    def reset_stats(self) -> None:
        with self.lock:
            self.take_back()
            for name in COUNTERS:
                if not name.startswith("live_"):
                    self.counts[name] = 0
            self.counts["peak_bytes"] = self.counts["live_bytes"]

    def synchronize(self) -> None:
        self.check_usable()
        began = time.perf_counter()
        counted, self.issued.work = self.issued.work, False
        try:
            self.backend.wait()
        finally:
            if counted:
                self._count("wait", {"synchronizations": 1}, None, began)

    def empty_cache(self) -> None:
        self.check_usable()
        with self.lock:
            self.take_back()
            self.pool.empty(self.backend)

    def allocate(self, nbytes: int) -> Buffer:
        if self.failure is not None:
            self.check_usable()
        if attached.observers:
            tell_releases()
        counts, pool, capacity = self.counts, self.pool, size_class(nbytes)
        buffer = Buffer(self, None, nbytes, capacity)
        with self.lock:
            if pool.returned:
                pool.take_back(self.backend, counts)
            if pool.limit is not None and counts["live_bytes"] + nbytes > pool.limit:
                self._make_room(nbytes, pool.limit)
            lease = pool.take(capacity)
            fresh = lease is None
            if lease is None:
                try:
                    lease = pool.grow(self.backend, capacity, self._collect)
                except OutOfMemoryError:
                    lease = self._grow_when_full(nbytes, capacity)
                counts["driver_allocations"] += 1
            # No call from here to the end of the block, so Ctrl-C cannot split it.
            buffer.block, buffer.lease, buffer.__del__ = lease.block, lease, lease.end
            lease.nbytes = nbytes
            counts["buffer_allocations"] += 1
            counts["live_buffers"] += 1
            counts["live_bytes"] += nbytes
            rise = counts["live_bytes"] - counts["peak_bytes"]
            if rise > 0:
                counts["peak_bytes"] += rise
        if attached.observers:
            if attached.untold:  # by a collection, which made room
                tell_releases()
            changes = {"buffer_allocations": 1, "live_buffers": 1, "live_bytes": nbytes}
            changes |= {"driver_allocations": int(fresh), "peak_bytes": max(rise, 0)}
            notify(Event("allocate", self.backend, changes, buffer))
        return buffer

    def _grow_when_full(self, nbytes: int, capacity: int) -> Lease:
        self._reclaim()
        try:
            return self.pool.grow(self.backend, capacity, self._collect)
        except OutOfMemoryError:
            answers = [x.out_of_memory(self.backend, nbytes) for x in attached.observers]
            if not any(answers):
                raise
        return self.pool.grow(self.backend, capacity, self._collect)

    def _reclaim(self) -> None:
        for reclaim in reclaimers:
            reclaim()
        self.take_back()

    def _make_room(self, nbytes: int, limit: int) -> None:
        self._collect()
        if self.counts["live_bytes"] + nbytes > limit:
            self._reclaim()
        used = self.counts["live_bytes"]
        if used + nbytes > limit:
            raise OutOfMemoryError(
                f"{self.backend.name}: {format_bytes(nbytes)} more, with {format_bytes(used)} in "
                f"use, is over the memory_limit of {format_bytes(limit)}; use smaller tensors or "
                "raise it"
            )

    def _collect(self) -> None:
        gc.collect()  # tensors in reference cycles may be all that is in the way
        self.take_back()

    def take_back(self) -> None:
        """Finish the releases that buffers have queued."""
        if self.pool.returned:
            with self.lock:
                self.pool.take_back(self.backend, self.counts)

    def upload(self, buffer: Buffer, offset: int, array: Array) -> None:
        """Copy a C-contiguous `array` to element `offset` of `buffer`."""
        self.check_usable()
        began = time.perf_counter()
        if array.size:
            self.backend.write_block(buffer.block, offset * array.itemsize, _as_bytes(array))
        changes = {"host_to_device_transfers": 1, "host_to_device_bytes": array.nbytes}
        self._count("upload", changes, array, began)

    def download(self, buffer: Buffer, offset: int, out: Array, *, guess: str = "") -> None:
        """Wait, then fill a C-contiguous `out` from element `offset` of `buffer`.

        With `guess`, a dry run that does not know the values leaves `out` as it is, and reports
        that message.
        """
        self.check_usable()
        began = time.perf_counter()
        changes = {"synchronizations": int(self.issued.work)}
        self.issued.work = False
        try:
            self.backend.wait()
            if out.size:
                self.backend.read_block(buffer.block, offset * out.itemsize, _as_bytes(out))
            changes |= {"device_to_host_transfers": 1, "device_to_host_bytes": out.nbytes}
        finally:  # a wait that reports a bad index has happened too
            self._count("download", changes, out, began)

    def stage(self, places: Sequence[Any], arrays: Sequence[Array], *, to_host: bool) -> None:
        """Copy the operands of a collective that the host runs, as one transfer.

        Each place starts with a buffer and the offset of an element.
        """
        if to_host:
            self.backend.wait()
        copy = self.backend.read_block if to_host else self.backend.write_block
        for (buffer, offset, *_), array in zip(places, arrays, strict=True):
            copy(buffer.block, offset * array.itemsize, _as_bytes(array))
        way = "device_to_host" if to_host else "host_to_device"
        changes = {f"{way}_transfers": 1, f"{way}_bytes": sum(x.nbytes for x in arrays)}
        if to_host:
            changes |= {"synchronizations": 1, "host_fallbacks": 1}
        self._count("fallback", changes)

    def plan(self, request: Request) -> Kernel | None:
        """The backend's kernel. Asked from here, no wrapper of `plan` passes for the program."""
        return self.backend.plan(request)

    def submit(self, launch: Launch) -> None:
        if self.failure is not None:
            self.check_usable()
        kernel = launch.kernel
        observers = attached.observers
        for observer in observers:
            observer.before_launch(self.backend, launch)
        try:
            kernel.run(launch)
        finally:  # a kernel that reports a bad index has run too
            # Threads take turns only at a call or a loop's end, so these need no lock.
            self.counts["kernel_launches"] += kernel.launches
            if kernel.vendor_gemms:
                self.counts["vendor_gemm_launches"] += kernel.vendor_gemms
            if kernel.collective_bytes:
                self.counts["collectives"] += 1
                self.counts["collective_bytes"] += kernel.collective_bytes
            if observers:
                changes = {
                    "kernel_launches": kernel.launches,
                    "vendor_gemm_launches": kernel.vendor_gemms,
                }
                if kernel.collective_bytes:
                    changes |= {"collectives": 1, "collective_bytes": kernel.collective_bytes}
                notify(Event("launch", self.backend, changes, launch))

    def replay(self, batch: Batch, origins: Sequence[Any] | None = None) -> None:
        """Run `batch`. `origins` says who first asked for each of its launches."""
        self.check_usable()
        self.issued.work = True
        if attached.observers:  # they are told of each launch
            for observer in attached.observers:
                observer.before_batch(self.backend, batch)
            outer = attached.replayed
            try:
                for position, launch in enumerate(batch.launches):
                    attached.replayed = None if origins is None else origins[position]
                    self.submit(launch)
            finally:
                attached.replayed = outer
            return
        try:
            batch.run()
        finally:
            self._count("launch", batch.counts)

    def count_fallback(self) -> None:
        self._count("fallback", {"host_fallbacks": 1})

    def _count(
        self, kind: Any, changes: dict[str, int], subject: Any = None, began: float | None = None
    ) -> None:
        with self.lock:
            for name, amount in changes.items():
                self.counts[name] += amount
        if attached.observers:
            notify(Event(kind, self.backend, changes, subject, began))

    def check_dtype(self, op: str, dtype: DType) -> None:
        if dtype not in self.backend.dtypes:
            raise UnsupportedError(
                f"{op}: {self.backend.name} ({self.backend.device_name}) has no {dtype.name}; "
                "use a 32-bit dtype"
            )

    def fail(self, reason: str) -> None:
        """Make every later use raise DeviceError, as after the loss of the device."""
        self.failure = reason

    def check_usable(self) -> None:
        if self.failure is not None:
            raise DeviceError(f"{self.backend.name}: {self.failure}")


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _after_fork() -> None:
    for runtime in live_runtimes():
        runtime.lock = new_lock()  # another thread may have held it, and is gone
        if not runtime.backend.survives_fork:
            runtime.fail(f"{FORKED}; {USE_SPAWN}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
