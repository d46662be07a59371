"""Images at another size. Each axis is resampled in turn, at positions found on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.errors import InvalidValueError, ShapeError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.engine.formula import Formula, Int32
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, empty
from tensorlab.ops.arrays.creation import counting
from tensorlab.ops.arrays.elementwise import astype
from tensorlab.ops.arrays.gather import taken
from tensorlab.ops.arrays.views import reshape, reshaped
from tensorlab.ops.layers.images import (
    Sizes,
    as_image,
    as_sizes,
    check_image,
    per_axis,
    seen_as_pixels,
)
from tensorlab.ops.layers.resampler import Resampler
from tensorlab.runtime.contract.images import Resampling
from tensorlab.runtime.contract.kernels import Indexing

#: The axes of pixels that each mode takes.
MODES = {"nearest": (1, 2), "linear": (1,), "bilinear": (2,)}

_MAX_EXACT = 2**24  # float32 numbers every pixel up to here


def _along(values: Tensor, axis: int) -> Tensor:
    """`values` shaped to broadcast from `axis` of [B, H, W, C] on."""
    return reshaped(values, (*values.shape, *(1,) * (3 - axis)))


def _pixel(position: Expr, last: Expr) -> Expr:
    return expr.minimum(expr.cast(position, dtypes.int32), last)


def _neighbours(i: Expr, scale: Expr, half: Expr, last: Expr) -> tuple[Expr, Expr, Expr]:
    position = expr.maximum((i + half) * scale - half, 0)
    low = _pixel(position, last)
    return low, expr.minimum(low + 1, last), expr.minimum(position - low, 1)


_NEAREST = Formula(lambda i, scale, last: _pixel(i * scale, last), "interpolate")
_NEIGHBOURS = Formula(_neighbours, "interpolate")
_BLEND = Formula(lambda low, high, share: low * (1 - share) + high * share, "interpolate")


def _interpolated(x: Tensor, axis: int, size: int, scale: float, mode: str) -> Tensor:
    """`x` resized to `size` along `axis`. One new pixel spans `scale` pixels of `x`."""
    attrs, last = Indexing("interpolate", wrap=False), Int32(x.shape[axis] - 1)
    numbers = counting(x.device, (size,))
    if mode == "nearest":  # in float32 whatever x is, so that the choices are PyTorch's
        return taken(x, _NEAREST.typed(dtypes.int32, numbers, scale, last), axis, attrs)
    wide = dtypes.compute_type(x.dtype)
    low, high, share = (empty(x.device, t, (size,)) for t in (dtypes.int32, dtypes.int32, wide))
    _NEIGHBOURS.into(
        (low, high, share), astype(numbers, wide), scale, 0.5 * (mode == "linear"), last
    )
    ends = (taken(x, indices, axis, attrs) for indices in (low, high))
    return _BLEND.typed(wide, *ends, _along(share, axis))


@replayed
@labelled
def interpolate(
    x: Tensor,
    *,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Tensor:
    """Resize images `[B, C, H, W]` or signals `[B, C, L]`.

    Give either the new `size` or a `scale_factor`, as one number or one for each axis. `mode` is
    `"nearest"`, `"bilinear"` for images, or `"linear"` for signals. In the last two modes,
    `align_corners=True` keeps the centres of the corner pixels in place. By default the image's
    outer edges stay in place.
    """
    op, axes = "interpolate", check_float("interpolate", "x", x).ndim - 2
    if axes not in MODES[checks.choice(op, "mode", mode, MODES)]:
        forms = " or ".join("[B, C, L]" if n == 1 else "[B, C, H, W]" for n in MODES[mode])
        raise ShapeError(f"{op}: mode {mode!r} needs x {forms}, got {x.shape}")
    if (size is None) == (scale_factor is None):
        raise InvalidValueError(f"{op}: give either size or scale_factor")
    if align_corners and mode == "nearest":
        raise InvalidValueError(f"{op}: align_corners has no meaning for mode 'nearest'")
    old = check_image(op, x, axes)[-axes:]
    if size is None:
        given = per_axis(op, "scale_factor", scale_factor, axes)
        factors = [checks.number(op, "scale_factor", f, above=0, below=_MAX_EXACT) for f in given]
        size = [math.floor(n * factor) for n, factor in zip(old, factors, strict=True)]
        new = as_sizes(op, f"the size of x {x.shape} times {scale_factor}", size, axes)
        scales = [1 / factor for factor in factors]
    else:
        new = as_sizes(op, "size", size, axes)
        scales = [n / m for n, m in zip(old, new, strict=True)]
    if max(*old, *new) > _MAX_EXACT:
        raise ShapeError(f"{op}: an axis may have {_MAX_EXACT} pixels, got {old} to {new}")
    if mode == "nearest":
        scales = [0.5 if m == 2 * n else s for n, m, s in zip(old, new, scales, strict=True)]
    elif align_corners:
        scales = [(n - 1) / max(m - 1, 1) for n, m in zip(old, new, strict=True)]
    kind = mode if mode == "nearest" else "corners" if align_corners else "linear"
    how = Resampling(kind, (1, *old)[-2:], (1, *new)[-2:], (1.0, *scales)[-2:])
    return RESAMPLE.apply(op, x, axes, how)


def _bin(i: Expr, j: Expr, whole: Expr, rest: Expr, bins: Expr) -> tuple[Expr, Expr, Expr]:
    """The j-th pixel of bin i, whether the bin has that many pixels, and the bin's size.

    The axis has `whole * bins + rest` pixels.
    """
    start = i * whole + i * rest // bins
    end = (i + 1) * whole + ((i + 1) * rest + bins - 1) // bins
    return expr.minimum(start + j, end - 1), start + j < end, end - start


_BIN = Formula(_bin, "adaptive_avg_pool2d")
_SHARE = Formula(lambda x, inside, size: expr.where(inside, x / size, 0), "adaptive_avg_pool2d")


def _binned(x: Tensor, axis: int, bins: int) -> Tensor:
    """The averages of `bins` runs of pixels along `axis`, which overlap if they must."""
    op, (whole, rest) = "adaptive_avg_pool2d", divmod(x.shape[axis], bins)
    if not rest:
        return reshape(x, (*x.shape[:axis], bins, whole, *x.shape[axis + 1 :])).mean(axis + 1)
    if bins * (rest + 1) >= 2**31:
        raise ShapeError(f"{op}: {bins} uneven bins of {x.shape[axis]} pixels are too many")
    shape = (bins, whole + 2)
    positions, inside, sizes = (
        empty(x.device, t, shape) for t in (dtypes.int32, dtypes.bool_, x.dtype)
    )
    numbers = counting(x.device, (bins, 1)), counting(x.device, shape[1:])
    _BIN.into((positions, inside, sizes), *numbers, *map(Int32, (whole, rest, bins)))
    runs = taken(x, positions, axis, Indexing(op, wrap=False))
    return _SHARE(runs, _along(inside, axis), _along(sizes, axis)).sum(axis + 1)


def _by_axes(x: Tensor, how: Resampling) -> Tensor:
    y = x
    if how.mode == "area":
        y = _binned(_binned(astype(x, dtypes.compute_type(x.dtype)), 1, how.new[0]), 2, how.new[1])
    for axis in (1, 0):
        if how.new[axis] != y.shape[axis + 1]:
            y = _interpolated(y, axis + 1, how.new[axis], how.scales[axis], how.mode)
    return y.copy() if y is x else astype(y, x.dtype)


RESAMPLE = Resampler("resample", _by_axes)


@replayed
@labelled
def adaptive_avg_pool2d(x: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Average images `[B, C, H, W]` or `[C, H, W]` over windows chosen to give `output_size`.

    `output_size` is one integer or `(height, width)`, in which None keeps that axis as it is.
    """
    op = "adaptive_avg_pool2d"
    old = check_image(op, x, 2)[2:]
    given = per_axis(op, "output_size", output_size, 2)
    new = as_sizes(
        op, "output_size", [n if m is None else m for n, m in zip(old, given, strict=True)], 2
    )
    if new == (1, 1):
        return as_image(seen_as_pixels(x, 2).mean((1, 2), keepdims=True), x, 2)
    return RESAMPLE.apply(op, x, 2, Resampling("area", old, new))
