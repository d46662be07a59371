"""`tl.find_nan`: stops at the op that first makes a NaN or an infinity."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorlab.core import dtypes, expr
from tensorlab.core.expr import Expr
from tensorlab.core.program import Program
from tensorlab.engine.dispatch import Op, Operands
from tensorlab.engine.formula import Formula
from tensorlab.engine.origins import current_origin
from tensorlab.engine.state import changed, state
from tensorlab.engine.tensor import Tensor
from tensorlab.profiling.attribution import describe, here, with_callers


class _Worst(enum.IntEnum):
    FINITE = 0
    INFINITY = 1
    NAN = 2


@contextmanager
def find_nan() -> Iterator[None]:
    """Raise FloatingPointError at the first op that makes a NaN or an infinity, in backward too.

    An op that only hands on what it was given does not raise, so masks of `-inf` pass. Each op
    waits for the device, and compiled functions run eagerly.

    >>> try:
    ...     with tl.find_nan():
    ...         y = tl.log(tl.tensor([-1.0]))
    ... except FloatingPointError as error:
    ...     print("made a NaN from finite inputs" in str(error))
    True
    """
    if state.capture is not None:
        state.capture.give_up("it uses tl.find_nan")
    watch = _Watch(state.interceptor)
    with with_callers(), changed(interceptor=watch, find_origin=current_origin):
        yield


class _Watch:
    def __init__(self, outer: Callable[..., tuple[Tensor, ...]] | None) -> None:
        self._outer = outer

    def __call__(
        self, op: Op, inputs: Operands, attrs: Any, scalars: Sequence[Any], out: Operands | None
    ) -> tuple[Tensor, ...]:
        # The log of attention's denominator is +inf for a query that sees no key.
        checked = slice(1) if op.name.endswith("attention") else slice(None)
        sources = [*inputs, *(out if out and op.updates else ())]
        if op.name.endswith("attention_backward"):
            del sources[8]
        given = None if out is None else _worst(sources)  # while they are not yet overwritten
        with changed(interceptor=self._outer):  # check the op, not the parts of its decomposition
            results = op(inputs, attrs, scalars, out)
        made = _worst(results[checked])
        if made:
            if op.name in ("optimizer_step", "mixed_step"):  # an infinite max_norm is only no limit
                scalars = [x for x in scalars if x != math.inf]
            given = max(_worst(sources) if given is None else given, _worst_number(attrs, scalars))
            if made > given:
                what = "a NaN" if made is _Worst.NAN else "an infinity"
                source = "inputs with an infinity but no NaN" if given else "finite inputs"
                operands = ", ".join(f"{x.dtype.name} {x.shape}" for x in inputs if x is not None)
                raise FloatingPointError(
                    f"find_nan: {describe(here())} made {what} from {source}: {operands}"
                )
        return results


@Formula
def _grade(x: Expr) -> Expr:
    return expr.cast(~expr.isfinite(x), dtypes.int32) + expr.cast(expr.isnan(x), dtypes.int32)


def _worst(tensors: Operands) -> _Worst:
    floats = [x for x in tensors if x is not None and x.dtype in dtypes.FLOATS and x.size]
    with changed(interceptor=None, capture=None, grad_enabled=False, traced=False):
        grades = [_grade(x).max().item() for x in floats if x.device.holds_data]
    return _Worst(max(grades, default=0))


def _worst_number(attrs: Any, scalars: Sequence[Any]) -> _Worst:
    program = getattr(attrs, "epilogue", attrs)
    steps = program.steps if isinstance(program, Program) else ()
    numbers = [*scalars, *(step.value for step in steps if step.op == "const")]
    return _Worst(max(((not math.isfinite(x)) + math.isnan(x) for x in numbers), default=0))
