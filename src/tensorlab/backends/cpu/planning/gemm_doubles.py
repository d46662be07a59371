"""Plans the float64 products of gemm_doubles.c."""

from __future__ import annotations

from tensorlab.backends.cpu.native import PLANNERS, Target, parts_of, round_up
from tensorlab.backends.cpu.structs import fill
from tensorlab.core import dtypes
from tensorlab.runtime.contract.kernels import Kernel, Product, Request

_DEPTH = 256  # as in gemm_doubles.c
_TASK_WORK = 1 << 17  # multiply-adds that are worth another thread
_FEW = 4  # rows or columns, below which most of a tile would be wasted


@PLANNERS.register("matmul")
def _doubles(target: Target, request: Request) -> Kernel | None:
    if request.inputs[0].dtype != dtypes.float64:
        return None
    p = Product.of(request)
    items = p.batch[0] * p.batch[1]
    work = items * p.m * p.n * p.k
    if min(p.m, p.n) < _FEW and work > 8192:
        return None
    depth = parts_of(p.k, parts_of(p.k, _DEPTH))
    threads = max(min(target.threads, work // _TASK_WORK), 1)
    # Each block packs its own columns of B, so a product is cut into bands of rows last.
    across = parts_of(p.n * depth, target.packed_words // 2)
    wanted = parts_of(threads * (1 if work < threads * _TASK_WORK * 64 else 4), items)
    across = max(across, min(wanted, p.n // 64))
    cols = round_up(parts_of(p.n, across), target.isa.lanes)
    across = parts_of(p.n, cols)
    down = parts_of(wanted, across)
    while items * across * down % threads and items * across * down < 8 * threads:
        down += 1
    plan = fill(
        "DoubleGemm",
        batch=p.batch,
        m=p.m,
        n=p.n,
        k=p.k,
        a_stride=p.a_strides,
        b_stride=p.b_strides,
        block_m=round_up(parts_of(p.m, down), target.isa.tile_rows),
        block_n=cols,
        block_k=depth,
    )
    return target.kernel("double_gemm", request, plan)
