"""How far one result is from another, and how far a dtype lets it be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorlab.core import checks, dtypes
from tensorlab.core.dtypes import Array, DType
from tensorlab.ops.transfer import as_array

# Halves are computed in float32 and rounded when stored: two units in the last place allow for
# four such roundings. The wide types allow for the error of long sums, and of a driver's pow and
# erf, which OpenCL bounds by 16 units.
_TOLERANCES = {
    dtypes.bfloat16: 2 * 2.0**-7,
    dtypes.float16: 2 * 2.0**-10,
    dtypes.float32: 1e-5,
    dtypes.float64: 1e-12,
}


def tolerance(*types: DType) -> float:
    """The relative error that the coarsest of `types` explains; 0 for integers and bool."""
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in types), default=0.0)


def gaps(actual: Array, expected: Array) -> Array:
    """|actual - expected| in float64: 0 where both hold one infinity or NaN, inf where one does."""
    if actual.dtype.kind in "biu" and expected.dtype.kind in "biu":
        differ = actual != expected  # float64 cannot tell large integers apart
        return np.where(differ, np.maximum(np.abs(actual * 1.0 - expected * 1.0), 1), 0.0)
    with np.errstate(all="ignore"):
        a, b = actual.astype(np.float64), expected.astype(np.float64)
        gap = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


def magnitudes(x: Array) -> Array:
    """|x| in float64, with 0 for what is not finite."""
    wide = x.astype(np.float64)
    return np.where(np.isfinite(wide), np.abs(wide), 0)


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Raise AssertionError unless |actual - expected| <= atol + rtol * |expected| everywhere.

    Each side is a Tensor on any device, a Matrix, an array, nested lists or a number. The shapes
    must be equal, except that a single expected number stands for every element. NaN matches NaN.
    Both tolerances default to what the coarser dtype explains; integers must be equal.
    """
    __tracebackhide__ = True
    a, b = as_array("assert_close", actual), as_array("assert_close", expected)
    if b.ndim and a.shape != b.shape:
        raise AssertionError(f"shapes differ: got {a.shape}, expected {b.shape}")
    b, default = np.broadcast_to(b, a.shape), tolerance(a.dtype, b.dtype)
    rtol = default if rtol is None else checks.number("assert_close", "rtol", rtol, minimum=0)
    atol = default if atol is None else checks.number("assert_close", "atol", atol, minimum=0)
    gap = gaps(a, b)
    excess = gap - (atol + rtol * magnitudes(b))
    count = int(np.count_nonzero(excess > 0))
    if count:
        at = tuple(int(i) for i in np.unravel_index(np.argmax(excess), a.shape))
        by = f", off by {gap[at]:.3g}" if math.isfinite(gap[at]) else ""
        raise AssertionError(
            f"{count} of {a.size} elements differ (rtol {rtol:g}, atol {atol:g}); the worst is at "
            f"{at}: got {a[at]}, expected {b[at]}{by}"
        )
