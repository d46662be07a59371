"""Takes one call of a `cpu` workload apart into its kernels."""

from __future__ import annotations

import heapq
import statistics
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorlab.core.layout import Layout
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.contract.kernels import Launch
from tensorlab.runtime.observers import Event, Observer, observing
from tensorlab.runtime.work import launch_work


@dataclass
class KernelRow:
    """The launches of one kernel on one set of shapes, added up over a call."""

    name: str
    launches: int = 0
    flops: float = 0
    bytes: float = 0
    seconds: float = 0
    # The rest is from a survey, in which one thread runs the tasks that were planned for many.
    tasks: int = 0
    serial_seconds: float = 0  # outside any task
    span_seconds: float = 0  # of the tasks, if each went to the first thread that came free


def _described(x: Layout) -> str:
    is_transposed = len(x.shape) > 1 and x.strides[-2] == 1 and x.shape[-2] > 1 < x.strides[-1]
    return "x".join(map(str, x.shape)) + "T" * is_transposed


def _name_of(launch: Launch) -> str:
    request = launch.kernel.request
    operands = [x for x in (request.inputs if request else ()) if x is not None and x.shape]
    return " ".join([launch.kernel.name, *map(_described, operands[:2])])


class _Stopwatch(Observer):
    def __init__(self, surveys: bool) -> None:
        from tensorlab.backends.cpu import _kernels

        self.take_survey, self._surveys = _kernels.survey, surveys
        self.timed: list[tuple[Launch, float, tuple[float, bytes]]] = []

    def before_launch(self, backend: Backend, launch: Launch) -> None:
        self.take_survey(self._surveys)
        self._start = time.perf_counter()

    def record(self, event: Event) -> None:
        if event.kind == "launch":
            seconds, launch = time.perf_counter() - self._start, event.subject
            # Without its buffers, so that memory is used again as it would be.
            kept = Launch(launch.kernel, list(map(id, launch.buffers)), launch.offsets)  # type: ignore[arg-type]
            self.timed.append((kept, seconds, self.take_survey(False)))


def _split(log: bytes) -> tuple[tuple[tuple[int, int], ...], list[float]]:
    """The threads and the task count of each parallel loop in a survey, and all tasks' seconds."""
    numbers, loops, at = array("q", log), [], 0
    seconds: list[float] = []
    while at < len(numbers):
        threads, count = numbers[at : at + 2]
        loops.append((threads, count))
        seconds += (x / 1e9 for x in numbers[at + 2 : at + 2 + count])
        at += 2 + count
    return tuple(loops), seconds


def span_of(tasks: list[float], threads: int) -> float:
    """The time that tasks take if each goes to the first thread that comes free."""
    ends = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def kernel_rows(run: Callable[[], Any], rounds: int, *, surveys: bool) -> list[KernelRow]:
    """A row for each kernel of `run`. Each launch and each task has its median time of `rounds`.

    The medians come before the tasks are dealt out. A timer interrupts all cores at once, so one
    that hits a task in one round must not count as a wait for all the other threads.
    """
    launches: dict[Any, Launch] = {}  # those of the first round
    samples: defaultdict[Any, list[list[float]]] = defaultdict(list)
    for number in range(rounds):
        with observing(watch := _Stopwatch(surveys)):
            run()
        seen: Counter[str] = Counter()
        for launch, seconds, (whole, log) in watch.timed:
            name, (loops, tasks) = _name_of(launch), _split(log)
            seen[name] += 1
            key = name, loops, seen[name]
            # A survey leaves out the Python round a kernel.
            samples[key].append([(whole or seconds) - sum(tasks), *tasks])
            if number == 0:
                launches[key] = launch
    rows: dict[str, KernelRow] = {}
    for key, launch in launches.items():
        (name, loops, _), work = key, launch_work(launch)
        rest, *tasks = map(statistics.median, zip(*samples[key], strict=True))
        row = rows.setdefault(name, KernelRow(name))
        row.launches += 1
        row.flops += work.flops
        row.bytes += work.bytes
        row.seconds += rest + sum(tasks)
        row.tasks += len(tasks)
        row.serial_seconds += rest * surveys
        for threads, count in loops:
            row.span_seconds += span_of(tasks[:count], threads)
            del tasks[:count]
    return list(rows.values())
