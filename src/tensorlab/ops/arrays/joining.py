"""Cutting tensors up, and building larger ones from them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.dtypes import Scalar
from tensorlab.core.errors import DTypeError, ShapeError, UnsupportedError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import (
    Axes,
    Layout,
    ShapeLike,
    as_axis,
    as_items,
    as_shape,
    dense,
    strided,
)
from tensorlab.engine.autograd import record, record_all, tracking
from tensorlab.engine.formula import Formula, Int32, copy_into
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor, empty, same_backend, seen_as
from tensorlab.ops.arrays.creation import arange, counting, fill
from tensorlab.ops.arrays.elementwise import copy
from tensorlab.ops.arrays.gather import take
from tensorlab.ops.arrays.views import (
    along,
    broadcast_to,
    expand_dims,
    narrowed,
    reshape,
    reshaped,
    squeeze,
    viewing,
)


@labelled
def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut `x` along `axis` into a list of views, as NumPy does.

    An integer is the number of equal sections, and raises `ShapeError` unless it divides the axis.
    A sequence gives the positions at which to cut, in rising order.

    >>> [part.tolist() for part in tl.split(tl.arange(5), [1, 3])]
    [[0], [1, 2], [3, 4]]
    """
    axis = as_axis("split", axis, check_tensor("split", "x", x).ndim)
    shape, length = x.shape, x.shape[axis]
    if isinstance(indices_or_sections, (Sequence, np.ndarray)):
        cuts = [checks.whole("split", "a position", cut) for cut in as_items(indices_or_sections)]
        cuts = [slice(cut).indices(length)[1] for cut in cuts]
        if cuts != sorted(cuts):
            raise ShapeError(f"split: positions {list(indices_or_sections)} must not fall")
    else:
        count = checks.size("split", "the number of sections", indices_or_sections, minimum=1)
        if length % count:
            raise ShapeError(f"split: axis {axis} of {shape} is not {count} equal sections")
        cuts = [length // count * i for i in range(1, count)]
    spans = [(start, end - start) for start, end in itertools.pairwise([0, *cuts, length])]
    parts = [viewing(x, narrowed(x, axis, *span)) for span in spans]

    def rule(needs: Any, given: Any) -> tuple[Tensor]:
        gradients = given if isinstance(given, list) else [given]
        known = next(g for g in gradients if g is not None)
        dx = side_by_side(gradients, axis)
        if dx is None:
            dx = empty(known.device, known.dtype, shape)
            for span, gradient in zip(spans, gradients, strict=True):
                copy_into(narrowed(dx, axis, *span), 0 if gradient is None else gradient)
        return (dx,)

    if tracking((x,)):
        record_all("split", parts, (x,), rule)
    return parts


def side_by_side(parts: Sequence[Tensor | None], axis: int) -> Tensor | None:
    """The concatenation of `parts` as a view, if they already lie that way in one buffer."""
    first = parts[0]
    if first is None or first.size == 0:
        return None
    strides, length = first._layout.strides, 0
    for x in parts:
        if x is None or x._buffer is not first._buffer or x._layout.strides != strides:
            return None
        if x._offset != first._offset + length * strides[axis]:
            return None
        length += x.shape[axis]
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return seen_as(first, strided(first.dtype, shape, strides))


def _tensors(op: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, Iterable):
        raise DTypeError(f"{op}: expected a list of tensors, not {type(tensors).__name__}")
    parts = [check_tensor(op, "each item", x) for x in tensors]
    if not parts:
        raise ShapeError(f"{op}: needs at least one tensor")
    same_backend(op, *parts)
    return parts


@functools.lru_cache(64)
def _joined(axis: int, *parts: Layout) -> tuple[Layout, list[tuple[int, int]]]:
    """The layout of the concatenation of `parts`, and the start and length of each in it."""
    first = parts[0].shape
    before, after = first[:axis], first[axis + 1 :]
    for shape in (x.shape for x in parts):
        if len(shape) != len(first) or (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ShapeError(f"concat: {first} and {shape} differ outside axis {axis}")
    lengths = [x.shape[axis] for x in parts]
    spans = list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))
    dtype = functools.reduce(dtypes.promote, [x.dtype for x in parts])
    return dense(dtype, (*before, sum(lengths), *after)), spans


