"""Activation functions."""

from __future__ import annotations

from tensorlab.core import checks, expr
from tensorlab.core.expr import Expr, floating
from tensorlab.core.labels import labelled
from tensorlab.engine.autograd import record
from tensorlab.engine.formula import Formula
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor

_RELU = Formula(lambda x: expr.where(x <= 0, 0, x), "relu")
_RELU_BACKWARD = Formula(lambda dy, y: expr.where(y <= 0, 0, dy), "relu_backward")
_SIGMOID = Formula(lambda x: floating("sigmoid", x), "sigmoid")
_SILU = Formula(lambda x: floating("silu", x), "silu")
_GELU = {
    "none": Formula(lambda x: floating("gelu", x), "gelu"),
    "tanh": Formula(lambda x: floating("gelu_tanh", x), "gelu"),
}


@replayed
@labelled
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0.

    >>> tl.relu(tl.tensor([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    if isinstance(x, Tensor) and x._layout.channels_last and x._tracked:
        y = _RELU(x.detach())  # the next layer keeps this image anyway, so backward reads it, not x
        return record("relu", y, (x,), lambda _, dy, y: (_RELU_BACKWARD(dy, y),), y)
    return _RELU(x)


@labelled
def sigmoid(x: Tensor) -> Tensor:
    """The logistic function, `1 / (1 + exp(-x))`."""
    return _SIGMOID(x)


@labelled
def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    return _SILU(x)


@replayed
@labelled
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """`x` times the standard normal distribution function at `x`.

    `approximate="none"` is exact, and `"tanh"` is the approximation that GPT-2 uses.
    """
    return _GELU[checks.choice("gelu", "approximate", approximate, _GELU)](x)


def soft_plus(x: Expr) -> Expr:
    """log(1 + exp(x)), without overflow."""
    return floating("softplus", x)


_SOFTPLUS = Formula(lambda x, beta: soft_plus(x * beta) / beta, "softplus")
_LOG_SIGMOID = Formula(lambda x: -soft_plus(-expr.floats(x)[0]), "log_sigmoid")
_LEAKY_RELU = Formula(lambda x, slope: expr.where(x > 0, x, x * slope), "leaky_relu")


@Formula
def _elu(x: Expr, alpha: Expr) -> Expr:
    return expr.where(x > 0, x, alpha * floating("expm1", expr.where(x > 0, 0, x)))


@replayed
@labelled
def softplus(x: Tensor, *, beta: float = 1.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, computed without overflow. `beta` must be above 0."""
    return _SOFTPLUS(x, checks.number("softplus", "beta", beta, above=0))


@labelled
def log_sigmoid(x: Tensor) -> Tensor:
    """`log(sigmoid(x))`, computed without underflow."""
    return _LOG_SIGMOID(x)


@replayed
@labelled
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _LEAKY_RELU(x, checks.number("leaky_relu", "negative_slope", negative_slope))


@replayed
@labelled
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _elu(x, checks.number("elu", "alpha", alpha))
