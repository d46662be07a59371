"""The fused optimizer step and the norm that it clips by."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import tensorlab as tl
from tensorlab.ops.optimizer import optimizer_step, sum_squares, sum_squares_pair
from tensorlab.runtime.contract.kernels import MOMENTS, StepScalars, shrink
from tensorlab.testing.case import Case
from tensorlab.testing.cases import OTHER_FLOATS
from tensorlab.testing.inputs import Input, given, uniform

_LR, _DECAY, _BETA1, _BETA2, _EPS = 0.25, 0.1, 0.8, 0.9, 1e-3
_SMALL_LR = 3e-4


def _stepped(*tensors: tl.Tensor, kind: str, limit: float | None) -> list[tl.Tensor]:
    """Two steps. `tensors` are the parameters, then their gradients for each step."""
    count = len(tensors) // 3
    params = [x.requires_grad_() for x in tensors[:count]]
    options: dict[str, Any] = {"lr": _LR, "weight_decay": _DECAY, "max_grad_norm": limit}
    optimizer = (
        tl.optim.AdamW(params, betas=(_BETA1, _BETA2), eps=_EPS, **options)
        if kind == "adamw"
        else tl.optim.SGD(params, momentum=_BETA1 * (kind == "momentum"), **options)
    )
    for step in (1, 2):
        for x, gradient in zip(params, tensors[step * count :], strict=False):
            x.grad = gradient
        optimizer.step()
    return params


def _reference(*arrays: Any, kind: str, limit: float | None) -> list[Any]:
    count, results = len(arrays) // 3, []
    norms = [math.sqrt(sum(np.sum(g * g) for g in arrays[t * count :][:count])) for t in range(3)]
    for position, p in enumerate(arrays[:count]):
        m = v = 0
        for step in (1, 2):
            g = arrays[step * count + position] * min(1, (limit or math.inf) / norms[step])
            if kind == "adamw":
                m, v = _BETA1 * m + (1 - _BETA1) * g, _BETA2 * v + (1 - _BETA2) * g**2
                direction = m / (1 - _BETA1**step) / (np.sqrt(v / (1 - _BETA2**step)) + _EPS)
                p = p - _LR * (_DECAY * p + direction)
            else:
                m = _BETA1 * (kind == "momentum") * m + g + _DECAY * p
                p = p - _LR * m
        results.append(p)
    return results


def _optimizers() -> Iterator[Case]:
    def case(kind: str, limit: float | None, params: list[Input]) -> Case:
        run, reference = (partial(f, kind=kind, limit=limit) for f in (_stepped, _reference))
        op, returns = "AdamW" if kind == "adamw" else "SGD", [x.dtype for x in params]
        label = f"{kind} limit={limit}"
        return Case(op, params * 3, run, reference, label=label, returns=returns, floor=1)

    for kind, limit in itertools.product(("sgd", "momentum", "adamw"), (None, 3.0)):
        yield case(kind, limit, [Input((3, 67)), Input(()), Input((17,), view="offset")])
        yield case(kind, limit, [Input((131, 521)), Input((1031,))])
    yield case("adamw", 1e6, [Input((19,))])
    yield case("adamw", 3.0, [Input((5, 7), view="transposed"), Input((0,))])
    yield case("adamw", 3.0, [Input((n,)) for n in range(1, 71)])
    for dtype in OTHER_FLOATS:
        yield case("adamw", 3.0, [Input((67,), dtype)])
    yield case("momentum", None, [Input((67,)), Input((19,), tl.bfloat16)])

    for inputs in [
        [Input((1,))],
        [Input((3, 67)), Input((17,), tl.float16), Input((521,), tl.bfloat16, "offset")],
        [Input((2**20 + 3,), values=uniform(0.09, 0.11)), Input((5,))],
    ]:
        yield Case(
            "sum_squares",
            inputs,
            lambda *tensors: sum_squares(tensors),
            lambda *arrays: sum(np.sum(x * x) for x in arrays),
        )
    for size in (67, 20_000):
        yield Case(
            "sum_squares_pair",
            [Input((size,), values=uniform(1e12, 1e15)), Input((19,), tl.bfloat16)],
            lambda *tensors: list(sum_squares_pair(tensors)),
            lambda large, small: [np.sum(large**2), np.sum((large * shrink(tl.float32)) ** 2)],
        )
    huge = Input((131,), values=uniform(-1e30, 1e30))
    for kind in ("sgd", "adamw"):  # the squares of these gradients overflow
        run, reference = (partial(f, kind=kind, limit=3.0) for f in (_stepped, _reference))
        op, inputs = "AdamW" if kind == "adamw" else "SGD", [Input((131,)), huge, huge]
        yield Case(op, inputs, run, reference, label="huge gradients", floor=1)


def _mixed(p: tl.Tensor, g: tl.Tensor, *moments: tl.Tensor, kind: str) -> list[tl.Tensor]:
    """Two steps too small for `p` to hold. The results are float32, with p + remainder first."""
    state = [p, *moments, tl.zeros_like(p, dtype=tl.float32)]
    control = tl.tensor([4.0, 0.0, 2.0, 3.0], device=p.device)  # the squares, and both corrections
    rates = {"beta1": _BETA1, "rest1": 1 - _BETA1, "beta2": _BETA2, "rest2": 1 - _BETA2}
    for _ in range(2):
        scalars = StepScalars(lr=_SMALL_LR, eps=_EPS, max_norm=1.0, **rates)
        optimizer_step(kind, [g], state, control, scalars)
    return [p.astype(tl.float32) + state[-1], *moments]


def _mixed_reference(p: Any, g: Any, *moments: Any, kind: str) -> list[Any]:
    direction = g = g / 2
    for _ in range(2):
        if kind == "momentum":
            moments = (direction := _BETA1 * moments[0] + g,)
        if kind == "adamw":
            m, v = moments
            moments = _BETA1 * m + (1 - _BETA1) * g, _BETA2 * v + (1 - _BETA2) * g**2
            direction = moments[0] * 2 / (np.sqrt(moments[1] * 3) + _EPS)
        p = p - _SMALL_LR * direction
    return [p, *moments]


def _mixed_steps() -> Iterator[Case]:
    for kind, half in itertools.product(("sgd", "momentum", "adamw"), (tl.bfloat16, tl.float16)):
        run, reference = (partial(f, kind=kind) for f in (_mixed, _mixed_reference))
        moments = [Input((3, 67), values=uniform(0.1, 2))] * MOMENTS[kind]
        inputs, returns = [*[Input((3, 67), half)] * 2, *moments], [tl.float32] * (1 + len(moments))
        yield Case("mixed_step", inputs, run, reference, label=kind, returns=returns, floor=1)


def _updated(*tensors: tl.Tensor, kind: str) -> list[tl.Tensor]:
    p, g, m, v, total = map(tl.Matrix.from_tensor, tensors)
    config = tl.OptimizerUpdateConfig(kind, _LR, _BETA1, _BETA2, _EPS, _DECAY, 0.5, 0.25, 2.0)
    p.optimizer_update(g, m, v, total, config)
    return [p.tensor, m.tensor, v.tensor]


def _update_reference(p: Any, g: Any, m: Any, v: Any, total: Any, kind: str) -> list[Any]:
    if not np.isfinite(total):
        return [p, m, v]
    direction = g = g * 2 / np.sqrt(total) if total > 4 else g
    if kind == "momentum":
        direction = m = _BETA1 * m + g
    if kind == "adamw":
        m, v = _BETA1 * m + (1 - _BETA1) * g, _BETA2 * v + (1 - _BETA2) * g**2
        direction = m / 0.5 / (np.sqrt(v / 0.25) + _EPS)
    return [p * (1 - _LR * _DECAY) - _LR * direction, m, v]


def cases() -> Iterator[Case]:
    yield from _optimizers()
    yield from _mixed_steps()
    state = [*[Input((3, 19))] * 3, Input((3, 19), values=uniform(0.1, 2))]
    for kind, total in itertools.product(("sgd", "momentum", "adamw"), (0, 25, np.inf, np.nan)):
        run, reference = (partial(f, kind=kind) for f in (_updated, _update_reference))
        inputs, label = [*state, given([[total]])], f"{kind} total={total}"
        yield Case("Matrix.optimizer_update", inputs, run, reference, label=label)
