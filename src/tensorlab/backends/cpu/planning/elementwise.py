"""Assembles an expression graph into the program that interpreter.c runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorlab.backends.cpu.native import ALL_CODES, CODES, PLANNERS, Target, parts_of
from tensorlab.backends.cpu.planning.instructions import LEAVES, move, selected
from tensorlab.backends.cpu.structs import Struct, fill, padded
from tensorlab.core import dtypes
from tensorlab.core.composites import EXPANSIONS
from tensorlab.core.dtypes import DType
from tensorlab.core.expr import FLOAT_UNARY
from tensorlab.core.layout import Layout, Shape, collapse
from tensorlab.core.program import Program, Step
from tensorlab.runtime.contract.kernels import Kernel, Launch, Request
from tensorlab.runtime.work import moved

BLOCK = 512
_MAX_AXES = 8
_MAX_ARGS = 6
_MAX_REGISTERS = 128
_CODES = ALL_CODES | CODES  # a register does not tell uint32 from int32
_HELD = {1: CODES[dtypes.uint8], 4: CODES[dtypes.float32], 8: _CODES[dtypes.int64]}  # by width
_LONGEST_BLOCK = 8192
_BLOCK_BYTES = 24 << 10  # of all registers: most of a first-level cache
_STREAMED_BYTES = 32 << 20  # in all operands: a last-level cache would not keep the outputs
_LONG_ROW = 256  # enough to pay for a block of its own
_FUNCTIONS = {*FLOAT_UNARY, *EXPANSIONS, "pow", "atan2", "rem"}  # which take many steps each
_TILE = 32  # the side of a transposing block: whole cache lines in both directions
_TILE_ROWS = 16  # a cache line of the transposed operand; the others are best read in long rows


class Operand(NamedTuple):
    dtype: DType
    position: int  # among the launch's buffers, or -1 if the kernel supplies the data
    strides: Shape


def _constant(
    step: Step, register: int, width: int, long_scalars: Sequence[int], scalars: int
) -> Struct:
    place = functools.partial(fill, "Constant", reg=register, width=width, dtype=_CODES[step.dtype])
    if step.op == "scalar":
        high = scalars + long_scalars.index(step.value) if step.dtype == dtypes.int64 else -1
        return place(scalar=step.value, high=high, value=0)
    with np.errstate(over="ignore"):
        bits = np.array(step.value, step.dtype).view(f"i{step.dtype.itemsize}")
    return place(scalar=-1, high=-1, value=int(bits))


def _scalars(program: Program) -> tuple[list[int], int]:
    """The positions of the int64 launch scalars, and how many scalars of any type are needed."""
    used = [step for step in program.steps if step.op == "scalar"]
    count = 1 + max((step.value for step in used), default=-1)
    return sorted({step.value for step in used if step.dtype == dtypes.int64}), count


def _in_words(run: Callable[[Launch], None], longs: list[int], count: int, launch: Launch) -> None:
    """Scalars reach C as doubles, so an int64 goes as its low word, with its high word last."""
    scalars = list(launch.scalars[:count])
    for position in longs:
        high, scalars[position] = divmod(int(scalars[position]), 1 << 32)
        scalars.append(high)
    run(Launch(launch.kernel, launch.buffers, launch.offsets, scalars))


def _instruction(opcode: int, register: int, args: Sequence[int], output: int) -> Struct:
    return fill("Instruction", op=opcode, reg=register, arg=padded(args, _MAX_ARGS), output=output)


def _operand(operand: Operand, register: int, width: int) -> Struct:
    return fill(
        "Operand",
        dtype=_CODES[operand.dtype],
        reg=register,
        held=_HELD[width],
        position=operand.position,
        stride=padded(operand.strides, _MAX_AXES),
    )


def assemble(
    program: Program, inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> Struct | None:
    """`_assembled` for the epilogue of another kernel, which takes no 64-bit or short integers."""
    wide = any(step.dtype.itemsize == 8 for step in program.steps)
    if wide or any(x.dtype not in CODES for x in (*inputs, *outputs)):
        return None
    assembled = _assembled(program, inputs, outputs, _Pace(room=0))
    return assembled and assembled.struct


class _Pace(NamedTuple):
    """How a program goes through its operands."""

    room: int  # the bytes for all registers, unless blocks of BLOCK need more
    fetched: int = 0  # the longest block if the operands are to be fetched ahead, or else 0
    streams: bool = False


class _Assembled(NamedTuple):
    struct: Struct
    block: int  # the elements that a register holds


def _assembled(
    program: Program, inputs: Sequence[Operand], outputs: Sequence[Operand], pace: _Pace
) -> _Assembled | None:
    """The Program struct for these operands, or None if it needs too many registers.

    Unused inputs are left out, except the first.
    """
    scalars = _scalars(program)
    program, opcodes, widths = selected(program, tuple(x.dtype for x in inputs))
    steps, last_uses = program.steps, program.last_uses()
    count = held = 0  # registers, and the bytes that one element takes in them all

    def new_register(width: int) -> int:
        nonlocal count, held
        first, count, held = count, count + 1 + (width == 8), held + width
        return first

    # Leaves keep their registers; the others are used again once they are dead.
    leaves = [position for position, step in enumerate(steps) if step.op in LEAVES]
    register = {position: new_register(widths[position]) for position in leaves}
    loaded = {steps[p].value: (register[p], widths[p]) for p in leaves if steps[p].op == "input"}
    if inputs and inputs[0].position < 0 and 0 not in loaded:
        loaded[0] = new_register(4), 4
    stored_by = {position: len(loaded) + i for i, position in enumerate(program.outputs)}
    free: dict[int, list[int]] = {width: [] for width in _HELD}
    code: list[Struct] = []
    copies: dict[int, int] = {}
    for p in stored_by if len(outputs) > 1 else ():
        if steps[p].op == "input":  # it must be read before any output is written
            copies[p] = new_register(widths[p])
            code.append(_instruction(move(widths[p]), copies[p], [register[p]], stored_by[p]))
    for p, step in enumerate(steps):
        if step.op in LEAVES:
            continue
        for arg in sorted(set(step.args)):
            if last_uses[arg] == p and steps[arg].op not in LEAVES:
                free[widths[arg]].append(register[arg])
        register[p] = free[widths[p]].pop() if free[widths[p]] else new_register(widths[p])
        args = [register[arg] for arg in step.args]
        code.append(_instruction(opcodes[p], register[p], args, stored_by.get(p, -1)))

    placed = [_operand(inputs[i], *loaded[i]) for i in sorted(loaded)]
    for operand, p in zip(outputs, program.outputs, strict=True):
        placed.append(_operand(operand, copies.get(p, register[p]), widths[p]))
    if max(count, len(placed)) > _MAX_REGISTERS:
        return None
    constants = [
        _constant(steps[p], register[p], widths[p], *scalars)
        for p in leaves
        if steps[p].op in ("const", "scalar")
    ]
    passes = len(code) + sum(inputs[i].dtype.itemsize != size for i, (_, size) in loaded.items())
    # A single pass walks through memory steadily, and the processor fetches ahead by itself.
    fetches = min(passes, 2 * len(placed)) if pace.fetched and passes > 1 else 0
    longest = pace.fetched if fetches else _LONGEST_BLOCK
    block = min(max(pace.room // held // BLOCK, 1) * BLOCK, longest)
    struct = fill(
        "Program",
        registers=count,
        register_bytes=block * (1 if held == count else 4),
        index_reg=next((register[p] for p in leaves if steps[p].op == "index"), -1),
        streams=pace.streams,
        fetches=fetches,
        inputs=len(loaded),
        outputs=len(outputs),
        constants=len(constants),
        instructions=len(code),
        operand=placed,
    )
    return _Assembled(struct.followed_by(constants + code), block)


def _walk(request: Request) -> tuple[Shape, list[Shape], bool]:
    """The axes to walk, each operand's strides on them, and whether one is read across its lines.

    In that case the last two axes are those along which it and the first output are adjacent.
    """
    layouts = (*request.inputs, *request.outputs)
    shape, strides = collapse(request.outputs[0].shape, layouts)
    if len(shape) == 1:
        return (1, *shape), [(0, *steps) for steps in strides], False
    if request.attrs.uses("index"):  # which counts in row-major order
        return shape, strides, False
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[len(request.inputs)][axis]))
    across = [x.index(1) for x in strides if abs(x[order[-1]]) > 1 and 1 in x]
    if across:
        order.remove(across[0])
        order.insert(-1, across[0])
    shape, *strides = (tuple(x[axis] for axis in order) for x in (shape, *strides))
    return shape, strides, bool(across)


def _pace(target: Target, layouts: Sequence[Layout], across: bool) -> _Pace:
    nbytes, widest = moved(layouts).bytes, max(x.dtype.itemsize for x in layouts)
    room = _BLOCK_BYTES * (1 + across)  # a tile needs long rows, and many
    if nbytes <= 2 * target.threads * target.cache_bytes:
        return _Pace(room)
    # Short blocks, so that memory and arithmetic take turns often.
    fetched = _LONGEST_BLOCK if across else 4 * BLOCK // min(widest, 4)
    return _Pace(room, fetched, streams=nbytes > _STREAMED_BYTES)


def _only_copies(request: Request) -> bool:
    steps = request.attrs.steps
    return len(steps) == len(request.inputs) == len(request.outputs) == 1 and steps[0].op == "input"


@PLANNERS.register("elementwise")
def plan(target: Target, request: Request) -> Kernel | None:
    layouts = (*request.inputs, *request.outputs)
    shape, strides, across = _walk(request)
    if len(shape) > _MAX_AXES:
        return None
    operands = [Operand(x.dtype, i, strides[i]) for i, x in enumerate(layouts)]
    count = len(request.inputs)
    pace = _pace(target, layouts, across)
    assembled = _assembled(request.attrs, operands[:count], operands[count:], pace)
    if assembled is None:
        return None
    # `copy_block` converts between a short type and a word, or copies within one type.
    types = {x.dtype for x in layouts}
    copies = _only_copies(request) and (len(types) == 1 or any(x.itemsize >= 4 for x in types))
    rows, cols = shape[-2:]
    if pace.streams and cols == request.outputs[0].size and all(x.itemsize >= 4 for x in types):
        copies = False  # only a program streams, and it leaves the bits of these types alone
    block = _LONGEST_BLOCK if copies else assembled.block
    tile_cols = max(_TILE if copies else block // _TILE_ROWS, block // rows)
    block_cols = min(cols, tile_cols if across else block)
    block_rows = min(rows, block // block_cols)
    # Operands are used where they lie in a block of whole vectors, if they have no gaps in it.
    whole = target.isa.lanes // math.gcd(block_cols, target.isa.lanes)
    if whole == 1 and block_cols >= _LONG_ROW and not (copies or across):
        block_rows = 1
    elif whole < block_rows < rows:
        block_rows -= block_rows % whole
    blocks = math.prod(shape[:-2]) * parts_of(rows, block_rows) * parts_of(cols, block_cols)
    weight = sum(1 + (x.dtype.itemsize == 8) for x in layouts)
    weight += sum(16 if step.op in _FUNCTIONS else 1 for step in request.attrs.steps) // 2
    struct = fill(
        "Elementwise",
        axes=len(shape),
        shape=padded(shape, _MAX_AXES),
        block_rows=block_rows,
        block_cols=block_cols,
        blocks=blocks,
        task_blocks=target.share(blocks, block_rows * block_cols * max(weight, 3) // 4),
        only_copies=copies,
        program=assembled.struct,
    )
    kernel = target.kernel("elementwise", request, struct)
    longs, scalars = _scalars(request.attrs)
    if longs:
        return replace(kernel, run=functools.partial(_in_words, kernel.run, longs, scalars))
    return kernel
