"""What the image ops share: moving channels last and back, and the geometry of windows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from tensorlab.core import checks
from tensorlab.core.errors import ShapeError, UnsupportedError
from tensorlab.core.layout import Shape, as_items, channels_last, strided
from tensorlab.engine.autograd import record
from tensorlab.engine.memory_order import channels_moved_last
from tensorlab.engine.tensor import Tensor, check_float, seen_as
from tensorlab.ops.arrays.elementwise import copy
from tensorlab.ops.arrays.views import moveaxis, permuted, reshape
from tensorlab.runtime.contract.images import Window

Sizes: TypeAlias = int | Sequence[int]  # one for every axis of an image, or one for each

_MAX_SPAN = 2**30  # kernels hold positions along an axis in 32 bits


def packed(x: Tensor) -> Tensor:
    """`x` if it is dense, else a dense copy that gradients flow through."""
    return x if x._layout.contiguous else copy(x)


def pixels_of(x: Tensor) -> Tensor:
    """[B, C, ...] as dense [B, ..., C]: a view, if `x` came from an image op."""
    moved = seen_as(x, channels_moved_last(x._layout, x.ndim))
    return packed(record("permute_dims", moved, (x,), lambda _, dy: (image_of(dy),)))


def image_of(pixels: Tensor) -> Tensor:
    """The reverse of `pixels_of`."""
    pixels, (batch, *size, channels) = packed(pixels), pixels.shape
    image = seen_as(pixels, channels_last(pixels.dtype, (batch, channels, *size)))
    return record("permute_dims", image, (pixels,), lambda _, dy: (pixels_of(dy),))


def check_image(op: str, x: Tensor, axes: int) -> Shape:
    """The batch, channels, height and width of a user's image with 1 or 2 axes of pixels."""
    shape = check_float(op, "x", x).shape
    if len(shape) - axes not in (1, 2):
        size = "L" if axes == 1 else "H, W"
        raise ShapeError(f"{op}: x must be [B, C, {size}] or [C, {size}], got {shape}")
    if 0 in shape[-axes:]:
        raise ShapeError(f"{op}: x {shape} has no pixels")
    return (*(1, *shape[:-axes])[-2:], *(1, *shape[-axes:])[-2:])


def as_pixels(x: Tensor, axes: int) -> Tensor:
    """An image that `check_image` has passed, as dense [B, H, W, C]."""
    pixels = pixels_of(reshape(x, (1, *x.shape)) if x.ndim == axes + 1 else x)
    return pixels if axes == 2 else reshape(pixels, (pixels.shape[0], 1, *pixels.shape[1:]))


def seen_as_pixels(x: Tensor, axes: int) -> Tensor:
    """`as_pixels` as a view, whose gradient is not reordered either."""
    return moveaxis(reshape(x, check_image("", x, axes)), 1, -1)


def in_either_order(pixels: Tensor) -> Tensor:
    """[B, H, W, C] as it is if it is dense with its channels last or first, and else packed."""
    return pixels if permuted(pixels, (0, 3, 1, 2))._layout.contiguous else packed(pixels)


def as_image(pixels: Tensor, like: Tensor, axes: int) -> Tensor:
    """The reverse of `as_pixels(like, axes)`."""
    y = image_of(pixels if axes == 2 else reshape(pixels, (pixels.shape[0], *pixels.shape[2:])))
    return y if y.ndim == like.ndim else reshape(y, y.shape[1:])


def per_axis(op: str, name: str, value: Any, axes: int) -> list[Any]:
    """A user's option, given once or for each axis, as a list for each axis."""
    items = list(as_items(value))
    if len(items) not in (1, axes):
        wanted = "one number" if axes == 1 else f"one number or {axes}"
        raise ShapeError(f"{op}: {name} must be {wanted}, got {tuple(items)}")
    return items * (axes // len(items))


def as_sizes(op: str, name: str, value: Any, axes: int, minimum: int = 1) -> Shape:
    """`per_axis`, as checked integers."""
    sizes = [checks.size(op, name, n, minimum=minimum) for n in per_axis(op, name, value, axes)]
    if max(sizes) > _MAX_SPAN:
        raise UnsupportedError(f"{op}: {name} may be at most {_MAX_SPAN}, got {max(sizes)}")
    return tuple(sizes)


def as_pair(op: str, name: str, value: Any, axes: int, minimum: int = 1) -> Shape:
    """`as_sizes` along height and width. A 1-D image has one row, with the `minimum`."""
    return (minimum, *as_sizes(op, name, value, axes, minimum))[-2:]


def spans(kernel: Shape, dilation: Shape) -> Shape:
    """The pixels from a window's first tap to its last."""
    return tuple(d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True))


def check_window(op: str, x: Tensor, window: Window, axes: int) -> Window:
    """`window`, if both its image and its result have pixels."""
    size = spans(window.kernel, window.dilation)
    if min(*window.places, *window.pixels) < 1:
        raise ShapeError(
            f"{op}: a window of {size[-axes:]} with padding {window.padding[-axes:]} leaves no "
            f"pixels of x {x.shape}"
        )
    reach = zip(window.places, window.stride, size, window.pixels, strict=True)
    if max(max((count - 1) * stride + span, n) for count, stride, span, n in reach) > _MAX_SPAN:
        raise UnsupportedError(f"{op}: windows may cover at most {_MAX_SPAN} pixels along an axis")
    return window


def every(x: Tensor, start: Shape, count: Shape, step: Shape = (1, 1)) -> Tensor:
    """A view of `count` pixels of [B, H, W, ...], `step` apart, outside any graph."""
    batch, down, across, *rest = x._layout.strides
    shape = (x.shape[0], *count, *x.shape[3:])
    layout = strided(x.dtype, shape, (batch, down * step[0], across * step[1], *rest))
    return seen_as(x, layout, start[0] * down + start[1] * across)


def taps_inside(window: Window) -> Iterator[tuple[int, Shape, Shape, Shape]]:
    """Yield each tap (position in the kernel) that falls inside the image for some window.

    With the tap's number come the first such window, the pixel that it reads there, and the number
    of such windows along each axis.
    """

    def along(axis: int) -> Iterator[tuple[int, int, int, int]]:
        pixels, places, kernel, stride, padding, dilation = (field[axis] for field in window)
        for tap in range(kernel):
            shift = tap * dilation - padding
            first, end = max(-(shift // stride), 0), min((pixels - 1 - shift) // stride + 1, places)
            if first < end:
                yield tap, first, first * stride + shift, end - first

    columns = list(along(1))
    for row in along(0):
        for column in columns:
            (i, j), place, pixel, count = zip(row, column, strict=True)
            yield i * window.kernel[1] + j, place, pixel, count
