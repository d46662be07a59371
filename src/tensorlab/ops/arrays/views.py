"""Ops that only change how memory is seen. They allocate and launch nothing, if they can."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from tensorlab.core import checks
from tensorlab.core import layout as layouts
from tensorlab.core.errors import ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Axes, Shape, ShapeLike, as_axes, as_axis, as_shape
from tensorlab.core.weak import remember
from tensorlab.engine.autograd import Part, record
from tensorlab.engine.formula import Formula, contiguous
from tensorlab.engine.state import state
from tensorlab.engine.tensor import Tensor, check_tensor, note_alias, seen_as, view

# The helpers down to `add_into` take checked arguments and stay outside the graph.


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    layout = layouts.reshaped(x._layout, shape)
    if layout is None:
        return seen_as(contiguous(x), layouts.dense(x._layout.dtype, shape))
    return view(x._buffer, layout, x._offset)


def permuted(x: Tensor, axes: Shape) -> Tensor:
    return view(x._buffer, layouts.permuted(x._layout, axes), x._offset)


def transposed(x: Tensor) -> Tensor:
    """The last two axes swapped."""
    return view(x._buffer, _transposed(x._layout), x._offset)


@lru_cache(1024)
def _transposed(layout: layouts.Layout) -> layouts.Layout:
    last = len(layout.shape) - 1
    return layouts.permuted(layout, (*range(last - 1), last, last - 1))


def expanded(x: Tensor, shape: Shape, op: str = "broadcast_to") -> Tensor:
    return seen_as(x, layouts.broadcast(x._layout, shape, op))


def narrowed(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    layout = x._layout
    shape = (*layout.shape[:axis], length, *layout.shape[axis + 1 :])
    narrow = layouts.strided(layout.dtype, shape, layout.strides)
    return seen_as(x, narrow, start * layout.strides[axis] if narrow.size else 0)


def around(shape: Shape, axis: int, count: int = 1) -> Shape:
    """`shape` as three sizes: before, over and after `count` axes from `axis` on."""
    end = axis + count
    return math.prod(shape[:axis]), math.prod(shape[axis:end]), math.prod(shape[end:])


_ADD = Formula(lambda a, b: a + b, "add")


def add_into(total: Tensor, values: Tensor) -> None:
    _ADD.into((total,), total, values)


def viewing(x: Tensor, result: Tensor) -> Tensor:
    """Note that `result`, which a user gets, may be a view of `x`. Returns `result`."""
    if result._buffer is x._buffer:
        if state.grad_enabled:
            base = result._base = x if x._base is None else x._base
            owner = base if base._base is None else base._base
            owner._views = remember(owner._views, result)
        elif x._source is not None or x._buffer.aliases:
            note_alias(result)
    return result


def part(name: str, x: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """The view `select(x)`, which holds no element twice, with its gradient."""

    def rule(needs: object, dy: Tensor) -> tuple[Part]:
        return (Part(dy, lambda total: add_into(select(total), dy)),)

    return record(name, viewing(x, select(x)), (x,), rule)


def along(op: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """A user's tensor and axis, checked. No axis means the one of the flattened tensor."""
    ndim = check_tensor(op, "x", x).ndim
    return (x.flatten(), 0) if axis is None else (x, as_axis(op, axis, ndim))


@labelled
def reshape(x: Tensor, shape: ShapeLike) -> Tensor:
    """The elements of `x`, in row-major order, arranged in a new shape.

    One size may be -1, and is then worked out from the others. The result is a view if the strides
    of `x` allow it, and a copy otherwise. A different number of elements raises `ShapeError`.

    >>> tl.reshape(tl.arange(6), (-1, 3)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    old = check_tensor("reshape", "x", x)._layout.shape
    given = layouts.as_items(shape)
    sizes = tuple([n if type(n) is int else checks.whole("reshape", "a size", n) for n in given])
    result = viewing(x, reshaped(x, _resolved(old, sizes)))
    return record("reshape", result, (x,), lambda _, dy: (reshaped(dy, old),))


@lru_cache(1024)
def _resolved(old: Shape, sizes: Shape) -> Shape:
    size, known = math.prod(old), math.prod(n for n in sizes if n != -1)
    shape = sizes
    if sizes.count(-1) == 1 and known > 0:
        shape = tuple(size // known if n == -1 else n for n in sizes)
    if min(shape, default=0) < 0 or math.prod(shape) != size:
        raise ShapeError(f"reshape: cannot arrange the {size} elements of shape {old} as {sizes}")
    return shape


def _order(shape: Shape, axes: Sequence[int]) -> tuple[Shape, Shape]:
    """A user's order of the axes, checked, and the order that undoes it."""
    order = as_axes("permute_dims", axes, len(shape))
    if len(order) != len(shape):
        raise ShapeError(f"permute_dims: {axes} does not name every axis of shape {shape}")
    return order, tuple(sorted(range(len(order)), key=order.__getitem__))


