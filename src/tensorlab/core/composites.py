"""Nodes that a backend may evaluate in one go, each with its expansion into simpler ones."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorlab.core import expr
from tensorlab.core.dtypes import uint32
from tensorlab.core.expr import Expr, floating

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + expr.exp(-x))


def _silu(x: Expr) -> Expr:
    return x * floating("sigmoid", x)


def _silu_slope(x: Expr) -> Expr:
    s = floating("sigmoid", x)
    return s * (1 + x * (1 - s))


def _gelu_gate(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which cannot overflow to NaN as some drivers' tanh does.
    return floating("sigmoid", _GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))


def _gelu_tanh(x: Expr) -> Expr:
    return x * _gelu_gate(x)


def _gelu_tanh_slope(x: Expr) -> Expr:
    x = expr.minimum(expr.maximum(x, -30), 30)  # flat from here on; keeps 0 * inf out
    s = _gelu_gate(x)
    return s + x * s * (1 - s) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 + 0.5 * floating("erf", x * math.sqrt(0.5))


def _gelu(x: Expr) -> Expr:
    return x * _normal_cdf(x)


def _gelu_slope(x: Expr) -> Expr:
    return _normal_cdf(x) + x * expr.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _logarithm(x: Expr, base: int) -> Expr:
    # The nearest power is divided out first, so that a power of the base gives a whole number.
    estimate = expr.log(x) / math.log(base)
    reach = int(math.log(np.finfo(estimate.dtype).max, base)) - 2
    whole = expr.minimum(expr.maximum(floating("round", estimate), -reach), reach)
    return whole + expr.log(x / float(base) ** whole) / math.log(base)


# These two work with half of x, because exp(x) overflows before they do.
def _sinh(x: Expr) -> Expr:
    up, down = floating("expm1", x * 0.5), floating("expm1", x * -0.5)
    return (up - down) * 0.5 * (up + down + 2)


def _cosh(x: Expr) -> Expr:
    up, down = expr.exp(x * 0.5), expr.exp(x * -0.5)
    return 0.5 * up * up + 0.5 * down * down


_HUGE = 1e9  # from here on, x * x + 1 is x * x in every float type


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    near = expr.minimum(size, _HUGE)
    usual = floating("log1p", near + near * near / (1 + expr.sqrt(near * near + 1)))
    result = expr.where(size < _HUGE, usual, expr.log(expr.maximum(size, 1)) + math.log(2))
    return expr.where(x == 0, x, expr.where(x < 0, -result, result))  # -0 stays


def _acosh(x: Expr) -> Expr:
    above = expr.minimum(x, _HUGE) - 1
    usual = floating("log1p", above + expr.sqrt(above) * expr.sqrt(above + 2))
    return expr.where(x < _HUGE, usual, expr.log(x) + math.log(2))


def _atanh(x: Expr) -> Expr:
    return (expr.log1p(x) - expr.log1p(x * -1.0)) * 0.5


def other_leg(x: Expr) -> Expr:
    """sqrt(1 - x * x), accurate near 1."""
    return expr.sqrt((1.0 - x) * (1.0 + x))


def _softplus(x: Expr) -> Expr:
    return expr.where(x > 0, x, 0) + floating("log1p", expr.exp(-abs(x)))


def _hypot(a: Expr, b: Expr) -> Expr:
    # Scaled by a power of two, which is exact, so that the squares stay in range.
    reach, size = np.finfo(a.dtype).maxexp, expr.maximum(a.abs(), b.abs())
    limit, down, up = (2.0 ** int(reach * share) for share in (0.4, -0.55, 0.675))
    one = expr.const(1, a.dtype)
    scale = expr.where(size > limit, down, expr.where(size < 1 / limit, up, one))
    length = expr.sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale
    return expr.where((a.abs() == math.inf) | (b.abs() == math.inf), math.inf, length)


def _philox(c0: Expr, c1: Expr, c2: Expr, c3: Expr, k0: Expr, k1: Expr) -> Expr:
    """The first word of Philox4x32-10 (Salmon et al., 2011) for a counter and a key."""
    m0, m1 = expr.const(0xD2511F53, uint32), expr.const(0xCD9E8D57, uint32)
    for _ in range(10):
        high0, high1 = Expr("mulhi", uint32, (m0, c0)), Expr("mulhi", uint32, (m1, c2))
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, m1 * c2, high0 ^ c3 ^ k1, m0 * c0
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "sigmoid": _sigmoid,
    "silu": _silu,
    "silu_slope": _silu_slope,
    "gelu": _gelu,
    "gelu_slope": _gelu_slope,
    "gelu_tanh": _gelu_tanh,
    "gelu_tanh_slope": _gelu_tanh_slope,
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: _logarithm(x, 2),
    "log10": lambda x: _logarithm(x, 10),
    "softplus": _softplus,
    "asin": lambda x: floating("atan2", x, other_leg(x)),
    "acos": lambda x: floating("atan2", other_leg(x), x),
    "atan": lambda x: floating("atan2", x, 1),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "hypot": _hypot,
    "philox": _philox,
}
