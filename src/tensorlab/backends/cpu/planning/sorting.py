"""Plans sorts, selections and searches."""

from __future__ import annotations

from tensorlab.backends.cpu.native import ALL_CODES, PLANNERS, WORKSPACE_BYTES, Target
from tensorlab.backends.cpu.structs import fill
from tensorlab.core import dtypes
from tensorlab.runtime.contract.kernels import Kernel, Request

_FINDINGS_BYTES = 64 + 4 * 2048  # as in radix.c
_SORT_PASSES = 8  # that sorting an element costs as much as


def _memory(length: int, pieces: int) -> int:
    """The bytes that `sort_row` needs."""
    return pieces * _FINDINGS_BYTES + 16 * length + 64


@PLANNERS.register("sort", "top")
def _sort(target: Target, request: Request) -> Kernel:
    (x,), (order,) = request.inputs, request.outputs
    (rows, length), count = x.shape, order.shape[1]
    pieces = min(target.tasks_for(length), target.threads)
    is_shared = rows < pieces or _memory(length, 1) > WORKSPACE_BYTES
    plan = fill(
        "Sort",
        dtype=ALL_CODES[x.dtype],
        descending=request.attrs,
        rows=rows,
        length=length,
        count=count,
        task_rows=0 if is_shared else target.share(rows, length + _SORT_PASSES * count),
        pieces=pieces,
    )
    return target.kernel("sort", request, plan, scratch=is_shared * _memory(length, pieces))


@PLANNERS.register("searchsorted")
def _search(target: Target, request: Request) -> Kernel | None:
    x, values = request.inputs
    is_known = x.dtype == values.dtype and x.dtype.itemsize >= 4 and x.dtype != dtypes.uint32
    if not (is_known and x.contiguous and values.contiguous):
        return None
    plan = fill(
        "Search",
        dtype=ALL_CODES[x.dtype],
        size=x.size,
        count=values.size,
        is_right=request.attrs == "right",
        task_values=target.share(values.size, 4 * x.size.bit_length()),
    )
    return target.kernel("searchsorted", request, plan)
