"""Shape and stride arithmetic. Strides and offsets count elements, not bytes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tensorlab.core import checks
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import ShapeError

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None

_CACHED = 8192
_MAX_BYTES = 2**62
MAX_AXES = 32


class Layout:
    """How elements lie in a buffer.

    Make one with `dense` or `strided`. They return the same object for the same layout while it
    is in use, so a layout hashes by identity and is a cheap cache key.
    """

    __slots__ = ("channels_last", "contiguous", "dtype", "nbytes", "shape", "size", "strides")

    def __init__(self, dtype: DType, shape: Shape, strides: Shape, contiguous: bool) -> None:
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.contiguous = contiguous
        self.channels_last = False  # see `channels_last`
        self.size = math.prod(shape)
        self.nbytes: int = self.size * dtype.itemsize

    def __repr__(self) -> str:
        return f"Layout({self.dtype.name}, {self.shape}, strides={self.strides})"

    @property
    def repeats(self) -> bool:
        """Whether several positions share one element, as after a broadcast."""
        if 0 not in self.strides:
            return False
        return any(n > 1 and s == 0 for n, s in zip(self.shape, self.strides, strict=True))

    def extent(self) -> tuple[int, int]:
        """The lowest and one past the highest element touched, relative to the offset."""
        if self.size == 0:
            return 0, 0
        steps = [(n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)]
        return sum(s for s in steps if s < 0), 1 + sum(s for s in steps if s > 0)


@lru_cache(_CACHED)
def dense(dtype: DType, shape: Shape) -> Layout:
    """The row-major layout of `shape`."""
    if len(shape) > MAX_AXES:
        raise ShapeError(f"a tensor has at most {MAX_AXES} axes, got {len(shape)}")
    strides = []
    step = 1
    for n in reversed(shape):
        strides.append(step)
        step *= max(n, 1)
    if step * dtype.itemsize > _MAX_BYTES:
        raise ShapeError(f"shape {shape} of {dtype.name} is too large to address")
    return Layout(dtype, shape, tuple(reversed(strides)), True)


@lru_cache(_CACHED)
def strided(dtype: DType, shape: Shape, strides: Shape) -> Layout:
    """A layout with the given strides; the `dense` one if they amount to it."""
    packed = dense(dtype, shape)
    axes = zip(shape, strides, packed.strides, strict=True)
    if packed.size == 0 or all(n == 1 or s == p for n, s, p in axes):
        return packed
    return Layout(dtype, shape, strides, False)


@lru_cache(_CACHED)
def channels_last(dtype: DType, shape: Shape) -> Layout:
    """The packed layout of an image [B, C, ...] whose channels lie innermost.

    Elementwise results keep this order. They keep no other, not even one with the same strides, so
    only what comes from an image op is ever in it.
    """
    *steps, step = dense(dtype, (shape[0], *shape[2:], shape[1])).strides
    plain = strided(dtype, shape, (steps[0], step, *steps[1:]))
    if plain.contiguous:
        return plain
    layout = Layout(dtype, shape, plain.strides, False)
    layout.channels_last = True
    return layout


def as_items(value: Any) -> Sequence[Any]:
    """The items of a user's sequence or 1-D array, or else the one value."""
    if isinstance(value, (tuple, list, range)):
        return value
    return list(value) if isinstance(value, np.ndarray) and value.ndim == 1 else (value,)


def as_shape(op: str, shape: Any) -> Shape:
    """A user's shape, an integer or a sequence of them, as a tuple."""
    sizes = tuple(as_items(shape))
    for n in sizes:
        if type(n) is not int or n < 0:
            return tuple([checks.size(op, "each size of the shape", n) for n in sizes])
    return sizes


def as_axis(op: str, axis: Any, ndim: int) -> int:
    """A user's axis as a position from 0."""
    position = checks.whole(op, "axis", axis)
    if not -ndim <= position < ndim:
        raise ShapeError(f"{op}: axis {position} is out of range for a tensor with {ndim} axes")
    return position % ndim


def as_axes(op: str, axes: Axes, ndim: int) -> Shape:
    """A user's axes as distinct positions, in the order given. None means all of them."""
    if axes is None:
        return tuple(range(ndim))
    listed = as_items(axes)
    positions = tuple([as_axis(op, axis, ndim) for axis in listed])
    if len(set(positions)) != len(positions):
        raise ShapeError(f"{op}: axes {tuple(listed)} name one axis twice")
    return positions


def broadcast_shapes(op: str, shapes: Iterable[Shape]) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    shapes = list(shapes)
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, n in enumerate(shape, len(result) - len(shape)):
            if n != 1 and result[axis] not in (1, n):
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"{op}: shapes {listed} do not broadcast")
            if n != 1:
                result[axis] = n
    return tuple(result)


@lru_cache(_CACHED)
def broadcast(layout: Layout, shape: Shape, op: str = "broadcast_to") -> Layout:
    """`layout` seen as `shape`, with stride 0 along the repeated axes."""
    extra = len(shape) - len(layout.shape)
    if extra < 0 or any(n not in (1, m) for n, m in zip(layout.shape, shape[extra:], strict=True)):
        raise ShapeError(f"{op}: shape {layout.shape} does not broadcast to {shape}")
    kept = (s if n != 1 else 0 for n, s in zip(layout.shape, layout.strides, strict=True))
    return strided(layout.dtype, shape, (0,) * extra + tuple(kept))


@lru_cache(_CACHED)
def permuted(layout: Layout, axes: Shape) -> Layout:
    """`layout` with its axes in the given order."""
    shape = tuple(layout.shape[axis] for axis in axes)
    return strided(layout.dtype, shape, tuple(layout.strides[axis] for axis in axes))


@lru_cache(_CACHED)
def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """`layout` seen as `shape` of the same size, or None if that takes a copy."""
    if layout.contiguous:
        return dense(layout.dtype, shape)
    # Each evenly spaced run of the old axes must be cut up whole by the new ones.
    runs, (steps,) = collapse(layout.shape, [layout])
    pending = list(zip(runs, steps, strict=True))
    strides = []
    left, step = 1, 0
    for n in reversed(shape):
        if left == 1 and n != 1:
            left, step = pending.pop()
        if left % n:
            return None
        strides.append(step)
        left, step = left // n, step * n
    return strided(layout.dtype, shape, tuple(reversed(strides)))


def collapse(shape: Shape, layouts: Sequence[Layout]) -> tuple[Shape, list[Shape]]:
    """The fewest axes that walk `shape` in row-major order, and each layout's strides on them.

    The layouts are broadcast to `shape` first. At least one axis is returned.
    """
    strides = [broadcast(layout, shape).strides for layout in layouts]
    sizes: list[int] = []
    steps: list[list[int]] = [[] for _ in layouts]
    for axis, n in enumerate(shape):
        if n == 1:
            continue
        pairs = list(zip(steps, strides, strict=True))
        if sizes and all(new[-1] == old[axis] * n for new, old in pairs):
            sizes[-1] *= n
            for new, old in pairs:
                new[-1] = old[axis]
        else:
            sizes.append(n)
            for new, old in pairs:
                new.append(old[axis])
    if not sizes:
        return (1,), [(1,) for _ in layouts]
    return tuple(sizes), [tuple(new) for new in steps]
