"""Attention that skips work, beside our own dense attention: time, and memory as tokens grow."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tensorlab as tl
from tensorlab.benchmark import peers
from tensorlab.benchmark.workload import Contender, Settings, Trial, Workload
from tensorlab.benchmark.workloads.attention import SIZES, operand

_SIZES = {**SIZES, "tokens": 16384, "chunk_size": 256, "top_k": 3, "segment": 1024}
_KINDS = ("dense", "moba", "packed")


def _step(settings: Settings, *, kind: str, fewer: int = 1) -> Trial:
    """Forward and backward over `fewer` times fewer tokens than the settings give."""
    sizes = {**settings.sizes, "tokens": max(settings.sizes["tokens"] // fewer, 1)}
    arrays = [operand(replace(settings, sizes=sizes), seed) for seed in range(4)]
    attend = partial(tl.attention, mask="causal")
    if kind == "moba":
        attend = partial(tl.moba_attention, chunk_size=sizes["chunk_size"], top_k=sizes["top_k"])
    elif kind == "packed":
        arrays = [x.reshape(-1, *x.shape[2:]) for x in arrays]
        cuts = np.append(np.arange(0, len(arrays[0]), sizes["segment"]), len(arrays[0]))
        attend = partial(attend, cu_seqlens=tl.tensor(cuts))
    q, k, v = (tl.tensor(x, requires_grad=True) for x in arrays[:3])
    gradient = tl.tensor(arrays[3])

    def run() -> Any:
        q.grad = k.grad = v.grad = None
        attend(q, k, v).backward(gradient)

    return peers.tensorlab_trial(run, read=None)  # each mask has a result of its own


WORKLOADS = [
    Workload(
        name="attention-sparse",
        summary="MoBA and packed segments beside dense causal attention, forward and backward",
        contenders=tuple(Contender(f"tensorlab-{k}", partial(_step, kind=k)) for k in _KINDS),
        sizes=_SIZES,
    ),
    Workload(
        name="attention-memory",
        summary="peak memory of forward and backward, at a tenth of the tokens and at all of them",
        contenders=tuple(
            Contender(f"tensorlab-{kind}{suffix}", partial(_step, kind=kind, fewer=fewer))
            for kind in _KINDS
            for suffix, fewer in (("-tenth", 10), ("", 1))
        ),
        sizes={**_SIZES, "tokens": 20480},
    ),
]
