"""Shares buffers among temporaries that are not in use at the same time.

Each gets a whole buffer, not part of one arena: WebGPU cannot bind a buffer for reading and for
writing at once.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

from tensorlab.compiler.steps import Role, Slot, Step


class _Shared:
    """A buffer, and the spans of steps during which it is taken, in order."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.spans: list[tuple[int, int]] = []

    def idle_before(self, span: tuple[int, int]) -> float | None:
        """For how many steps the buffer has been free when `span` starts; None if it is taken."""
        position = bisect.bisect(self.spans, span)
        if position < len(self.spans) and self.spans[position][0] <= span[1]:
            return None
        if position == 0:
            return math.inf
        idle = span[0] - self.spans[position - 1][1]
        return idle if idle > 0 else None


def homes(steps: Sequence[Step], scratch: dict[Step, Slot]) -> dict[Slot, Slot]:
    """For each temporary, the one whose buffer it uses, which is at least as large."""
    spans: dict[Slot, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        slots = [ref.slot for ref in step.operands() if ref.slot.role is Role.TEMPORARY]
        for slot in [*slots, scratch[step]] if step in scratch else slots:
            spans[slot] = spans.get(slot, (position,))[0], position

    buffers: list[_Shared] = []
    result = {}
    # Large ones first, so that small ones fill the gaps that those leave.
    for slot in sorted(spans, key=lambda slot: (-slot.nbytes, spans[slot])):
        best, least = None, math.inf
        for shared in buffers:  # what was used last is the most likely to be in the cache
            idle = shared.idle_before(spans[slot])
            if idle is not None and idle <= least:
                best, least = shared, idle
        if best is None:
            best = _Shared(slot)
            buffers.append(best)
        bisect.insort(best.spans, spans[slot])
        result[slot] = best.slot
    return result