@replayed
@labelled
def concat(tensors: Sequence[Tensor], axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis, or flatten and join them if `axis` is None.

    Their other axes must match, or `ShapeError` is raised. The result has their common dtype.

    >>> tl.concat([tl.ones((2, 3)), tl.zeros((2, 1))], axis=1).shape
    (2, 4)
    """
    parts = _tensors("concat", tensors)
    if axis is None:
        parts, axis = [x.flatten() for x in parts], 0
    axis = as_axis("concat", axis, parts[0].ndim)
    joined, spans = _joined(axis, *[x._layout for x in parts])
    result = empty(parts[0]._buffer.backend, joined.dtype, joined.shape)
    for span, x in zip(spans, parts, strict=True):
        copy_into(narrowed(result, axis, *span), x)
    return record("concat", result, parts, lambda _, dy: [narrowed(dy, axis, *s) for s in spans])


@replayed
@labelled
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis.

    >>> tl.stack([tl.arange(2), tl.arange(2, 4)]).tolist()
    [[0, 1], [2, 3]]
    """
    parts = _tensors("stack", tensors)
    if len({x.shape for x in parts}) > 1:
        raise ShapeError(f"stack: shapes differ: {', '.join(str(x.shape) for x in parts)}")
    axis = as_axis("stack", axis, parts[0].ndim + 1)
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return concat([reshape(x, shape) if x._tracked else reshaped(x, shape) for x in parts], axis)


@labelled
def unstack(x: Tensor, axis: int = 0) -> list[Tensor]:
    """Views of the slices of `x` along `axis`: the reverse of `stack`."""
    axis = as_axis("unstack", axis, check_tensor("unstack", "x", x).ndim)
    return [squeeze(part, axis) for part in split(x, x.shape[axis], axis)] if x.shape[axis] else []


@replayed
@labelled
def roll(x: Tensor, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Move the elements `shift` places along `axis`. Those that pass the end return at the start.

    `shift` and `axis` may be tuples, as in NumPy. With `axis=None` the elements move in row-major
    order, and the shape stays as it is.
    """
    shape = check_tensor("roll", "x", x).shape
    if axis is None:
        x, axis = reshape(x, (x.size,)), 0
    shifts = [checks.whole("roll", "shift", n) for n in as_items(shift)]
    axes = [as_axis("roll", one, x.ndim) for one in as_items(axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: got {len(shifts)} shifts for {len(axes)} axes")
    totals = dict.fromkeys(axes, 0)
    for i in range(max(len(shifts), len(axes)) if shifts and axes else 0):
        totals[axes[i % len(axes)]] += shifts[i % len(shifts)]
    for one, total in totals.items():
        head, tail = split(x, [-total % max(x.shape[one], 1)], one)
        x = concat([tail, head], one)
    return reshape(x if totals else x.copy(), shape)


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    if not (before or after):
        return x
    size = x.shape[axis]
    if size == 0:
        raise ShapeError(f"pad: mode {mode!r} has nothing to repeat on axis {axis} of {x.shape}")
    place = arange(-before, size + after, device=x.device)
    if mode == "edge" or size == 1:
        return take(x, place.clip(0, size - 1), axis)
    return take(x, size - 1 - abs(place % (2 * size - 2) - (size - 1)), axis)


@replayed
@labelled
def pad(
    x: Tensor, pad_width: Any, *, constant_values: Scalar = 0, mode: str = "constant"
) -> Tensor:
    """Add elements before and after the axes of `x`, as NumPy does.

    `pad_width` is one size for all sides, one `(before, after)` pair for all axes, or a pair for
    each axis from the first to the last. `mode` says what the new elements hold: `"constant"` uses
    `constant_values`, `"edge"` repeats the outermost element, and `"reflect"` mirrors `x` about it.

    >>> tl.pad(tl.tensor([1, 2, 3]), (2, 1), mode="reflect").tolist()
    [3, 2, 1, 2, 3, 2]
    """
    try:
        pairs = np.broadcast_to(pad_width, (check_tensor("pad", "x", x).ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(f"pad: pad_width {pad_width} does not fit shape {x.shape}") from None
    widths = [[checks.size("pad", "a width", n) for n in pair] for pair in pairs]
    if checks.choice("pad", "mode", mode, ("constant", "reflect", "edge")) != "constant":
        for axis, (before, after) in enumerate(widths):
            x = _extended(x, axis, before, after, mode)
        return x if np.any(widths) else copy(x)
    inner = x.shape

    def middle(padded: Tensor) -> Tensor:
        for axis, (before, _) in enumerate(widths):
            padded = narrowed(padded, axis, before, inner[axis])
        return padded

    shape = tuple(n + sum(pair) for n, pair in zip(inner, widths, strict=True))
    result = fill("pad", empty(x.device, x.dtype, shape), constant_values)
    copy_into(middle(result), x)
    return record("pad", result, (x,), lambda _, dy: (middle(dy),))


@replayed
@labelled
def repeat(x: Tensor, repeats: int | Sequence[int] | Tensor, axis: int | None = None) -> Tensor:
    """Repeat each slice along `axis`, or each element if `axis` is None, as NumPy does.

    `repeats` is one count for all slices, or a count for each. Counts in a tensor decide the
    result's shape, so the call waits for the device to read them.

    >>> tl.repeat(tl.tensor([1, 2]), 2).tolist()
    [1, 1, 2, 2]
    """
    x, axis = along("repeat", x, axis)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if isinstance(repeats, (Sequence, np.ndarray, Tensor)):
        counts = [checks.size("repeat", "a count", n) for n in np.asarray(repeats).ravel().tolist()]
        if len(counts) not in (1, length):
            raise ShapeError(f"repeat: {len(counts)} counts for an axis of size {length}")
        if len(counts) == 1:
            return repeat(x, counts[0], axis)
        if sum(counts) >= 2**31:
            raise UnsupportedError(f"repeat: {sum(counts)} slices are too many for int32 indices")
        return take(x, np.repeat(np.arange(length), np.array(counts, np.int64)), axis)
    count = checks.size("repeat", "repeats", repeats)
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, length, count, *after))
    return reshape(copy(spread), (*before, length * count, *after))


@replayed
@labelled
def tile(x: Tensor, repetitions: ShapeLike) -> Tensor:
    """Repeat the whole of `x`, `repetitions[i]` times along axis `i`, as NumPy does.

    If `repetitions` and the shape differ in length, the shorter one gets ones in front.
    """
    counts = as_shape("tile", repetitions)
    ndim = max(check_tensor("tile", "x", x).ndim, len(counts))
    counts, shape = (1,) * (ndim - len(counts)) + counts, (1,) * (ndim - x.ndim) + x.shape
    pairs = list(zip(counts, shape, strict=True))
    spaced = reshape(x, [size for _, n in pairs for size in (1, n)])
    spread = broadcast_to(spaced, [size for pair in pairs for size in pair])
    return reshape(copy(spread), [count * n for count, n in pairs])


_TRIANGLES = {
    "tril": Formula(lambda x, row, col, k: expr.where(col - row <= k, x, False), "tril"),
    "triu": Formula(lambda x, row, col, k: expr.where(col - row >= k, x, False), "triu"),
}


def _triangle(op: str, x: Tensor, k: int) -> Tensor:
    if check_tensor(op, "x", x).ndim < 2:
        raise ShapeError(f"{op}: needs at least 2 axes, got shape {x.shape}")
    rows, cols = x.shape[-2:]
    diagonal = Int32(max(-rows, min(checks.whole(op, "k", k), cols)))
    row, col = counting(x.device, (rows, 1)), counting(x.device, (cols,))
    return _TRIANGLES[op].typed(x.dtype, x, row, col, diagonal)


@replayed
@labelled
def tril(x: Tensor, k: int = 0) -> Tensor:
    """`x` with zeros above the `k`-th diagonal of its last two axes."""
    return _triangle("tril", x, k)


@replayed
@labelled
def triu(x: Tensor, k: int = 0) -> Tensor:
    """`x` with zeros below the `k`-th diagonal of its last two axes."""
    return _triangle("triu", x, k)
