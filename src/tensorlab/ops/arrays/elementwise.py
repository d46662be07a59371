"""Arithmetic, comparisons and the usual functions. Operands broadcast; gradients are derived."""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorlab.core import dtypes, expr
from tensorlab.core.errors import DTypeError
from tensorlab.core.expr import Expr, floating
from tensorlab.core.labels import labelled
from tensorlab.engine.autograd import record
from tensorlab.engine.formula import Formula, converted
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Operand, Tensor, check_tensor

FORMULAS: dict[str, Formula] = {}  # by name, for the in-place operators


def elementwise(function: Callable[..., Any]) -> Formula:
    """Turn a function of numbers into an op: one kernel on every backend, with its gradient.

    The function is traced once for each set of argument types. It may use Python's operators and
    tensorlab's elementwise functions; `tl.where` stands in for `if`.

    >>> @tl.elementwise
    ... def leaky(x, slope):
    ...     return tl.where(x > 0, x, slope * x)
    >>> leaky(tl.tensor([-2.0, 3.0]), 0.25).tolist()
    [-0.5, 3.0]
    """
    if not callable(function):
        raise DTypeError(f"elementwise: expected a function, got {type(function).__name__}")
    return _UserFormula(function)


class _UserFormula(Formula):
    """Takes its arguments by name too, as the function did."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(function, name)
        # Recordings outlive the op, and must not keep what the function refers to, such as a model.
        itself: Any = weakref.ref(self)
        self._direct = lambda *args: itself()._called(*args)

    def __call__(self, *args: Any, **named: Any) -> Tensor:
        if named:
            bound = inspect.signature(self.function).bind(*args, **named)
            bound.apply_defaults()
            if bound.kwargs:
                raise DTypeError(
                    f"{self.__name__}: a traced function takes no keyword-only options"
                )
            args = bound.args
        return super().__call__(*args)


class _Division(Formula):
    """The quotient is a float, so a Python integer need not fit the tensor's type."""

    def _adjusted(self, args: tuple[Any, ...]) -> Sequence[Any]:
        return [float(x) if type(x) is int else x for x in args]


class _Comparison(Formula):
    """Compares a tensor with a Python number as NumPy does: in the tensor's own type."""

    def _adjusted(self, args: tuple[Any, ...]) -> Sequence[Any]:
        return (seen_by(args[0], args[1]), seen_by(args[1], args[0])) if len(args) == 2 else args


def seen_by(value: Any, other: Any) -> Any:
    """`value`, adjusted so that comparing it with the tensor `other` gives NumPy's answer.

    A number is rounded to a 16-bit float's type. An integer out of range becomes an infinity.
    """
    if type(value) not in (int, float) or not isinstance(other, Tensor):
        return value
    if other.dtype in dtypes.HALVES:
        with np.errstate(over="ignore"):
            return float(other.dtype.type(float(value)))
    if type(value) is int and other.dtype in dtypes.INTEGERS:
        low, high = dtypes.integer_range(other.dtype)
        return -math.inf if value < low else math.inf if value > high else value
    return value


def _op(
    name: str, doc: str, function: Callable[..., Expr], kind: type[Formula] = Formula
) -> Formula:
    if function.__name__ == "<lambda>":
        function.__qualname__ = name  # for Python's own message about the number of arguments
    formula = kind(function, name)
    vars(formula).update(__doc__=doc, __module__=__name__, __qualname__=name)
    FORMULAS[name] = formula
    return formula


def _float_function(name: str, doc: str) -> Formula:
    return _op(name, doc, lambda x: floating(name, x))


def _rounding(name: str, doc: str) -> Formula:
    return _op(name, doc, lambda x: floating(name, x) if x.dtype in dtypes.FLOATS else x)


def _truth(x: expr.Value) -> Expr:
    return expr.cast(expr.unify(x)[0], dtypes.bool_)


def _logaddexp(a: Expr, b: Expr) -> Expr:
    a, b = expr.floats(a, b)
    high, low = expr.maximum(a, b), expr.minimum(a, b)
    gap = expr.where(high == low, 0, low - high)  # equal infinities would give NaN
    return high + floating("softplus", gap)


