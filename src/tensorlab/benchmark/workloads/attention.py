"""Dense causal attention over a long sequence."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import tensorlab as tl
from tensorlab.benchmark import peers
from tensorlab.benchmark.workload import Contender, Settings, Trial, Work, Workload
from tensorlab.core.dtypes import Array

SIZES = {"batch": 1, "tokens": 8192, "heads": 4, "head_dim": 64}


def operand(settings: Settings, seed: int) -> Array:
    """A random [B, T, H, D] array."""
    return peers.normal(seed, *(settings.sizes[name] for name in SIZES))


def _work(sizes: Mapping[str, int], *, backward: bool) -> Work:
    # Two products over half the score matrix; backward is counted as twice the forward pass.
    forward = 2 * sizes["batch"] * sizes["heads"] * sizes["tokens"] ** 2 * sizes["head_dim"]
    return Work(flops=forward * (3 if backward else 1))


def _tensorlab(settings: Settings, *, backward: bool) -> Trial:
    q, k, v = (tl.tensor(operand(settings, seed), requires_grad=backward) for seed in range(3))
    if not backward:
        return peers.tensorlab_trial(lambda: tl.attention(q, k, v, mask="causal"))
    gradient = tl.tensor(operand(settings, 3))

    def run() -> Any:
        q.grad = k.grad = v.grad = None
        tl.attention(q, k, v, mask="causal").backward(gradient)
        return q.grad, k.grad, v.grad

    return peers.tensorlab_trial(run)


def _torch(settings: Settings, *, backward: bool) -> Trial:
    import torch

    device = peers.torch_device(settings)

    def placed(seed: int) -> Any:  # [B, H, T, D], the layout that PyTorch is fastest on
        return torch.from_numpy(operand(settings, seed)).to(device).transpose(1, 2).contiguous()

    qkv = [placed(seed).requires_grad_(backward) for seed in range(3)]
    gradient = placed(3) if backward else None

    def run() -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        results = torch.autograd.grad(out, qkv, gradient) if backward else [out]
        return tuple(x.transpose(1, 2) for x in results)

    return peers.torch_trial(device, run)


def _workload(name: str, summary: str, *, backward: bool) -> Workload:
    return Workload(
        name=name,
        summary=summary,
        contenders=(
            Contender("tensorlab", partial(_tensorlab, backward=backward)),
            Contender("torch", partial(_torch, backward=backward), peers.TORCH_TRAINING),
        ),
        sizes=SIZES,
        work=partial(_work, backward=backward),
        default=True,
    )


WORKLOADS = [
    _workload("attention", "causal attention, forward", backward=False),
    _workload("attention-backward", "causal attention, forward and backward", backward=True),
]
