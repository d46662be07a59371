"""`cumprod`, and the scans that give it and its gradient."""

from __future__ import annotations

from typing import Any

from tensorlab.core import dtypes
from tensorlab.core.dtypes import DType
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Layout, dense
from tensorlab.engine.autograd import record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, copy_into
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, empty
from tensorlab.ops.arrays.elementwise import astype
from tensorlab.ops.arrays.reductions import totalled
from tensorlab.ops.arrays.views import along, around, flip, reshape
from tensorlab.runtime.work import per_element

_TIMES = Formula(lambda a, b: a * b, "cumprod")
_STEP = Formula(lambda last, factor, x: last * factor + x, "cumprod")


def _like_first(attrs: None, x: Layout, *others: Layout) -> tuple[Layout]:
    return (dense(x.dtype, x.shape),)


def _product_by_halving(call: Call) -> Operands:
    """Pairs are joined and scanned, which gives the odd rows, and those give the even ones."""
    (x,) = call.inputs
    result, length = empty(x.device, x.dtype, x.shape), x.shape[1]
    copy_into(result[:, :1], x[:, :1])
    if length > 1:
        (odd,) = SCAN_PRODUCT((_TIMES(x[:, :-1:2], x[:, 1::2]),))
        copy_into(result[:, 1::2], odd)
        _TIMES.into((result[:, 2::2],), odd[:, : (length - 1) // 2], x[:, 2::2])
    return (result,)


def _affine_by_halving(call: Call) -> Operands:
    x, factors = call.inputs
    result, length = empty(x.device, x.dtype, x.shape), x.shape[1]
    copy_into(result[:, :1], x[:, :1])
    if length > 1:
        pairs = _STEP(x[:, :-1:2], factors[:, ::2], x[:, 1::2])
        (odd,) = SCAN_AFFINE((pairs, _TIMES(factors[:, 1:-1:2], factors[:, 2::2])))
        copy_into(result[:, 1::2], odd)
        _STEP.into((result[:, 2::2],), odd[:, : (length - 1) // 2], factors[:, 1::2], x[:, 2::2])
    return (result,)


SCAN_PRODUCT = Op("scan_product", _like_first, _product_by_halving, work=per_element(1))
SCAN_AFFINE = Op("scan_affine", _like_first, _affine_by_halving, work=per_element(2))


def _product_gradient(needs: Any, dy: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor]:
    """dx[r] = y[r - 1] * (dy[r] + x[r + 1] * (dy[r + 1] + ...)), which no zero spoils."""
    later = flip(SCAN_AFFINE((flip(astype(dy, x.dtype), 1), flip(x[:, 1:], 1)))[0], 1)
    dx = empty(x.device, x.dtype, x.shape)
    copy_into(dx[:, :1], later[:, :1])
    _TIMES.into((dx[:, 1:],), y[:, :-1], later[:, 1:])
    return (dx,)


@replayed
@labelled
def cumprod(x: Tensor, axis: int | None = None, *, dtype: Any = None) -> Tensor:
    """The running product along `axis`, or over the flattened tensor.

    Types and overflow are treated as in `sum`.
    """
    x, position = along("cumprod", x, axis)

    def running(x: Tensor, stored: DType) -> Tensor:
        rows = reshape(astype(x, dtypes.compute_type(stored)), around(x.shape, position))
        (y,) = SCAN_PRODUCT((rows,))
        y = record("cumprod", y, (rows,), _product_gradient, rows, y)
        return astype(reshape(y, x.shape), stored)

    return totalled("cumprod", running, x, dtype, None)
