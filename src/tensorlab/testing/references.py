"""The ops in float64 NumPy, written from their definitions. Nothing here uses tensorlab's code."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def gelu(x: Any) -> Any:
    return x * _erfc(-x / math.sqrt(2)) / 2


def gelu_tanh(x: Any) -> Any:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2


def unbroadcast(gradient: Any, shape: Sequence[int]) -> Any:
    """Add `gradient` up to the shape that it was broadcast from."""
    gradient = np.sum(gradient, axis=tuple(range(np.ndim(gradient) - len(shape))))
    return np.sum(gradient, axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def slope(function: Callable[..., Any], *args: Any, of: int = 0) -> Any:
    """An elementwise function's derivative by one argument, from fourth-order differences."""

    def at(steps: int) -> Any:
        return function(*args[:of], args[of] + steps * 2.0**-13, *args[of + 1 :])

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * 2.0**-13)


def pointwise_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of an elementwise function, for each of its float arguments."""
    return lambda dy, *args: [
        unbroadcast(dy * slope(function, *args, of=i), x.shape)
        for i, x in enumerate(args)
        if x.dtype.kind == "f"
    ]


def matmul_gradient(dy: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return unbroadcast(dy @ b.mT, a.shape), unbroadcast(a.mT @ dy, b.shape)


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    top = np.max(x, axis=axis, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0)
    result = np.log(np.sum(np.exp(x - top), axis=axis, keepdims=True)) + top
    return result if keepdims else np.squeeze(result, axis)


def log_softmax(x: Any, axis: int = -1) -> Any:
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x: Any, axis: int = -1) -> Any:
    return np.exp(log_softmax(x, axis))


def softmax_gradient(dy: Any, x: Any, axis: int = -1) -> Any:
    p = softmax(x, axis)
    return p * dy - p * np.sum(p * dy, axis, keepdims=True)


def log_softmax_gradient(dy: Any, x: Any, axis: int = -1) -> Any:
    return dy - softmax(x, axis) * np.sum(dy, axis, keepdims=True)


def _class_weights(logits: Any, targets: Any, ignored: int, reduction: str) -> Any:
    """How much each log-probability counts in the loss."""
    weights = (np.arange(logits.shape[-1]) == targets[..., None]) & (targets != ignored)[..., None]
    return weights / (weights.sum() if reduction == "mean" else 1.0)


def cross_entropy(logits: Any, targets: Any, ignored: int = -100, reduction: str = "mean") -> Any:
    weights = _class_weights(logits, targets, ignored, reduction)
    losses = -np.where(weights == 0, 0, weights * log_softmax(logits)).sum(-1)
    return losses if reduction == "none" else losses.sum()


def cross_entropy_gradient(
    dy: Any, logits: Any, targets: Any, ignored: int = -100, reduction: str = "mean"
) -> Any:
    weights = _class_weights(logits, targets, ignored, reduction)
    return log_softmax_gradient(-weights * dy[..., None], logits)


def _spread(x: Any, eps: float, centered: bool) -> tuple[Any, Any]:
    x = x - np.mean(x, -1, keepdims=True) if centered else x
    return x, np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def norm(x: Any, weight: Any = 1, bias: Any = 0, *, eps: float, centered: bool) -> Any:
    """Layer norm if `centered`, else RMS norm."""
    x, spread = _spread(x, eps, centered)
    return x / spread * weight + bias


def norm_gradient(
    dy: Any, x: Any, weight: Any = 1, bias: Any = 0, *, eps: float, centered: bool
) -> tuple[Any, Any, Any]:
    x, spread = _spread(x, eps, centered)
    dx = dy * weight / spread - x * np.mean(dy * weight * x, -1, keepdims=True) / spread**3
    dx = dx - np.mean(dx, -1, keepdims=True) if centered else dx
    return dx, unbroadcast(dy * x / spread, x.shape[-1:]), unbroadcast(dy, x.shape[-1:])


def _causal_weights(q: Any, k: Any) -> Any:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return softmax(np.where(np.tri(*scores.shape[-2:]) > 0, scores, -np.inf))


def causal_attention(q: Any, k: Any, v: Any) -> Any:
    """q, k, v: [..., T, H, D]"""
    q, k, v = (x.swapaxes(-2, -3) for x in (q, k, v))
    return (_causal_weights(q, k) @ v).swapaxes(-2, -3)


def causal_attention_gradient(dy: Any, q: Any, k: Any, v: Any) -> list[Any]:
    dy, q, k, v = (x.swapaxes(-2, -3) for x in (dy, q, k, v))
    p, dp = _causal_weights(q, k), dy @ v.mT
    ds = p * (dp - np.sum(p * dp, -1, keepdims=True)) / math.sqrt(q.shape[-1])
    return [x.swapaxes(-2, -3) for x in (ds @ k, ds.mT @ q, p.mT @ dy)]


def stable_order(x: Any, axis: int = -1, descending: bool = False) -> Any:
    """The indices of a stable sort in which NaN is the largest value."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def philox(counter: Sequence[Any], key: Sequence[int]) -> list[Any]:
    """The four words of Philox4x32-10 (Salmon et al., 2011)."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for turn in range(10):
        first = (key[0] + turn * 0x9E3779B9) % 2**32
        second = (key[1] + turn * 0xBB67AE85) % 2**32
        (a_high, a_low), (c_high, c_low) = (
            divmod(word * np.uint64(factor), np.uint64(2**32))
            for word, factor in ((a, 0xD2511F53), (c, 0xCD9E8D57))
        )
        a, b, c, d = c_high ^ b ^ np.uint64(first), c_low, a_high ^ d ^ np.uint64(second), a_low
    return [a, b, c, d]
