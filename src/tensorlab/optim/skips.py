"""How many of its steps each parameter has skipped, which Adam's bias correction leaves out.

Only the device knows whether a step was skipped, so the counts are tensors. Parameters that have
always been stepped together share one, and so are still updated in one launch.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorlab.core import dtypes, expr
from tensorlab.core.expr import Expr
from tensorlab.engine.formula import Formula, converted
from tensorlab.engine.tensor import Tensor, empty
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.transfer import tensor
from tensorlab.runtime.contract.kernels import StepScalars

# That of the step's control. One elementwise launch writes both, so a count is kept four times.
_SHAPE = (4,)


@dataclass(eq=False)
class Skips:
    """The count of skipped steps that `sharers` parameters have in common."""

    count: Tensor
    sharers: int

    def control(self, total_squares: Tensor, step: float, scalars: StepScalars) -> Tensor:
        """Count the `step`-th step if it is skipped, and give its control for `optimizer_step`."""
        control = empty(total_squares.device, total_squares.dtype, _SHAPE)
        rates = scalars.rest1, scalars.rest2, scalars.unbias1, scalars.unbias2
        _counted.into((control, self.count), *total_squares, self.count, step, *rates)
        return control


@Formula
def _counted(
    total: Expr, shrunk: Expr, skipped: Expr, step: Expr, *rates: Expr
) -> tuple[Expr, Expr]:
    skipped = expr.minimum(skipped, step - 1)  # the user may have cleared the state
    place = expr.index()
    rest, usual = (expr.where(place == 2, *pair) for pair in (rates[:2], rates[2:]))
    log_beta = expr.maximum(expr.floating("log1p", -rest), -100)  # a beta may be 0
    unbias = -1 / expr.floating("expm1", (step - skipped) * log_beta)
    squares = expr.where(place == 0, total, shrunk)
    control = expr.where(place < 2, squares, expr.where(skipped == 0, usual, unbias))
    return control, expr.where(expr.isfinite(shrunk), skipped, skipped + 1)


def set_apart(skips: dict[Tensor, Skips], params: Sequence[Tensor]) -> None:
    """Give `params`, which share a count or have none, one that no other parameter has."""
    found, backend = skips.get(params[0]), params[0]._buffer.backend
    if found is None:
        count = filled(backend, dtypes.float32, _SHAPE, 0.0)
    elif found.sharers != len(params) or found.count._buffer.backend is not backend:
        count = converted(found.count, dtypes.float32).to(backend)
        found.sharers -= len(params)
    else:
        return
    skips.update(dict.fromkeys(params, Skips(count, len(params))))


def described(skips: Mapping[Tensor, Skips], numbers: Mapping[Tensor, int]) -> list[dict[str, Any]]:
    """Each count with the numbers of its parameters, for a `state_dict`."""
    members: dict[Skips, list[int]] = {}
    for x, number in numbers.items():
        if x in skips:
            members.setdefault(skips[x], []).append(number)
    return [{"params": params, "count": own.count[0]} for own, params in members.items()]


def restored(saved: Iterable[Any], params: Mapping[int, Tensor]) -> dict[Tensor, Skips]:
    """The reverse of `described`."""
    skips: dict[Tensor, Skips] = {}
    for entry in saved:
        members = [params[int(number)] for number in entry["params"]]
        count = tensor(entry["count"], dtype=dtypes.float32, device=members[0].device).reshape(())
        spread = filled(count.device, dtypes.float32, _SHAPE, 0.0) + count
        skips.update(dict.fromkeys(members, Skips(spread, len(members))))
    return skips
