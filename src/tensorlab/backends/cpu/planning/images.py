"""Plans the image kernels: conv.c, conv_weights.c, max_pool.c and channel_sums.c."""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

from tensorlab.backends.cpu.native import (
    FLOAT_CODES,
    PLANNERS,
    WORKSPACE_BYTES,
    Target,
    all_floats,
    parts_of,
    round_up,
)
from tensorlab.backends.cpu.planning.elementwise import BLOCK, Operand, assemble
from tensorlab.backends.cpu.planning.epilogues import (
    ABSENT,
    only_stores,
    without_operand,
    without_relu,
)
from tensorlab.backends.cpu.planning.gemm import (
    CACHED_BYTES,
    MIN_TASK_WORK,
    block_counts,
    even_block,
)
from tensorlab.backends.cpu.structs import Struct, fill
from tensorlab.core import dtypes
from tensorlab.core.layout import broadcast, reshaped
from tensorlab.runtime.contract.images import Window
from tensorlab.runtime.contract.kernels import Kernel, Request

_MAX_TAPS = 1024  # as in conv.c
# With the strips and the epilogue's registers, these stay within a worker's 2 MiB.
_PACKED_FLOATS = 128 * 1024  # of weights at a time: half of a second-level cache
_KEPT_SUMS = 192 * 1024  # floats that wait while the channels are worked through
_STAGED_FLOATS = 16 * 1024  # of an image whose channels a pool moves last
_MAX_DEPTH = 2048
_MAX_WINOGRAD_CHANNELS = 128
_PIECES_BYTES = 4 << 20  # of the partial gradients of a weight


class _Method(enum.IntEnum):
    GATHERED = 0
    IN_PLACE = 1
    DEPTHWISE = 2
    WINOGRAD = 3
    NARROW = 4


class _Blocks(NamedTuple):
    cost: float
    method: _Method
    row_blocks: int
    cols: int
    channels: int


class _Sizes(NamedTuple):
    """One phase of one group of a convolution, as a product."""

    products: int
    rows: int
    taps: int
    channels: int
    cols: int


def _axes(window: Window) -> list[Struct]:
    return [fill("Axis", **{k: v[i] for k, v in window._asdict().items()}) for i in (0, 1)]


