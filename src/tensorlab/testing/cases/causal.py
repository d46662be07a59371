"""Dense causal attention, as a GPT and a Matrix use it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import tensorlab as tl
from tensorlab.testing import references as ref
from tensorlab.testing.case import Case
from tensorlab.testing.cases import OTHER_FLOATS
from tensorlab.testing.inputs import VIEWS, Input


def _heads(x: Any) -> Any:
    return x.reshape(len(x), 3, -1)


def _matrix(*tensors: tl.Tensor) -> list[tl.Tensor]:
    q, k, v, dout = map(tl.Matrix.from_tensor, tensors)
    results = q.causal_self_attention(k, v, 3), *q.causal_self_attention_backward(k, v, dout, 3)
    return [m.tensor for m in results]


def _matrix_reference(*arrays: Any) -> list[Any]:
    *qkv, dout = map(_heads, arrays)
    results = ref.causal_attention(*qkv), *ref.causal_attention_gradient(dout, *qkv)
    return [x.reshape(arrays[0].shape) for x in results]


def _decoded(*tensors: tl.Tensor) -> tl.Tensor:
    rows, cols = tensors[0].shape
    caches = [tl.Matrix.from_tensor(tl.full((rows + 2, cols), float("nan"))) for _ in range(2)]
    steps = []
    for t in range(rows):
        q, k, v = (tl.Matrix.from_tensor(x[t : t + 1]) for x in tensors)
        steps.append(q.cached_self_attention(k, v, caches[0], caches[1], t, 3).tensor)
    return tl.concat(steps)


def cases() -> Iterator[Case]:
    causal = partial(
        Case,
        "attention",
        run=partial(tl.attention, mask="causal"),
        reference=ref.causal_attention,
        gradient=ref.causal_attention_gradient,
        label="dense causal",
        floor=1,
    )
    shapes = [(1, 1, 1, 1), (2, 7, 3, 5), (1, 33, 2, 16), (1, 65, 1, 8), (2, 129, 2, 64)]
    for shape in [*shapes, (1, 263, 2, 32), (1, 67, 1, 129)]:
        yield causal([Input(shape)] * 3)
    for view in VIEWS:
        yield causal([Input((2, 7, 2, 8), view=view)] * 3, dy_view=view)
    for dtype in OTHER_FLOATS:
        yield causal([Input((1, 19, 2, 8), dtype)] * 3)
        yield causal([Input((1, 131, 2, 64), dtype)] * 3)
    yield Case("Matrix.causal_self_attention", [Input((19, 15))] * 4, _matrix, _matrix_reference)
    yield Case(
        "Matrix.cached_self_attention",
        [Input((5, 12))] * 3,
        _decoded,
        lambda *qkv: ref.causal_attention(*map(_heads, qkv)).reshape(5, 12),
    )
