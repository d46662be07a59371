"""Plans the ops that need no blocking: rows and the optimizer."""

from __future__ import annotations

import itertools

from tensorlab.backends.cpu.native import (
    ALL_CODES,
    CODES,
    PLANNERS,
    WORKSPACE_BYTES,
    Target,
    all_floats,
    parts_of,
    round_up,
)
from tensorlab.backends.cpu.structs import fill, padded
from tensorlab.core import dtypes
from tensorlab.runtime.contract.kernels import MOMENTS, Kernel, Request


@PLANNERS.register(
    "softmax",
    "softmax_backward",
    "norm",
    "norm_backward",
    "cross_entropy",
    "cross_entropy_backward",
)
def _rows(target: Target, request: Request) -> Kernel | None:
    op, operands = request.op, [*request.inputs, *request.outputs]
    has_targets = op.startswith("cross_entropy")
    if has_targets:
        operands[1] = None
    if not all_floats(operands) and op != "softmax":  # which also takes doubles
        return None
    cols = operands[0].shape[-1]
    rows = operands[0].size // cols
    is_staged = operands[0].dtype in dtypes.HALVES and (has_targets or op == "softmax")
    if is_staged and 4 * cols > WORKSPACE_BYTES:
        return None
    task_rows, scratch = target.share(rows, 2 * cols), 0
    if op == "norm_backward":
        task_rows = min(task_rows, 256)  # a task adds its rows up in float32
        scratch = parts_of(rows, task_rows) * 2 * 4 * round_up(cols, target.isa.lanes)
    plan = fill(
        "Rows",
        rows=rows,
        cols=cols,
        task_rows=task_rows,
        option=request.attrs.centered if op == "norm_backward" else request.attrs,
        stride=operands[2].strides[0] if op == "cross_entropy_backward" else 0,
        dtype=padded([0 if x is None else ALL_CODES[x.dtype] for x in operands[:6]], 6),
    )
    indexes = ("cross_entropy", cols) if has_targets else None
    return target.kernel(op, request, plan, scratch=scratch, indexes=indexes)


@PLANNERS.register("group_norm", "group_norm_backward")
def _group_norm(target: Target, request: Request) -> Kernel | None:
    operands, is_backward = [*request.inputs, *request.outputs], request.op != "group_norm"
    batch, groups, width, pixels = operands[0].shape
    if not all_floats(operands) or pixels < target.isa.lanes:
        return None
    has_halves = any(x and len(x.shape) > 1 and x.dtype != dtypes.float32 for x in operands)
    if has_halves and 3 * 4 * width * pixels > WORKSPACE_BYTES:
        return None
    plan = fill(
        "GroupNorm",
        batch=batch,
        groups=groups,
        width=width,
        pixels=pixels,
        task_groups=target.share(batch * groups, 2 * width * pixels),
        dtype=padded([0 if x is None else CODES[x.dtype] for x in operands], 6),
    )
    scratch = is_backward * 16 * batch * groups * width
    return target.kernel(request.op, request, plan, scratch=scratch)


@PLANNERS.register("sum_squares", "sum_squares_pair", "optimizer_step", "mixed_step")
def _many(target: Target, request: Request) -> Kernel | None:
    if is_sum := request.op.startswith("sum_squares"):
        tensors = gradients = request.inputs
        wide, moments, total = request.outputs, 0, request.outputs[0]
    else:
        total, *rest = request.inputs
        gradients, tensors = tuple(rest), request.outputs[: len(rest)]
        wide = (total, *request.outputs[len(rest) :])
        moments = MOMENTS[request.attrs]
    if not all_floats((*tensors, *gradients)) or any(x and x.dtype != dtypes.float32 for x in wide):
        return None
    ends = list(itertools.accumulate(x.size for x in tensors))
    task_elements = round_up(target.share(ends[-1], 1), 64)
    members = [
        fill("Member", end=end, dtype=CODES[x.dtype], gradient_dtype=CODES[gradient.dtype])
        for end, x, gradient in zip(ends, tensors, gradients, strict=True)
    ]
    plan = fill(
        "Many",
        count=len(tensors),
        task_elements=task_elements,
        moments=moments,
        has_remainders=int(len(request.outputs) > (1 + moments) * len(tensors)),
        totals=0 if total is None else total.size,
        member=members,
    )
    if is_sum:
        scratch = 16 * parts_of(ends[-1], task_elements)
        return target.kernel("sum_squares", request, plan, scratch=scratch)
    return target.kernel("optimizer_step", request, plan)
