"""Chooses the instructions of instructions.h that compute an expression graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorlab.backends.cpu import _kernels
from tensorlab.core import dtypes, expr
from tensorlab.core.composites import EXPANSIONS
from tensorlab.core.dtypes import DType, bool_, float32, float64, int32, int64, uint32
from tensorlab.core.expr import Expr
from tensorlab.core.program import Program, Step, ordered, rewrite

LEAVES = ("input", "const", "scalar", "index")
OPCODES = {name: code for code, name in enumerate(_kernels.instructions.split())}
_SUFFIXES = {float32: "f", int32: "i", uint32: "u", bool_: "b", float64: "d", int64: "l"}
_ANY_OF_WIDTH = {1: "b", 4: "w", 8: "q"}

# Functions of several nodes that are one instruction, and the types for which they are.
_IDIOMS: Sequence[tuple[str, Callable[..., Expr], int, Sequence[DType]]] = [
    ("clip", Expr.clip, 3, [float32]),
    ("at_least", Expr.clip, 2, [float32]),
    ("at_most", lambda x, high: x.clip(None, high), 2, [float32]),
    ("sign", expr.sign, 1, [float32]),
    ("log1p", expr.log1p, 1, [float32, float64]),
    ("isfinite", expr.isfinite, 1, [float32]),
    ("cast", lambda x: expr.cast(x, int32), 1, [float32]),
    ("cast", lambda x: expr.cast(x, int64), 1, [float32, float64]),
    ("shl", operator.lshift, 2, [int32, uint32]),
    ("shr", operator.rshift, 2, [int32, uint32]),
    ("floor_divide", operator.floordiv, 2, [float32, int32, int64]),
    ("remainder", operator.mod, 2, [float32, int32, int64]),
]


class Selection(NamedTuple):
    """A program whose steps are instructions. Each has an opcode, unless it is a leaf."""

    program: Program
    opcodes: list[int]
    widths: list[int]  # the bytes that an element of each step takes in a register


@functools.lru_cache(1024)
def selected(program: Program, inputs: tuple[DType, ...]) -> Selection:
    """The instructions for `program`, whose inputs are stored as `inputs`."""
    in_bytes = _fits_bytes(program, inputs)
    if not in_bytes:
        for change in _expanded, _combined:  # a Program finds the nodes that are the same
            program = Program(program.name, change(program.graph()), program.stored)
    steps = program.steps
    opcodes = [
        -1 if s.op in LEAVES else _opcode(s, steps[s.args[-1]].dtype, in_bytes) for s in steps
    ]
    return Selection(program, opcodes, [1 if in_bytes else s.dtype.itemsize for s in steps])


def move(width: int) -> int:
    """The opcode that copies a register."""
    return OPCODES[f"move_{_ANY_OF_WIDTH[width]}"]


def _opcode(step: Step, source: DType, in_bytes: bool) -> int:
    name = step.op
    if name == "narrow":
        name = "move" if in_bytes else f"to_{step.value.name}"
    elif name == "cast":
        name = "to_float" if step.dtype == float32 else f"to_{step.dtype.name}"
        if step.dtype in (int32, uint32) and source not in dtypes.FLOATS:
            name = "move" if in_bytes or source.itemsize == 4 else "to_word"
    elif name == "not" and source == bool_:
        name = "invert_bool"
    source = bool_ if in_bytes else source
    names = (name, f"{name}_{_SUFFIXES[source]}", f"{name}_{_ANY_OF_WIDTH[source.itemsize]}")
    return OPCODES[next(filter(OPCODES.__contains__, names))]


def _fits_bytes(program: Program, inputs: Sequence[DType]) -> bool:
    """Whether all operands are bytes, and the results need only the low byte of each value."""
    if any(dtype.itemsize > 1 for dtype in (*inputs, *program.stored)):
        return False
    whole: list[bool] = []  # whether a step's value is all in that byte
    for op, dtype, args, value in program.steps:
        given = all(whole[arg] for arg in args)
        if dtype not in (bool_, int32):
            return False
        if op == "input":
            whole.append(inputs[value] != dtypes.int8)
        elif op == "const":
            whole.append(0 <= value < 256)
        elif op in ("scalar", "neg", "add", "sub", "mul", "not"):
            whole.append(dtype == bool_)
        elif op in ("and", "or", "xor", "where", "narrow"):
            whole.append(given or op == "narrow")
        elif op in ("max", "min", "lt", "le", "eq", "ne", "cast") and given:
            whole.append(True)
        else:
            return False
    return True


def _is_missing(node: Expr) -> bool:
    """Whether `node` is a composite for which there is no instruction."""
    if node.op == "philox":  # which takes one key for all elements
        return any(arg.op not in ("const", "scalar") for arg in node.args[2:])
    return node.op in EXPANSIONS and f"{node.op}_{_SUFFIXES[node.dtype]}" not in OPCODES


def _expanded(roots: list[Expr]) -> list[Expr]:
    while any(map(_is_missing, ordered(roots))):
        roots = rewrite(roots, lambda n: EXPANSIONS[n.op](*n.args) if _is_missing(n) else n)
    return roots


@functools.cache
def _patterns(op: str, dtype: DType) -> list[tuple[str, Expr]]:
    """The idioms whose last node is this one, each as its function of inputs."""
    found = [
        (name, function(*[expr.load(position, given) for position in range(count)]))
        for name, function, count, types in _IDIOMS
        for given in types
    ]
    return [(name, last) for name, last in found if (last.op, last.dtype) == (op, dtype)]


def _matches(pattern: Expr, node: Expr, inputs: dict[int, Expr]) -> bool:
    """Whether `node` is `pattern` of some nodes, which are put in `inputs`."""
    if pattern.dtype != node.dtype:
        return False
    if pattern.op == "input":
        return inputs.setdefault(pattern.value, node) is node
    if (pattern.op, repr(pattern.value)) != (node.op, repr(node.value)):
        return False
    return all(_matches(*pair, inputs) for pair in zip(pattern.args, node.args, strict=True))


def _combined(roots: list[Expr]) -> list[Expr]:
    """`roots` with one node for each group that one instruction computes."""
    new: dict[int, Expr] = {}
    for node in ordered(roots):
        op, args, value = node.op, node.args, node.value
        for name, pattern in _patterns(op, node.dtype) if op in ("where", "and") else ():
            inputs: dict[int, Expr] = {}
            if _matches(pattern, node, inputs):
                op, args = name, tuple(inputs[i] for i in sorted(inputs))
                break
        result = Expr(op, node.dtype, tuple(new[id(arg)] for arg in args), value)
        if op == "where" and node.dtype.itemsize == 4:
            result = _with_its_test(result)
        new[id(node)] = result
    return [new[id(root)] for root in roots]


def _with_its_test(node: Expr) -> Expr:
    """A `where` of words that makes its comparison itself, if there is an instruction for that."""
    test, yes, no = node.args
    if test.op not in ("lt", "le", "eq", "ne", "isnan"):
        return node
    op, a, b = test.op, test.args[0], test.args[-1]
    if op in ("ne", "isnan"):
        op, yes, no = "eq", no, yes
    elif op == "le" and a.dtype == int32:
        op, a, b, yes, no = "lt", b, a, no, yes
    kind = "w" if op == "eq" and a.dtype in (int32, uint32) else _SUFFIXES[a.dtype]
    name = f"where_{op}_{kind}"
    return Expr(name, node.dtype, (a, b, yes, no)) if name in OPCODES else node
