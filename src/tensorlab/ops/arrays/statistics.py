"""Means, variances, norms and `logsumexp` over axes, each of which is one fused op."""

from __future__ import annotations

import math
from typing import Any

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.dtypes import DType
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Axes, Shape, as_axes
from tensorlab.engine.autograd import record, tracking
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.arrays.elementwise import astype, exp, log
from tensorlab.ops.arrays.overflow import p_norm, scaled_powers
from tensorlab.ops.arrays.reductions import reduced_layout, without_axes
from tensorlab.ops.arrays.summed import summed
from tensorlab.ops.arrays.views import expanded, reshaped
from tensorlab.runtime.contract.statistics import Statistic
from tensorlab.runtime.work import per_element

_DIVIDE = Formula(lambda total, count: total / count, "mean")
_GAP = Formula(lambda x, centre: x - centre, "std")
_SQUARED_GAP = Formula(lambda x, centre: (x - centre) ** 2, "var")
_SHIFTED_EXP = Formula(lambda x, shift: exp(x - shift), "logsumexp")
_SHIFTED_LOG = Formula(lambda total, shift: log(total) + shift, "logsumexp")


def _finite(x: Expr) -> Expr:
    return expr.where(expr.isfinite(x), x, 0)


_FINITE = Formula(_finite, "logsumexp")


@Formula
def _std(total: Expr, scale: Expr, count: Expr) -> Expr:
    variance = total / count
    flat = variance == 0  # where a bare root would have the gradient NaN
    return expr.where(flat, 0, expr.sqrt(expr.where(flat, 1, variance))) * scale


def _count(x: Tensor, axes: Shape) -> float:
    return float(math.prod(x.shape[axis] for axis in axes))


def _centre(x: Tensor, axes: Shape) -> Tensor:
    """The mean in the compute type, with `axes` kept."""
    wide = dtypes.compute_type(dtypes.float_type(x.dtype))
    return STATISTIC((x,), Statistic("mean", axes, True, wide))[0]


def _decompose(call: Call) -> Operands:
    (x,), (name, axes, keepdims, dtype, divisor) = call.inputs, call.attrs
    wide = dtypes.compute_type(dtype)
    if name == "mean":
        return (_DIVIDE.typed(dtype, x.sum(axes, keepdims=keepdims, dtype=wide), _count(x, axes)),)
    if name == "var":  # the mean is taken out first, so that a large one does not cancel
        squares = _SQUARED_GAP.typed(wide, x, _centre(x, axes))
        return (_DIVIDE.typed(dtype, squares.sum(axes, keepdims=keepdims), divisor),)
    if name == "std":
        gaps = _GAP.typed(wide, x, _centre(x, axes))
        result = _std.typed(dtype, *scaled_powers(gaps, 2, axes), divisor)
    elif name == "norm":
        result = p_norm(x, 2, axes)
    else:
        kept = without_axes(x.shape, axes, True)
        top = x.max(axes, keepdims=True) if x.size else filled(x.device, wide, kept, 0.0)
        shift = _FINITE.typed(wide, top)
        total = _SHIFTED_EXP.typed(wide, x, shift).sum(axes, keepdims=True)
        result = _SHIFTED_LOG.typed(dtype, total, shift)
    return (reshaped(result, without_axes(x.shape, axes, keepdims)),)


STATISTIC = Op("statistic", reduced_layout, _decompose, work=per_element(2))

_GAP_SLOPE = Formula(lambda dy, x, centre, count: dy / count * 2 * (x - centre), "var_backward")
_POWER = Formula(lambda x, y: exp(x - _finite(y)), "logsumexp_backward")
_SHARE = Formula(lambda dy, x, y, total: _POWER(x, y) * (dy / total), "logsumexp_backward")


def _over(x: Expr, root: Expr) -> Expr:
    """A root of 0 gets the gradient 0, as in PyTorch."""
    return expr.where(root == 0, 0, x / expr.where(root == 0, 1, root))


_STD_SLOPE = Formula(lambda dy, x, centre, y, n: _over(x - centre, y) * (dy / n), "std_backward")
_NORM_SLOPE = Formula(lambda dy, x, y: _over(x, y) * dy, "norm_backward")


def _gradient(attrs: Statistic, dy: Tensor, x: Tensor, y: Tensor | None = None) -> Tensor:
    name, axes, _, wide, divisor = attrs
    kept = without_axes(x.shape, axes, True)
    dy, y = reshaped(dy, kept), y if y is None else reshaped(y, kept)
    if name == "var":
        return _GAP_SLOPE.typed(x.dtype, dy, x, _centre(x, axes), divisor)
    if name == "std":
        return _STD_SLOPE.typed(x.dtype, dy, x, _centre(x, axes), y, divisor)
    if name == "norm":
        return _NORM_SLOPE.typed(x.dtype, dy, x, y)
    total = summed(_POWER, wide, x, y, axes=axes, keepdims=True)  # 1, but for a large y's rounding
    return _SHARE.typed(x.dtype, dy, x, y, total)


def statistic(
    op: str, name: str, x: Tensor, axis: Axes, keepdims: bool, correction: float = 0
) -> Tensor:
    """The statistic `name` of a user's `x`, with its gradient."""
    axes = tuple(sorted(as_axes(op, axis, check_tensor(op, "x", x).ndim)))
    dtype: DType = dtypes.float_type(x.dtype)
    wide, count, shape = dtypes.compute_type(dtype), _count(x, axes), x.shape
    divisor = max(count - checks.number(op, "correction", correction), 0.0)
    stored = wide if name != "mean" and tracking((x,)) else dtype  # a gradient reads it unrounded
    attrs = Statistic(name, axes, bool(keepdims), stored, divisor)
    (y,) = STATISTIC((x,), attrs)

    def rule(needs: Any, dy: Tensor, *saved: Tensor) -> tuple[Tensor]:
        if saved:
            return (_gradient(attrs, dy, *saved),)
        share = reshaped(_DIVIDE.typed(wide, dy, count), without_axes(shape, axes, True))
        return (expanded(share, shape),)

    saved = () if name == "mean" else (x,) if name == "var" else (x, y)
    return astype(record(op, y, (x,), rule, *saved), dtype)


@replayed
@labelled
def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The average over `axis`, or over all axes. Integers give float32.

    >>> tl.mean(tl.tensor([[1, 2], [3, 5]]), axis=0).tolist()
    [2.0, 3.5]
    """
    return statistic("mean", "mean", x, axis, keepdims)


@replayed
@labelled
def var(x: Tensor, axis: Axes = None, *, keepdims: bool = False, correction: float = 0) -> Tensor:
    """The variance over `axis`, or over all axes.

    The squared deviations of the `N` values are divided by `N - correction`. The default is
    NumPy's. Pass `correction=1` for PyTorch's.
    """
    return statistic("var", "var", x, axis, keepdims, correction)


@replayed
@labelled
def std(x: Tensor, axis: Axes = None, *, keepdims: bool = False, correction: float = 0) -> Tensor:
    """The standard deviation over `axis`, or over all axes: the square root of `var`."""
    return statistic("std", "std", x, axis, keepdims, correction)


@replayed
@labelled
def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, or over all axes, computed without overflow."""
    return statistic("logsumexp", "logsumexp", x, axis, keepdims)
