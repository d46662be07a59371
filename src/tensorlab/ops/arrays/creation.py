"""New tensors, filled on the device: none of these is a transfer."""

from __future__ import annotations

import functools
import math
from typing import Any

from tensorlab.backends.registry import Device, get_backend
from tensorlab.core import checks, dtypes, expr
from tensorlab.core.dtypes import DType, Scalar
from tensorlab.core.errors import DTypeError, InvalidValueError, UnsupportedError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Shape, ShapeLike, as_shape, strided
from tensorlab.engine.formula import Formula, as_scalar, copy_into
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor, empty, seen_as
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.interface import runtime_of


def blank(op: str, shape: Any, dtype: Any, device: Device | None, default: DType) -> Tensor:
    """An unwritten tensor from a user's arguments."""
    stored = default if dtype is None else dtypes.as_dtype(op, dtype)
    backend = get_backend(device)
    runtime_of(backend).check_dtype(op, stored)
    return empty(backend, stored, as_shape(op, shape))


def check_countable(op: str, shape: Shape) -> None:
    """Raise unless `expr.index` can number the elements of `shape`."""
    if math.prod(shape) > 2**32:
        raise UnsupportedError(f"{op}: shape {shape} has more than 2**32 elements")


def fill(op: str, x: Tensor, value: Any) -> Tensor:
    """Set every element of `x` to a user's number."""
    number = as_scalar(op, value)
    dtypes.check_fits(op, number, x.dtype)
    if isinstance(number, float) and x.dtype not in dtypes.FLOATS:
        number = bool(number) if x.dtype == dtypes.bool_ else int(number)
    return copy_into(x, bool(number) if x.dtype == dtypes.bool_ else number)


def filled(backend: Backend, dtype: DType, shape: Shape, value: Scalar) -> Tensor:
    """`full` for arguments that are known to be good."""
    return copy_into(empty(backend, dtype, shape), value)


_OVERFLOWS = 2.0**128 - 2.0**103  # the least number that float32 rounds to infinity


