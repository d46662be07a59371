"""Softmax, log-softmax and cross-entropy."""

from __future__ import annotations

import math
from typing import Any

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.errors import ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Layout, as_axis, dense
from tensorlab.engine.autograd import is_traced, record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, Int32, as_type, contiguous, laid_out
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, check_tensor, same_backend
from tensorlab.ops.arrays.creation import counting
from tensorlab.ops.arrays.elementwise import astype, exp, log, where
from tensorlab.ops.arrays.gather import GATHER, index_tensor, take
from tensorlab.ops.arrays.joining import concat
from tensorlab.ops.arrays.normalizing import RESCALE
from tensorlab.ops.arrays.summed import summed
from tensorlab.ops.arrays.views import moveaxis, reshape, reshaped
from tensorlab.runtime.contract.kernels import Indexing
from tensorlab.runtime.contract.statistics import Statistic
from tensorlab.runtime.work import per_element

_CLASSES = Indexing("cross_entropy", wrap=False)


def widened(x: Tensor) -> Tensor:
    """`x` in its compute type."""
    return as_type(x, dtypes.compute_type(x.dtype))


def like_first(attrs: Any, x: Layout, *rest: Layout | None) -> tuple[Layout]:
    """The `infer` of an op whose result is like its first input."""
    return (dense(x.dtype, x.shape),)


def _decompose(call: Call) -> Operands:
    x = widened(call.inputs[0])
    shifted = x - x.max(-1, keepdims=True)
    powers = exp(shifted)
    total = powers.sum(-1, keepdims=True)
    return (shifted - log(total) if call.attrs else powers / total,)


def _decompose_backward(call: Call) -> Operands:
    y, dy = map(widened, call.inputs)
    if call.attrs:
        return (dy - exp(y) * dy.sum(-1, keepdims=True),)
    return (y * (dy - (y * dy).sum(-1, keepdims=True)),)


SOFTMAX = Op("softmax", like_first, _decompose, work=per_element(5))
SOFTMAX_BACKWARD = Op("softmax_backward", like_first, _decompose_backward, work=per_element(4))


_TIMES = Formula(lambda y, dy: y * dy, "softmax_backward")
_SLOPE = Formula(lambda y, dy, total: y * (dy - total), "softmax_backward")
_LOG_SLOPE = Formula(lambda y, dy, total: dy - exp(y) * total, "log_softmax_backward")


def _softmax_across(op: str, x: Tensor, axis: int, logarithm: bool) -> Tensor:
    """Along an axis whose elements are not adjacent, with no transposed copy."""
    wide = dtypes.compute_type(x.dtype)

    def rule(needs: Any, dy: Tensor, y: Tensor) -> tuple[Tensor]:
        if logarithm:
            total = dy.sum(axis, keepdims=True, dtype=wide)
        else:
            total = summed(_TIMES, wide, y, dy, axes=(axis,), keepdims=True)
        return ((_LOG_SLOPE if logarithm else _SLOPE).typed(y.dtype, y, dy, total),)

    (y,) = RESCALE((x,), Statistic(op, (axis,), True, x.dtype))
    return record(op, y, (x,), rule, y)


def _softmax(op: str, x: Tensor, axis: int, logarithm: bool) -> Tensor:
    axis = as_axis(op, axis, check_tensor(op, "x", x).ndim)
    x = astype(x, dtypes.float_type(x.dtype))
    if axis != x.ndim - 1:
        rows = moveaxis(x, axis, -1)
        if not rows._layout.contiguous:
            return _softmax_across(op, x, axis, logarithm)
        return moveaxis(_softmax(op, rows, -1, logarithm), -1, axis)
    (y,) = SOFTMAX((contiguous(x),), logarithm)
    return record(op, y, (x,), lambda _, dy, y: SOFTMAX_BACKWARD((y, contiguous(dy)), logarithm), y)


