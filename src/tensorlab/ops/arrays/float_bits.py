"""Ops that read the bits of a float: the sign of a zero or a NaN, and the next number."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorlab.core import dtypes, expr
from tensorlab.core.errors import DTypeError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import broadcast_shapes, strided
from tensorlab.engine.autograd import record
from tensorlab.engine.formula import Formula, as_scalar, copy_into
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Operand, Tensor, check_tensor, empty, same_backend, seen_as
from tensorlab.ops.arrays.creation import zeros_like
from tensorlab.ops.arrays.elementwise import astype

_SIGNED = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


def _bits(x: Tensor) -> Tensor:
    """The memory of floats as signed integers, outside any graph."""
    return seen_as(x, strided(_SIGNED[x.dtype.itemsize], x.shape, x._layout.strides))


def _floats(op: str, a: Any, b: Any) -> list[Tensor]:
    """Two tensors, or a tensor and a number, as tensors of their common float type."""
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    for x in (a, b):
        if isinstance(x, Expr):
            check_tensor(op, "an operand", x)
    if not tensors:
        raise DTypeError(f"{op}: at least one argument must be a Tensor")
    backend = same_backend(op, *tensors)
    dtype = dtypes.float_type(dtypes.promote(tensors[0].dtype, tensors[-1].dtype))
    return [
        astype(x, dtype)
        if isinstance(x, Tensor)
        else copy_into(empty(backend, dtype, ()), float(as_scalar(op, x)))
        for x in (a, b)
    ]


def _to_the_first(needs: list[bool], dy: Tensor) -> tuple[Tensor, Tensor | None]:
    """The second operand only gives a direction, so its slope is 0."""
    return dy, zeros_like(dy) if needs[1] else None


_IS_NEGATIVE = Formula(lambda x: x < 0, "signbit")


@replayed
@labelled
def signbit(x: Tensor) -> Tensor:
    """Whether each element's sign bit is set, as in -0.0. It cannot be used in `tl.elementwise`."""
    is_float = check_tensor("signbit", "x", x).dtype in dtypes.FLOATS
    return _IS_NEGATIVE(_bits(x) if is_float else x)


_SIGNED_AS = Formula(lambda x, bits: expr.where(bits < 0, -abs(x), abs(x)), "copysign")


@replayed
@labelled
def copysign(a: Operand, b: Operand) -> Tensor:
    """The magnitude of `a` with the sign bit of `b`. It cannot be used in `tl.elementwise`."""
    size, sign = _floats("copysign", a, b)
    result = _SIGNED_AS(size, _bits(sign))
    return record("copysign", result.detach(), (result, sign), _to_the_first)


@Formula
def _nextafter(a: Expr, b: Expr, magnitude: Expr, infinity: Expr) -> Expr:
    # All in integers, since a device may treat a subnormal float as 0.
    a_size, b_size = a & magnitude, b & magnitude
    step = expr.where(a ^ b < 0, -1, expr.where(a_size < b_size, expr.const(1, a.dtype), -1))
    moved = expr.where(a_size == 0, b - b_size + expr.minimum(b_size, 1), a + step)
    moved = expr.where(b_size > infinity, b, expr.where(a == b, b, moved))
    return expr.where(a_size > infinity, a, moved)


@replayed
@labelled
def nextafter(a: Operand, b: Operand) -> Tensor:
    """The next float after `a` in the direction of `b`. It cannot be used in `tl.elementwise`."""
    start, goal = _floats("nextafter", a, b)
    shape, dtype = broadcast_shapes("nextafter", [start.shape, goal.shape]), start.dtype
    result = empty(same_backend("nextafter", start, goal), dtype, shape)
    whole = _SIGNED[dtype.itemsize]
    masks = dtypes.integer_range(whole)[1], int(np.array(math.inf, dtype).view(whole))
    _nextafter.into((_bits(result),), _bits(start), _bits(goal), *masks)
    return record("nextafter", result, (start, goal), _to_the_first)
