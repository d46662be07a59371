"""Plans products for gemm.c and gemv.c: the blocks, and what of the epilogue the tile can add."""

from __future__ import annotations

import math

from tensorlab.backends.cpu.native import (
    FLOAT_CODES,
    PLANNERS,
    Target,
    all_floats,
    parts_of,
    round_up,
)
from tensorlab.backends.cpu.planning.elementwise import BLOCK, Operand, assemble
from tensorlab.backends.cpu.planning.epilogues import ABSENT, only_stores, without_operand
from tensorlab.backends.cpu.structs import fill
from tensorlab.core import dtypes
from tensorlab.core.layout import Shape, broadcast
from tensorlab.runtime.contract.kernels import THIN, Kernel, Product, Request

_SCALED_ROWS = 4  # of A, up to which gemv.c also takes a B that is contiguous along its rows
_GEMV_LINES = 4  # as in gemv.c
_UNIT_SIDE = 32  # as in matrix_unit.c
GEMV_COLS = 16384  # of a task, so that its sums fit the workspace
# These two, packed B and the epilogue's registers take under 1.6 MiB of a worker's 2 MiB.
_KEPT_SUMS = 512 * 256  # floats that wait for the epilogue while the depth is worked through
_MAX_DEPTH = 512  # words; a strip of A this deep fits the first-level cache
# The second level of AMD's Zen to Zen 3, whose third gives B as fast as a narrow tile takes it.
_ZEN_CACHE = 1 << 19
CACHED_BYTES = 1 << 20  # smaller operands are likely to be in the cache already
MIN_TASK_WORK = 1 << 18  # multiply-adds that are worth another thread


def even_block(size: int, most: int, step: int) -> int:
    """The size, a multiple of `step`, of equal blocks of about `most` at most."""
    return round_up(parts_of(size, parts_of(size, most)), step)


