"""The MPI calls, arranged so that a rank that fails or leaves never makes the others hang."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import sys
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tensorlab.core.dtypes import Array
from tensorlab.core.errors import DeviceError
from tensorlab.distributed.heartbeat import Heartbeat, limited_start, patience
from tensorlab.distributed.replicas import Replica, difference
from tensorlab.runtime.contract.kernels import Request

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # of MPICH and its kin, and of Open MPI
_SPIN_SECONDS = 0.02  # ranks in step meet within this; after it, waiting leaves the core free
_MOST_IN_FLIGHT = 4  # exchanges, each of which holds memory for what it receives
_LONGEST_MESSAGE = 2**30  # bytes; before MPI 4, a count is a 32-bit integer
_DOINGS = {
    "leave": "leaving",
    "broadcast": "broadcasting",
    "all_reduce": "averaging",
    "reduce_scatter": "averaging shards",
    "all_gather": "gathering",
    "vote": "voting",
    "share": "comparing",
}
_PURPOSES = list(_DOINGS)
_AVERAGING = ("all_reduce", "reduce_scatter")

#: Posts a round of messages and yields, for as many rounds as an exchange has.
Rounds: TypeAlias = Callable[["Messages"], Iterator[None]]


def open_world() -> World | None:
    """The job that this process is a rank of, or None if it is alone."""
    launched = next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)
    if launched == 1 or (launched is None and "PMIX_RANK" not in os.environ):
        return None
    try:
        with limited_start():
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


def describe(request: Request) -> tuple[int, int]:
    """A collective's purpose, and a checksum of all that the ranks must have in common."""
    operands = [(x.dtype.name, x.size) for x in request.outputs]
    return _PURPOSES.index(request.op), zlib.crc32(repr((operands, request.attrs[1:])).encode())


class Messages:
    """Posts the messages of one exchange. They match only those of the same exchange."""

    def __init__(self, ranks: Any, tag: int) -> None:
        self._ranks, self._tag = ranks, tag
        self.posted: list[Any] = []

    def send(self, array: Array, rank: int) -> None:
        self._post(self._ranks.Isend, array, rank)

    def receive(self, array: Array, rank: int) -> None:
        self._post(self._ranks.Irecv, array, rank)

    def _post(self, call: Callable[..., Any], array: Array, rank: int) -> None:
        data = array.view(np.uint8)
        for first in range(0, data.size, _LONGEST_MESSAGE):
            self.posted.append(call(data[first : first + _LONGEST_MESSAGE], rank, self._tag))


class Exchange:
    """Something that all ranks do together.

    `said` has each one's purpose, checksum, value and count of writes to the `replicas`.
    """

    def __init__(self, said: Array, meeting: Any, post: Messages, rounds: Iterator[None]) -> None:
        self.said, self.meeting, self.post, self.rounds = said, meeting, post, rounds
        self.is_done = False
        self.memory: object = None  # what must not be freed before then
        self.replicas: dict[int, Replica] = {}


