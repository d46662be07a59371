"""The sum of an elementwise op's results, which need not be stored."""

from __future__ import annotations

import math
from typing import Any

from tensorlab.core import dtypes
from tensorlab.core.dtypes import DType
from tensorlab.core.layout import Layout, Shape, broadcast_shapes, dense, strided
from tensorlab.engine.autograd import record, tracking
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import ELEMENTWISE, Formula
from tensorlab.engine.tensor import Tensor, view
from tensorlab.ops.arrays.reductions import without_axes
from tensorlab.ops.arrays.views import expanded, reshaped
from tensorlab.runtime.contract.kernels import Request
from tensorlab.runtime.contract.statistics import Summed
from tensorlab.runtime.work import Work, program_flops, streamed

_DIVIDE = Formula(lambda total, count: total / count, "mean")


def _terms_shape(attrs: Summed, inputs: Any) -> Shape:
    return broadcast_shapes(attrs.program.name, [x.shape for x in inputs])


def _infer(attrs: Summed, *inputs: Layout) -> tuple[Layout]:
    shape = without_axes(_terms_shape(attrs, inputs), attrs.axes, attrs.keepdims)
    return (dense(attrs.dtype, shape),)


def _decompose(call: Call) -> Operands:
    program, axes, keepdims, dtype, averages = call.attrs
    (terms,) = ELEMENTWISE(call.inputs, program, call.scalars)
    if averages:
        return (terms.mean(axes, keepdims=keepdims),)
    return (terms.sum(axes, keepdims=keepdims, dtype=dtype),)


def _work(request: Request) -> Work:
    terms = math.prod(_terms_shape(request.attrs, request.inputs))
    return streamed(request, (program_flops(request.attrs.program) + 1) * terms)


SUMMED = Op("summed", _infer, _decompose, work=_work)


def summed(
    formula: Formula,
    dtype: DType,
    *args: Any,
    axes: Shape,
    keepdims: bool = False,
    averages: bool = False,
) -> Tensor:
    """The sum or the mean of `formula(*args)` over the ascending `axes`, as the float `dtype`."""
    wide = dtypes.compute_type(dtype)
    program, inputs, scalars = formula.bound(wide, *args)
    attrs = Summed(program, axes, keepdims, dtype, averages)
    (total,) = SUMMED(inputs, attrs, scalars)
    if not tracking(inputs):
        return total
    # The terms have a place in the graph, but no memory of their own.
    shape = _terms_shape(attrs, inputs)
    terms = view(total._buffer, strided(wide, shape, (0,) * len(shape)), 0)
    formula.record(terms, *args)
    kept, count = without_axes(shape, axes, True), float(math.prod(shape[axis] for axis in axes))

    def rule(needs: Any, dy: Tensor) -> tuple[Tensor]:
        return (
            expanded(reshaped(_DIVIDE.typed(wide, dy, count) if averages else dy, kept), shape),
        )

    return record("mean" if averages else "sum", total, (terms,), rule)
