"""The fused optimizer step, and the squared norm that it clips by. Both take many tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.dtypes import HALVES, DType
from tensorlab.core.errors import InvalidValueError
from tensorlab.core.expr import Expr
from tensorlab.core.layout import Layout, dense
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, UInt32, as_type, contiguous, converted, copy_into
from tensorlab.engine.formula_lists import Member, into_each
from tensorlab.engine.sharded import Owner, Share, owners
from tensorlab.engine.tensor import Tensor, empty
from tensorlab.ops.arrays.elementwise import add, square
from tensorlab.ops.arrays.random import random_bits
from tensorlab.ops.arrays.writes import check_writable, overlaps
from tensorlab.runtime.contract.kernels import LARGE, MOMENTS, Request, StepScalars, shrink
from tensorlab.runtime.work import Work, streamed

NO_LIMIT = math.inf  # a `max_norm` that clips nothing


def _infer_squares(attrs: None, *tensors: Layout) -> tuple[Layout]:
    dtype = functools.reduce(dtypes.promote, [x.dtype for x in tensors], dtypes.float32)
    return (dense(dtype, ()),)


def _decompose_squares(call: Call) -> Operands:
    sums = (square.typed(dtypes.compute_type(x.dtype), x).sum() for x in call.inputs)
    return (functools.reduce(add, sums),)


def _squares_work(request: Request) -> Work:
    return streamed(request, 2 * sum(x.size for x in request.inputs))


SUM_SQUARES = Op("sum_squares", _infer_squares, _decompose_squares, work=_squares_work)


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of the squares of all the elements of all `tensors`."""
    return SUM_SQUARES([contiguous(x) for x in tensors])[0]


def _infer_pair(attrs: None, *tensors: Layout) -> tuple[Layout]:
    return (dense(_infer_squares(attrs, *tensors)[0].dtype, (2,)),)


@Formula
def _large_square(x: Expr, factor: Expr) -> Expr:
    return expr.where(abs(x) <= LARGE, 0, x * factor) ** 2


def _decompose_pair(call: Call) -> Operands:
    (total,) = SUM_SQUARES(call.inputs)
    pair, factor = empty(total.device, total.dtype, (2,)), shrink(total.dtype)
    wide = (x if total.dtype == dtypes.float32 else as_type(x, total.dtype) for x in call.inputs)
    copy_into(pair[0], total)
    sums = (_large_square.typed(total.dtype, x, factor).sum() for x in wide)
    copy_into(pair[1], functools.reduce(add, sums))
    return (pair,)


SUM_SQUARES_PAIR = Op("sum_squares_pair", _infer_pair, _decompose_pair, work=_squares_work)


def sum_squares_pair(tensors: Sequence[Tensor]) -> Tensor:
    """`sum_squares`, and a shrunk sum that is finite whenever the norm is: see `norm_of`."""
    return SUM_SQUARES_PAIR([contiguous(x) for x in tensors])[0]


def norm_of(squares: Expr, shrunk: Expr) -> Expr:
    """The norm, from the two sums of `sum_squares_pair`."""
    large = expr.sqrt(shrunk) * (1 / shrink(shrunk.dtype))
    return expr.where(squares == math.inf, large, expr.sqrt(squares))


