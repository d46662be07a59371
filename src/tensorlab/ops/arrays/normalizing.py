"""Ops that bring values into range."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Axes, as_axis, dense
from tensorlab.engine.autograd import record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, check_tensor
from tensorlab.ops.arrays.overflow import root, scaled_powers
from tensorlab.ops.arrays.statistics import STATISTIC
from tensorlab.ops.arrays.summed import summed
from tensorlab.runtime.contract.statistics import Statistic
from tensorlab.runtime.work import per_element


@Formula
def _nan_to_num(x: Expr, nan: Expr, posinf: Expr, neginf: Expr) -> Expr:
    finite = expr.where(x == math.inf, posinf, expr.where(x == -math.inf, neginf, x))
    return expr.where(expr.isnan(x), nan, finite)


@replayed
@labelled
def nan_to_num(
    x: Tensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, by default with 0 and the dtype's largest magnitudes."""
    op = "nan_to_num"
    if check_tensor(op, "x", x).dtype not in dtypes.FLOATS:
        return x.copy()
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    above = largest if posinf is None else checks.real(op, "posinf", posinf)
    below = -largest if neginf is None else checks.real(op, "neginf", neginf)
    return _nan_to_num(x, checks.real(op, "nan", nan), above, below)


_ROOT = Formula(root, "normalize")


@Formula
def _normalize(x: Expr, norm: Expr, scale: Expr, eps: Expr) -> Expr:
    is_small = norm * scale < eps
    return x / expr.where(is_small, 1, scale) / expr.where(is_small, eps, norm)


def _divided_by_norm(x: Tensor, p: float, axes: Axes, eps: float) -> Tensor:
    total, scale = scaled_powers(x, p, axes)
    return _normalize.typed(x.dtype, x, _ROOT(total, 1 / p), scale, eps)


_POWER = Formula(lambda x, top: expr.floating("exp", x - top), "softmax")
_SHARE = Formula(lambda power, total: power / total, "softmax")
_LOG_SHARE = Formula(lambda x, top, total: x - top - expr.log(total), "log_softmax")


def _decompose(call: Call) -> Operands:
    (x,), (name, axes, _, dtype, eps) = call.inputs, call.attrs
    if name == "normalize":
        return (_divided_by_norm(x, 2, axes, eps),)
    top = x.max(axes, keepdims=True)
    powers = _POWER.typed(dtypes.compute_type(dtype), x, top)
    total = powers.sum(axes, keepdims=True)
    if name == "softmax":
        return (_SHARE.typed(dtype, powers, total),)
    return (_LOG_SHARE.typed(dtype, x, top, total),)


RESCALE = Op("rescale", lambda _, x: (dense(x.dtype, x.shape),), _decompose, work=per_element(5))

_ALONG = Formula(lambda dy, x, norm, eps: dy * (x / expr.maximum(norm, eps)), "normalize_backward")


@Formula
def _normalize_backward(dy: Expr, x: Expr, norm: Expr, along: Expr, eps: Expr) -> Expr:
    divisor = expr.maximum(norm, eps)
    return (dy - x / divisor * expr.where(norm < eps, 0, along)) / divisor


@replayed
@labelled
def normalize(x: Tensor, *, p: float = 2.0, axis: int | None = None, eps: float = 1e-12) -> Tensor:
    """Divide `x` by its `p`-norm along `axis`, or by `eps` where the norm is smaller.

    The default axis is 1, as in PyTorch, or 0 for a vector.
    """
    op = "normalize"
    check_float(op, "x", x)
    axis = as_axis(op, min(1, x.ndim - 1) if axis is None else axis, x.ndim)
    p, eps = checks.number(op, "p", p, above=0), checks.number(op, "eps", eps, minimum=0)
    if p != 2:
        return _divided_by_norm(x, p, axis, eps)
    axes, wide = (axis,), dtypes.compute_type(x.dtype)

    def rule(needs: Any, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        (norm,) = STATISTIC((x,), Statistic("norm", axes, True, wide))
        along = summed(_ALONG, wide, dy, x, norm, eps, axes=axes, keepdims=True)
        return (_normalize_backward.typed(x.dtype, dy, x, norm, along, eps),)

    (y,) = RESCALE((x,), Statistic(op, axes, True, x.dtype, eps))
    return record(op, y, (x,), rule, x)
