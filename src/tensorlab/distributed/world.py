"""The MPI calls, arranged so that a rank that fails or leaves never makes the others hang."""

from __future__ import annotations

import atexit
import contextlib
import enum
import os
import sys
import time
import zlib
from types import TracebackType
from typing import Any

import numpy as np

from tensorlab.core.dtypes import Array
from tensorlab.core.errors import DeviceError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # of MPICH and its kin, and of Open MPI
_SPIN_SECONDS = 0.02  # ranks in step meet within this; after it, waiting leaves the core free


class Purpose(enum.IntEnum):
    LEAVING = 0
    BROADCASTING = 1
    AVERAGING = 2
    VOTING = 3
    COMPARING = 4


def open_world() -> World | None:
    """The job that this process is a rank of, or None if it is alone."""
    launched = next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)
    if launched == 1 or (launched is None and "PMIX_RANK" not in os.environ):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        raise DeviceError(
            f"started by mpiexec, but MPI cannot be loaded ({str(error).splitlines()[0]}). "
            "Fix: pip install mpi4py mpich"
        ) from error
    size = MPI.COMM_WORLD.size
    if launched not in (None, size):
        raise DeviceError(
            f"mpiexec started {launched} ranks but MPI sees {size}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    return World(MPI) if size > 1 else None


class World:
    """Each exchange starts with a meeting, where every rank says what it is about to do.

    A rank that exits comes to one last meeting, so the others hear of it and raise.
    """

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._ranks = mpi.COMM_WORLD.Dup()  # apart from the program's own messages
        self._process = os.getpid()
        self._broken: str | None = None  # why, once all ranks know that they are out of step
        self._midway = False  # in an exchange that the others expect this rank to finish
        self.rank: int = self._ranks.rank
        self.size: int = self._ranks.size
        machine = self._ranks.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = machine.rank
        self.local_size: int = machine.size
        # Where the launcher bound ranks to cores, fewer than `local_size` share ours.
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        mine, everyones = np.array([zlib.crc32(repr(cores).encode())]), np.empty(machine.size, int)
        machine.Allgather(mine, everyones)
        machine.Free()
        self.core_sharers = int((everyones == mine).sum())
        self._show_exception = sys.excepthook
        sys.excepthook = self._abort
        atexit.register(self._leave)

    def meet(self, purpose: Purpose, *, shape: int = 0, value: int = 0) -> list[int]:
        """Every rank's `value`. All must have come with the same `purpose` and `shape`."""
        if self._broken is not None:
            raise DeviceError(self._broken)
        mine, said = np.array([purpose, shape, value], np.int64), np.empty((self.size, 3), np.int64)
        self._midway = True
        request, start = self._ranks.Iallgather(mine, said), time.perf_counter()
        while not request.Test():
            time.sleep(0 if time.perf_counter() - start < _SPIN_SECONDS else 0.001)
        self._midway = purpose in (Purpose.BROADCASTING, Purpose.AVERAGING)
        for rank, (theirs, their_shape, _) in enumerate(said.tolist()):
            if (theirs, their_shape) != (purpose, shape):
                doing = f"is {Purpose(theirs).name.lower()}" + " other tensors" * (
                    theirs == purpose
                )
                self._broken = (
                    f"rank {rank} {'has ended' if theirs == Purpose.LEAVING else doing} "
                    f"while rank {self.rank} is {purpose.name.lower()}"
                )
                raise DeviceError(self._broken)
        values: list[int] = said[:, 2].tolist()
        return values

    def broadcast(self, array: Array) -> None:
        """Overwrite a dense array with rank 0's."""
        self.meet(Purpose.BROADCASTING, shape=_describe(array))
        self._ranks.Bcast(array.reshape(-1).view(np.uint8))
        self._midway = False

    def add_up(self, array: Array, label: int) -> None:
        """Overwrite a dense array with the sum over the ranks, whose `label`s must agree."""
        self.meet(Purpose.AVERAGING, shape=label)
        self._ranks.Allreduce(self._mpi.IN_PLACE, array)
        self._midway = False

    def _leave(self) -> None:
        if self._broken is None and os.getpid() == self._process and not self._mpi.Is_finalized():
            if self._midway:
                self._mpi.COMM_WORLD.Abort(1)
            with contextlib.suppress(DeviceError):  # the ranks that were not leaving report it
                self.meet(Purpose.LEAVING)

    def _abort(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._show_exception(kind, error, trace)
        if self._broken is None and os.getpid() == self._process:
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.2)  # or the launcher may stop before it has passed the traceback on
            self._mpi.COMM_WORLD.Abort(1)


def _describe(array: Array) -> int:
    return zlib.crc32(repr((array.dtype.name, array.shape)).encode())
