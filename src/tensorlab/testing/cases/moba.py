"""Block-sparse attention: the choice of chunks, and the kernels that follow it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tensorlab as tl
from tensorlab.core.dtypes import DType
from tensorlab.core.layout import Shape
from tensorlab.testing import attention_references as ref
from tensorlab.testing.case import Case
from tensorlab.testing.cases import OTHER_FLOATS
from tensorlab.testing.inputs import Input, Values


def _quarters(rng: np.random.Generator, shape: Shape) -> Any:
    """Every precision ranks chunks of these alike, as their sums are exact. Some of them tie."""
    return rng.integers(-6, 7, shape) / 4


def _moba(
    tokens: int,
    chunk_size: int,
    top_k: int,
    *,
    batch: int = 1,
    heads: tuple[int, int] = (2, 1),
    width: int = 8,
    dtype: DType = tl.float32,
    view: str = "dense",
    scale: float | None = None,
    queries: Values = _quarters,
    label: str = "",
    small: bool = False,
) -> Case:
    def arguments(q: Any, k: Any, v: Any) -> list[Any]:
        return [q, k, v, ref.moba_visible(q, k, chunk_size, top_k), 0, scale or width**-0.5]

    k = Input((batch, tokens, heads[1], width), dtype, view, _quarters)
    q = Input((batch, tokens, heads[0], width), dtype, view, queries)
    return Case(
        "moba_attention",
        [q, k, replace(k, values=None)],
        partial(tl.moba_attention, chunk_size=chunk_size, top_k=top_k, scale=scale),
        lambda *qkv: ref.attention(*arguments(*qkv)),
        gradient=lambda dy, *qkv: ref.attention_gradient(dy, *arguments(*qkv)),
        label=f"{label} chunk_size={chunk_size} top_k={top_k}".strip(),
        floor=1,
        heavy=not small,
    )


def cases() -> Iterator[Case]:
    yield _moba(8, 2, 1, small=True)
    yield _moba(23, 3, 2, batch=2, small=True)
    for sizes in [(1, 1, 1), (7, 3, 0), (7, 3, -1), (6, 2, 99), (9, 2**40, 1), (12, 4, 2)]:
        yield _moba(*sizes)  # nothing is dropped
    yield _moba(13, 4, 2)
    for chunk_size in (1, 7, 15, 16, 17, 32, 63, 64, 65):
        yield _moba(270, chunk_size, 2)
    for tokens in (255, 256, 257):
        yield _moba(tokens, 32, 3, batch=2)
    yield _moba(530, 128, 2)
    yield _moba(530, 129, 1)
    yield _moba(800, 256, 1, heads=(1, 1))
    yield _moba(150, 4, 20)
    yield _moba(450, 1, 3, heads=(4, 2))
    for heads in [(3, 3), (6, 2)]:
        yield _moba(100, 16, 2, batch=2, heads=heads)
    for width in (1, 33, 64, 256):
        yield _moba(100, 20, 2, width=width)
    for dtype in OTHER_FLOATS:
        yield _moba(200, 32, 2, width=64, dtype=dtype)
    for view in ("padded", "reversed", "transposed"):
        yield _moba(100, 16, 2, batch=2, view=view)
    yield _moba(100, 16, 2, scale=-0.3, label="negative scale")
    # Every query wants the same chunks, so some have all the work and others none.
    yield _moba(400, 32, 2, queries=lambda rng, shape: np.ones(shape), label="equal queries")
    yield _moba(200, 32, 2, queries=lambda rng, shape: np.zeros(shape), label="all ties")
