"""NumPy storage with compiled SIMD kernels. What they cannot take runs in NumPy."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tensorlab.backends.cpu import _kernels, huge_pages
from tensorlab.backends.cpu.machine import processor_name, thread_count
from tensorlab.backends.cpu.native import PLANNERS, NativeBatch, Target, kernel_sets
from tensorlab.backends.numpy.backend import HostBlock, NumpyBackend
from tensorlab.core import checks
from tensorlab.runtime.batch import Batch
from tensorlab.runtime.contract.kernels import Kernel, Launch, Request

PLANNERS.load("tensorlab.backends.cpu.planning")


def default_target() -> Target:
    """The best kernel set, or $TENSORLAB_CPU_ISA, on the threads that this process may use."""
    sets = kernel_sets()
    name = os.environ.get("TENSORLAB_CPU_ISA", "").strip().lower() or next(iter(sets))
    return Target(
        sets[checks.choice("TENSORLAB_CPU_ISA", "kernel set", name, sets)], thread_count()
    )


class CpuBackend(NumpyBackend):
    fusion_operands = 12

    def __init__(self, target: Target | None = None) -> None:
        self._target = target = target or default_target()
        self._regions = huge_pages.Regions()
        self.panel_width = target.isa.tile_cols
        threads = "1 thread" if target.threads == 1 else f"{target.threads} threads"
        super().__init__("cpu", f"{processor_name()} ({target.isa.name} kernels, {threads})")

    def allocate_block(self, nbytes: int) -> HostBlock:
        if nbytes in huge_pages.SIZES:
            return self._regions.take(nbytes)
        return super().allocate_block(nbytes)

    def free_block(self, block: HostBlock) -> None:
        if isinstance(block, huge_pages.RegionBlock):
            block.release()

    def use_team(self, parallel: int, thread_number: int) -> None:
        """Run this thread's launches on an OpenMP team, as team.h says. Zeros end that."""
        _kernels.use_team(parallel, thread_number)

    def plan(self, request: Request) -> Kernel | None:
        planner = PLANNERS.get(request.op)
        return (planner and planner(self._target, request)) or super().plan(request)

    def plan_batch(self, launches: Sequence[Launch]) -> Batch:
        return NativeBatch(launches)
