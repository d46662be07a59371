"""What `tl.profile()` costs a training step."""

from __future__ import annotations

from functools import partial
from typing import Any

import tensorlab as tl
from tensorlab.benchmark import gpt_steps, peers
from tensorlab.benchmark.workload import Contender, Settings, Trial, Workload
from tensorlab.benchmark.workloads.train import SIZES, work


def _trial(settings: Settings, mode: str, compiled: bool) -> Trial:
    step = gpt_steps.tensorlab_step(settings.sizes, compiled=compiled)
    if mode == "never":
        return peers.tensorlab_trial(step)
    profile = tl.profile()

    def profiled() -> Any:
        with profile:
            return step()

    if mode == "on":
        return peers.tensorlab_trial(profiled)
    with profile:  # `off` shows that a finished profile leaves no cost behind
        gpt_steps.tensorlab_step(settings.sizes, compiled=compiled)()
    return peers.tensorlab_trial(step)


def _workload(name: str, summary: str, compiled: bool) -> Workload:
    names = {"never": "tensorlab", "off": "tensorlab-after-profile", "on": "tensorlab-in-profile"}
    return Workload(
        name=name,
        summary=summary,
        contenders=tuple(
            Contender(label, partial(_trial, mode=mode, compiled=compiled))
            for mode, label in names.items()
        ),
        sizes=SIZES,
        work=work,
        checked_calls=3,
    )


WORKLOADS = [
    _workload("profile", "`train` without, after and inside a profile", compiled=False),
    _workload("profile-compiled", "the same for a compiled step", compiled=True),
]