@labelled
def full(
    shape: ShapeLike,
    fill_value: Scalar,
    *,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape` with `fill_value` in every element.

    The default dtype follows the value: bool, int32 or float32. An integer that does not fit the
    dtype raises `DTypeError`, and so does a float that is too large for the default.

    >>> tl.full((2, 2), 7).tolist()
    [[7, 7], [7, 7]]
    """
    default = dtypes.promote_scalar(dtypes.bool_, type(as_scalar("full", fill_value)))
    if (
        dtype is None
        and default == dtypes.float32
        and _OVERFLOWS <= abs(float(fill_value)) < math.inf
    ):
        raise DTypeError(f"full: {fill_value} does not fit float32; pass dtype=tl.float64")
    result = blank("full", shape, dtype, device, default)
    return fill("full", result, fill_value).requires_grad_(requires_grad)


@labelled
def zeros(
    shape: ShapeLike,
    *,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of zeros, float32 by default.

    `shape` is one size or a tuple of sizes. `device` is a `Backend` or its name, and defaults to
    the current backend. The other functions that make tensors take these arguments in the same way.

    >>> tl.zeros((2, 3), dtype=tl.int32).tolist()
    [[0, 0, 0], [0, 0, 0]]
    """
    result = blank("zeros", shape, dtype, device, dtypes.float32)
    return fill("zeros", result, 0).requires_grad_(requires_grad)


@labelled
def ones(
    shape: ShapeLike,
    *,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of ones, float32 by default.

    >>> tl.ones(3).tolist()
    [1.0, 1.0, 1.0]
    """
    result = blank("ones", shape, dtype, device, dtypes.float32)
    return fill("ones", result, 1).requires_grad_(requires_grad)


def like(op: str, x: Tensor, dtype: Any, device: Device | None) -> dict[str, Any]:
    """The creation arguments that copy `x`'s, except for those given."""
    check_tensor(op, "x", x)
    return {
        "shape": x.shape,
        "dtype": x.dtype if dtype is None else dtype,
        "device": x.device if device is None else device,
    }


@replayed
@labelled
def full_like(
    x: Tensor,
    fill_value: Scalar,
    *,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor filled with `fill_value`, by default with the shape, dtype and device of `x`."""
    options = like("full_like", x, dtype, device)
    return full(fill_value=fill_value, requires_grad=requires_grad, **options)


@replayed
@labelled
def zeros_like(
    x: Tensor, *, dtype: Any = None, device: Device | None = None, requires_grad: bool = False
) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    return zeros(requires_grad=requires_grad, **like("zeros_like", x, dtype, device))


@replayed
@labelled
def ones_like(
    x: Tensor, *, dtype: Any = None, device: Device | None = None, requires_grad: bool = False
) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    return ones(requires_grad=requires_grad, **like("ones_like", x, dtype, device))


@functools.partial(Formula, name="arange")
def _steps(start: Expr, step: Expr) -> Expr:
    return start + step * expr.cast(expr.index(), step.dtype)


@labelled
def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """The values `start`, `start + step`, ... up to but not including `stop`.

    `arange(n)` counts from 0 to `n - 1`. The default dtype is int32 if all three numbers are
    integers, and float32 otherwise. A `step` of 0 raises `InvalidValueError`.

    >>> tl.arange(1, 10, 3).tolist()
    [1, 4, 7]
    """
    bounds = [0, start] if stop is None else [start, stop]
    start, stop, step = (as_scalar("arange", value) for value in (*bounds, step))
    if checks.number("arange", "step", step) == 0:
        raise InvalidValueError("arange: step must not be 0")
    checks.number("arange", "the range", stop - start)
    whole = all(isinstance(value, int) for value in (start, stop, step))
    count = max(int(-((start - stop) // step)) if whole else math.ceil((stop - start) / step), 0)
    check_countable("arange", (count,))
    result = blank("arange", count, dtype, device, dtypes.int32 if whole else dtypes.float32)
    for value in (start, start + step * (count - 1)) if count else ():
        dtypes.check_fits("arange", value, result.dtype)
    if count <= 1:  # the step is not used, and need not fit
        fill("arange", result, start if count else 0)
    elif step < 0 and result.dtype in dtypes.INTEGERS and whole:  # unsigned types have no such step
        _steps_down.into((result,), start, -step)
    elif whole and step == 1:
        _steps_of_one.into((result,), start)
    else:
        _steps.into((result,), start, step)
    return result.requires_grad_(requires_grad)


@functools.partial(Formula, name="arange")
def _steps_of_one(start: Expr) -> Expr:
    return start + expr.cast(expr.index(), start.dtype)


@functools.partial(Formula, name="arange")
def _steps_down(start: Expr, step: Expr) -> Expr:
    return start - step * expr.cast(expr.index(), step.dtype)


def counting(backend: Backend, shape: Shape) -> Tensor:
    """The int32 numbers 0, 1, ... in `shape`."""
    result = empty(backend, dtypes.int32, shape)
    _steps.into((result,), 0, 1)
    return result


@labelled
def linspace(
    start: float,
    stop: float,
    num: int,
    *,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, float32 by default.

    With `endpoint=False` the values end one step before `stop`.

    >>> tl.linspace(0, 1, 5).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    start, stop = checks.number("linspace", "start", start), checks.number("linspace", "stop", stop)
    check_countable("linspace", (checks.size("linspace", "num", num),))
    result = blank("linspace", num, dtype, device, dtypes.float32)
    last = float(max(result.size - bool(endpoint), 1))
    _between.into((result,), start, stop, (stop - start) / last, last)
    return result.requires_grad_(requires_grad)


@functools.partial(Formula, name="linspace")
def _between(start: Expr, stop: Expr, step: Expr, last: Expr) -> Expr:
    i = expr.cast(expr.index(), last.dtype)
    return expr.where(2 * i <= last, start + step * i, stop - step * (last - i))  # exact ends


@labelled
def eye(
    rows: int,
    cols: int | None = None,
    *,
    k: int = 0,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A `[rows, cols]` matrix with ones on diagonal `k` and zeros elsewhere.

    It is square and float32 by default. A positive `k` lies above the main diagonal.
    """
    k = checks.whole("eye", "k", k)
    shape = (rows, rows if cols is None else cols)
    result = fill("eye", blank("eye", shape, dtype, device, dtypes.float32), 0)
    rows, cols = result.shape
    length = max(min(rows + min(k, 0), cols - max(k, 0)), 0)
    diagonal = strided(result.dtype, (length,), (cols + 1,))
    fill("eye", seen_as(result, diagonal, k if k >= 0 else -k * cols), 1)
    return result.requires_grad_(requires_grad)
