"""The scalar expression graph that all elementwise work is written in.

Values have a compute type: bool, int32, uint32, int64, float32 or float64. Loading widens halves
to float32 and short integers to int32; storing rounds or wraps. The functions here insert casts, so
both operands of a binary node always have one type.

A backend evaluates these nodes:

    input, scalar, const   `value` is the operand's position, the launch scalar's, or the number
    index                  the element's row-major position in the output, as uint32
    cast                   to the node's type; a float is in range and truncates, an integer wraps,
                           and anything but zero is true
    narrow                 round or wrap to the storage dtype `value`, and widen again
    neg abs add sub mul    integers wrap
    div                    floats only
    quot rem               as C's `/` on integers, and `%` or fmod. An integer divisor is never 0,
                           nor -1
    pow                    as C's pow; an integer exponent is never negative
    max min                NaN propagates
    not and or xor         logical on bool, bitwise on integers
    shl shr                the count is within the width; shr keeps the sign
    mulhi                  the high word of a uint32 product
    lt le eq ne isnan      give bool; never applied to bool
    where                  args[1] if args[0] else args[2]
    atan2 and FLOAT_UNARY  as in C; `round` is rint

The nodes of `composites` stand for several of these. `Program.lowered` expands them.
"""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tensorlab.core import dtypes
from tensorlab.core.dtypes import DType, Scalar, bool_, int32, uint32
from tensorlab.core.errors import DTypeError

