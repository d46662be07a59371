"""Plans the reductions of reduce.c, reduce_wide.c, statistics.c and summed.c."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from tensorlab.backends.cpu.native import (
    ALL_CODES,
    FLOAT_CODES,
    PLANNERS,
    WORKSPACE_BYTES,
    Target,
    all_floats,
    parts_of,
    round_up,
)
from tensorlab.backends.cpu.planning.elementwise import Operand, assemble
from tensorlab.backends.cpu.structs import Struct, fill
from tensorlab.core import dtypes
from tensorlab.core.dtypes import DType
from tensorlab.core.layout import Layout, Shape, broadcast, broadcast_shapes, dense, reshaped
from tensorlab.runtime.contract.kernels import Kernel, Request

# As in reduce.c and statistics.c.
_KINDS = {"sum": 0, "max": 1, "min": 2, "prod": 3}
_STATISTICS = ("var", "std", "norm", "logsumexp", "normalize", "softmax", "log_softmax")
_COLS = 1024
_SUMMED_TILE, _SUMMED_COLS = 4096, 512  # SUMMED_TILE, and a block of the interpreter

_SHORT_LINE = 16  # below this, gathering a vector from many lines costs less than adding across one
_ITEM_ELEMENTS = 8192  # of lines at a time, so that a second pass over them finds them in the cache
_CACHED_ELEMENTS = 1 << 16  # in a statistic's piece, which is read from the second-level cache


class _Walk(NamedTuple):
    """x [outer, length, inner] as the kernels step through it."""

    dtype: DType
    shape: Shape
    strides: Shape

    @staticmethod
    def of(x: Layout) -> _Walk:
        (outer, length, inner), strides = x.shape, x.strides
        if inner == 1:  # the kernels step along `inner` with less work
            return _Walk(x.dtype, (1, length, outer), (0, strides[1], strides[0]))
        return _Walk(x.dtype, x.shape, strides)

    @property
    def suits_columns(self) -> bool:
        (_, length, inner), strides = self.shape, self.strides
        return inner > 1 and (abs(strides[2]) <= abs(strides[1]) or length < _SHORT_LINE)

    def items(self, cols: int) -> int:
        return self.shape[0] * parts_of(self.shape[2], cols)

    def plan(
        self,
        kind: int,
        out: Layout,
        by_columns: bool,
        cols: int,
        tasks: int,
        pieces: int,
        mode: str,
    ) -> Struct:
        outer, length, inner = self.shape
        return fill(
            "Reduce",
            kind=kind,
            dtype=ALL_CODES[self.dtype],
            out_dtype=ALL_CODES[out.dtype],
            outer=outer,
            length=length,
            inner=inner,
            stride=self.strides,
            by_columns=by_columns,
            item_cols=cols,
            items=self.items(cols),
            task_items=parts_of(self.items(cols), tasks),
            pieces=pieces,
            averages=mode == "mean",
            checks=mode == "checked_sum",
        )


def _around(x: Layout, axes: Shape) -> Layout | None:
    """`x` as [outer, length, inner], if `axes` are adjacent and its strides allow that."""
    if not axes or axes[-1] - axes[0] != len(axes) - 1:
        return None
    parts = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
    return reshaped(x, tuple(map(math.prod, parts)))


def _kernel_name(op: str, kind: str, x: Layout, out: Layout) -> str | None:
    if op == "arg_reduce":
        return "arg_reduce" if all_floats([x]) else None
    if all_floats([x, out]) and kind != "prod":
        return "reduce"
    truncates = x.dtype in dtypes.FLOATS and out.dtype not in dtypes.FLOATS
    to_truth = out.dtype == dtypes.bool_ and (x.dtype != out.dtype or kind == "sum")
    return None if truncates or to_truth else "wide_reduce"


def _reduction(target: Target, request: Request, op: str, kind: str, x: Layout) -> Kernel | None:
    (out,), walk = request.outputs, _Walk.of(x)
    name, length, by_columns = _kernel_name(op, kind, x, out), x.shape[1], walk.suits_columns
    if name is None:
        return None
    tasks = target.tasks_for(x.size * (1 + (name == "wide_reduce")))
    cols = _COLS if by_columns else min(parts_of(_ITEM_ELEMENTS, length), _COLS)
    pieces = 1 if name == "arg_reduce" else max(min(tasks // walk.items(cols), length // 64), 1)
    plan = walk.plan(_KINDS[kind], out, by_columns, cols, tasks, pieces, op)
    fault = (request.attrs.label, 0) if op == "checked_sum" else None
    scratch = 8 * pieces * out.size if pieces > 1 else 0
    return target.kernel(name, request, plan, scratch=scratch, indexes=fault)


@PLANNERS.register("reduce", "arg_reduce")
def _primitive(target: Target, request: Request) -> Kernel | None:
    return _reduction(target, request, request.op, request.attrs, request.inputs[0])


@PLANNERS.register("checked_sum")
def _checked_sum(target: Target, request: Request) -> Kernel | None:
    x = _around(request.inputs[0], request.attrs.axes)
    if x is None or x.shape[1] >= 2**31:  # fewer terms of 32 bits cannot wrap the kernel's 64
        return None
    return _reduction(target, request, request.op, "sum", x)


@PLANNERS.register("summed")
def _summed(target: Target, request: Request) -> Kernel | None:
    (out,), (program, axes, _, dtype, averages) = request.outputs, request.attrs
    shape = broadcast_shapes(program.name, [x.shape for x in request.inputs])
    views = [_around(broadcast(x, shape), axes) for x in request.inputs]
    walks = [_Walk.of(x) for x in views if x is not None]
    if len(walks) < len(views) or dtype not in FLOAT_CODES or program.uses("index"):
        return None
    operands = [Operand(x.dtype, position, x.strides) for position, x in enumerate(walks)]
    assembled = assemble(program, operands, [Operand(dtypes.float32, len(walks), ())])
    if assembled is None:
        return None
    walk = max(walks, key=lambda x: sum(map(bool, x.strides)))  # one that is not broadcast
    _, length, inner = walk.shape
    by_columns = inner > 1 and abs(walk.strides[2]) <= abs(walk.strides[1])
    if length < _SHORT_LINE and inner > 64 and not by_columns:  # `reduce` puts those in its lanes
        return None
    tasks = target.tasks_for(math.prod(shape) * (1 + len(program.steps) // 4))
    cols = _SUMMED_COLS if by_columns else min(max(_SUMMED_TILE // length, 1), _COLS)
    pieces = max(min(tasks // walk.items(cols), length // 64), 1)
    sums = walk.plan(0, out, by_columns, cols, tasks, pieces, "mean" if averages else "sum")
    plan = fill("Summed", reduce=sums, program=assembled)
    return target.kernel("summed", request, plan, scratch=8 * pieces * out.size * (pieces > 1))


@PLANNERS.register("statistic", "rescale")
def _statistic(target: Target, request: Request) -> Kernel | None:
    (out,), attrs = request.outputs, request.attrs
    x = _around(request.inputs[0], attrs.axes)
    if x is not None and attrs.name == "mean":
        return _reduction(target, request, "mean", "sum", x)
    if x is None or not all_floats([x, out]):
        return None
    walk, rescales = _Walk.of(x), request.op == "rescale"
    _, length, inner = walk.shape
    by_columns = walk.suits_columns and (inner >= target.isa.lanes or length < _SHORT_LINE)
    tasks = target.tasks_for(2 * x.size)
    if by_columns:
        most = max(_CACHED_ELEMENTS // length, 256) if walk.strides[2] == 1 else 256
        bands = max(parts_of(inner, min(most, _COLS)), parts_of(tasks, walk.shape[0]))
        cols = min(round_up(max(parts_of(inner, bands), 64), 16), inner)
    else:
        cols = min(parts_of(_ITEM_ELEMENTS // 2, length), _COLS, inner)
    pieces = (
        1 if rescales else parts_of(length * cols, _CACHED_ELEMENTS // (1 if by_columns else 4))
    )
    out_strides = _Walk.of(dense(out.dtype, x.shape)).strides if rescales else (0, 0, 0)
    along = 2 if by_columns else 1
    in_place = (
        x.dtype == out.dtype == dtypes.float32 and walk.strides[along] == out_strides[along] == 1
    )
    if rescales and not in_place and 4 * length * cols > WORKSPACE_BYTES:
        return None
    plan = fill(
        "Statistic",
        reduce=walk.plan(_STATISTICS.index(attrs.name), out, by_columns, cols, tasks, pieces, ""),
        number=struct.unpack("q", struct.pack("d", attrs.number))[0],
        out_stride=out_strides,
    )
    scratch = 16 * pieces * out.size if pieces > 1 else 0
    return target.kernel("statistic", request, plan, scratch=scratch)
