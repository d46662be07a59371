"""Sums, extremes and other reductions over axes. `axis=None` means all of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from tensorlab.core import dtypes, expr
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import ShapeError, UnsupportedError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Axes, Layout, Shape, as_axes, dense
from tensorlab.engine.autograd import record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, as_type, copy_into
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor, empty
from tensorlab.ops.arrays.creation import counting, filled
from tensorlab.ops.arrays.elementwise import astype
from tensorlab.ops.arrays.gather import check_on_device
from tensorlab.ops.arrays.overflow import exactly, may_overflow, overflow_of
from tensorlab.ops.arrays.views import (
    along,
    around,
    expanded,
    flip,
    narrowed,
    permuted,
    reshaped,
)
from tensorlab.runtime.contract.kernels import Indexing
from tensorlab.runtime.contract.statistics import CheckedSum, Statistic
from tensorlab.runtime.work import per_element

REDUCE = Op("reduce", work=per_element(1))
ARG_REDUCE = Op("arg_reduce", work=per_element(1))
SCAN = Op("scan", work=per_element(1))

# A sum that has not wrapped moved the way that its last addend points.
_MOVED_RIGHTLY = Formula(lambda total, x: (total >= total - x) == (x >= 0), "check")


def _scan_and_check(call: Call) -> Operands:
    (sums,) = SCAN(call.inputs, out=call.out)
    check_on_device(_MOVED_RIGHTLY(sums, as_type(call.inputs[0], sums.dtype)), call.attrs.label)
    return (sums,)


CHECKED_SCAN = Op(
    "checked_scan", decompose=_scan_and_check, checks_indices=True, work=per_element(2)
)


class _Split(NamedTuple):
    """A shape as the primitives see it."""

    order: Shape | None  # a permutation that puts the reduced axes last, if they are not adjacent
    sizes: Shape  # [A, R, C]
    kept: Shape  # the result's shape with keepdims
    dropped: Shape  # and without

    def result(self, keepdims: bool) -> Shape:
        return self.kept if keepdims else self.dropped

    def operand(self, x: Tensor) -> Tensor:
        return reshaped(x if self.order is None else permuted(x, self.order), self.sizes)

    def restored(self, x: Tensor, shape: Shape) -> Tensor:
        """The reverse of `operand`."""
        if self.order is None:
            return reshaped(x, shape)
        undo = tuple(sorted(range(len(shape)), key=self.order.__getitem__))
        return permuted(reshaped(x, tuple(shape[axis] for axis in self.order)), undo)


@lru_cache(1024)
def _split(shape: Shape, axes: Shape) -> _Split:
    others = [axis for axis in range(len(shape)) if axis not in axes]
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    dropped = tuple(shape[axis] for axis in others)
    if axes and axes[-1] - axes[0] == len(axes) - 1:
        return _Split(None, around(shape, axes[0], len(axes)), kept, dropped)
    sizes = (math.prod(dropped), math.prod(shape[axis] for axis in axes), 1)
    return _Split((*others, *axes), sizes, kept, dropped)


def _checked(op: str, x: Tensor, axis: Axes) -> _Split:
    shape = check_tensor(op, "x", x)._layout.shape
    find = _split_at_one if axis is None or type(axis) is int else _split_at
    return find(op, shape, axis)


def _split_at(op: str, shape: Shape, axis: Axes) -> _Split:
    return _split(shape, tuple(sorted(as_axes(op, axis, len(shape)))))


_split_at_one: Callable[..., _Split] = lru_cache(1024)(_split_at)


def _reduce(kind: str, x: Tensor, split: _Split, dtype: DType, shape: Shape) -> Tensor:
    outer, length, inner = split.sizes
    if length == 0:
        if kind in ("max", "min"):
            raise ShapeError(f"{kind}: an empty axis of shape {x.shape} has no {kind}")
        return filled(x.device, dtype, shape, kind == "prod")
    result = empty(x._buffer.backend, dtype, (outer, inner))
    return reshaped(REDUCE((split.operand(x),), kind, out=(result,))[0], shape)


def _sum_type(dtype: DType) -> DType:
    return dtype if dtype in dtypes.FLOATS or dtype.itemsize >= 4 else dtypes.int32


def _sum(x: Tensor, split: _Split, keepdims: bool, dtype: DType) -> Tensor:
    result, shape = _reduce("sum", x, split, dtype, split.result(keepdims)), x._layout.shape
    if dtype not in dtypes.FLOATS:
        return result
    return record("sum", result, (x,), lambda _, dy: (expanded(reshaped(dy, split.kept), shape),))


def without_axes(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    """The shape of a reduction over `axes`, which are ascending."""
    return _split(shape, axes).result(keepdims)


def reduced_layout(attrs: CheckedSum | Statistic, x: Layout) -> tuple[Layout]:
    """The `infer` of a fused reduction."""
    return (dense(attrs.dtype, without_axes(x.shape, attrs.axes, attrs.keepdims)),)


def _sum_twice(call: Call) -> Operands:
    (x,), (_, axes, keepdims, dtype) = call.inputs, call.attrs
    split = _split(x.shape, axes)
    return (exactly("sum", lambda to: _sum(x, split, keepdims, to), x, dtype, split.sizes[1]),)


CHECKED_SUM = Op(
    "checked_sum", reduced_layout, _sum_twice, checks_indices=True, work=per_element(2)
)


def totalled(
    op: str, function: Callable[[Tensor, DType], Tensor], x: Tensor, dtype: Any, terms: int | None
) -> Tensor:
    """`function(x, type)`, a sum of `terms` values or else a product, for a user's `dtype`.

    Without a `dtype`, an integer result is checked. With one it wraps, as it does in NumPy.
    """
    if dtype is None:
        return exactly(op, lambda stored: function(x, stored), x, _sum_type(x.dtype), terms)
    wanted = dtypes.as_dtype(op, dtype)
    x = x if wanted in dtypes.FLOATS else astype(x, wanted)
    return astype(function(x, _sum_type(wanted)), wanted)


@replayed
@labelled
def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False, dtype: Any = None) -> Tensor:
    """The sum over `axis`, which is one axis, a tuple of them, or None for all.

    `keepdims` keeps each reduced axis with size 1. The other reductions take both arguments in the
    same way. 16-bit floats are added in float32. bool and 8- or 16-bit integers give int32.

    An integer total that does not fit raises `DTypeError` by the next wait. Pass `dtype=tl.int64`
    for more room. A total in a `dtype` that you name is not checked, and wraps as in NumPy.

    >>> x = tl.arange(6).reshape(2, 3)
    >>> tl.sum(x).item(), tl.sum(x, axis=1).tolist()
    (15, [3, 12])
    """
    split = _checked("sum", x, axis)
    if dtype is None and x._layout.dtype in dtypes.FLOATS:
        return _sum(x, split, keepdims, x._layout.dtype)
    if dtype is None and may_overflow(x, stored := _sum_type(x.dtype), split.sizes[1]):
        axes = tuple(sorted(as_axes("sum", axis, x.ndim)))
        fault = overflow_of("sum", x, stored)
        return CHECKED_SUM((x,), CheckedSum(fault, axes, bool(keepdims), stored))[0]
    return totalled("sum", lambda x, to: _sum(x, split, keepdims, to), x, dtype, split.sizes[1])


@replayed
def sum_to(x: Tensor, layout: Layout) -> Tensor:
    """Undo a broadcast: add `x` up to the shape and dtype of `layout`."""
    shape = x._layout.shape
    result = _reduce("sum", x, _split_to(shape, layout.shape), layout.dtype, layout.shape)
    return record("sum", result, (x,), lambda _, dy: (expanded(dy, shape),))


@lru_cache(1024)
def _split_to(shape: Shape, target: Shape) -> _Split:
    padded = (1,) * (len(shape) - len(target)) + target
    return _split(shape, tuple(axis for axis, n in enumerate(padded) if n == 1))


_TIMES = Formula(lambda a, b: a * b, "prod_backward")


def _others(x: Tensor, dy: Tensor) -> Tensor:
    """`dy` [A, 1, C] times the product of the other elements along R of `x` [A, R, C].

    The two halves of the axis are multiplied together, again and again. Dividing the whole product
    by each element would fail at a zero.
    """
    outer, length, inner = x.shape
    if length <= 1:
        return expanded(dy, x.shape)
    half, wide = length // 2, dtypes.compute_type(x.dtype)
    pairs, result = (empty(x.device, wide, (outer, n, inner)) for n in (length - half, length))
    first, second = narrowed(x, 1, 0, half), narrowed(x, 1, length - half, half)
    _TIMES.into((narrowed(pairs, 1, 0, half),), first, second)
    copy_into(narrowed(pairs, 1, half, length % 2), narrowed(x, 1, half, length % 2))
    above = _others(pairs, dy)
    _TIMES.into((narrowed(result, 1, 0, half),), narrowed(above, 1, 0, half), second)
    _TIMES.into((narrowed(result, 1, length - half, half),), narrowed(above, 1, 0, half), first)
    copy_into(narrowed(result, 1, half, length % 2), narrowed(above, 1, half, length % 2))
    return result


@replayed
@labelled
def prod(x: Tensor, axis: Axes = None, *, keepdims: bool = False, dtype: Any = None) -> Tensor:
    """The product over `axis`, or over all axes. Types and overflow are treated as in `sum`."""
    check_tensor("prod", "x", x)
    x = x if dtype is None else astype(x, dtypes.as_dtype("prod", dtype))
    return totalled("prod", lambda x, to: _recorded("prod", x, axis, keepdims, to), x, dtype, None)


def _positions(kind: str, x: Tensor, split: _Split) -> Tensor:
    outer, length, inner = split.sizes
    if length == 0:
        raise ShapeError(f"arg{kind}: an empty axis of shape {x.shape} has no {kind}")
    if length >= 2**31:
        raise UnsupportedError(f"arg{kind}: {length} elements are too many for int32 indices")
    result = empty(x.device, dtypes.int32, (outer, inner))
    return ARG_REDUCE((split.operand(x),), kind, out=(result,))[0]


_AT_WINNER = Formula(lambda dy, position, winner: expr.where(position == winner, dy, 0), "select")


def reduced_gradient(kind: str, x: Tensor, dy: Tensor) -> Tensor:
    """The gradient of `x` [A, R, C] in the reduce primitive."""
    split = _split(x.shape, (1,))
    dy = reshaped(dy, split.kept)
    if kind == "sum":
        return expanded(dy, x.shape)
    if kind == "prod":
        return _others(x, as_type(dy, dtypes.compute_type(x.dtype)))
    winner = reshaped(_positions(kind, x, split), split.kept)
    return _AT_WINNER(dy, counting(x.device, (x.shape[1], 1)), winner)


def _recorded(
    kind: str, x: Tensor, axis: Axes, keepdims: bool, dtype: DType | None = None
) -> Tensor:
    split = _checked(kind, x, axis)

    def rule(needs: Any, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        return (split.restored(reduced_gradient(kind, split.operand(x), dy), x.shape),)

    result = _reduce(kind, x, split, x.dtype if dtype is None else dtype, split.result(keepdims))
    return record(kind, result, (x,), rule, x)


@replayed
@labelled
def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value over `axis`, or over all axes. `argmax` gives its position.

    The result is NaN if any of the values is. Of equal values, the first gets the whole gradient.
    An empty axis raises `ShapeError`.

    >>> tl.max(tl.tensor([[1, 5], [7, 2]]), axis=1).tolist()
    [5, 7]
    """
    return _recorded("max", x, axis, keepdims)


