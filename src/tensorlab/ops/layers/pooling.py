"""The largest or the average value under each window of an image."""

from __future__ import annotations

from typing import Any, Literal, overload

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import ShapeError, UnsupportedError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Layout, dense
from tensorlab.engine.autograd import record, tracking
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, Int32, contiguous
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, empty
from tensorlab.ops.arrays.creation import counting, filled
from tensorlab.ops.layers.convolution import convolve
from tensorlab.ops.layers.images import (
    Sizes,
    as_image,
    as_pair,
    as_pixels,
    check_image,
    check_window,
    every,
    in_either_order,
    packed,
    seen_as_pixels,
    spans,
    taps_inside,
)
from tensorlab.ops.layers.resampler import Resampler
from tensorlab.runtime.contract.images import Resampling, Window
from tensorlab.runtime.contract.kernels import Request
from tensorlab.runtime.work import Work, per_element, streamed


def _compete(best: Expr, winner: Expr, x: Expr, tap: Expr) -> tuple[Expr, Expr]:
    wins = (winner < 0) | (x > best) | expr.isnan(x)
    return expr.where(wins, x, best), expr.where(wins, tap, winner)


_COMPETE = Formula(_compete, "max_pool")
_ADD_AT_TAP = Formula(lambda total, x, won, tap: total + expr.where(won == tap, x, 0), "max_pool")


def _infer(window: Window, x: Layout) -> list[Layout]:
    shape = (x.shape[0], *window.places, x.shape[3])
    return [dense(x.dtype, shape), dense(dtypes.int32, shape)]


def _infer_values(window: Window, x: Layout) -> list[Layout | None]:
    return [_infer(window, x)[0], None]


def _decompose(call: Call) -> Operands:
    (x,), window = call.inputs, call.attrs
    shape = (len(x), *window.places, x.shape[3])
    results = filled(x.device, x.dtype, shape, 0), filled(x.device, dtypes.int32, shape, -1)
    for tap, place, pixel, count in taps_inside(window):
        so_far = [every(y, place, count) for y in results]
        _COMPETE.into(so_far, *so_far, every(x, pixel, count, window.stride), Int32(tap))
    return results


def _infer_backward(window: Window, dy: Layout, taps: Layout) -> tuple[Layout]:
    return (dense(dy.dtype, (dy.shape[0], *window.pixels, dy.shape[3])),)


def _decompose_backward(call: Call) -> Operands:
    (dy, taps), window = call.inputs, call.attrs
    dx = filled(dy.device, dtypes.compute_type(dy.dtype), (len(dy), *window.pixels, dy.shape[3]), 0)
    for tap, place, pixel, count in taps_inside(window):
        target, sources = every(dx, pixel, count, window.stride), (dy, taps)
        _ADD_AT_TAP.into((target,), target, *(every(x, place, count) for x in sources), Int32(tap))
    return (dx,)


def _work(request: Request) -> Work:
    return streamed(request, request.attrs.taps * request.outputs[0].size)


MAX_POOL = Op("max_pool", _infer, _decompose, work=_work)
_MAX_POOL_VALUES = Op("max_pool", _infer_values, _decompose, work=_work)


def _of_planes(op: Op) -> Op:
    def decompose(call: Call) -> Operands:
        return op((contiguous(call.inputs[0]),), call.attrs)

    return Op("max_pool_of_planes", op.infer, decompose, work=_work)


_OF_PLANES = {op: _of_planes(op) for op in (MAX_POOL, _MAX_POOL_VALUES)}
MAX_POOL_BACKWARD = Op(
    "max_pool_backward", _infer_backward, _decompose_backward, work=per_element(1)
)


def pool_window(
    op: str,
    axes: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    dilation: Sizes = 1,
) -> Window:
    """A pool's windows, from a user's arguments."""
    pixels = check_image(op, x, axes)[2:]
    kernel = as_pair(op, "kernel_size", kernel_size, axes)
    steps = kernel if stride is None else as_pair(op, "stride", stride, axes)
    before, gaps = as_pair(op, "padding", padding, axes, 0), as_pair(op, "dilation", dilation, axes)
    if any(2 * p > k for p, k in zip(before, kernel, strict=True)):
        raise ShapeError(
            f"{op}: padding {before[-axes:]} may be at most half of kernel_size {kernel[-axes:]}"
        )
    places = []
    for n, size, step, p in zip(pixels, spans(kernel, gaps), steps, before, strict=True):
        count = (n + 2 * p - size + (step - 1 if ceil_mode else 0)) // step + 1
        places.append(count - ((count - 1) * step >= n + p))  # none starts beyond the image
    return check_window(op, x, Window(pixels, tuple(places), kernel, steps, before, gaps), axes)


def corners(x: Tensor, window: Window) -> list[Any]:
    """Each window's first row and column, for [B, H, W, C], and the sizes that place a tap."""
    shapes = (window.places[0], 1, 1), (window.places[1], 1)
    starts = [counting(x.device, shapes[i]) * window.stride[i] - window.padding[i] for i in (0, 1)]
    return [*starts, *map(Int32, (window.pixels[1], window.kernel[1], *window.dilation))]