def squared_norm(leaves: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """`sum_squares_pair` of these leaves' gradients, with what other ranks hold of sharded ones."""
    if not owners:
        return sum_squares_pair(gradients)
    parts: dict[Owner | None, list[Tensor]] = {}
    for x, gradient in zip(leaves, gradients, strict=True):
        parts.setdefault(x.owner if type(x) is Share else None, []).append(gradient)
    sums = [(owner, sum_squares_pair(own)) for owner, own in parts.items()]
    return functools.reduce(add, [x if owner is None else owner.add_up(x) for owner, x in sums])


def _infer_each(attrs: None, *tensors: Layout) -> tuple[Layout]:
    return (dense(dtypes.compute_type(tensors[0].dtype), (len(tensors),)),)


def _decompose_each(call: Call) -> Operands:
    first = call.inputs[0]
    sums = empty(first.device, dtypes.compute_type(first.dtype), (len(call.inputs),))
    for position, x in enumerate(call.inputs):
        copy_into(sums[position], SUM_SQUARES((x,))[0])
    return (sums,)


SUM_SQUARES_EACH = Op("sum_squares_each", _infer_each, _decompose_each, work=_squares_work)


def sum_squares_each(tensors: Sequence[Tensor]) -> Tensor:
    """A vector with the sum of the squares of each of `tensors`, which have one float type."""
    return SUM_SQUARES_EACH([contiguous(x) for x in tensors])[0]


def clip_factor(norm: Expr, max_norm: Expr) -> Expr:
    return expr.where(norm > max_norm, max_norm / norm, 1)


def joined(weight: Expr, remainder: Expr, half: DType) -> Expr:
    """A 16-bit weight with its remainder, unless a write to the weight has left that too large."""
    whole = weight + remainder
    return expr.where(expr.stored_as(whole, half) == weight, whole, weight)


def split(value: Expr, half: DType) -> tuple[Expr, Expr]:
    """The weight and the remainder, whose sum is exactly `value`."""
    weight = expr.stored_as(value, half)
    return weight, value - weight


def _rule(kind: str, s: Any, g: Expr, p: Expr, old: Sequence[Expr]) -> list[Expr]:
    """The rule of `StepScalars`: the new parameter and moments."""
    g = g + s.l2 * p
    direction, moments = g, []
    if kind in ("momentum", "nesterov"):
        moments = [s.beta1 * old[0] + g]
        direction = moments[0] if kind == "momentum" else g + s.beta1 * moments[0]
    elif kind == "adamw":
        moments = [s.beta1 * old[0] + s.rest1 * g, s.beta2 * old[1] + s.rest2 * g * g]
        direction = moments[0] * s.unbias1 / (expr.sqrt(moments[1] * s.unbias2) + s.eps)
    return [p * s.keep - s.lr * direction, *moments]


@functools.cache
def _step_formula(kind: str, controls: int, half: DType | None) -> Formula:
    """The step of one parameter. It has a remainder if `half`, its dtype, is given."""

    def optimizer_step(*args: Expr) -> tuple[Expr, ...]:
        count = len(StepScalars._fields)
        s: Any = StepScalars(*args[-count:])  # type: ignore[arg-type]
        g, *old = args[controls:-count]
        if controls:
            norm = expr.sqrt(args[0]) if controls == 1 else norm_of(*args[:2])
            g = g * clip_factor(norm, s.max_norm)
        if controls > 2:
            s = s._replace(unbias1=args[2], unbias2=args[3])
        new = _rule(kind, s, g, old[0] if half is None else joined(old[0], old[-1], half), old[1:])
        if half is not None:
            weight, remainder = split(new[0], half)
            new = [weight, *new[1:], remainder]
        if controls:
            is_taken = expr.isfinite(args[controls > 1])
            new = [expr.where(is_taken, a, b) for a, b in zip(new, old, strict=True)]
        return tuple(new)

    return Formula(optimizer_step)


def _decompose_step(call: Call) -> Operands:
    assert call.out is not None
    control, *gradients = call.inputs
    controls = () if control is None else tuple(control) if control.shape else (control,)
    calls: list[Member] = []
    for position, gradient in enumerate(gradients):
        state = call.out[position :: len(gradients)]
        half = state[0].dtype if len(state) > 1 + MOMENTS[call.attrs] else None
        formula = _step_formula(call.attrs, len(controls), half)
        calls.append((formula, state, (*controls, gradient, *state, *call.scalars)))
    into_each(calls)
    return call.out


def _step_work(request: Request) -> Work:
    return streamed(request, 4 * sum(x.size for x in request.outputs), again=request.outputs)


OPTIMIZER_STEP = Op("optimizer_step", decompose=_decompose_step, updates=True, work=_step_work)
MIXED_STEP = Op("mixed_step", decompose=_decompose_step, updates=True, work=_step_work)


def optimizer_step(
    kind: str,
    gradients: Sequence[Tensor],
    state: Sequence[Tensor],
    control: Tensor | None,
    scalars: Sequence[float],
) -> None:
    """Update `state` in place: the parameters, then their moments and their remainders, if any.

    `control` is the squared norm of all gradients, of shape () or as `sum_squares_pair` gives it.
    With shape (4,), Adam's two bias corrections follow that pair. The caller has checked shapes and
    ruled out overlaps.
    """
    inputs = (control, *gradients)
    # Nesterov's rule is no kind of the backends' op, so it runs as a formula.
    if kind != "nesterov" and all(x._layout.contiguous for x in (*gradients, *state)):
        has_remainders = len(state) > (1 + MOMENTS[kind]) * len(gradients)
        is_mixed = has_remainders or (control is not None and control.size > 1)
        (MIXED_STEP if is_mixed else OPTIMIZER_STEP)(inputs, kind, scalars, state)
    else:
        _decompose_step(Call(inputs, kind, scalars, state))


def _rounded_at_random(x: Expr, half: DType, bits: Expr) -> Expr:
    """One of the two `half` values round `x`, chosen by random `bits` to be `x` on average."""
    near = expr.stored_as(x, half)
    # From 0.6 to 1.25 times the gap to the next value, so that rounding lands on that one.
    digits, least = (11, 2.0**-24) if half == dtypes.float16 else (8, 2.0**-126)
    stride = expr.maximum(abs(near) * (1.25 * 2.0**-digits), least)
    far = expr.stored_as(near + expr.where(x > near, stride, -stride), half)
    share = expr.cast(bits >> 8, x.dtype) * 2.0**-24
    return expr.where(share * abs(far - near) < abs(x - near), far, near)


@functools.cache
def _random_step_formula(kind: str, stored: tuple[DType, ...]) -> Formula:
    def optimizer_step(g: Expr, *args: Expr) -> tuple[Expr, ...]:
        (p, *moments), scalars, draw = args[: len(stored)], args[len(stored) : -4], args[-4:]
        new = _rule(kind, StepScalars(*scalars), g, p, moments)  # type: ignore[arg-type]
        return tuple(
            _rounded_at_random(x, dtype, random_bits(draw, n)) if dtype in HALVES else x
            for n, (x, dtype) in enumerate(zip(new, stored, strict=True))
        )

    return Formula(optimizer_step)


def checked_step(
    op: str,
    kind: str,
    gradient: Tensor,
    state: Sequence[Tensor],
    total_squares: Tensor | None,
    scalars: Sequence[float],
    step: int = 0,
) -> None:
    """`optimizer_step` for one parameter whose operands, of one shape, come from a user.

    Like an optimizer's step, it may write to a parameter that requires a gradient. There is no
    place for a remainder, so 16-bit results are rounded at random, by bits that depend on `step`.
    """
    for position, x in enumerate(state):
        check_writable(op, x.detach())
        if x.size and any(x._offset == y._offset and overlaps(x, y) for y in state[:position]):
            raise InvalidValueError(f"{op}: the parameter and its moments must not share memory")
        if overlaps(gradient, x):
            gradient = converted(gradient, gradient.dtype)
        if total_squares is not None and overlaps(total_squares, x):
            total_squares = total_squares.detach().copy()
    stored = tuple(x.dtype for x in state)
    if any(dtype in HALVES for dtype in stored):
        assert total_squares is None  # only a Matrix is clipped, and it is float32
        draw = map(UInt32, (step % 2**32, 0, 0, 0))
        _random_step_formula(kind, stored).into(state, gradient, *state, *scalars, *draw)
    else:
        optimizer_step(kind, [gradient], state, total_squares, scalars)


def adamw_scalars(
    op: str, lr: float, betas: Sequence[float], eps: float, weight_decay: float, step: int
) -> StepScalars:
    """AdamW's settings, checked, for its `step`-th update."""
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise InvalidValueError(f"{op}: betas must be two numbers, got {betas!r}")
    beta1, beta2 = (checks.number(op, "each beta", beta, minimum=0, below=1) for beta in betas)
    lr, step = checks.number(op, "lr", lr, minimum=0), checks.size(op, "step", step, minimum=1)
    return StepScalars(
        lr=lr,
        keep=1 - lr * checks.number(op, "weight_decay", weight_decay, minimum=0),
        beta1=beta1,
        rest1=1 - beta1,
        beta2=beta2,
        rest2=1 - beta2,
        eps=checks.number(op, "eps", eps, minimum=0),
        unbias1=1 / (1 - beta1**step),
        unbias2=1 / (1 - beta2**step),
    )
