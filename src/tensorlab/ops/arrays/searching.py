"""Finding elements. Where a result's length depends on the data, reading it costs one wait."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.errors import ShapeError, UnsupportedError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Axes, Shape, dense
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, Int32, as_type, contiguous
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor, empty, same_backend
from tensorlab.ops.arrays.creation import counting, filled
from tensorlab.ops.arrays.gather import SCATTER, take
from tensorlab.ops.arrays.joining import pad
from tensorlab.ops.arrays.reductions import cumsum, sum
from tensorlab.ops.arrays.sorting import argsort
from tensorlab.ops.arrays.views import reshaped
from tensorlab.runtime.contract.kernels import Indexing
from tensorlab.runtime.interface import runtime_of
from tensorlab.runtime.work import per_element

_LARGEST = "the selection is not known, so it takes its largest size"


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _countable(op: str, name: str, x: Tensor) -> Tensor:
    if check_tensor(op, name, x).size >= 2**31:
        raise UnsupportedError(f"{op}: {x.size} elements are too many for int32 indices")
    return x


def _placed(op: str, values: Tensor, places: Tensor) -> Tensor:
    """The vector `values`, each moved to its place in the permutation `places`."""
    result = empty(values.device, values.dtype, values.shape)
    *operands, out = (reshaped(x, (1, x.size, 1)) for x in (places, values, result))
    SCATTER(operands, Indexing(op, wrap=False), out=(out,))
    return result


# The chosen go to the front in their order, and the others fill up from the back.
_PLACE = Formula(
    lambda chosen, rank, i, last: expr.where(chosen, rank - 1, last - (i - rank)), "nonzero"
)
_COORDINATE = Formula(lambda flat, stride, size: flat // stride % size, "nonzero")


def _nonzero_by_ranks(call: Call) -> Operands:
    assert call.out is not None
    (x,), count = call.inputs, call.out[0].size
    chosen, numbers = reshaped(x, (x.size,)), counting(x.device, (x.size,))
    places = _PLACE(chosen, cumsum(chosen), numbers, Int32(x.size - 1))
    flat = _placed("nonzero", numbers, places)[:count]
    if x.ndim == 1:
        return (flat,)
    for axis, (out, size) in enumerate(zip(call.out, x.shape, strict=True)):
        _COORDINATE.into((out,), flat, math.prod(x.shape[axis + 1 :]), size)
    return call.out


NONZERO = Op("nonzero", decompose=_nonzero_by_ranks, work=per_element(1))


def true_places(op: str, x: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """The coordinates of the elements of `x` that are not zero, when it is seen in `shape`."""
    chosen = reshaped(contiguous(as_type(_countable(op, "x", x).detach(), dtypes.bool_)), shape)
    count = np.array(x.size, dtypes.int32)
    if x.size:
        total = sum(chosen)
        runtime_of(x.device).download(total._buffer, total._offset, count, guess=_LARGEST)
    places = [empty(x.device, dtypes.int32, (int(count),)) for _ in shape]
    return NONZERO((chosen,), out=places)


@labelled
def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """The positions of the elements that are not zero, as one int32 vector for each axis.

    They come in row-major order. The call waits for the device once, to learn how many there are.

    >>> [axis.tolist() for axis in tl.nonzero(tl.tensor([[0, 4], [5, 0]]))]
    [[0, 1], [1, 0]]
    """
    if check_tensor("nonzero", "x", x).ndim == 0:
        raise ShapeError("nonzero: a tensor of shape () has no positions; reshape it to (1,)")
    return true_places("nonzero", x, x.shape)


@replayed
@labelled
def count_nonzero(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero, as int32."""
    chosen = as_type(check_tensor("count_nonzero", "x", x), dtypes.bool_)
    return sum(chosen, axis, keepdims=keepdims)


def _past_smaller(place: Expr, probe: Expr, value: Expr, step: Expr) -> Expr:
    is_smaller = (probe < value) | (expr.isnan(value) & ~expr.isnan(probe))
    return expr.where(is_smaller, place + step, place)


def _past_equal(place: Expr, probe: Expr, value: Expr, step: Expr) -> Expr:
    return expr.where((probe <= value) | expr.isnan(value), place + step, place)