@replayed
@labelled
def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value over `axis`, or over all axes. NaN and ties are treated as in `max`."""
    return _recorded("min", x, axis, keepdims)


@replayed
@labelled
def argmax(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the largest value along `axis`, or in the flattened tensor.

    Of equal values the first wins, and NaN wins over any number. An empty axis raises `ShapeError`.

    >>> tl.argmax(tl.tensor([[1, 5, 5], [7, 2, 0]]), axis=1).tolist()
    [1, 0]
    """
    split = _checked("argmax", x, axis)
    return reshaped(_positions("max", x, split), split.result(keepdims))


@replayed
@labelled
def argmin(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the smallest value, or of the first NaN. See `argmax`."""
    split = _checked("argmin", x, axis)
    return reshaped(_positions("min", x, split), split.result(keepdims))


def _truth(op: str, kind: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    split = _checked(op, x, axis)
    if split.sizes[1] == 0:
        return filled(x.device, dtypes.bool_, split.result(keepdims), op == "all")
    return _reduce(kind, astype(x, dtypes.bool_), split, dtypes.bool_, split.result(keepdims))


@replayed
@labelled
def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element over `axis`, or over all axes, is not zero."""
    return _truth("any", "max", x, axis, keepdims)


@replayed
@labelled
def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis`, or over all axes, is not zero."""
    return _truth("all", "min", x, axis, keepdims)


@replayed
@labelled
def cumsum(x: Tensor, axis: int | None = None, *, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, or over the flattened tensor.

    Types and overflow are treated as in `sum`.

    >>> tl.cumsum(tl.tensor([1, 2, 3])).tolist()
    [1, 3, 6]
    """
    x, position = along("cumsum", x, axis)
    sizes = around(x.shape, position)

    def rule(needs: Any, dy: Tensor) -> tuple[Tensor]:
        return (flip(cumsum(flip(dy, position), position), position),)

    def running(x: Tensor, stored: DType) -> Tensor:
        (result,) = SCAN((reshaped(x, sizes),), out=(empty(x.device, stored, sizes),))
        return record("cumsum", reshaped(result, x.shape), (x,), rule)

    if dtype is not None or not may_overflow(x, stored := _sum_type(x.dtype), sizes[1]):
        return totalled("cumsum", running, x, dtype, sizes[1])
    fault = Indexing(overflow_of("cumsum", x, stored), wrap=False)
    (sums,) = CHECKED_SCAN((reshaped(x, sizes),), fault, out=(empty(x.device, stored, sizes),))
    return reshaped(sums, x.shape)
