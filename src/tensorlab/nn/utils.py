"""Gradient clipping."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tensorlab.core import checks, expr
from tensorlab.core.errors import InvalidValueError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.engine.autograd import no_grad
from tensorlab.engine.formula import Formula
from tensorlab.engine.formula_lists import into_each
from tensorlab.engine.sharded import share_of
from tensorlab.engine.tensor import Tensor, check_tensor
from tensorlab.ops.arrays.creation import zeros
from tensorlab.ops.optimizer import squared_norm

__all__ = ["clip_grad_norm_"]

_SHRINK = 2.0**-90  # brings the squares of any float32 values, and their sum, into range
_SHRUNK = Formula(lambda g, total: expr.where(total == math.inf, g * _SHRINK, g), "clip")
_NORM = Formula(lambda total, root: expr.where(total == math.inf, root / _SHRINK, root), "clip")


@Formula
def _clip(g: Expr, total: Expr, root: Expr, most: Expr) -> Expr:
    """`g` and its norm `root` have been shrunk if the first `total` of squares overflowed."""
    undo = expr.where(total == math.inf, 1 / _SHRINK, expr.const(1, total.dtype))
    return g * expr.minimum(most / (root + 1e-6 / undo), undo)


@labelled
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients down to a global 2-norm of at most `max_norm`.

    Returns the norm that they had, as a tensor, so the call does not wait for the device.
    Parameters without a gradient are skipped. An optimizer's `max_grad_norm` clips in the same way
    with fewer launches.

    >>> w = tl.nn.Parameter([0.0, 0.0])
    >>> w.grad = tl.tensor([3.0, 4.0])
    >>> tl.nn.utils.clip_grad_norm_([w], 1.0).item()
    5.0
    >>> [round(g, 3) for g in w.grad.tolist()]
    [0.6, 0.8]
    """
    op = "clip_grad_norm_"
    if not (most := checks.real(op, "max_norm", max_norm)) >= 0:
        raise InvalidValueError(f"{op}: max_norm must be at least 0, got {max_norm}")
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    leaves = list(dict.fromkeys(share_of(check_tensor(op, "a parameter", x)) for x in given))
    device = leaves[0].device if leaves else None
    leaves = [x for x in leaves if x.grad is not None]
    if not leaves:
        return zeros((), device=device)
    with no_grad():
        total = squared_norm(leaves, _gradients(leaves))[0]
        for x in leaves:  # each is freed as it is replaced
            x.grad = _SHRUNK.typed(x.dtype, x.grad, total)
        gradients = _gradients(leaves)
        root = squared_norm(leaves, gradients)[0].sqrt()
        into_each((_clip, (g,), (g, total, root, most)) for g in gradients)
        return _NORM(total, root)


def _gradients(leaves: list[Tensor]) -> list[Tensor]:
    return [gradient for x in leaves if (gradient := x.grad) is not None]
