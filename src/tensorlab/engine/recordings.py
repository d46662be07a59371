"""What one call allocated, launched and released, in a form that can be played on other operands.

A *slot* numbers a buffer of the call. The operands' come first, and -1 stands for none.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorlab.core.layout import Layout
from tensorlab.engine.shortcuts import shortcut
from tensorlab.engine.tensor import Tensor, view
from tensorlab.runtime.contract.kernels import Kernel, Launch
from tensorlab.runtime.memory import Buffer
from tensorlab.runtime.observers import Event, Observer

_MAX_SLOTS = 4096


class Memory(NamedTuple):
    """A step that fills a slot with a new buffer, or for None releases it."""

    slot: int
    nbytes: int | None


class Run(NamedTuple):
    """A step that launches a kernel. Offsets count from where each slot's operand starts."""

    kernel: Kernel
    slots: tuple[int, ...]
    offsets: tuple[int, ...]
    scalars: tuple[Any, ...]


class Place(NamedTuple):
    """Where a tensor lies."""

    slot: int
    layout: Layout
    offset: int


class Recording(NamedTuple):
    """`csrc/engine_replays.h` reads the fields of this class, and of those above, by position."""

    slots: int
    written: tuple[int, ...]  # the operands' slots that the steps write
    steps: tuple[Memory | Run, ...]
    places: tuple[Place | int | None, ...]  # of the tensors to make; an integer is that operand
    finish: Callable[[tuple[Any, ...]], Any] | None  # gives the result; without it, the first is


class Recorder(Observer):
    """Watches a call on `operands`, whose elements start at `starts`."""

    def __init__(self, operands: Sequence[Buffer], starts: Sequence[int]) -> None:
        self._operands, self._starts = operands, list(starts)
        self._versions = [x.version for x in operands]
        self._slots = {id(x): slot for slot, x in reversed(list(enumerate(operands)))}
        self._new: dict[int, tuple[int, weakref.ref[Buffer]]] = {}  # by id, those not released
        self._steps: list[Memory | Run] = []
        self._outputs: set[int] = set()  # the slots that a kernel may have written
        self._is_whole = True

    @property
    def can_repeat(self) -> bool:
        """Whether the call has launched something, and has done only what steps can do."""
        return bool(self._outputs) and self._is_whole

    def record(self, event: Event) -> None:
        if event.kind == "release" or not self._is_whole:
            return
        self._note_releases()
        subject, slots, starts = event.subject, self._slots, self._starts
        if event.backend is not self._operands[0].backend or len(starts) > _MAX_SLOTS:
            self._is_whole = False
        elif event.kind == "allocate":
            slots[id(subject)] = slot = len(starts)
            self._new[id(subject)] = slot, weakref.ref(subject)
            starts.append(0)
            self._steps.append(Memory(slot, subject.nbytes))
        elif event.kind == "launch" and all(x is None or id(x) in slots for x in subject.buffers):
            used = tuple([-1 if x is None else slots[id(x)] for x in subject.buffers])
            pairs = zip(used, subject.offsets, strict=True)
            offsets = tuple([0 if slot < 0 else offset - starts[slot] for slot, offset in pairs])
            self._steps.append(Run(subject.kernel, used, offsets, tuple(subject.scalars)))
            request = subject.kernel.request
            self._outputs.update(used[len(request.inputs) if request else 0 :])
        else:  # such as a transfer, or a launch that reads a cached table
            self._is_whole = False

    def guessed(self, *unused: Any) -> None:
        self._is_whole = False

    def _note_releases(self) -> None:
        for key in [key for key, (_, ref) in self._new.items() if ref() is None]:
            self._steps.append(Memory(self._new.pop(key)[0], None))
            del self._slots[key]

    def place_of(self, buffer: Buffer, layout: Layout, offset: int) -> Place:
        """Where a result lies. If it is not in the call's memory, there is no recording."""
        self._note_releases()
        self._is_whole &= id(buffer) in self._slots
        slot = self._slots.get(id(buffer), 0)
        return Place(slot, layout, offset - self._starts[slot])

    def recording(
        self, places: Sequence[Place | int | None], finish: Callable[..., Any] | None
    ) -> Recording | None:
        """None unless it `can_repeat`, and all the memory that it has kept is in `places`."""
        self._note_releases()
        given = {place.slot for place in places if type(place) is Place}
        is_kept = any(slot not in given for slot, _ in self._new.values())
        if is_kept or not self.can_repeat:
            return None
        pairs = enumerate(zip(self._operands, self._versions, strict=True))
        changed = {slot for slot, (x, version) in pairs if x.version != version}
        written = tuple(changed & self._outputs)  # the others are another thread's doing
        return Recording(len(self._starts), written, tuple(self._steps), tuple(places), finish)


@shortcut
def play(recording: Recording, operands: tuple[Buffer, ...], /) -> Any:
    """The result of the recorded call on other buffers. None of its places may be an operand."""
    runtime = operands[0].runtime
    buffers: list[Any] = [*operands, *[None] * (recording.slots - len(operands) + 1)]
    runtime.issued.work = True
    for slot in recording.written:
        buffers[slot].version += 1
    for step in recording.steps:
        if isinstance(step, Memory):
            buffers[step.slot] = None if step.nbytes is None else runtime.allocate(step.nbytes)
        else:
            used = [buffers[slot] for slot in step.slots]
            runtime.submit(Launch(step.kernel, used, step.offsets, step.scalars))
    tensors: list[Tensor | None] = [
        view(buffers[x.slot], x.layout, x.offset) if isinstance(x, Place) else None
        for x in recording.places
    ]
    return tensors[0] if recording.finish is None else recording.finish(tuple(tensors))