_SIDES = {
    "left": Formula(_past_smaller, "searchsorted"),
    "right": Formula(_past_equal, "searchsorted"),
}


def _search_by_halving(call: Call) -> Operands:
    (x, values), advance = call.inputs, _SIDES[call.attrs]
    places, rest = filled(x.device, dtypes.int32, values.shape, 0), x.size
    while rest:  # each answer is from its place to `rest` further on
        step = (rest + 1) // 2
        probes = take(x[step - 1 :], places)
        places, rest = advance.typed(dtypes.int32, places, probes, values, Int32(step)), rest - step
    return (places,)


SEARCHSORTED = Op(
    "searchsorted",
    lambda side, x, values: (dense(dtypes.int32, values.shape),),
    _search_by_halving,
    work=per_element(16, of=1),
)


@replayed
@labelled
def searchsorted(
    x: Tensor, values: Tensor, *, side: str = "left", sorter: Tensor | None = None
) -> Tensor:
    """The int32 positions at which `values` would go into the ascending vector `x`.

    The result has the shape of `values`. `side="left"` puts a value before its equals, and
    `"right"` after them. NaN counts as the largest value. If `x` is not sorted, pass `argsort(x)`
    as `sorter`.
    """
    op = "searchsorted"
    if _countable(op, "x", x).ndim != 1:
        raise ShapeError(f"{op}: x must have one axis, got shape {x.shape}")
    same_backend(op, x, check_tensor(op, "values", values))
    side, x = checks.choice(op, "side", side, _SIDES), x.detach()
    if sorter is not None:
        if check_tensor(op, "sorter", sorter).shape != x.shape:
            raise ShapeError(f"{op}: sorter must have the shape {x.shape}, got {sorter.shape}")
        x = take(x, sorter)
    return SEARCHSORTED((x, values), side)[0]


class _Runs:
    """The runs of equal values in the sorted elements of a tensor. Each NaN is its own run."""

    def __init__(self, op: str, x: Tensor) -> None:
        self._op, self._shape = op, _countable(op, "x", x).shape
        flat = x.flatten()
        self._order = argsort(flat)
        ordered = take(flat.detach(), self._order)
        changes = ordered[1:] != ordered[:-1]
        self._is_first = pad(changes, (min(x.size, 1), 0), constant_values=True)
        (self._starts,) = true_places(op, self._is_first, (x.size,))
        self.indices = take(self._order, self._starts)  # the first of each: the sort is stable
        self.values = take(flat, self.indices)

    def counts(self) -> Tensor:
        return pad(self._starts, (0, 1), constant_values=self._order.size)[1:] - self._starts

    def inverse(self) -> Tensor:
        return reshaped(_placed(self._op, cumsum(self._is_first) - 1, self._order), self._shape)


@labelled
def unique_values(x: Tensor) -> Tensor:
    """The distinct values of `x`, as an ascending vector. Each NaN counts as distinct.

    The call waits for the device once, to learn how many there are. The gradient of a value goes to
    the first element that holds it.
    """
    return _Runs("unique_values", x).values


@labelled
def unique_counts(x: Tensor) -> UniqueCounts:
    """The named tuple `(values, counts)`: `unique_values(x)`, and how often each occurs."""
    runs = _Runs("unique_counts", x)
    return UniqueCounts(runs.values, runs.counts())


@labelled
def unique_inverse(x: Tensor) -> UniqueInverse:
    """The named tuple `(values, inverse_indices)`, where `values` is `unique_values(x)`.

    `inverse_indices` has the shape of `x`, and gives the position of each element in `values`.
    """
    runs = _Runs("unique_inverse", x)
    return UniqueInverse(runs.values, runs.inverse())


@labelled
def unique_all(x: Tensor) -> UniqueAll:
    """The named tuple `(values, indices, inverse_indices, counts)`.

    `indices` says where each value first occurs in the flattened `x`. The other fields are those of
    `unique_inverse` and `unique_counts`.
    """
    runs = _Runs("unique_all", x)
    return UniqueAll(runs.values, runs.indices, runs.inverse(), runs.counts())