add = _op("add", "The sum `a + b`.", lambda a, b: a + b)
subtract = _op("subtract", "The difference `a - b`.", lambda a, b: a - b)
multiply = _op("multiply", "The product `a * b`.", lambda a, b: a * b)
divide = _op(
    "divide", "The quotient `a / b`. Integers give float32.", lambda a, b: a / b, _Division
)
floor_divide = _op(
    "floor_divide", "`a // b`, rounded down. An integer divided by 0 gives 0.", lambda a, b: a // b
)
remainder = _op("remainder", "`a % b`, which has the sign of `b`.", lambda a, b: a % b)
maximum = _op("maximum", "The larger of `a` and `b`, or NaN if either is NaN.", expr.maximum)
minimum = _op("minimum", "The smaller of `a` and `b`, or NaN if either is NaN.", expr.minimum)
logaddexp = _op("logaddexp", "`log(exp(a) + exp(b))`, computed without overflow.", _logaddexp)
hypot = _op(
    "hypot",
    "`sqrt(a * a + b * b)`, computed without overflow.",
    lambda a, b: floating("hypot", a, b),
)
atan2 = _op("atan2", "The angle of `(x, y)`, in radians.", lambda y, x: floating("atan2", y, x))

equal = _op("equal", "Whether `a == b`.", lambda a, b: a == b, _Comparison)
not_equal = _op("not_equal", "Whether `a != b`.", lambda a, b: a != b, _Comparison)
less = _op("less", "Whether `a < b`.", lambda a, b: a < b, _Comparison)
less_equal = _op("less_equal", "Whether `a <= b`.", lambda a, b: a <= b, _Comparison)
greater = _op("greater", "Whether `a > b`.", lambda a, b: a > b, _Comparison)
greater_equal = _op("greater_equal", "Whether `a >= b`.", lambda a, b: a >= b, _Comparison)

bitwise_and = _op("bitwise_and", "The bitwise and, `a & b`.", lambda a, b: a & b)
bitwise_or = _op("bitwise_or", "The bitwise or, `a | b`.", lambda a, b: a | b)
bitwise_xor = _op("bitwise_xor", "The bitwise exclusive or, `a ^ b`.", lambda a, b: a ^ b)
bitwise_invert = _op("bitwise_invert", "`~x`, which flips every bit.", lambda x: ~x)
bitwise_left_shift = _op("bitwise_left_shift", "`a << b`, for integers.", lambda a, b: a << b)
bitwise_right_shift = _op("bitwise_right_shift", "`a >> b`, for integers.", lambda a, b: a >> b)
logical_and = _op("logical_and", "Whether both are non-zero.", lambda a, b: _truth(a) & _truth(b))
logical_or = _op("logical_or", "Whether either is non-zero.", lambda a, b: _truth(a) | _truth(b))
logical_xor = _op(
    "logical_xor", "Whether just one is non-zero.", lambda a, b: _truth(a) ^ _truth(b)
)
logical_not = _op("logical_not", "Whether `x` is zero.", lambda x: ~_truth(x))

negative = _op("negative", "The negation `-x`.", lambda x: -x)
abs = _op("abs", "The absolute value.", lambda x: x.__abs__())
sign = _op("sign", "-1, 0 or 1, by the sign of `x`. NaN stays NaN.", expr.sign)
square = _op("square", "The square `x * x`.", lambda x: x * x)
reciprocal = _op("reciprocal", "The reciprocal `1 / x`.", lambda x: 1 / x)
sqrt = _float_function("sqrt", "The square root.")
rsqrt = _op("rsqrt", "The reciprocal square root, `1 / sqrt(x)`.", lambda x: 1 / expr.sqrt(x))
exp = _float_function("exp", "e to the power `x`.")
expm1 = _float_function("expm1", "`exp(x) - 1`, accurate near 0.")
exp2 = _float_function("exp2", "2 to the power `x`.")
log = _float_function("log", "The natural logarithm.")
log1p = _op("log1p", "`log(1 + x)`, accurate near 0.", expr.log1p)
log2 = _float_function("log2", "The logarithm to base 2.")
log10 = _float_function("log10", "The logarithm to base 10.")
sin = _float_function("sin", "The sine of an angle in radians.")
cos = _float_function("cos", "The cosine of an angle in radians.")
tan = _float_function("tan", "The tangent of an angle in radians.")
asin = _float_function("asin", "The inverse sine.")
acos = _float_function("acos", "The inverse cosine.")
atan = _float_function("atan", "The inverse tangent.")
sinh = _float_function("sinh", "The hyperbolic sine.")
cosh = _float_function("cosh", "The hyperbolic cosine.")
tanh = _float_function("tanh", "The hyperbolic tangent.")
asinh = _float_function("asinh", "The inverse hyperbolic sine.")
acosh = _float_function("acosh", "The inverse hyperbolic cosine.")
atanh = _float_function("atanh", "The inverse hyperbolic tangent.")
erf = _float_function("erf", "The error function.")
floor = _rounding("floor", "Round down.")
ceil = _rounding("ceil", "Round up.")
round = _rounding("round", "Round to the nearest whole number, and a half to the even one.")
trunc = _rounding("trunc", "Round towards zero.")
isnan = _op("isnan", "Whether `x` is NaN.", expr.isnan)
isfinite = _op("isfinite", "Whether `x` is neither infinite nor NaN.", expr.isfinite)
isinf = _op("isinf", "Whether `x` is infinite.", lambda x: ~expr.isfinite(x) & ~expr.isnan(x))

