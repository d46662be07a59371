"""Plans the scans."""

from __future__ import annotations

from tensorlab.backends.cpu.native import ALL_CODES, PLANNERS, Target, parts_of, round_up
from tensorlab.backends.cpu.structs import fill
from tensorlab.core import dtypes
from tensorlab.runtime.contract.kernels import Kernel, Request

_TILE = 1024  # WIDE_RUN in elements.h
_CHUNK = 2**15  # elements
_FEW_LINES = 16  # FEW_COLS in scan.c. Fewer long sums are cut into chunks, whatever the threads.
_KINDS = {"scan": 0, "checked_scan": 0, "scan_product": 1, "scan_affine": 2}


@PLANNERS.register(*_KINDS)
def _scan(target: Target, request: Request) -> Kernel | None:
    x, factors, (out,) = request.inputs[0], request.inputs[-1], request.outputs
    if out.dtype not in dtypes.FLOATS and (x.dtype in dtypes.FLOATS or out.dtype.itemsize < 4):
        return None
    (outer, length, inner), kind = x.shape, _KINDS[request.op]
    checks = request.op == "checked_scan"
    tasks = target.tasks_for(x.size)
    # A chunk's own product could overflow where the running product does not.
    has_chunks = outer * inner < _FEW_LINES and length * inner > 2 * _CHUNK and not kind
    # Splitting goes through x twice. Two threads gain by that only where x must be converted.
    is_split = has_chunks and 2 * outer - (x.dtype in dtypes.HALVES) < target.threads
    rounds = out.dtype in dtypes.FLOATS
    chunk = _CHUNK // inner if is_split or (has_chunks and rounds) else length
    bands = max(parts_of(min(tasks, target.threads), outer), parts_of(inner, _TILE))
    cols = round_up(parts_of(inner, bands), 16)
    lines = _TILE // length if inner == 1 else 0
    has_lines = inner == abs(x.strides[1]) == 1 and min(outer, length) >= _FEW_LINES
    in_squares = (
        has_lines and x.dtype == out.dtype == dtypes.float32 and request.op != "scan_affine"
    )
    lines = _FEW_LINES if in_squares else lines
    items = parts_of(outer, lines) if lines else outer * parts_of(inner, cols)
    plan = fill(
        "Scan",
        kind=kind,
        checks=checks,
        dtype=ALL_CODES[x.dtype],
        out_dtype=ALL_CODES[out.dtype],
        outer=outer,
        length=length,
        inner=inner,
        stride=x.strides,
        factor_stride=factors.strides,
        item_lines=lines,
        in_squares=in_squares,
        item_cols=cols,
        items=items,
        task_items=parts_of(items, tasks),
        chunk=chunk,
        is_split=is_split,
    )
    scratch = is_split * 8 * outer * inner * parts_of(length, chunk)
    indexes = (request.attrs.label, 0) if checks else None
    return target.kernel("scan", request, plan, scratch=scratch, indexes=indexes)