@replayed
@labelled
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`. Large values do not overflow.

    >>> tl.softmax(tl.tensor([[1000.0, 1000.0]])).tolist()
    [[0.5, 0.5]]
    """
    return _softmax("softmax", x, axis, False)


@replayed
@labelled
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`log(softmax(x, axis))`, computed without underflow."""
    return _softmax("log_softmax", x, axis, True)


def _infer_loss(ignored: int, logits: Layout, targets: Layout) -> tuple[Layout, Layout]:
    return (dense(dtypes.compute_type(logits.dtype), targets.shape),) * 2


def _decompose_loss(call: Call) -> Operands:
    logits, targets = call.inputs
    rows, counted = targets.size, targets != Int32(call.attrs)
    scores = reshaped(log_softmax(widened(logits)), (*logits.shape, 1))
    (picked,) = GATHER((scores, reshaped(where(counted, targets, 0), (rows, 1, 1))), _CLASSES)
    return where(counted, -reshaped(picked, (rows,)), 0), counted


@Formula
def _cross_entropy_backward(p: Any, column: Any, target: Any, dloss: Any, ignored: Any) -> Any:
    return expr.where(target == ignored, 0, (p - (column == target)) * dloss)


def _decompose_loss_backward(call: Call) -> Operands:
    logits, targets, dlosses = call.inputs
    rows, classes = logits.shape
    p, column = softmax(widened(logits)), counting(logits.device, (classes,))
    target, dloss = reshaped(targets, (rows, 1)), reshaped(dlosses, (rows, 1))
    return (
        _cross_entropy_backward.typed(logits.dtype, p, column, target, dloss, Int32(call.attrs)),
    )


CROSS_ENTROPY = Op(
    "cross_entropy", _infer_loss, _decompose_loss, checks_indices=True, work=per_element(4)
)
CROSS_ENTROPY_BACKWARD = Op(
    "cross_entropy_backward", like_first, _decompose_loss_backward, work=per_element(7)
)


def _infer_totals(ignored: int, logits: Layout, targets: Layout) -> tuple[Layout, ...]:
    losses, counted = _infer_loss(ignored, logits, targets)
    return losses, counted, dense(losses.dtype, (*targets.shape, 2))


def _decompose_totals(call: Call) -> Operands:
    logits, targets = contiguous(call.inputs[0]), call.inputs[1]
    top = widened(logits).max(-1, keepdims=True)
    totals = concat([top, exp(logits - top).sum(-1, keepdims=True)], -1)
    return *CROSS_ENTROPY((logits, targets), call.attrs), totals


def _decompose_from_totals(call: Call) -> Operands:
    targets, dlosses, _, logits = call.inputs
    return CROSS_ENTROPY_BACKWARD((contiguous(logits), targets, dlosses), call.attrs)


SOFTMAX_LOSS = Op(
    "softmax_loss",
    _infer_totals,
    _decompose_totals,
    checks_indices=True,
    padded_from=0,
    work=per_element(4),
)
SOFTMAX_LOSS_BACKWARD = Op(
    "softmax_loss_backward",
    lambda ignored, *inputs: like_first(ignored, inputs[3]),
    _decompose_from_totals,
    pointwise_from=3,
    padded_from=3,
    work=per_element(4, of=3),
)


def row_losses(logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, ...]:
    """Each row's loss, and whether the row counts (is not ignored).

    If the backend has a backward kernel that reads them, a third result holds each row's largest
    logit and its sum of exponentials.
    """
    layouts = logits._layout, targets._layout
    keeps_totals = SOFTMAX_LOSS.planned(logits.device, layouts, ignored, None).kernel is not None
    return (SOFTMAX_LOSS if keeps_totals else CROSS_ENTROPY)((logits, targets), ignored)


def row_loss_gradients(
    dlosses: Tensor, ignored: int, logits: Tensor, targets: Tensor, *totals: Tensor
) -> Tensor:
    if totals and not is_traced():
        return SOFTMAX_LOSS_BACKWARD((targets, dlosses, *totals, logits), ignored)[0]
    return CROSS_ENTROPY_BACKWARD((logits, targets, dlosses), ignored)[0]


@Formula
def _surprise(log_p: Any, share: Any, weight: Any) -> Any:
    # A masked class, of logit -inf, costs nothing where the target leaves it out.
    return -(share * weight) * expr.where((share * weight == 0) & (log_p == -math.inf), 0, log_p)


def _expected_loss(logits: Tensor, shares: Tensor | float, weight: Tensor | None) -> Tensor:
    log_p = log_softmax(astype(logits, dtypes.compute_type(logits.dtype)))
    return _surprise(log_p, shares, 1.0 if weight is None else weight).sum(-1)


@replayed
@labelled
def cross_entropy(
    logits: Tensor,
    targets: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-probability of the classes `targets` under `softmax(logits)`.

    `logits` is `[..., classes]`. The classes are on the last axis, whereas PyTorch has them on axis
    1. The loss of 16-bit logits is float32.

    - `targets` holds an integer class for each row of logits, or is a tensor of probabilities in
      the shape of `logits`. A class out of range raises `InvalidIndexError`.
    - `ignore_index` is a class that marks rows to leave out. They have no loss and no gradient.
    - `reduction` is `"mean"` over the rows that are not left out, `"sum"`, or `"none"`.
    - `weight` is `[classes]` and scales the loss of each class. With integer targets, the mean then
      divides by the sum of their weights, as in PyTorch.
    - `label_smoothing` is the share of each target that is spread evenly over all classes.

    >>> loss = tl.cross_entropy(tl.zeros((2, 4)), [3, -100])
    >>> round(loss.item(), 3)  # log(4)
    1.386
    """
    op = "cross_entropy"
    shape = check_float(op, "logits", logits).shape
    checks.choice(op, "reduction", reduction, ("mean", "sum", "none"))
    ignored = checks.whole(op, "ignore_index", ignore_index)
    dtypes.check_fits(op, ignored, dtypes.int32)
    if not shape or shape[-1] == 0:
        raise ShapeError(f"{op}: logits need a last axis with at least one class, got {shape}")
    smoothing = checks.number(op, "label_smoothing", label_smoothing, minimum=0, maximum=1)
    if weight is not None and check_float(op, "weight", weight).shape != shape[-1:]:
        raise ShapeError(f"{op}: logits {shape} need a weight {shape[-1:]}, got {weight.shape}")
    if isinstance(targets, Tensor) and targets.dtype in dtypes.FLOATS and targets.shape == shape:
        shares = astype(targets, dtypes.compute_type(targets.dtype)) * (1 - smoothing)
        losses = _expected_loss(logits, shares + smoothing / shape[-1], weight)
        return {"none": losses.copy, "sum": losses.sum, "mean": losses.mean}[reduction]()
    classes = index_tensor(targets, logits.device, shape[-1], _CLASSES, allowed=ignored)
    if classes.shape != shape[:-1]:
        raise ShapeError(
            f"{op}: logits {shape} need targets {shape[:-1]}, got {classes.shape}; classes go last"
        )
    same_backend(op, logits, classes)
    rows = math.prod(shape[:-1])
    operands = (
        reshape(laid_out(logits), (rows, shape[-1])),
        reshaped(contiguous(classes), (rows,)),
    )
    losses, counted, *totals = row_losses(*operands, ignored)

    def rule(needs: Any, dlosses: Tensor, *operands: Tensor) -> tuple[Tensor]:
        return (row_loss_gradients(dlosses, ignored, *operands),)

    record(op, losses, operands[:1], rule, *operands, *totals)
    if weight is not None:
        counted = counted * take(weight, where(counted > 0, operands[1], 0))
        losses = losses * counted
    if smoothing:
        spread = reshape(_expected_loss(logits, smoothing / shape[-1], weight), (rows,))
        losses = losses * (1 - smoothing) + where(operands[1] != Int32(ignored), spread, 0)
    if reduction == "none":
        return reshape(losses, shape[:-1])
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum()
