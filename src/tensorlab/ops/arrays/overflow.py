"""Keeps sums and norms from leaving the range of their type unnoticed."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorlab.core import dtypes, expr
from tensorlab.core.dtypes import DType
from tensorlab.core.expr import Expr
from tensorlab.core.layout import Axes
from tensorlab.engine.formula import Formula
from tensorlab.engine.tensor import Tensor
from tensorlab.ops.arrays.gather import check_on_device
from tensorlab.runtime.contract.kernels import Overflow

# NaN passes: it is the estimate of a product that overflowed before it met a zero.
_IS_NEAR = Formula(lambda total, estimate, gap: ~(abs(estimate - total) > gap), "check")


def exactly(
    op: str, total: Callable[[DType], Tensor], x: Tensor, dtype: DType, terms: int | None
) -> Tensor:
    """`total(dtype)`, which is a sum of `terms` elements of `x`, or else any result of `x`.

    If it is an integer that has wrapped, the next wait raises. That is found by computing it again
    in floats, since a wrapped result is off by at least the whole range of its type.
    """
    result = total(dtype)
    if not result.size or not may_overflow(x, dtype, terms):
        return result
    low, high = dtypes.integer_range(dtype)
    estimate = total(_widest_float(x))
    check_on_device(_IS_NEAR(result, estimate, (high - low) / 2), overflow_of(op, x, dtype))
    return result


def may_overflow(x: Tensor, dtype: DType, terms: int | None) -> bool:
    """Whether a result, as in `exactly`, could be an integer that `dtype` does not have."""
    if dtype not in dtypes.INTEGERS or not x.size:
        return False
    low, high = dtypes.integer_range(dtype)
    least, most = dtypes.integer_range(x.dtype) if x.dtype in dtypes.INTEGERS else (0, 1)
    return terms is None or least * terms < low or most * terms > high


def _widest_float(x: Tensor) -> DType:
    return dtypes.float64 if dtypes.float64 in x.device.dtypes else dtypes.float32


def overflow_of(op: str, x: Tensor, dtype: DType) -> Overflow:
    """The error's message, which names a wider type that the device of `x` has."""
    has_room = dtype != dtypes.int64 and dtypes.int64 in x.device.dtypes
    wider = dtypes.int64 if has_room else _widest_float(x)
    remedy = "pass" if op in ("sum", "prod", "cumsum", "cumprod") else "make the operands with"
    return Overflow(f"{op}: the result does not fit {dtype.name}; {remedy} dtype=tl.{wider.name}")


@Formula
def _norm_scale(extreme: Expr, bound: Expr) -> Expr:
    """What to divide a vector by, so that the powers in its norm stay in range.

    `extreme` is the magnitude with the largest power, and `bound` the largest that is safe. An
    ordinary vector is divided by 1, which rounds nothing.
    """
    is_far = (extreme > bound) | (extreme * bound < 1)
    return expr.where(is_far & (extreme > 0) & (extreme < math.inf), extreme, 1)


# A norm grows in proportion to its vector, so the scale needs no gradient.
_MAGNITUDE = Formula(abs, "norm")
_SQUARE = Formula(lambda x, scale: (x / scale) ** 2, "norm")
_POWER = Formula(lambda x, scale, p: abs(x / scale) ** p, "norm")


def scaled_powers(x: Tensor, p: float, axes: Axes) -> tuple[Tensor, Tensor]:
    """The sum of the powers of `x / scale` with `axes` kept, and that scale."""
    wide = dtypes.compute_type(x.dtype)
    bound = 2.0 ** min(80 / abs(p), 120)  # its power leaves float32 room for any number of terms
    pick = Tensor.sum if not x.size else Tensor.max if p > 0 else Tensor.min
    scale = _norm_scale(pick(_MAGNITUDE.typed(wide, x.detach()), axes, keepdims=True), bound)
    powers = _SQUARE.typed(wide, x, scale) if p == 2 else _POWER.typed(wide, x, scale, p)
    return powers.sum(axes, keepdims=True), scale


def root(total: Expr, exponent: Expr) -> Expr:
    """`total ** exponent`. A total of 0 gets the gradient 0, as in PyTorch."""
    flat = (total == 0) & (exponent > 0)
    return expr.where(flat, 0, expr.where(flat, 1, total) ** exponent)


@Formula
def _norm(total: Expr, scale: Expr, exponent: Expr) -> Expr:
    return root(total, exponent) * scale


def p_norm(x: Tensor, p: float, axes: Axes) -> Tensor:
    """`sum(abs(x) ** p) ** (1 / p)` with `axes` kept. It is finite if the result fits its type."""
    return _norm(*scaled_powers(x, p, axes), 1 / p)
