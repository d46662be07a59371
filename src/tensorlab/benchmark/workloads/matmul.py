"""One large matrix product."""

from __future__ import annotations

import tensorlab as tl
from tensorlab.benchmark import peers
from tensorlab.benchmark.workload import Contender, Settings, Trial, Work, Workload
from tensorlab.core.dtypes import Array


def _operands(settings: Settings) -> tuple[Array, Array]:
    m, n, k = (settings.sizes[name] for name in "mnk")
    return peers.normal(0, m, k), peers.normal(1, k, n)


def _tensorlab(settings: Settings) -> Trial:
    a, b = map(tl.tensor, _operands(settings))
    return peers.tensorlab_trial(lambda: a @ b)


def _numpy(settings: Settings) -> Trial:
    peers.require_cpu(settings)
    a, b = _operands(settings)
    return Trial(lambda: a @ b, read=lambda product: product)


def _torch(settings: Settings) -> Trial:
    import torch

    device = peers.torch_device(settings)
    a, b = (torch.tensor(x, device=device) for x in _operands(settings))
    return peers.torch_trial(device, lambda: a @ b)


def _jax(settings: Settings) -> Trial:
    import jax.numpy as jnp

    peers.require_cpu(settings)
    a, b = map(jnp.asarray, _operands(settings))
    return peers.jax_trial(lambda: a @ b)


WORKLOADS = [
    Workload(
        name="matmul",
        summary="[m, k] @ [k, n]",
        contenders=(
            Contender("tensorlab", _tensorlab),
            Contender("numpy", _numpy, ("numpy",)),
            Contender("torch", _torch, peers.TORCH),
            Contender("jax", _jax, peers.JAX),
        ),
        sizes={"m": 1024, "n": 1024, "k": 1024},
        work=lambda sizes: Work(flops=2 * sizes["m"] * sizes["n"] * sizes["k"]),
        default=True,
    )
]
