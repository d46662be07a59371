"""Rotary position embedding."""

from __future__ import annotations

from typing import Any, TypeAlias

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.errors import ShapeError
from tensorlab.core.expr import Expr, floating
from tensorlab.core.labels import labelled
from tensorlab.engine.autograd import record
from tensorlab.engine.formula import Formula
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, empty, same_backend
from tensorlab.ops.arrays.creation import counting
from tensorlab.ops.arrays.views import reshaped
from tensorlab.ops.transfer import tensor

Angles: TypeAlias = tuple[Tensor, Tensor]  # cosines and sines


@Formula
def _rope_frequencies(theta: Expr, pairs: Expr) -> Expr:
    return 1 / theta ** (expr.cast(expr.index(), theta.dtype) / pairs)


@Formula
def _rope_angles(position: Expr, frequency: Expr) -> tuple[Expr, Expr]:
    angle = position * frequency  # in the compute type: a half cannot even hold position 257
    return floating("cos", angle), floating("sin", angle)


@Formula
def _rope(a: Expr, b: Expr, cos: Expr, sin: Expr) -> tuple[Expr, Expr]:
    return a * cos - b * sin, b * cos + a * sin


def turns(positions: Tensor, frequencies: Tensor) -> Angles:
    """The cosines and sines [..., T, 1, D/2] for `positions` [..., T] and `frequencies` [D/2]."""
    shape = (*positions.shape, 1, frequencies.size)
    cos, sin = (empty(positions.device, frequencies.dtype, shape) for _ in range(2))
    _rope_angles.into((cos, sin), reshaped(positions, (*positions.shape, 1, 1)), frequencies)
    return cos, sin


def rotate(x: Tensor, cos: Tensor, sin: Tensor, style: str, *, inverse: bool = False) -> Tensor:
    """Turn the pairs of `x` [..., T, H, D] by the result of `turns`, or back."""
    half = x.shape[-1] // 2
    pair = (
        [slice(0, None, 2), slice(1, None, 2)]
        if style == "interleaved"
        else [slice(half), slice(half, None)]
    )
    if inverse:  # with its two members exchanged, a pair turns the other way
        pair.reverse()
    source, result = x.detach(), empty(x.device, x.dtype, x.shape)
    _rope.into(
        [result[..., side] for side in pair], *(source[..., side] for side in pair), cos, sin
    )

    def rule(needs: Any, dy: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, None, None]:
        return rotate(dy, cos, sin, style, inverse=not inverse), None, None

    return record("rope", result, (x, cos, sin), rule, cos, sin)


def checked_turns(
    op: str, x: Tensor, positions: Any, style: str, theta: float
) -> tuple[Tensor, Tensor]:
    """`turns` from the arguments of `rope`."""
    shape, backend = check_float(op, "x", x).shape, x.device
    checks.choice(op, "style", style, ("interleaved", "half"))
    theta = checks.number(op, "theta", theta, above=0)
    if len(shape) < 3 or shape[-1] % 2:
        raise ShapeError(f"{op}: x must be [..., T, H, D] with an even D, got {shape}")
    if positions is None:
        positions = counting(backend, (shape[-3],))
    elif not isinstance(positions, Tensor):
        positions = tensor(positions, device=backend)
    same_backend(op, x, positions)
    batched = [(n, shape[-3]) for n in (1, shape[0])] if len(shape) > 3 else []
    if positions.shape not in [(shape[-3],), *batched]:
        raise ShapeError(
            f"{op}: positions must be [T] or [B, T] for x {shape}, got {positions.shape}"
        )
    if positions.ndim == 2:
        positions = reshaped(positions, (len(positions), *(1,) * (len(shape) - 4), shape[-3]))
    frequencies = empty(backend, dtypes.compute_type(x.dtype), (shape[-1] // 2,))
    _rope_frequencies.into((frequencies,), theta, float(shape[-1] // 2))
    return turns(positions, frequencies)


@replayed
@labelled
def rope(x: Tensor, positions: Any = None, *, style: str, theta: float = 10000.0) -> Tensor:
    """Apply rotary position embeddings to `x`, which is `[..., T, H, D]` with an even `D`.

    Pair `p` of each head's elements is rotated by the angle `position * theta ** (-2 * p / D)`.
    `positions` is `[T]` or `[B, T]`, and counts from 0 by default. The angles are computed in
    float32 for 16-bit types too.

    `style="interleaved"` pairs element `2p` with `2p + 1`. `style="half"` pairs element `p` with
    `p + D/2`, as Hugging Face's Llama does.

    >>> x = tl.ones((2, 1, 2))  # two tokens, one head, one pair
    >>> tl.rope(x, style="half").numpy().round(2)[:, 0]
    array([[ 1.  ,  1.  ],
           [-0.3 ,  1.38]], dtype=float32)
    """
    return rotate(x, *checked_turns("rope", x, positions, style, theta), style)
