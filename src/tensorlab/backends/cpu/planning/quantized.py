"""Plans the ops on quantized weights for quantized.c."""

from __future__ import annotations

from tensorlab.backends.cpu.native import (
    FLOAT_CODES,
    PLANNERS,
    WORKSPACE_BYTES,
    Target,
    all_floats,
    parts_of,
    round_up,
)
from tensorlab.backends.cpu.structs import Struct, fill
from tensorlab.core import dtypes
from tensorlab.core.dtypes import DType
from tensorlab.core.layout import Layout, Shape
from tensorlab.runtime.contract.kernels import THIN, Kernel, Request
from tensorlab.runtime.contract.quantized import PANEL, Quantized

_MAX_DEPTH = 768  # words; a strip of x this deep fits the first-level cache
_DECODED_WORDS = 768 * 128  # of the weight at a time, in the second-level cache
_MAX_COLS, _MAX_ROWS = 256, 1020  # so that a block's sums fit the workspace too
_MIN_TASK_WORK = 1 << 18  # multiply-adds that are worth another thread
_LONGEST_BYTE_BLOCK = 1024  # so that its sums of bytes are exact as floats
_ENOUGH_PANELS, _SHORTEST_PART, _MOST_PARTS = 160, 256, 8


def _tiled_blocks(target: Target, m: int, sizes: Quantized, per_word: int) -> Shape:
    """The rows, columns and depth of a task's block."""
    n, k, tile_rows, tile_cols = sizes.n, sizes.k, target.isa.tile_rows, target.isa.tile_cols
    depth = round_up(parts_of(k, parts_of(k, _MAX_DEPTH * per_word)), 32)
    widest = min(_DECODED_WORDS * per_word // depth, _MAX_COLS)
    threads = max(min(target.threads, m * n * k // _MIN_TASK_WORK), 1)
    fewest = parts_of(m, _MAX_ROWS)

    def cost(block: tuple[int, int]) -> float:
        # Per unit of depth: the products, decoding the weight, and reading x.
        rows, cols = min(block[0], m), min(block[1], n)
        rounds = parts_of(parts_of(m, rows) * parts_of(n, cols), threads)
        return (rows * cols + 6 * cols + 6 * rows) * (rounds + 0.1 * (threads > 1))

    heights = {round_up(parts_of(m, fewest + more), tile_rows) for more in range(threads)}
    blocks = [(r, c) for r in sorted(heights) for c in range(tile_cols, widest + 1, tile_cols)]
    return (*min(blocks, key=cost), depth)


def few_rows(target: Target, m: int, sizes: Quantized, taken: int = 0) -> int:
    """The rows of x that quantized_gemv.c should take at a time, or 0 if tiles serve better.

    `taken` bytes of the workspace hold something else.
    """
    rows = 1 if m == 1 else 4 if m <= 4 else _most_rows(target)
    floats = (round_up(m, rows) + 1) * (sizes.k + 64 + sizes.blocks) + 32 * sizes.blocks
    floats += 2 * _MOST_PARTS * _most_rows(target) * group_width(target)
    fits = 4 * floats + taken <= WORKSPACE_BYTES
    return rows if m <= max(target.isa.lanes, THIN) and fits else 0


def _most_rows(target: Target) -> int:
    return 4 if target.isa.lanes == 4 else 8


def group_width(target: Target) -> int:
    """The rows of the weight that quantized_gemv.c takes at a time."""
    return max(2 * target.isa.lanes, PANEL)


def _depth_parts(sizes: Quantized) -> int:
    """The parts of the depth that are summed apart, so that a narrow layer can fill many cores.

    They depend on the weight alone, since the bits must not depend on the threads.
    """
    wanted = min(_ENOUGH_PANELS // sizes.panels, sizes.k // _SHORTEST_PART, _MOST_PARTS)
    return parts_of(sizes.blocks, parts_of(sizes.blocks, max(wanted, 1)))


def shared_parts(target: Target, m: int, sizes: Quantized) -> tuple[int, int]:
    """The tasks and the scratch bytes of one layer, whose tasks may share a group's parts."""
    groups, parts = parts_of(sizes.n, group_width(target)), _depth_parts(sizes)
    strips = parts_of(m, few_rows(target, m, sizes))
    totals = strips * parts * _most_rows(target) * group_width(target)
    tasks = min(target.streams_for(cost_in_bytes(sizes)), groups * parts)
    return tasks, groups * (64 + 4 * totals) * (parts > 1)  # a SharedGroup for each


def cost_in_bytes(sizes: Quantized) -> int:
    """Decoding a code takes at least as long as reading a byte."""
    return sizes.n * sizes.k


def decodes(sizes: Quantized) -> bool:
    return sizes.coding.has_kernels and sizes.block % 8 == sizes.block % sizes.coding.unit == 0


def form_of(sizes: Quantized) -> int:
    return 0 if sizes.coding.table else sizes.bits


def thin_pairs(target: Target, dtype: DType, sizes: Quantized) -> bool:
    """Pairing bytes costs one row more than it saves, and a row's bits must not depend on m.

    The processors with a matrix unit run a vector dot product slower than two multiply-adds.
    Only AVX-512 can look up pairs of codes.
    """
    has_fast_dot = target.isa.bfloat16_dot and target.isa.lanes == 16 and not target.isa.matrix_unit
    return dtype == dtypes.bfloat16 and has_fast_dot and sizes.bits < 8


def struct_of(
    target: Target,
    sizes: Quantized,
    form: int,
    m: int,
    dtype: DType,
    bias: Layout | None,
    pairs: bool,
    blocks: Shape,
    tasks: int = 0,
    adds: bool = False,
) -> Struct:
    coding, (block_m, block_n, block_k) = sizes.coding, blocks
    return fill(
        "Quantized",
        form=form,
        m=m,
        n=sizes.n,
        k=sizes.k,
        zero=coding.zero or 0,
        offsets=coding.offsets,
        nested=coding.nested,
        scale_dtype=FLOAT_CODES[coding.dtype],
        lead=sizes.lead,
        words=sizes.words,
        scales=sizes.scales,
        blocks=sizes.blocks,
        block=min(sizes.block, sizes.k),
        block_words=min(sizes.block // coding.unit, sizes.units) * coding.unit_words,
        dtype=FLOAT_CODES[dtype],
        bias_dtype=-1 if bias is None else FLOAT_CODES[bias.dtype],
        pairs=pairs,
        matrix_unit=pairs and target.isa.matrix_unit,
        byte_dot=target.isa.byte_dot and not coding.table and sizes.block <= _LONGEST_BYTE_BLOCK,
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        parts=_depth_parts(sizes),
        tasks=tasks,
        adds=adds,
    )


@PLANNERS.register("quantized_linear", "dequantize")
def plan(target: Target, request: Request) -> Kernel | None:
    sizes: Quantized = request.attrs
    (out,), bias = request.outputs, None
    if request.op == "quantized_linear":
        bias = request.inputs[3]
    if not decodes(sizes) or not all_floats((out, bias)):
        return None
    m, pairs = out.shape[0], out.dtype == dtypes.bfloat16 and target.isa.bfloat16_dot
    blocks: Shape
    tasks = scratch = 0
    if request.op == "dequantize":
        name, pairs, blocks = "dequantize", False, (m, 128, 64)
    elif rows := few_rows(target, m, sizes):
        name, blocks = "quantized_gemv", (rows, sizes.n, sizes.k)
        tasks, scratch = shared_parts(target, m, sizes)
        pairs = thin_pairs(target, out.dtype, sizes)
    else:
        name, blocks = "quantized_gemm", _tiled_blocks(target, m, sizes, 1 + pairs)
    struct = struct_of(target, sizes, form_of(sizes), m, out.dtype, bias, pairs, blocks, tasks)
    return target.kernel(name, request, struct, scratch=scratch)