_POW = FORMULAS["pow"] = Formula(lambda a, b: a**b, "pow")
_POW.__doc__ = "`a ** b`. A negative power of an integer is truncated to an integer."
# The usual exponents are fixed in the kernel, which is faster and exact.
_FIXED_POWERS = {
    (type(exponent), exponent): Formula(lambda x, e=exponent: x**e, "pow")
    for exponent in (2, 3, 2.0, 3.0, 0.5)
}
_WHERE = Formula(expr.where, "where")
_AT_LEAST = Formula(lambda x, low: expr.unify(x)[0].clip(low), "clip")
_AT_MOST = Formula(lambda x, high: expr.unify(x)[0].clip(None, high), "clip")
_CLIP = Formula(lambda x, low, high: expr.unify(x)[0].clip(low, high), "clip")


def in_place_formula(name: str, a: Operand, b: Operand) -> tuple[Formula, tuple[Operand, ...]]:
    """The formula behind the binary op `name`, and its arguments."""
    if name == "pow" and isinstance(b, (int, float)) and (type(b), b) in _FIXED_POWERS:
        return _FIXED_POWERS[type(b), b], (a,)
    return FORMULAS[name], (a, b)


@replayed
@labelled
def pow(a: Operand, b: Operand) -> Tensor:
    """`a ** b`. A negative power of an integer is truncated to an integer."""
    formula, args = in_place_formula("pow", a, b)
    return formula(*args)


@replayed
@labelled
def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """The elements of `a` where `condition` is not zero, and those of `b` elsewhere.

    All three broadcast together, and `a` and `b` may be Python numbers. Unlike `x[mask]`, this
    never waits for the device.

    >>> x = tl.tensor([-1, 2, -3])
    >>> tl.where(x > 0, x, 0).tolist()
    [0, 2, 0]
    """
    if isinstance(condition, Tensor):
        condition = astype(condition, dtypes.bool_)
    return _WHERE(condition, a, b)


@replayed
@labelled
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` with values below `min` raised to it, and values above `max` lowered to it.

    Each bound is a number, a tensor that broadcasts with `x`, or None for no bound.

    >>> tl.clip(tl.arange(5), 1, 3).tolist()
    [1, 1, 2, 3, 3]
    """
    if min is None:
        return +x if max is None else _AT_MOST(x, max)
    return _AT_LEAST(x, min) if max is None else _CLIP(x, min, max)


@replayed
@labelled
def astype(x: Tensor, dtype: Any) -> Tensor:
    """`x` converted to `dtype`, or `x` itself if it has that type already.

    A float becomes an integer by dropping its fraction, and NaN becomes 0. Values out of range stop
    at the limits of int32, uint32 or int64. The 8- and 16-bit types take the int32 result and wrap
    it.

    >>> tl.astype(tl.tensor([1.9, -1.9]), tl.int32).tolist()
    [1, -1]
    """
    stored = dtypes.as_dtype("astype", dtype)
    if check_tensor("astype", "x", x).dtype == stored:
        return x
    result = converted(x, stored)
    return record("astype", result, (x,), _unchanged) if stored in dtypes.FLOATS else result


@replayed
@labelled
def copy(x: Tensor) -> Tensor:
    """A contiguous copy of `x` on the same device. Gradients flow through it."""
    return record("copy", converted(check_tensor("copy", "x", x), x.dtype), (x,), _unchanged)


def _unchanged(needs: Any, dy: Tensor) -> tuple[Tensor]:
    return (dy,)
