"""What the CPU can do at best. Other workloads are shown as shares of these."""

from __future__ import annotations

import importlib

from tensorlab.benchmark.peers import require_cpu
from tensorlab.benchmark.workload import Contender, Settings, Trial, Work, Workload

_MODULE = "tensorlab.backends.cpu.limits"


def _limit(name: str, function: str, work: Work) -> Contender:
    def setup(settings: Settings) -> Trial:
        require_cpu(settings)
        rate = getattr(importlib.import_module(_MODULE), function)  # in billions a second
        return Trial(rate, seconds=lambda billions: 1 / billions, work=work)

    return Contender(name, setup, (_MODULE,))


FMA = _limit("fma", "fma_gflops", Work(flops=1e9))
READ = _limit("read", "read_gbps", Work(bytes_read=1e9))
LIMITS = Workload(
    name="limits",
    summary="a register-only FMA loop and a read of 512 MB, on all threads",
    contenders=(FMA, READ),
    default=True,
)
WORKLOADS = [LIMITS]
