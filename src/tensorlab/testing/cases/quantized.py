"""Quantized weights. Inputs lie on the codes, so that quantizing must lose nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import tensorlab as tl
from tensorlab.core.dtypes import DType, float32
from tensorlab.core.layout import Shape
from tensorlab.ops.quantize import quantize
from tensorlab.testing.case import Case
from tensorlab.testing.cases import HALVES
from tensorlab.testing.inputs import Input

_LEVELS = {
    "nf4": np.array([
        -1.0, -0.6961928, -0.5250731, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.7229568, 1.0,
    ]),
    "int8": np.arange(-127, 128) / 127,
}  # fmt: skip


def _weight(scheme: str, block: int, n: int, k: int) -> Input:
    def values(rng: np.random.Generator, shape: Shape) -> Any:
        levels = rng.choice(_LEVELS[scheme], shape)
        levels[:, ::block] = rng.choice([-1, 1], levels[:, ::block].shape)
        return levels * np.repeat(rng.uniform(0.1, 1, levels[:, ::block].shape), block, 1)[:, :k]

    return Input((n, k), values=values, constant=True)


def _linear(scheme: str, block: int, sizes: Shape, dtype: DType, view: str = "dense") -> Case:
    m, n, k = sizes
    biases = [Input((n,), dtype, view)] if n % 2 else []
    return Case(
        "quantized_linear",
        [Input((m, k), dtype, view), _weight(scheme, block, n, k), *biases],
        lambda x, w, *bias: tl.linear(x, quantize(w, scheme, block_size=block), *bias),
        lambda x, w, bias=0: x @ w.T + bias,
        gradient=lambda dy, x, w, *bias: [dy @ w, dy.sum(0)],
        label=f"{scheme}/{block}",
    )


def _round_trip(scheme: str, block: int, n: int, k: int) -> Case:
    return Case(
        "dequantize",
        [_weight(scheme, block, n, k)],
        lambda w: quantize(w, scheme, block_size=block).dequantize(),
        lambda w: w,
        label=f"{scheme}/{block}",
        floor=1e-3,
    )


def cases() -> Iterator[Case]:
    for scheme, block in (("nf4", 64), ("int8", 32)):
        for sizes in [(1, 1, 1), (1, 35, 131), (3, 16, 64), (13, 67, 73), (1, 529, 576)]:
            yield _linear(scheme, block, sizes, float32)
        for dtype in (float32, *HALVES):
            yield _linear(scheme, block, (70, 150, 1101), dtype)
        for dtype in HALVES:
            yield _linear(scheme, block, (1, 67, 73), dtype)
            yield _linear(scheme, block, (13, 67, 73), dtype)
        for view in ("offset", "transposed"):
            yield _linear(scheme, block, (2, 17, 40), float32, view)
        for other in (5, 8, 24, 4096):
            yield _linear(scheme, other, (1, 19, 61), float32)
            yield _round_trip(scheme, other, 19, 61)
        yield _round_trip(scheme, block, 32, 128)