def _blocks(target: Target, p: Product, per_word: int, direct: bool, unit: bool) -> Shape:
    """The rows, columns and depth of a block."""
    tile_rows, tile_cols = _UNIT_SIDE if unit else target.isa.tile_rows, target.isa.tile_cols
    depth = even_block(p.k, _MAX_DEPTH * per_word // (1 if p.n <= 128 else 2), 2)
    if tile_cols <= 16 and p.a_strides[3] == 1 and p.k <= _MAX_DEPTH * 3 // 4:
        depth = round_up(p.k, 2)  # two short passes would cost more than the narrower blocks
    words = target.packed_words
    if tile_cols <= 16 and target.cache_bytes == _ZEN_CACHE:
        words = _ZEN_CACHE // 4  # wider blocks read A less often
    widest = min(max(words * per_word // depth, tile_cols), BLOCK)
    items = p.batch[0] * p.batch[1]
    threads = max(min(target.threads, items * p.m * p.n * p.k // MIN_TASK_WORK), 1)
    best = (math.inf, 0, 0)
    for across in block_counts(parts_of(p.n, widest), parts_of(p.n, tile_cols)):
        cols = round_up(parts_of(p.n, across), tile_cols)
        tallest = p.m if direct or p.k <= depth else _KEPT_SUMS // cols
        for down in block_counts(parts_of(p.m, tallest), parts_of(p.m, tile_rows)):
            rows = round_up(parts_of(p.m, down), tile_rows)
            tasks = items * parts_of(p.m, rows) * parts_of(p.n, cols)
            # Per unit of depth: the products, packing B, and reading or packing A.
            a_cost = 10 if p.a_strides[3] == 1 else 20
            work = min(rows, p.m) * min(cols, p.n) + 22 * min(cols, p.n) + a_cost * min(rows, p.m)
            # Threads never run quite evenly. Helping each other leaves a small part of one task.
            cost = work * (parts_of(tasks, threads) + 0.02 * (threads > 1))
            best = min(best, (cost, rows, cols))
    return best[1], best[2], depth


def block_counts(fewest: int, most: int) -> list[int]:
    """Numbers of blocks that are worth trying."""
    counts = {fewest + extra for extra in range(4)}
    counts |= {fewest * factor << shift for factor in (2, 3) for shift in range(7)}
    return sorted(count for count in counts if count <= max(most, fewest))


def _swapped(strides: Shape) -> Shape:
    return (*strides[:2], strides[3], strides[2])


@PLANNERS.register("gemm")
def plan(target: Target, request: Request) -> Kernel | None:
    a, b, panels, *extra_layouts = request.inputs
    operand_type, epilogue = request.attrs
    if operand_type not in FLOAT_CODES or not all_floats((a, b)):
        return None
    p = Product.of(request)
    shape = (*p.batch, p.m, p.n)
    operands = [
        Operand(x.dtype, position, broadcast(x, shape).strides)
        for position, x in enumerate((*extra_layouts, *request.outputs), 3)
    ]
    left, right = Operand(a.dtype, 0, p.a_strides), Operand(b.dtype, 1, p.b_strides)
    if p.n == 1 and p.m > 1:  # a matrix times a vector, as its transpose
        left, right, *operands = (
            x._replace(strides=_swapped(x.strides)) for x in (right, left, *operands)
        )
        p, panels = Product(p.batch, 1, p.m, p.k, left.strides, right.strides), None
    extras, outputs = operands[: len(extra_layouts)], operands[len(extra_layouts) :]

    prepacked = panels is not None and panels.dtype == operand_type == dtypes.float32
    exact_b = operand_type in (right.dtype, dtypes.float32)
    most = THIN if right.strides[2] == 1 else _SCALED_ROWS
    is_gemv = p.m <= most and exact_b and 1 in right.strides[2:] and not prepacked
    pairs = operand_type == dtypes.bfloat16 and target.isa.bfloat16_dot and not is_gemv
    unit = pairs and target.isa.matrix_unit
    bias = addend = ABSENT
    if not is_gemv and (not unit or p.n % _UNIT_SIDE == 0):  # the unit reads whole squares
        epilogue, bias = without_operand(epilogue, "add", extras, lambda x: x.strides[2:] == (0, 1))
    if not is_gemv and not unit:
        epilogue, addend = without_operand(epilogue, "add", extras, lambda x: x.strides[3] == 1)
    assembled = assemble(epilogue, [ABSENT, *extras], outputs)
    if assembled is None:
        return None
    direct = only_stores(epilogue) and outputs[0].strides[3] == 1 and not unit

    if is_gemv:
        items = math.prod(p.batch)
        tasks = parts_of(target.streams_for(items * p.n * p.k * right.dtype.itemsize), items)
        step = _GEMV_LINES
        if right.strides[2] != 1:  # cutting rows short makes them slow to read
            tasks, step = min(tasks, target.threads), 16
        blocks: Shape = (p.m, even_block(p.n, min(parts_of(p.n, tasks), GEMV_COLS), step), p.k)
    else:
        blocks = _blocks(target, p, 1 + pairs, direct, unit)
    block_m, block_n, block_k = blocks
    struct = fill(
        "Gemm",
        batch=p.batch,
        m=p.m,
        n=p.n,
        k=p.k,
        a_position=left.position,
        a_dtype=FLOAT_CODES[left.dtype],
        a_stride=left.strides,
        b_position=right.position,
        b_dtype=FLOAT_CODES[right.dtype],
        b_stride=right.strides,
        operands=FLOAT_CODES[operand_type],
        pairs=pairs,
        matrix_unit=unit,
        prepacked=prepacked,
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        prefetch=4 * (p.m * p.k + p.k * p.n + p.m * p.n) > CACHED_BYTES,
        bias=fill("Addend", position=bias.position, stride=bias.strides),
        addend=fill("Addend", position=addend.position, stride=addend.strides),
        direct=direct,
        epilogue=assembled,
    )
    return target.kernel("gemv" if is_gemv else "gemm", request, struct)