class World:
    """With each exchange goes a meeting, where every rank says what it is doing.

    A rank that exits comes to one last meeting, so the others hear of it and raise. One that cannot
    be reached any more is noticed by the `Heartbeat`.
    """

    def __init__(self, mpi: Any) -> None:
        self.patience = patience()
        self._mpi = mpi
        self._ranks = mpi.COMM_WORLD.Dup()  # apart from the program's own messages
        self._tags = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self._process = os.getpid()
        self._broken: str | None = None  # why, once all ranks know that they are out of step
        self._started = 0
        self._loads = self._changes = 0  # since the latest average; see `note_load`
        self.has_loaded_optimizer = False  # since then, too
        self.models = 0  # that have been distributed
        self.training: dict[int, Replica] = {}  # those, by number, whose gradients come next
        self._harmless = {0}  # gaps between the ranks' counts of writes
        self._in_flight: deque[Exchange] = deque()
        self._lock = threading.Lock()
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
        self._heartbeat = Heartbeat(mpi, self.patience, self._advance_meanwhile, self.end_job)
        self._show_exception = sys.excepthook
        sys.excepthook = self._abort
        self.closing = contextlib.ExitStack()
        atexit.register(self.closing.close)  # which runs after the next
        atexit.register(self._leave)

    def start(
        self,
        what: tuple[int, int],
        rounds: Rounds = lambda post: iter(()),
        memory: object = None,
        value: int = 0,
    ) -> Exchange:
        """Begin an exchange. All ranks must come with the same `what`, as from `describe`."""
        if len(self._in_flight) >= _MOST_IN_FLIGHT:
            self.finish(self._in_flight[0])
        if self._broken is not None:
            raise DeviceError(self._broken)
        with self._lock:
            self._started += 1
            replicas: dict[int, Replica] = {}
            if _PURPOSES[what[0]] in _AVERAGING:
                replicas, self.training = self.training, replicas
                value = self._loads << 33 | self._changes << 1 | self.has_loaded_optimizer
                self.has_loaded_optimizer = False
                self.forget_loads()
            said = np.empty((self.size, 4), np.int64)
            said[self.rank] = *what, value, sum(x.writes() for x in replicas.values())
            meeting = self._ranks.Iallgather(self._mpi.IN_PLACE, said)
            # The first round need not wait for the meeting: ranks that differ use other tags.
            post = Messages(self._ranks, (sum(what) + self._started) % self._tags)
            exchange = Exchange(said, meeting, post, rounds(post))
            exchange.memory, exchange.replicas = memory, replicas
            self._in_flight.append(exchange)
            next(exchange.rounds, None)
            self._advance()
        if self.local_size < self.size:  # within a machine there is only copying, and no idle core
            self._heartbeat.hurry()
        return exchange

    def note_load(self, change: int) -> None:
        """Weights were loaded. `change` is the xor of their checksums before and after.

        The next average is refused unless all ranks have loaded as often, or have made the same
        change in the end. So one rank may load other weights to evaluate, and then load them back.
        """
        self._loads += 1
        self._changes ^= change

    def forget_loads(self) -> None:
        self._loads = self._changes = 0

    def finish(self, exchange: Exchange) -> None:
        """Wait for the end of an exchange."""
        began = time.perf_counter()
        while not exchange.is_done:
            if self._broken is not None:
                raise DeviceError(self._broken)
            with self._lock:
                if self._advance():
                    began = time.perf_counter()
            if not exchange.is_done:
                _give_way(time.perf_counter() - began)

    def settle(self, exchange: Exchange) -> None:
        """`finish`, where all ranks do so at the same point. Raises if their weights differ."""
        self.finish(exchange)
        writes = exchange.said[:, 3].tolist()
        if (gap := max(writes) - min(writes)) not in self._harmless:
            mine = {number: x.summary() for number, x in exchange.replicas.items()}
            self._broken = difference(self.share(mine))
            if self._broken is not None:
                raise DeviceError(self._broken)
            self._harmless.add(gap)

    def _advance(self) -> bool:
        """Take each exchange as far as it goes without waiting. True if any has moved."""
        has_moved = False
        for exchange in list(self._in_flight):
            if exchange.meeting is not None:
                if self._broken is not None or not exchange.meeting.Test():
                    break
                self._broken = self._difference(exchange.said)
                if self._broken is not None:
                    break
                exchange.meeting = None
            while not exchange.is_done and self._mpi.Request.Testall(exchange.post.posted):
                has_moved, exchange.post.posted = True, []
                if next(exchange.rounds, exchange) is exchange:
                    exchange.is_done, exchange.memory = True, None
                    self._in_flight.remove(exchange)
        return has_moved

    def _advance_meanwhile(self) -> bool:
        """`_advance`, for the thread that keeps messages moving. True while there are some."""
        with self._lock:
            self._advance()
        return bool(self._in_flight) and self._broken is None

    def _difference(self, said: Array) -> str | None:
        mine = said[self.rank].tolist()
        for rank, theirs in enumerate(said.tolist()):
            if theirs[:2] != mine[:2]:
                own, other = (_DOINGS[_PURPOSES[x[0]]] for x in (mine, theirs))
                doing = "has ended" if other == "leaving" else f"is {other}"
                doing += " other tensors" * (own == other)
                return f"rank {rank} {doing} while rank {self.rank} is {own}{_advice(own, other)}"
        return _uneven_loads(said[:, 2]) if _PURPOSES[mine[0]] in _AVERAGING else None

    def _meet(self, what: tuple[int, int], value: int = 0) -> list[int]:
        self.settle(exchange := self.start(what, value=value))
        values: list[int] = exchange.said[:, 2].tolist()
        return values

    def agree(self, request: Request) -> None:
        """Wait until all ranks are about to start this collective."""
        self._meet(describe(request))

    def vote(self, flag: bool) -> bool:
        """Whether `flag` is true on some rank."""
        return any(self._meet((_PURPOSES.index("vote"), 0), flag))

    def share(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        what, mine = (_PURPOSES.index("share"), 0), np.frombuffer(pickle.dumps(value), np.uint8)
        theirs = [np.empty(size, np.uint8) for size in self._meet(what, mine.size)]

        def rounds(post: Messages) -> Iterator[None]:
            for rank, array in enumerate(theirs):
                post.receive(array, rank)
                post.send(mine, rank)
            yield

        self.finish(self.start(what, rounds))
        return [pickle.loads(array.tobytes()) for array in theirs]

    def _leave(self) -> None:
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        if self._broken is None:
            with contextlib.suppress(DeviceError):  # the ranks that were not leaving report it
                for exchange in [*self._in_flight, self.start((_PURPOSES.index("leave"), 0))]:
                    self.finish(exchange)
        if any(exchange.post.posted for exchange in self._in_flight):
            self.end_job()  # MPI would wait for messages that no rank will take
        self._heartbeat.stop()

    def _abort(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._show_exception(kind, error, trace)
        if self._broken is None and os.getpid() == self._process:
            self.end_job()

    def end_job(self) -> NoReturn:
        """Stop every rank, with an exit code of 1."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # or the launcher may stop before it has passed the error on
        last_resort = threading.Timer(2, os._exit, [1])  # the launcher may be out of reach too
        last_resort.daemon = True
        last_resort.start()
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)


def _uneven_loads(values: Array) -> str | None:
    """What some ranks have loaded and others not, from the values that came with an average."""
    loads, changes, optimizers = values >> 33, values >> 1 & 0xFFFFFFFF, values & 1
    if np.ptp(optimizers):
        counts, what = optimizers, "an optimizer's state"
    elif np.ptp(loads) and np.ptp(changes):
        counts, what = loads, "weights"
    else:
        return None
    return (
        f"rank {counts.argmax()} has loaded {what} that rank {counts.argmin()} has not; "
        "load on every rank"
    )


def _advice(own: str, other: str) -> str:
    """The usual cause, when two ranks are doing these things."""
    if "gathering" in (own, other):
        return (
            "; every rank must run the same layers of a sharded model, and take part in "
            "evaluating, generating and saving"
        )
    if own.startswith("averaging") and other.startswith("averaging"):
        return (
            "; every rank must take as many steps, and run the same layers in each. In place of "
            "skipping a layer, multiply its output by 0"
        )
    if own.startswith("averaging") or other.startswith("averaging"):
        return "; every rank must take as many steps"
    return ""


def _give_way(waited: float) -> None:
    if waited > _SPIN_SECONDS:
        time.sleep(0.0002 if waited < 1 else 0.002)
    elif hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(0)
