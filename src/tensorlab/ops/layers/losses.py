"""Losses that compare a prediction with a target of the same shape."""

from __future__ import annotations

from typing import Any

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.errors import ShapeError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import broadcast_shapes
from tensorlab.engine.autograd import record, tracking
from tensorlab.engine.dispatch import Operands
from tensorlab.engine.formula import Formula
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, check_tensor
from tensorlab.ops.arrays.summed import summed

_SQUARED = Formula(lambda x, y: (x - y) * (x - y), "mse_loss")
_ABSOLUTE = Formula(lambda x, y: abs(x - y), "l1_loss")


@Formula
def _huber_loss(x: Expr, y: Expr, delta: Expr) -> Expr:
    error = x - y
    return expr.where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))


def _times(share: Expr, loss: Expr) -> Expr:
    """`share * loss`, but 0 rather than NaN where the share is 0 and the loss is infinite."""
    return share * expr.where((share != 0) | expr.isfinite(loss), loss, 0)


@Formula
def _binary_cross_entropy(x: Expr, y: Expr, weight: Expr, pos_weight: Expr) -> Expr:
    x, y = expr.floats(x, y)
    shared = expr.floating("log1p", expr.exp(expr.where(x > 0, -x, x)))  # by softplus of x and -x
    above, below = expr.where(x > 0, x, 0) + shared, expr.where(x > 0, 0, -x) + shared
    return weight * (_times(y * pos_weight, below) + _times(1 - y, above))


@Formula
def _kl_div(x: Expr, y: Expr) -> Expr:
    x, y = expr.floats(x, y)
    return _times(y, expr.log(expr.where(y == 0, 1, y)) - x)


_KL_OF_LOGS = Formula(lambda x, y: _times(expr.exp(y), y - x), "kl_div")


@Formula
def _huber_loss_backward(dy: Expr, x: Expr, y: Expr, delta: Expr) -> Expr:
    return dy * expr.minimum(expr.maximum(x - y, -delta), delta)


@Formula
def _binary_cross_entropy_backward(dy: Expr, x: Expr, y: Expr, weight: Expr, pos: Expr) -> Expr:
    x, y = expr.floats(x, y)
    above, below = (expr.floating("sigmoid", z) for z in (x, -x))
    return dy * weight * ((1 - y) * above - y * pos * below)


#: Gradients of `x` that take far fewer steps than the derived ones.
_SLOPES = {_huber_loss: _huber_loss_backward, _binary_cross_entropy: _binary_cross_entropy_backward}
_SHARE = Formula(lambda dy, count: dy / count, "mean_backward")


def _loss(
    op: str, formula: Formula, reduction: str, x: Tensor, target: Tensor, *rest: Any
) -> Tensor:
    checks.choice(op, "reduction", reduction, ("mean", "sum", "none"))
    # Broadcasting would compare each of [N, 1] with all of [N], which is never what is meant.
    if check_float(op, "x", x).shape != check_tensor(op, "target", target).shape:
        raise ShapeError(f"{op}: x {x.shape} and target {target.shape} must have one shape")
    dtype = dtypes.float64 if dtypes.float64 in (x.dtype, target.dtype) else dtypes.float32
    others = [t for t in (target, *rest) if isinstance(t, Tensor)]
    slope = None if tracking(others) else _SLOPES.get(formula)
    args = (x if slope is None else x.detach(), target, *rest)
    if reduction == "none":
        loss = formula.typed(dtype, *args)
    else:
        loss = summed(
            formula, dtype, *args, axes=tuple(range(x.ndim)), averages=reduction == "mean"
        )
    if slope is None:
        return loss
    numbers = [None if isinstance(t, Tensor) else t for t in (x, target, *rest)]
    count = float(x.size if reduction == "mean" else 1)

    def rule(needs: Any, dy: Tensor, *saved: Tensor) -> Operands:
        tensors = iter(saved)
        operands = [next(tensors) if number is None else number for number in numbers]
        share = dy if count == 1 else _SHARE(dy, count)
        return slope.typed(saved[0].dtype, share, *operands), *[None] * (len(saved) - 1)

    return record(op, loss, (x, *others), rule, x, *others)


@replayed
@labelled
def mse_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error, `(x - target) ** 2`.

    `reduction` is `"mean"`, `"sum"`, or `"none"` for the loss of each element. `target` must have
    the shape of `x`: it is never broadcast, and another shape raises `ShapeError`. The loss is
    float32, or float64 if an operand is.

    >>> tl.mse_loss(tl.tensor([1.0, 2.0]), tl.tensor([1.0, 4.0])).item()
    2.0
    """
    return _loss("mse_loss", _SQUARED, reduction, x, target)


@replayed
@labelled
def l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error, `abs(x - target)`. The arguments are those of `mse_loss`."""
    return _loss("l1_loss", _ABSOLUTE, reduction, x, target)


@replayed
@labelled
def huber_loss(x: Tensor, target: Tensor, *, delta: float = 1.0, reduction: str = "mean") -> Tensor:
    """Half the squared error where the error is below `delta`, and linear in it beyond.

    The other arguments are those of `mse_loss`.
    """
    delta = checks.number("huber_loss", "delta", delta, above=0)
    return _loss("huber_loss", _huber_loss, reduction, x, target, delta)


@replayed
@labelled
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy between the probabilities `target` and `sigmoid(x)`.

    `weight` scales each element's loss, and `pos_weight` scales only the term of the positive
    class. Both broadcast to `x`. The other arguments are those of `mse_loss`.
    """
    op = "binary_cross_entropy_with_logits"
    shape = check_float(op, "x", x).shape
    for name, given in (("weight", weight), ("pos_weight", pos_weight)):
        own = shape if given is None else check_tensor(op, name, given).shape
        if broadcast_shapes(op, [own, shape]) != shape:
            raise ShapeError(f"{op}: {name} {own} does not broadcast to x {shape}")
    weights = [1.0 if given is None else given for given in (weight, pos_weight)]
    return _loss(op, _binary_cross_entropy, reduction, x, target, *weights)


@replayed
@labelled
def kl_div(
    x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """The Kullback-Leibler loss `target * (log(target) - x)`, for log-probabilities `x`.

    With `log_target`, `target` holds log-probabilities too. Besides the reductions of `mse_loss`
    there is `"batchmean"`. It divides the sum by the size of the first axis, which gives the
    divergence itself.
    """
    formula = _KL_OF_LOGS if log_target else _kl_div
    checks.choice("kl_div", "reduction", reduction, ("mean", "batchmean", "sum", "none"))
    if reduction != "batchmean":
        return _loss("kl_div", formula, reduction, x, target)
    return _loss("kl_div", formula, "sum", x, target) / (*x.shape, 1)[0]
