"""Gives the `step` of a user's optimizer what the fused step has built in.

That is float32 precision for 16-bit parameters, clipping, and skipping a step that overflows. The
step works on copies of the parameters, and the results are then stored, or dropped, on the device.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from tensorlab.core import dtypes, expr
from tensorlab.core.errors import InvalidValueError
from tensorlab.core.expr import Expr
from tensorlab.core.interrupts import uninterrupted
from tensorlab.core.labels import Role, profiled_as
from tensorlab.engine.averaging import check_averaged
from tensorlab.engine.capturing import each_step, guard, keep_whole
from tensorlab.engine.formula import Formula, converted, copy_into
from tensorlab.engine.sharded import Share, resolved, share_of
from tensorlab.engine.state import changed, state
from tensorlab.engine.tensor import Tensor
from tensorlab.ops.optimizer import NO_LIMIT, clip_factor, joined, norm_of, split, squared_norm

if TYPE_CHECKING:
    from tensorlab.optim.base import Optimizer


def managed(step: Callable[..., Any]) -> Callable[..., Any]:
    """The method that takes the place of a subclass's `step`."""

    @functools.wraps(step)
    def managed_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if "_loss_scale" not in vars(self):
            raise InvalidValueError(
                f"{type(self).__name__}.__init__ must call super().__init__(params, defaults). "
                "To wrap another optimizer, pass its param_groups and defaults"
            )
        call = functools.partial(step, self, *args, **kwargs)
        if self._is_managed:  # through super()
            return call()
        return uninterrupted(_run, self, call, any(map(callable, (*args, *kwargs.values()))))

    return managed_step


@profiled_as(Role.WHOLE_OP, "optimizer_step")
def _run(optimizer: Optimizer, step: Callable[[], Any], has_closure: bool) -> Any:
    check_averaged(optimizer._name, optimizer._parameters())
    keep_whole()
    guard(optimizer._structure)
    params = [x for x in optimizer._parameters() if x.grad is not None or x._tracked]
    # A closure computes the gradients inside the step, so they can only be checked after it.
    is_scaled = optimizer._takes_scaled_step()
    enclosing = state.step_squares
    may_skip = is_scaled or optimizer.max_grad_norm is not None or enclosing is not None
    total = _total_squares(params) if may_skip and not has_closure else None
    limit = None if optimizer._is_fused else optimizer.max_grad_norm
    if limit is not None:
        (limit,) = each_step(lambda: (optimizer.max_grad_norm,))
    before = {}
    if may_skip:
        before = {place: converted(x, x.dtype) for place, x in _state(optimizer).items()}
    copies = [
        _Copy(x, optimizer, total, NO_LIMIT if limit is None else limit)
        for x in params
        if may_skip or x.dtype in dtypes.HALVES or x._buffer.is_sharded
    ]
    try:
        optimizer._is_managed = True
        for copy in copies:
            copy.put_in()
        with changed(live_settings=True, step_squares=enclosing if total is None else total):
            result = step()
        if may_skip and has_closure:
            total = _total_squares(params)
    finally:
        optimizer._is_managed = False
        for copy in copies:
            copy.take_out()
    check = None if total is None else total[1]  # finite unless the step is skipped
    for copy in copies:
        copy.store(check)
    if check is not None:
        for place, x in _state(optimizer).items():
            old = before.get(place)
            if old is not None and old.shape == x.shape:
                _KEPT.into((x,), check.to(x.device), x, old)
            elif has_closure:  # made from the gradients that overflowed
                _KEPT.into((x,), check.to(x.device), x, False)
        if is_scaled:
            optimizer._loss_scale.adapt(check)
    return result


def _total_squares(params: list[Tensor]) -> Tensor | None:
    found = {x: gradient for x in map(share_of, params) if (gradient := x._grad) is not None}
    return step_squares(list(found), list(found.values())) if found else None


def step_squares(params: list[Tensor], gradients: list[Tensor]) -> Tensor:
    """The `squared_norm` of a step's gradients, or infinity inside another step that is skipped.

    A user's `step` is then given zeros, which the optimizers that it calls must not learn from.
    """
    total, enclosing = squared_norm(params, gradients), state.step_squares
    if enclosing is None:
        return total
    return _KEPT.typed(total.dtype, enclosing[1].to(total.device), total, math.inf)


def _state(optimizer: Optimizer) -> dict[tuple[Any, ...], Tensor]:
    """The tensors in the optimizer's state, by the keys that lead to each."""
    found: dict[tuple[Any, ...], Tensor] = {}

    def visit(value: Any, place: tuple[Any, ...]) -> None:
        if isinstance(value, Tensor):
            found[place] = value
        elif isinstance(value, (dict, list, tuple)):
            # Not `value.items()`, which would tie a capture to the step count.
            for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                visit(item, (*place, id(key) if isinstance(key, Tensor) else key))

    visit(optimizer.state, ())
    return found


