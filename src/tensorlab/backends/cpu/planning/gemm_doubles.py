"""Plans the float64 products of gemm_doubles.c."""

from __future__ import annotations

from tensorlab.backends.cpu.native import PLANNERS, Target, parts_of, round_up
from tensorlab.backends.cpu.planning.gemm import block_counts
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

    def cost(block: tuple[int, int]) -> float:
        """For each step of the depth: the products, packing B, and reading or packing A."""
        rows, cols = block
        tasks = items * parts_of(p.m, rows) * parts_of(p.n, cols)
        each = rows * cols + 12 * cols + (4 if p.a_strides[3] == 1 else 16) * rows + 2000 / depth
        return each * (parts_of(tasks, threads) + 0.2 * (threads > 1))  # threads run unevenly

    lanes, tall = target.isa.lanes, target.isa.tile_rows
    fewest = parts_of(p.n * depth, target.packed_words // 2)
    rows, cols = min(
        (
            (round_up(parts_of(p.m, down), tall), round_up(parts_of(p.n, across), lanes))
            for across in block_counts(fewest, parts_of(p.n, lanes))
            for down in block_counts(1, parts_of(p.m, tall))
        ),
        key=cost,
    )
    plan = fill(
        "DoubleGemm",
        batch=p.batch,
        m=p.m,
        n=p.n,
        k=p.k,
        a_stride=p.a_strides,
        b_stride=p.b_strides,
        block_m=rows,
        block_n=cols,
        block_k=depth,
    )
    return target.kernel("double_gemm", request, plan)
