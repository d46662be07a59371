"""Sorting and selection. Equal values keep their order, and NaN counts as the largest."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorlab.core import checks, dtypes
from tensorlab.core.errors import ShapeError, UnsupportedError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Layout, as_axis, dense
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import contiguous
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor, empty
from tensorlab.ops.arrays.gather import take_along_axis
from tensorlab.ops.arrays.views import along, narrowed, permuted, reshaped
from tensorlab.runtime.contract.kernels import Request
from tensorlab.runtime.work import Work, streamed


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _infer(descending: bool, x: Layout) -> tuple[Layout]:
    return (dense(dtypes.int32, x.shape),)


def _work(request: Request) -> Work:
    (x,), (order,) = request.inputs, request.outputs
    return streamed(request, max(x.size, order.size * (order.shape[1] - 1).bit_length()))


def _top_by_sorting(call: Call) -> Operands:
    assert call.out is not None
    return (narrowed(SORT(call.inputs, call.attrs)[0], 1, 0, call.out[0].shape[1]),)


SORT = Op("sort", _infer, work=_work)
TOP = Op("top", decompose=_top_by_sorting, work=_work)


def _order(
    op: str, x: Tensor, axis: int | None, descending: bool, count: int | None = None
) -> Tensor:
    """The indices of a stable sort along `axis`, or only the first `count` of them."""
    x, axis = along(op, x, axis)
    end = x.ndim - 1
    last = contiguous(permuted(x, (*range(axis), *range(axis + 1, x.ndim), axis)))
    *others, length = last.shape
    if length >= 2**31:
        raise UnsupportedError(f"{op}: {length} elements are too many for int32 indices")
    rows = reshaped(last, (math.prod(others), length))
    if count is None:
        (order,) = SORT((rows,), bool(descending))
    else:
        order = empty(x.device, dtypes.int32, (rows.shape[0], count))
        TOP((rows,), bool(descending), out=(order,))
    order = reshaped(order, (*others, order.shape[1]))
    return permuted(order, (*range(axis), end, *range(axis, end)))


@replayed
@labelled
def argsort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The int32 indices that put `x` in the order that `sort` gives."""
    return _order("argsort", x, axis, descending)


@replayed
@labelled
def sort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The values of `x` in order along `axis`, or flattened and in order if `axis` is None.

    Equal values keep their order, and NaN counts as the largest value.

    >>> tl.sort(tl.tensor([3, 1, 2]), descending=True).tolist()
    [3, 2, 1]
    """
    return take_along_axis(x, _order("sort", x, axis, descending), axis)


@replayed
@labelled
def topk(x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest values along `axis`, largest first, as the named tuple `(values, indices)`.

    `largest=False` gives the smallest, smallest first. The indices are int32, and of equal values
    the earlier comes first. A `k` above the axis's length raises `ShapeError`.

    >>> values, indices = tl.topk(tl.tensor([3, 9, 1, 7]), 2)
    >>> values.tolist(), indices.tolist()
    ([9, 7], [1, 3])
    """
    axis = as_axis("topk", axis, check_tensor("topk", "x", x).ndim)
    if checks.size("topk", "k", k) > x.shape[axis]:
        raise ShapeError(f"topk: k is {k}, but axis {axis} of shape {x.shape} is shorter")
    indices = contiguous(_order("topk", x, axis, largest, int(k)))
    return TopK(take_along_axis(x, indices, axis), indices)