FLOAT_UNARY = frozenset(
    {"exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "tanh", "erf"}
    | {"floor", "ceil", "round", "trunc"}
)


class Expr:
    """One node of the graph. Python's operators build more of them."""

    __slots__ = ("args", "dtype", "op", "value")
    __array_ufunc__ = None  # a NumPy scalar on the left defers to the reflected operator

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), value: Any = None):
        self.op = op
        self.dtype = dtype
        self.args = args
        self.value = value

    def __bool__(self) -> NoReturn:
        raise DTypeError(
            "elementwise: a traced value has no truth value; use tl.where in place of `if`, "
            "and tl.maximum or tl.minimum in place of max or min"
        )

    def __float__(self) -> NoReturn:
        raise DTypeError("elementwise: a traced value is no number; use tl.exp, not math.exp")

    # Tensor's elementwise methods, so that a function can be traced as it stands.

    def abs(self) -> Expr:
        return self.__abs__()

    def exp(self) -> Expr:
        return floating("exp", self)

    def log(self) -> Expr:
        return floating("log", self)

    def sqrt(self) -> Expr:
        return floating("sqrt", self)

    def tanh(self) -> Expr:
        return floating("tanh", self)

    def clip(self, min: Value | None = None, max: Value | None = None) -> Expr:
        # At a bound the whole gradient goes to this value, as in PyTorch.
        x = self if min is None else where(self == min, self, maximum(self, min))
        return x if max is None else where(x == max, x, minimum(x, max))

    def __neg__(self) -> Expr:
        return Expr("neg", _numeric("negative", self).dtype, (self,))

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return self if self.dtype in (bool_, uint32) else Expr("abs", self.dtype, (self,))

    def __invert__(self) -> Expr:
        return Expr("not", _bits("invert", self).dtype, (self,))

    def __add__(self, other: Value) -> Expr:
        return _arithmetic("add", "or", self, other)

    def __mul__(self, other: Value) -> Expr:
        return _arithmetic("mul", "and", self, other)

    def __sub__(self, other: Value) -> Expr:
        a, b = unify(self, other)
        return Expr("sub", _numeric("subtract", a).dtype, (a, b))

    def __truediv__(self, other: Value) -> Expr:
        return floating("div", self, other)

    def __floordiv__(self, other: Value) -> Expr:
        return _divmod(self, other)[0]

    def __mod__(self, other: Value) -> Expr:
        return _divmod(self, other)[1]

    def __pow__(self, other: Value) -> Expr:
        return _power(self, other)

    def __and__(self, other: Value) -> Expr:
        return _bitwise("and", self, other)

    def __or__(self, other: Value) -> Expr:
        return _bitwise("or", self, other)

    def __xor__(self, other: Value) -> Expr:
        return _bitwise("xor", self, other)

    def __lshift__(self, other: Value) -> Expr:
        return _shift("shl", self, other)

    def __rshift__(self, other: Value) -> Expr:
        return _shift("shr", self, other)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __rsub__(self, other: Scalar) -> Expr:
        return unify(other, self)[0] - self

    def __rtruediv__(self, other: Scalar) -> Expr:
        return floating("div", other, self)

    def __rfloordiv__(self, other: Scalar) -> Expr:
        return _divmod(other, self)[0]

    def __rmod__(self, other: Scalar) -> Expr:
        return _divmod(other, self)[1]

    def __rpow__(self, other: Scalar) -> Expr:
        return _power(other, self)

    def __rlshift__(self, other: Scalar) -> Expr:
        return _shift("shl", other, self)

    def __rrshift__(self, other: Scalar) -> Expr:
        return _shift("shr", other, self)

    def __lt__(self, other: Value) -> Expr:
        return _compare("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return _compare("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return _compare("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return _compare("le", other, self)

    def __eq__(self, other: Value) -> Expr:  # type: ignore[override]
        return _compare("eq", self, other)

    def __ne__(self, other: Value) -> Expr:  # type: ignore[override]
        return _compare("ne", self, other)


Value: TypeAlias = Expr | Scalar


def load(position: int, stored: DType) -> Expr:
    """The element of input `position`, which is stored as `stored`."""
    return Expr("input", dtypes.compute_type(stored), value=position)


def scalar(position: int, dtype: DType) -> Expr:
    """The launch scalar at `position`: a new value needs no new kernel."""
    return Expr("scalar", dtype, value=position)


def const(value: Scalar, dtype: DType) -> Expr:
    """A number that is fixed in the kernel."""
    if dtype in dtypes.FLOATS:
        return Expr("const", dtype, value=float(value))
    dtypes.check_fits("elementwise", value, dtype)
    return Expr("const", dtype, value=bool(value) if dtype == bool_ else int(value))


def index() -> Expr:
    """The element's row-major position in the output."""
    return Expr("index", uint32)


def cast(x: Expr, dtype: DType) -> Expr:
    """`x` in a compute type. A float saturates to an integer, and NaN becomes 0, everywhere."""
    if x.dtype == dtype:
        return x
    if x.dtype not in dtypes.FLOATS or dtype not in dtypes.INTEGERS:
        return Expr("cast", dtype, (x,))
    low, high = dtypes.integer_range(dtype)
    over = x >= float(high + 1)
    inside = where(over | isnan(x), 0.0, maximum(x, float(low)))
    return where(over, high, Expr("cast", dtype, (inside,)))


def stored_as(x: Expr, dtype: DType) -> Expr:
    """The value that `x` has after a store as `dtype` and a load."""
    wide = cast(x, dtypes.compute_type(dtype))
    if dtype in dtypes.SHORT_SIGNED:
        spare = 32 - 8 * dtype.itemsize
        return wide << spare >> spare
    return wide if wide.dtype == dtype else Expr("narrow", wide.dtype, (wide,), dtype)


def unify(*values: Value) -> tuple[Expr, ...]:
    """`values` as nodes of their common type."""
    plain = [_plain(value) for value in values]
    dtype = bool_
    for value in plain:
        if isinstance(value, Expr):
            dtype = dtypes.promote(dtype, value.dtype)
    for value in plain:
        if not isinstance(value, Expr):
            dtype = dtypes.promote_scalar(dtype, type(value))
    return tuple(cast(v, dtype) if isinstance(v, Expr) else const(v, dtype) for v in plain)


def floats(*values: Value) -> tuple[Expr, ...]:
    """`values` in their common float type. Integers go straight to it, so that none wraps."""
    plain = [_plain(value) for value in values]
    typed = [value.dtype for value in plain if isinstance(value, Expr)]
    dtype = dtypes.float_type(functools.reduce(dtypes.promote, typed, bool_))
    return tuple(cast(v, dtype) if isinstance(v, Expr) else const(v, dtype) for v in plain)


def floating(op: str, *values: Value) -> Expr:
    """The float function `op` of `values`; integers become float32."""
    args = floats(*values)
    return Expr(op, args[0].dtype, args)


def where(condition: Value, a: Value, b: Value) -> Expr:
    """`a` where `condition` is not zero, else `b`."""
    x, y = unify(a, b)
    return Expr("where", x.dtype, (cast(unify(condition)[0], bool_), x, y))


def maximum(a: Value, b: Value) -> Expr:
    return _arithmetic("max", "or", a, b)


def minimum(a: Value, b: Value) -> Expr:
    return _arithmetic("min", "and", a, b)


def isnan(x: Expr) -> Expr:
    return Expr("isnan", bool_, (x,)) if x.dtype in dtypes.FLOATS else const(False, bool_)


def isfinite(x: Expr) -> Expr:
    return ~isnan(x) & (abs(x) < math.inf) if x.dtype in dtypes.FLOATS else const(True, bool_)


def sign(x: Expr) -> Expr:
    if x.dtype == bool_:
        return x
    return where(isnan(x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))


def exp(x: Value) -> Expr:
    return floating("exp", x)


def log(x: Value) -> Expr:
    return floating("log", x)


def log1p(x: Expr) -> Expr:
    y = floating("log1p", x)
    return where((y == 0) & (x != 0), x, y)  # PoCL loses the least subnormal, and its sign


def sqrt(x: Value) -> Expr:
    return floating("sqrt", x)


def _plain(value: Any) -> Value:
    if isinstance(value, (Expr, bool)):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise DTypeError(
        f"elementwise: a traced function cannot use a {type(value).__name__} from outside; "
        "pass tensors as arguments"
    )


def _numeric(op: str, x: Expr) -> Expr:
    if x.dtype == bool_:
        raise DTypeError(f"{op}: not defined for bool; use ~ or ^, or convert with astype")
    return x


def _bits(op: str, x: Expr) -> Expr:
    if x.dtype in dtypes.FLOATS:
        raise DTypeError(f"{op}: bit operators need integers or bool, got a float")
    return x


def _counted(*values: Value) -> tuple[Expr, ...]:
    """Like `unify`, with bool counted as 0 and 1."""
    return tuple(cast(x, int32) if x.dtype == bool_ else x for x in unify(*values))


def _arithmetic(op: str, logical: str, a: Value, b: Value) -> Expr:
    x, y = unify(a, b)
    return Expr(logical if x.dtype == bool_ else op, x.dtype, (x, y))


def _bitwise(op: str, a: Value, b: Value) -> Expr:
    x, y = unify(a, b)
    return Expr(op, _bits(f"bitwise_{op}", x).dtype, (x, y))


def _compare(op: str, a: Value, b: Value) -> Expr:
    if isinstance(a, Expr) and isinstance(b, Expr) and {a.dtype, b.dtype} == {uint32, int32}:
        # Stay in 32 bits, for devices without int64. A negative side is the smaller of the two.
        signed = a if a.dtype == int32 else b
        if_negative = op == "ne" or (op != "eq" and signed is a)
        return where(signed < 0, if_negative, _compare(op, cast(a, uint32), cast(b, uint32)))
    return Expr(op, bool_, _counted(a, b))


def _shift(op: str, a: Value, b: Value) -> Expr:
    x, count = _counted(a, b)
    width = 8 * _bits("shift", x).dtype.itemsize
    if count.op == "const" and 0 <= count.value < width:
        return Expr(op, x.dtype, (x, count))
    # C leaves a count past the width undefined; NumPy shifts every bit out.
    beyond = where(x < 0, -1, 0) if op == "shr" and x.dtype != uint32 else 0
    shifted = Expr(op, x.dtype, (x, count & (width - 1)))
    return where((count >= 0) & (count < width), shifted, beyond)


def _divmod(a: Value, b: Value) -> tuple[Expr, Expr]:
    """Floor division and its remainder, which has the divisor's sign, as in NumPy."""
    x, y = _counted(a, b)
    dtype = x.dtype
    if dtype in dtypes.FLOATS:
        rest = Expr("rem", dtype, (x, y))
        quotient = where(y == 0, x / y, floating("round", (x - rest) / y))
    else:
        # Dividing by 0, or the lowest integer by -1, traps on some hardware.
        special = y == 0 if dtype == uint32 else (y == 0) | (y == -1)
        safe = where(special, 1, y)
        rest = Expr("rem", dtype, (x, safe))
        quotient = where(special, x * y, Expr("quot", dtype, (x, safe)))
    if dtype == uint32:
        return quotient, rest
    low = (rest != 0) & ((rest < 0) != (y < 0))
    quotient, rest = where(low, quotient - 1, quotient), where(low, rest + y, rest)
    if dtype in dtypes.FLOATS:
        # A zero quotient has the sign of x / y, and a zero remainder that of y. Both forms of the
        # remainder keep its gradient.
        quotient = where(quotient == 0, floating("trunc", x / y * 0.5), quotient)
        zero = floating("trunc", rest)
        rest = where(rest == 0, where(y < 0, -(zero - rest), rest - zero), rest)
    return quotient, rest


def _power(a: Value, b: Value) -> Expr:
    x, y = _counted(a, b)
    if y.op == "const" and y.value in (1, 2, 3):
        return x if y.value == 1 else x * x if y.value == 2 else x * x * x
    if y.op == "const" and y.value == 0.5:
        return sqrt(x)
    if x.dtype in dtypes.FLOATS or x.dtype == uint32:
        return Expr("pow", x.dtype, (x, y))
    # A negative power of an integer truncates to 0, except for 1 and -1.
    whole = Expr("pow", x.dtype, (x, where(y < 0, y & 1, y)))
    return where((y < 0) & (abs(x) != 1), 0, whole)