_KEPT = Formula(lambda total, new, old: expr.where(expr.isfinite(total), new, old), "skip")


@Formula
def _clipped(gradient: Expr, squares: Expr, shrunk: Expr, limit: Expr) -> Expr:
    # Zeros in a step that is skipped, since the state that it creates has nothing to go back to.
    factor = clip_factor(norm_of(squares, shrunk), limit)
    return expr.where(expr.isfinite(shrunk), gradient * factor, 0)


@functools.cache
def _joining(half: dtypes.DType) -> Formula:
    return Formula(lambda weight, remainder: joined(weight, remainder, half), "join")


@functools.cache
def _splitting(half: dtypes.DType) -> Formula:
    def store(total: Expr, new: Expr, weight: Expr, remainder: Expr) -> tuple[Expr, ...]:
        pairs = zip(split(new, half), (weight, remainder), strict=True)
        return tuple(expr.where(expr.isfinite(total), a, b) for a, b in pairs)

    return Formula(store)


class _Copy:
    """Copies of a parameter and its gradient in their compute type, for a step to work on."""

    def __init__(self, x: Tensor, optimizer: Optimizer, total: Tensor | None, limit: float) -> None:
        self._x, self._home, self._gradient, self._share = x, x.detach(), x.grad, share_of(x)
        if state.capture is not None and self._share is not x:
            state.capture.gradient(x, reads=False)  # the step will see a copy of the share's
        # A rule of its own may need whole matrices, so every rank takes the step for all rows.
        self._stored = resolved(self._home, keep=False)
        wide = dtypes.compute_type(x.dtype)
        self._remainder = optimizer._remainder(x) if x.dtype in dtypes.HALVES else None
        if self._remainder is None:
            self._values = converted(x, wide)
        else:
            self._values = _joining(x.dtype).typed(wide, self._stored, self._remainder)
        self._unwritten = self._values._buffer.version
        self._wide_gradient = gradient = self._gradient
        if gradient is not None and total is not None:
            self._wide_gradient = _clipped.typed(wide, gradient.detach(), *total, limit)
        elif gradient is not None:
            self._wide_gradient = converted(gradient, wide)

    def put_in(self) -> None:
        """Make the parameter object, by which the step finds its state, refer to the copies."""
        _refer(self._x, self._values, self._wide_gradient)

    def take_out(self) -> None:
        gradient = self._x._grad
        if gradient is self._wide_gradient:
            gradient = self._gradient
        elif gradient is not None:  # the step has set a new one
            gradient = converted(gradient, self._stored.dtype)
        _refer(self._x, self._home, gradient if self._share is self._x else None)
        if gradient is not self._gradient:
            self._x.grad = gradient

    def store(self, total: Tensor | None) -> None:
        """Write the step's result to the parameter, unless `total` is not finite."""
        stored, remainder = self._stored, self._remainder
        if self._values._buffer.version == self._unwritten:
            return  # the step left it alone, or wrote through a view that it had from before
        if remainder is None:
            _KEPT.into((stored,), 0.0 if total is None else total, self._values, stored)
        else:
            operands = 0.0 if total is None else total, self._values, stored, remainder
            _splitting(stored.dtype).into((stored, remainder), *operands)
        if isinstance(self._share, Share):
            copy_into(self._share, cast(Tensor, self._share.part_of(stored)))


@contextlib.contextmanager
def following_copies(params: list[Tensor], updated: list[Tensor]) -> Iterator[None]:
    """For a fused step that a user's step calls, while sharded `params` refer to whole copies.

    In the block, the shares among `updated` are this rank's rows of those copies. Afterwards each
    copy is given the rows of all ranks.
    """

    def rows(share: Share, whole: Tensor) -> Tensor:
        return converted(cast(Tensor, share.part_of(whole)), whole.dtype)

    pairs = zip(params, updated, strict=True)
    copied = [(x, share) for x, share in pairs if type(share) is Share and share_of(x) is x]
    with contextlib.ExitStack() as cleanup:
        for x, share in copied:
            cleanup.callback(_refer, share, share.detach(), share._grad)
            _refer(share, rows(share, x), None if x._grad is None else rows(share, x._grad))
        yield
        for x, share in copied:
            if share._grad is not None:
                copy_into(x.detach(), resolved(share.spread(share), keep=False))


def _refer(x: Tensor, values: Tensor, gradient: Tensor | None) -> None:
    x._buffer, x._layout, x._offset = values._buffer, values._layout, values._offset
    x._grad = gradient
