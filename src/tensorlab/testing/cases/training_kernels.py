"""RoPE, and the kernels that `tl.ops` offers to hand-written training loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tensorlab as tl
from tensorlab.core.dtypes import DType
from tensorlab.testing import references as ref
from tensorlab.testing.case import Case
from tensorlab.testing.cases import FLOATS, OTHER_FLOATS
from tensorlab.testing.inputs import VIEWS, Input, given, integers, normal, uniform

# fmt: off
_NF4 = (
    -1.0, -0.6961928, -0.5250731, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.7229568, 1.0,
)
# fmt: on


def _turned(x: Any, positions: Any = None, *, style: str, theta: float, sign: int = 1) -> Any:
    """Each pair as a complex number, times one of length 1."""
    tokens, _, width = x.shape[-3:]
    positions = np.arange(tokens) if positions is None else positions
    if positions.ndim == 2:
        positions = positions.reshape(-1, *[1] * (x.ndim - 4), tokens)
    p = np.arange(width // 2)
    real, imaginary = (2 * p, 2 * p + 1) if style == "interleaved" else (p, p + width // 2)
    angles = positions[..., None, None] * theta ** (-2 * p / width)
    z, y = (x[..., real] + 1j * x[..., imaginary]) * np.exp(sign * 1j * angles), np.empty_like(x)
    y[..., real], y[..., imaginary] = z.real, z.imag
    return y


def _rope(inputs: list[Input], style: str, theta: float = 10000.0, **options: Any) -> list[Case]:
    forward, back = (partial(_turned, style=style, theta=theta, sign=sign) for sign in (1, -1))
    run, run_back = (partial(f, style=style, theta=theta) for f in (tl.rope, tl.ops.rope_backward))
    options["label"] = f"{style} theta={theta:g}"
    return [
        Case("rope", inputs, run, forward, gradient=lambda dy, x, *at: back(dy, *at), **options),
        Case("rope_backward", inputs, run_back, back, **options),
    ]


def _ropes(style: str) -> Iterator[Case]:
    def positions(*shape: int, limit: int = 20) -> Input:
        return Input(shape, tl.int32, values=integers(0, limit))

    for shape in [(5, 1, 2), (2, 7, 3, 10), (1, 19, 2, 64), (0, 3, 1, 4)]:
        yield from _rope([Input(shape)], style)
    for rows in [(7,), (1, 7), (2, 7)]:
        yield from _rope([Input((2, 7, 3, 8)), positions(*rows)], style, 500.0)
    yield from _rope([Input((2, 2, 7, 1, 8)), positions(2, 7)], style)
    between = Input((7,), values=uniform(-9, 9), constant=True)
    yield from _rope([Input((7, 2, 8)), between], style)
    for view in VIEWS:
        yield from _rope([Input((2, 7, 3, 8), view=view)], style, dy_view=view)
    for dtype in OTHER_FLOATS:
        yield from _rope([Input((2, 7, 3, 8), dtype), positions(7, limit=1000)], style)
    # A float32 angle of up to 4096 is itself rounded by up to 1.2e-4.
    yield from _rope([Input((33, 2, 128)), positions(33, limit=4096)], style, 1e6, slack=50)

    for dtype, position, expected in [
        (tl.float32, 5, [0.2836622, -0.9589243]),
        (tl.bfloat16, 257, [0.8193, -0.5734]),  # bfloat16 itself cannot hold this position
    ]:
        x, known = given([[[[1, 0]]]] * 2, dtype), np.reshape([expected] * 2, (2, 1, 1, 2))
        run = partial(tl.rope, positions=[position], style=style)
        yield Case("rope", [x], run, lambda x, y=known: y, label=f"{style} at {position}")


def _silu() -> Iterator[Case]:
    def reference(x: Any, dy: Any) -> Any:
        return dy * ref.sigmoid(x) * (1 + x * ref.sigmoid(-x))

    case = partial(Case, "silu_backward", run=tl.ops.silu_backward, reference=reference, floor=1)
    for dtype in FLOATS:
        yield case([Input((3, 67), dtype, values=normal(3))] * 2)
    yield case([Input((5, 7), view="transposed"), Input((5, 7), view="strided")])
    yield case([given([-1e30, -200, -88, 0, 88, 200, 1e30]), Input((7,))], label="extremes")


def _gemm() -> Iterator[Case]:
    shapes = [((), 1, 1, 1), ((), 67, 129, 35), ((2,), 3, 4, 5), ((), 0, 3, 2), ((), 2, 3, 0)]
    for (batch, m, k, n), dtype in [
        *((shape, tl.float32) for shape in shapes),
        *((((), 5, 19, 7), dtype) for dtype in FLOATS),
    ]:
        a, b, dc = (Input((*batch, *shape), dtype) for shape in ((m, k), (k, n), (m, n)))
        for op, inputs, sum_over in [
            ("gemm_backward_a", [dc, b], "...mn,...kn->...mk"),
            ("gemm_backward_b", [a, dc], "...mk,...mn->...kn"),
        ]:
            yield Case(op, inputs, getattr(tl.ops, op), partial(np.einsum, sum_over))


def _rms_norm() -> Iterator[Case]:
    def case(x: Input, weight: Input, eps: float = 1e-6) -> Case:
        return Case(
            "rms_norm_backward",
            [x, weight, x],
            partial(tl.ops.rms_norm_backward, eps=eps),
            lambda x, weight, dy: ref.norm_gradient(dy, x, weight, eps=eps, centered=False)[:2],
            label=f"eps={eps}",
            returns=[x.dtype, weight.dtype],
        )

    for shape in [(7,), (2, 3, 33), (131, 257), (0, 5)]:
        yield case(Input(shape), Input(shape[-1:]))
    yield case(Input((5, 19), view="transposed"), Input((19,), view="strided"), eps=0.5)
    for dtype in OTHER_FLOATS:
        yield case(Input((5, 19), dtype), Input((19,), dtype))
    yield case(Input((5, 19), tl.bfloat16), Input((19,)))


def _adamw(step: int, **settings: Any) -> Case:
    def run(p: tl.Tensor, g: tl.Tensor, m: tl.Tensor, v: tl.Tensor) -> list[tl.Tensor]:
        tl.ops.adamw_step(p, g, m, v, step=step, **settings)
        return [p, m, v]

    def reference(p: Any, g: Any, m: Any, v: Any) -> list[Any]:
        beta1, beta2 = settings["betas"]
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        direction = m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + settings["eps"])
        return [p - settings["lr"] * (settings["weight_decay"] * p + direction), m, v]

    return Case("adamw_step", [], run, reference, label=f"step={step}")


def _adamw_steps() -> Iterator[Case]:
    layouts = [Input((3, 67), dtype) for dtype in FLOATS] + [Input((5, 7), view="transposed")]
    for step, x in itertools.product((1, 1000), layouts):
        case = _adamw(step, lr=0.1, betas=(0.8, 0.99), eps=1e-3, weight_decay=0.2)
        yield replace(case, inputs=[x, x, x, replace(x, values=uniform(0.1, 2))])
    yield replace(
        _adamw(1, lr=0.1, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01),
        inputs=[given([value]) for value in (1, 2, 0, 0)],
        reference=lambda *_: [[0.899], [0.2], [0.004]],
    )


def _nf4(dtype: DType, n: int, block_size: int, order: str) -> Case:
    def reference(packed: Any, scales: Any) -> Any:
        data = packed.astype(packed.dtype.newbyteorder("<")).view(np.uint8)
        codes = np.stack([data % 16, data // 16][:: 1 if order == "low_first" else -1], -1)
        return np.array(_NF4)[codes.ravel()[:n]] * scales[np.arange(n) // block_size]

    inputs = [Input((-(-n // (2 * dtype.itemsize)),), dtype), Input((-(-n // block_size),))]
    run = partial(tl.ops.nf4_dequantize, n=n, block_size=block_size, nibble_order=order)
    return Case("nf4_dequantize", inputs, run, reference, label=f"{order} block={block_size}")


def cases() -> Iterator[Case]:
    for style in ("interleaved", "half"):
        yield from _ropes(style)
    for family in (_silu, _gemm, _rms_norm, _adamw_steps):
        yield from family()
    for dtype, order in itertools.product((tl.uint8, tl.uint32), ("low_first", "high_first")):
        for n, block_size in [(1, 64), (256, 64), (131, 7)]:
            yield _nf4(dtype, n, block_size, order)