def _in_vectors(size: int, most: int, lanes: int) -> int:
    """The size of equal blocks of `most` at most, in whole vectors if there is room for one."""
    step = lanes if most >= lanes else 1
    return min(even_block(size, most // step * step, step), size)


def _suits_winograd(window: Window) -> bool:
    return (window.kernel, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))


def _blocks(target: Target, method: _Method, s: _Sizes) -> _Blocks:
    """The cheapest blocks. Costs count multiply-adds, or what takes as long."""
    isa, is_winograd = target.isa, method is _Method.WINOGRAD
    outputs = 4 if is_winograd else 1  # for each row
    threads = max(min(target.threads, math.prod(s) // MIN_TASK_WORK), 1)
    deepest = _MAX_WINOGRAD_CHANNELS if is_winograd else _MAX_DEPTH // s.taps
    widest = min(_PACKED_FLOATS // s.taps // isa.tile_cols * isa.tile_cols, BLOCK)
    best = _Blocks(math.inf, method, 0, 0, 0)
    for across in block_counts(parts_of(s.cols, widest), parts_of(s.cols, isa.tile_cols)):
        cols = round_up(parts_of(s.cols, across), isa.tile_cols)
        channels = _in_vectors(
            s.channels, min(deepest, _PACKED_FLOATS // (s.taps * cols)), isa.lanes
        )
        passes, width = parts_of(s.channels, channels), round_up(min(cols, s.cols), isa.lanes)
        tallest = s.rows if passes == 1 else _KEPT_SUMS // (outputs * cols) - isa.tile_rows
        for down in block_counts(parts_of(s.rows, tallest), parts_of(s.rows, isa.tile_rows)):
            rows, depth = parts_of(s.rows, down), s.taps * s.channels
            # The products, packing the weights, reading the pixels, and each tile's start and end.
            work = depth * (rows * width + 24 * width + 6 * rows)
            work += passes * rows * width * (150 if is_winograd else 8)
            tasks = s.products * down * parts_of(s.cols, cols)
            cost = work * (parts_of(tasks, threads) + 0.02 * (threads > 1))
            best = min(best, _Blocks(cost, method, down, cols, channels))
    return best


def _wide_blocks(target: Target, method: _Method, s: _Sizes, cols: int, tasks: int) -> _Blocks:
    """Blocks of `cols`, with the rows cut so that `tasks` blocks of columns share out evenly."""
    threads = max(min(target.threads, math.prod(s) // MIN_TASK_WORK), 1)
    return _Blocks(0, method, threads // math.gcd(threads, tasks), cols, s.channels)


def _depthwise_blocks(target: Target, s: _Sizes) -> _Blocks:
    """Its time goes into reading and writing pixels, which is fastest if they are whole."""
    step = target.isa.tile_cols
    cols = even_block(s.cols, min(_PACKED_FLOATS // s.taps // step * step, 3 * BLOCK), step)
    return _wide_blocks(target, _Method.DEPTHWISE, s, cols, s.products * parts_of(s.cols, cols))


def _narrow_blocks(target: Target, s: _Sizes, groups: int) -> _Blocks | None:
    """Blocks of several whole groups, if these are too narrow to pay for unfolding their pixels."""
    packed = s.taps * s.channels * round_up(s.cols, target.isa.lanes)
    most = min(BLOCK // max(s.cols, s.channels), target.packed_words // packed)
    if groups == 1 or s.cols >= 2 * target.isa.lanes or most < 2:
        return None
    together = even_block(groups, most, 1)
    tasks = s.products // groups * parts_of(groups, together)
    return _wide_blocks(target, _Method.NARROW, s, together * s.cols, tasks)


def _finish(request: Request) -> dict[str, Any] | None:
    """The fields of Conv that follow from the epilogue."""
    shape, operands = request.outputs[0].shape, []
    channels, program = shape[3], request.attrs.epilogue
    for position, x in enumerate((*request.inputs[2:], *request.outputs), 2):
        rows = reshaped(broadcast(x, shape), (math.prod(shape[:3]), channels))
        if rows is None:
            return None
        operands.append(Operand(x.dtype, position, rows.strides))
    extras, fields = operands[: -len(request.outputs)], dict[str, Any]()
    vector, image = (0, 1), (channels, 1)
    for name, op, strides in [
        ("bias", "add", vector),
        ("scale", "mul", vector),
        ("shift", "add", vector),
        ("addend", "add", image),
    ]:
        program, extra = without_operand(program, op, extras, lambda x, s=strides: x.strides == s)  # type: ignore[misc]
        fields[name] = extra.position
    program, fields["relu"] = without_relu(program)
    assembled = assemble(program, [ABSENT, *extras], operands[len(extras) :])
    return assembled and fields | {"direct": only_stores(program), "epilogue": assembled}


@PLANNERS.register("conv")
def _conv(target: Target, request: Request) -> Kernel | None:
    (x, weight, *_), out = request.inputs, request.outputs[0]
    operands, _, window, groups, transposed = request.attrs
    if operands not in FLOAT_CODES or not all_floats((x, weight)) or window.taps > _MAX_TAPS:
        return None
    finish = _finish(request)
    if finish is None:
        return None
    batch, height, width, _ = out.shape
    channels, cols, method = x.shape[3] // groups, out.shape[3] // groups, _Method.GATHERED
    is_unit, is_plain = window.stride == (1, 1), x.dtype == operands == dtypes.float32
    if channels == cols == 1:
        method, groups, cols = _Method.DEPTHWISE, 1, groups
    elif (
        window.taps == 1 and is_unit and window.pixels == window.places and not any(window.padding)
    ):
        method = _Method.IN_PLACE if is_plain else method
    phases, taps = 1, window.taps
    if transposed:
        phases = min(window.stride[0], height) * min(window.stride[1], width)
        height, width = map(parts_of, window.pixels, window.stride)
        periods = (s // math.gcd(s, d) for s, d in zip(window.stride, window.dilation, strict=True))
        taps = math.prod(map(parts_of, window.kernel, periods))
    sizes = _Sizes(phases * groups, batch * height * width, taps, channels, cols)
    if method is _Method.DEPTHWISE:
        blocks = _depthwise_blocks(target, sizes)
    else:
        narrow = _narrow_blocks(target, sizes, groups) if is_plain else None
        blocks = narrow or _blocks(target, method, sizes)
    if method is _Method.GATHERED and _suits_winograd(window):
        squares = batch * parts_of(height, 2) * parts_of(width, 2)
        blocks = min(
            blocks, _blocks(target, _Method.WINOGRAD, _Sizes(groups, squares, 16, channels, cols))
        )
    plan = fill(
        "Conv",
        method=blocks.method,
        transposed=transposed,
        batch=batch,
        groups=groups,
        in_channels=channels,
        out_channels=cols,
        axis=_axes(window),
        x_dtype=FLOAT_CODES[x.dtype],
        weight_dtype=FLOAT_CODES[weight.dtype],
        operands=FLOAT_CODES[operands],
        row_blocks=blocks.row_blocks,
        block_n=blocks.cols,
        block_k=blocks.channels,
        band_rows=target.isa.tile_rows * (1 if blocks.method is _Method.WINOGRAD else 4),
        prefetch=x.nbytes + weight.nbytes + out.nbytes > CACHED_BYTES,
        **finish,
    )
    return target.kernel("conv", request, plan)


@PLANNERS.register("conv_weights")
def _conv_weights(target: Target, request: Request) -> Kernel | None:
    (x, dy), (out,) = request.inputs, request.outputs
    operands, stored, window, groups = request.attrs
    if operands not in FLOAT_CODES or not all_floats((x, dy, out)) or window.taps > _MAX_TAPS:
        return None
    channels, rows, depth = x.shape[3] // groups, dy.shape[3] // groups, math.prod(dy.shape[:3])
    squares = x.shape[0] * math.prod(parts_of(n, 2) for n in window.places)
    method, lanes = _Method.GATHERED, target.isa.lanes
    # The most rows, channels and depth of a block, which keep it within the second-level cache.
    most = (128, max(576 // window.taps, 1), 128)
    if channels == rows == 1:
        method, groups, channels = _Method.DEPTHWISE, 1, groups
        most = (1, max(8 * most[1], lanes), 128)
    elif groups > 1 and rows < 2 * lanes and 2 * channels <= most[1]:
        method, most = _Method.NARROW, (*most[:2], 48)
    elif (
        _suits_winograd(window) and min(channels, rows) >= lanes and 16 * (squares + 8) < 9 * depth
    ):
        method, depth, most = _Method.WINOGRAD, squares, (64, 64, 64)
    block_m, block_channels = (
        _in_vectors(rows, most[0], lanes),
        _in_vectors(channels, most[1], lanes),
    )
    blocks = groups * parts_of(rows, block_m) * parts_of(channels, block_channels)
    if method is _Method.NARROW:
        block_m = even_block(groups, min(most[1] // channels, BLOCK // rows), 1)
        blocks = parts_of(groups, block_m)
    wanted = min(8 * target.threads, depth * out.size // MIN_TASK_WORK) * (target.threads > 1)
    pieces = max(min(wanted // blocks, _PIECES_BYTES // (4 * out.size), depth // 256), 1)
    piece_depth = round_up(parts_of(depth, pieces), lanes)
    pieces = parts_of(depth, piece_depth)
    plan = fill(
        "ConvWeights",
        method=method,
        batch=x.shape[0],
        groups=groups,
        in_channels=channels,
        out_channels=rows,
        axis=_axes(window),
        x_dtype=FLOAT_CODES[x.dtype],
        dy_dtype=FLOAT_CODES[dy.dtype],
        operands=FLOAT_CODES[operands],
        stored=FLOAT_CODES[stored],
        block_m=block_m,
        block_channels=block_channels,
        block_k=even_block(piece_depth, most[2], lanes),
        depth=depth,
        pieces=pieces,
        piece_depth=piece_depth,
    )
    return target.kernel(
        "conv_weights", request, plan, scratch=4 * pieces * out.size * (pieces > 1)
    )


@PLANNERS.register("max_pool", "max_pool_of_planes", "max_pool_backward")
def _max_pool(target: Target, request: Request) -> Kernel | None:
    x, (batch, height, width, channels) = request.inputs[0], request.outputs[0].shape
    if x.dtype not in FLOAT_CODES:
        return None
    staged_rows = 0
    if request.op == "max_pool_of_planes":
        window, row = request.attrs, x.shape[2] * channels
        staged_rows = max((window.kernel[0] - 1) * window.dilation[0] + 1, _STAGED_FLOATS // row)
        if x.dtype != dtypes.float32 or 4 * (staged_rows * row + 16) > WORKSPACE_BYTES:
            return None
    plan = fill(
        "MaxPool",
        batch=batch,
        channels=channels,
        dtype=FLOAT_CODES[x.dtype],
        task_rows=target.share(batch * height, 4 * width * channels),
        staged_rows=staged_rows,
        axis=_axes(request.attrs),
    )
    return target.kernel(request.op.removesuffix("_of_planes"), request, plan)


@PLANNERS.register("moments", "centred_sums")
def _channel_sums(target: Target, request: Request) -> Kernel | None:
    if None in request.inputs or not all_floats((*request.inputs, *request.outputs)):
        return None
    first, x = request.inputs[0], request.inputs[request.op != "moments"]
    outer, rows, cols = x.shape
    block_cols = even_block(cols, 1024, target.isa.lanes)
    tasks = target.tasks_for(x.size) // (outer * parts_of(cols, block_cols))
    piece_rows = parts_of(rows, max(min(tasks, rows // 32), 1))
    pieces = parts_of(rows, piece_rows)
    plan = fill(
        "ChannelSums",
        outer=outer,
        rows=rows,
        cols=cols,
        pieces=pieces,
        piece_rows=piece_rows,
        block_cols=block_cols,
        dtype=FLOAT_CODES[first.dtype],
        x_dtype=FLOAT_CODES[x.dtype],
    )
    scratch = 16 * outer * pieces * round_up(cols, target.isa.lanes)
    return target.kernel(request.op, request, plan, scratch=scratch)