_known_order: Callable[..., tuple[Shape, Shape]] = lru_cache(1024)(_order)
_INT = frozenset({int})  # True and 1.0 equal 1 in a cache, but are not axes


@labelled
def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A view whose axis `i` is axis `axes[i]` of `x`. `axes` must name every axis once.

    >>> tl.permute_dims(tl.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    shape = check_tensor("permute_dims", "x", x)._layout.shape
    is_plain = type(axes) is tuple and _INT.issuperset(map(type, axes))
    order, undo = (_known_order if is_plain else _order)(shape, axes)
    return _permute(x, order, undo)


def _permute(x: Tensor, order: Shape, undo: Shape) -> Tensor:
    result = viewing(x, permuted(x, order))
    if not x._tracked:
        return result
    return record("permute_dims", result, (x,), lambda _, dy: (permuted(dy, undo),))


_REVERSED = [tuple(reversed(range(ndim))) for ndim in range(layouts.MAX_AXES + 1)]


def reversed_axes(x: Tensor) -> Tensor:
    """`x.T`."""
    order = _REVERSED[len(x._layout.shape)]
    return _permute(x, order, order)


def _swap(ndim: int, first: int, second: int) -> Shape:
    order = list(range(ndim))
    a, b = as_axis("swapaxes", first, ndim), as_axis("swapaxes", second, ndim)
    order[a], order[b] = b, a
    return tuple(order)


_known_swap: Callable[..., Shape] = lru_cache(1024)(_swap)


@labelled
def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    """A view with two axes exchanged."""
    ndim = len(check_tensor("swapaxes", "x", x)._layout.shape)
    is_plain = type(first) is type(second) is int
    order = (_known_swap if is_plain else _swap)(ndim, first, second)
    return _permute(x, order, order)


@labelled
def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the axes `source` moved to `destination`. The others keep their order."""
    ndim = check_tensor("moveaxis", "x", x).ndim
    moved, places = as_axes("moveaxis", source, ndim), as_axes("moveaxis", destination, ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis: axes {source} need as many places, got {destination}")
    order = [axis for axis in range(ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@labelled
def broadcast_to(x: Tensor, shape: ShapeLike) -> Tensor:
    """A read-only view of `x` repeated to `shape`."""
    result = expanded(check_tensor("broadcast_to", "x", x), as_shape("broadcast_to", shape))
    return record("broadcast_to", viewing(x, result), (x,), lambda _, dy: (dy,))


@labelled
def expand_dims(x: Tensor, axis: int | Sequence[int] = 0) -> Tensor:
    """A view with a new axis of size 1 at each of the given positions.

    >>> tl.expand_dims(tl.zeros((2, 3)), -1).shape
    (2, 3, 1)
    """
    shape, positions = list(check_tensor("expand_dims", "x", x).shape), layouts.as_items(axis)
    for position in sorted(as_axes("expand_dims", positions, x.ndim + len(positions))):
        shape.insert(position, 1)
    return reshape(x, shape)


@labelled
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """A view without the given axes, or without every axis of size 1 if `axis` is None.

    Naming an axis whose size is not 1 raises `ShapeError`.
    """
    axes = as_axes("squeeze", axis, check_tensor("squeeze", "x", x).ndim)
    if axis is not None and any(x.shape[a] != 1 for a in axes):
        raise ShapeError(f"squeeze: axis {axis} of shape {x.shape} does not have size 1")
    return reshape(x, [n for a, n in enumerate(x.shape) if n != 1 or a not in axes])


@labelled
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """A view with the given axes, or all of them, reversed."""
    axes = as_axes("flip", axis, len(check_tensor("flip", "x", x)._layout.shape))
    if not x._tracked:
        return viewing(x, seen_as(x, *_flipped(x._layout, axes)))
    return part("index", x, lambda t: seen_as(t, *_flipped(t._layout, axes)))


@lru_cache(1024)
def _flipped(layout: layouts.Layout, axes: Shape) -> tuple[layouts.Layout, int]:
    """The layout with `axes` reversed, and how far its first element has moved."""
    shape, strides = layout.shape, layout.strides
    steps = tuple(-s if a in axes and shape[a] > 1 else s for a, s in enumerate(strides))
    shift = sum((shape[a] - 1) * strides[a] for a in axes) if layout.size else 0
    return layouts.strided(layout.dtype, shape, steps), shift