def _pixel_of(tap: Expr, top: Expr, left: Expr, *sizes: Expr) -> Expr:
    width, across, down, right = sizes
    return (top + tap // across * down) * width + left + tap % across * right


_PIXEL_OF = Formula(_pixel_of, "max_pool")


def winning_pixels(op: str, taps: Tensor, window: Window) -> Tensor:
    """The kernels name a window's winner by its tap. This gives its pixel's number in the image."""
    if window.pixels[0] * window.pixels[1] > 2**31:
        raise UnsupportedError(f"{op}: int32 indices cannot number {window.pixels} pixels")
    return _PIXEL_OF(taps, *corners(taps, window))


def max_pool(
    op: str, axes: int, x: Tensor, window: Window, return_indices: bool
) -> Tensor | tuple[Tensor, Tensor]:
    for n, count, _, step, p, gap in zip(*window, strict=True):
        if any((i * step - p) % gap >= n for i in range(min(count, -(-p // step), gap))):
            raise ShapeError(f"{op}: with dilation {gap}, a window misses every pixel of {x.shape}")
    pixels = in_either_order(seen_as_pixels(x, axes))
    pool = MAX_POOL if return_indices or tracking((pixels,)) else _MAX_POOL_VALUES
    y, taps = (pool if pixels._layout.contiguous else _OF_PLANES[pool])((pixels,), window)

    def rule(needs: Any, dy: Tensor, taps: Tensor) -> Operands:
        return MAX_POOL_BACKWARD((packed(dy), taps), window)

    y = as_image(record(op, y, (pixels,), rule, taps), x, axes)
    return (y, as_image(winning_pixels(op, taps, window), x, axes)) if return_indices else y


def _taps_within(place: Expr, kernel: Expr, stride: Expr, padding: Expr, size: Expr) -> Expr:
    start = place * stride - padding
    return expr.minimum(start + kernel, size) - expr.maximum(start, 0)


def _window_size(*args: Expr) -> Expr:
    place, across = expr.cast(expr.index(), dtypes.int32), args[0]
    return _taps_within(place // across, *args[1:5]) * _taps_within(place % across, *args[5:])


_WINDOW_SIZE = Formula(_window_size, "avg_pool")
_AVERAGE = Formula(lambda total, count: total / count, "avg_pool")


def _divisors(x: Tensor, window: Window, dtype: DType, count_padding: bool) -> Tensor | int:
    """How many taps of each window lie on the image, or on the image and its padding."""
    sizes, is_whole = [window.places[1]], True
    for n, count, kernel, stride, p, _ in zip(*window, strict=True):
        n, p = (n + 2 * p, 0) if count_padding else (n, p)
        is_whole = is_whole and not p and (count - 1) * stride + kernel <= n
        sizes += [kernel, stride, p, n]
    if is_whole:
        return window.taps
    counts = empty(x.device, dtype, (*window.places, 1))
    _WINDOW_SIZE.into((counts,), *map(Int32, sizes))
    return counts


def _window_sums(op: str, x: Tensor, window: Window, divisor: Tensor | int) -> Tensor:
    """The sums, which are a depthwise convolution with ones, over `divisor`."""
    wide, channels = dtypes.compute_type(x.dtype), x.shape[3]
    if not channels:
        return x.reshape(len(x), *window.places, 0)
    ones = filled(x.device, wide, (channels, 1, *window.kernel), 1)
    return _AVERAGE.typed(x.dtype, convolve(op, x, ones, None, wide, window, channels), divisor)


def _averages(x: Tensor, how: Resampling) -> Tensor:
    assert how.window is not None
    counts = _divisors(x, how.window, dtypes.compute_type(x.dtype), how.mode == "padded_windows")
    return _window_sums("avg_pool", x, how.window, counts)


AVG_POOL = Resampler("avg_pool", _averages)


def avg_pool(
    op: str,
    axes: int,
    x: Tensor,
    window: Window,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    if divisor is not None:
        checks.size(op, "divisor_override", divisor, minimum=1)
        return as_image(_window_sums(op, as_pixels(x, axes), window, divisor), x, axes)
    mode = "padded_windows" if count_padding else "windows"
    return AVG_POOL.apply(
        op, x, axes, Resampling(mode, window.pixels, window.places, window=window)
    )


@overload
def max_pool1d(
    x: Tensor,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
) -> Tensor: ...
@overload
def max_pool1d(
    x: Tensor,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    return_indices: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@replayed
@labelled
def max_pool1d(
    x: Tensor,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`max_pool2d` for signals `[B, C, L]` or `[C, L]`."""
    op = "max_pool1d"
    window = pool_window(op, 1, x, kernel_size, stride, padding, ceil_mode)
    return max_pool(op, 1, x, window, return_indices)


@overload
def max_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
) -> Tensor: ...
@overload
def max_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    return_indices: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@replayed
@labelled
def max_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The largest value in each window of the images `x`, which are `[B, C, H, W]` or `[C, H, W]`.

    Each size is one integer, or one for each axis. `stride` defaults to `kernel_size`, and
    `padding` may be at most half of `kernel_size`. With `ceil_mode`, the last window may hang over
    the edge. A window that holds NaN gives NaN. Of equal values, the first gets the gradient.

    With `return_indices`, a second result tells where each value was, as the int32
    `row * W + column`.

    >>> tl.max_pool2d(tl.arange(16.0).reshape(1, 4, 4), 2).tolist()
    [[[5.0, 7.0], [13.0, 15.0]]]
    >>> tl.max_pool2d(tl.tensor([[[1.0, 2.0], [9.0, 3.0]]]), 2, return_indices=True)[1].tolist()
    [[[2]]]
    """
    op = "max_pool2d"
    window = pool_window(op, 2, x, kernel_size, stride, padding, ceil_mode)
    return max_pool(op, 2, x, window, return_indices)


@replayed
@labelled
def avg_pool1d(
    x: Tensor,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """`avg_pool2d` for signals `[B, C, L]` or `[C, L]`."""
    op = "avg_pool1d"
    return avg_pool(op, 1, x, pool_window(op, 1, x, kernel_size, stride, padding, ceil_mode))


@replayed
@labelled
def avg_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The average of each window, with the arguments of `max_pool2d`. Padding counts as zeros."""
    op = "avg_pool2d"
    return avg_pool(op, 2, x, pool_window(op, 2, x, kernel_size, stride, padding, ceil_mode))
