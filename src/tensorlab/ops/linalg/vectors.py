"""Products, diagonals and vector norms, on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorlab.core import checks, dtypes
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import DTypeError, InvalidValueError, ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Axes, as_axes, as_axis, strided
from tensorlab.engine.formula import Formula
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor, seen_as
from tensorlab.ops.arrays.elementwise import astype
from tensorlab.ops.arrays.joining import stack, unstack
from tensorlab.ops.arrays.overflow import exactly, p_norm
from tensorlab.ops.arrays.statistics import statistic
from tensorlab.ops.arrays.summed import summed
from tensorlab.ops.arrays.views import moveaxis, part, permute_dims, reshape, squeeze
from tensorlab.ops.linalg.matmul import matmul


def check_matrices(op: str, x: Tensor, *, square: bool = False) -> Tensor:
    """`x`, whose last two axes must be matrices."""
    if check_tensor(op, "x", x).ndim < 2:
        raise ShapeError(f"{op}: needs at least 2 axes, got shape {x.shape}")
    if square and x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"{op}: needs square matrices, got shape {x.shape}")
    return x


@labelled
def matrix_transpose(x: Tensor) -> Tensor:
    """A view with the last two axes swapped."""
    return check_matrices("matrix_transpose", x).mT


@labelled
def diagonal(x: Tensor, *, offset: int = 0) -> Tensor:
    """A view of the diagonal of each matrix, or of the one `offset` above it."""
    *batch, rows, cols = check_matrices("diagonal", x).shape
    k = checks.whole("diagonal", "offset", offset)
    shape = (*batch, max(min(rows + min(k, 0), cols - max(k, 0)), 0))

    def select(t: Tensor) -> Tensor:
        *outer, down, right = t._layout.strides
        layout = strided(t.dtype, shape, (*outer, down + right))
        return seen_as(t, layout, (k * right if k > 0 else -k * down) if layout.size else 0)

    return part("diagonal", x, select)


@replayed
@labelled
def tensordot(a: Tensor, b: Tensor, *, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Multiply `a` and `b`, and sum over pairs of their axes, as NumPy does.

    An integer `axes` pairs that many last axes of `a` with the first axes of `b`. Two lists name
    the axes of each. The result has the remaining axes of `a`, and then those of `b`.
    """
    op = "tensordot"
    ranks = check_tensor(op, "a", a).ndim, check_tensor(op, "b", b).ndim
    if not isinstance(axes, Sequence):
        if (count := checks.size(op, "axes", axes)) > min(ranks):
            raise ShapeError(f"{op}: shapes {a.shape} and {b.shape} do not both have {count} axes")
        axes = list(range(-count, 0)), list(range(count))
    if len(axes) != 2:
        raise ShapeError(f"{op}: axes must be a number or two lists, got {axes}")
    left, right = (as_axes(op, own, ndim) for own, ndim in zip(axes, ranks, strict=True))
    sizes = [a.shape[axis] for axis in left]
    if sizes != [b.shape[axis] for axis in right]:
        raise ShapeError(f"{op}: axes {left} of {a.shape} and {right} of {b.shape} differ")
    a = permute_dims(a, [*(axis for axis in range(a.ndim) if axis not in left), *left])
    b = permute_dims(b, [*right, *(axis for axis in range(b.ndim) if axis not in right)])
    rows, cols, inner = a.shape[: a.ndim - len(left)], b.shape[len(left) :], math.prod(sizes)
    flat = matmul(reshape(a, (math.prod(rows), inner)), reshape(b, (inner, math.prod(cols))))
    return reshape(flat, (*rows, *cols))


def _vectors(op: str, a: Tensor, b: Tensor, axis: int) -> list[Tensor]:
    """Both with `axis` last. It does not broadcast."""
    moved = [
        moveaxis(x, as_axis(op, axis, check_tensor(op, "each operand", x).ndim), -1) for x in (a, b)
    ]
    if moved[0].shape[-1] != moved[1].shape[-1]:
        raise ShapeError(f"{op}: axis {axis} of {a.shape} and {b.shape} differs")
    if a.dtype == b.dtype == dtypes.bool_:
        raise DTypeError(f"{op}: bool has no products; convert with astype")
    return moved


_PRODUCT = Formula(lambda a, b: a * b, "vecdot")


@replayed
@labelled
def vecdot(a: Tensor, b: Tensor, *, axis: int = -1) -> Tensor:
    """The dot product along `axis`; the other axes broadcast."""
    a, b = _vectors("vecdot", a, b, axis)
    dtype = dtypes.promote(a.dtype, b.dtype)
    if dtype in dtypes.FLOATS:
        return summed(_PRODUCT, dtype, a, b, axes=(max(a.ndim, b.ndim) - 1,))

    def total(stored: DType) -> Tensor:
        first = a if stored == dtype else astype(a, stored)
        return _PRODUCT.typed(dtypes.compute_type(stored), first, b).sum(-1, dtype=stored)

    return exactly("vecdot", total, a, dtype, None) if dtype == dtypes.int32 else total(dtype)


_MINOR = Formula(lambda a, b, c, d: a * b - c * d, "cross")


@replayed
@labelled
def cross(a: Tensor, b: Tensor, *, axis: int = -1) -> Tensor:
    """The cross product of the 3-vectors along `axis`; the other axes broadcast."""
    first, second = _vectors("cross", a, b, axis)
    if first.shape[-1] != 3:
        raise ShapeError(f"cross: axis {axis} of shape {a.shape} must have size 3")
    u, v = unstack(first, -1), unstack(second, -1)
    return stack([_MINOR(u[i], v[j], u[j], v[i]) for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@replayed
@labelled
def outer(a: Tensor, b: Tensor) -> Tensor:
    """The product of each element of the vector `a` with each of `b`."""
    if (check_tensor("outer", "a", a).ndim, check_tensor("outer", "b", b).ndim) != (1, 1):
        raise ShapeError(f"outer: needs two vectors, got shapes {a.shape} and {b.shape}")
    return a[:, None] * b


@replayed
@labelled
def vector_norm(x: Tensor, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The norm `sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or over all axes.

    `ord=0` counts the elements that are not zero. `inf` gives the largest magnitude, and `-inf` the
    smallest.

    >>> tl.linalg.vector_norm(tl.tensor([3.0, -4.0]), ord=1).item()
    7.0
    """
    op = "vector_norm"
    dtype = dtypes.float_type(check_tensor(op, "x", x).dtype)
    axes, order = as_axes(op, axis, x.ndim), checks.real(op, "ord", ord)
    if math.isnan(order):
        raise InvalidValueError(f"{op}: ord must not be NaN")
    if order == 2:
        return statistic(op, "norm", astype(x, dtype), axes, keepdims)
    x = astype(x, dtypes.compute_type(dtype))
    if order == 0:
        result = (x != 0).sum(axes, keepdims=keepdims)
    elif order == 1 or (order == math.inf and x.size == 0):
        result = abs(x).sum(axes, keepdims=keepdims)
    elif math.isinf(order):
        result = (Tensor.max if order > 0 else Tensor.min)(abs(x), axes, keepdims=keepdims)
    else:
        result = p_norm(x, order, axes)
        result = result if keepdims else squeeze(result, axes)
    return astype(result, dtype)
