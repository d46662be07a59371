"""Elementwise functions, conversions, and the layouts that the elementwise kernel walks.

A device compiles each distinct program. So each public function runs alone in one dtype, and the
other dtypes run several functions as the outputs of one program.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensorlab as tl
from tensorlab.core import dtypes, expr
from tensorlab.core.dtypes import DType
from tensorlab.engine.formula import Formula
from tensorlab.engine.tensor import empty
from tensorlab.testing import references as ref
from tensorlab.testing.case import Case
from tensorlab.testing.cases import FLOATS, HALVES, INTEGERS, OTHER_FLOATS
from tensorlab.testing.inputs import VIEWS, Input, Values, among, given, integers, normal, uniform

_N = 67
_RELATIVE = 1e-30  # as a floor: small results must have their digits right too
_SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-20, -1e-20, 44, -100, 1e30]
_POSITIVE = uniform(0.2, 4)


class _Function(NamedTuple):
    reference: Callable[..., Any]
    values: Sequence[Values] = (normal(2),)
    floor: float = _RELATIVE
    smooth: bool = True
    run: Callable[..., Any] | None = None  # by default the public function of that name


def _away_from_zero(rng: np.random.Generator, shape: Sequence[int]) -> Any:
    return rng.uniform(0.3, 3, shape) * rng.choice([-1, 1], shape)


_PAIR = (normal(2), _away_from_zero)
_TIES = (among(-1, 0, 0.5, 2),) * 2
_HALFWAY = (lambda rng, shape: rng.integers(-20, 20, shape) / 4,)
_FUNCTIONS = {
    "exp": _Function(np.exp),
    "expm1": _Function(np.expm1),
    "log": _Function(np.log, (_POSITIVE,), 0.1),
    "log1p": _Function(np.log1p, (uniform(-0.8, 4),)),
    "sqrt": _Function(np.sqrt, (_POSITIVE,)),
    "sin": _Function(np.sin, (normal(30),), 0.1),
    "cos": _Function(np.cos, (normal(30),), 0.1),
    "tan": _Function(np.tan, (uniform(-1.4, 1.4),)),
    "tanh": _Function(np.tanh),
    "erf": _Function(ref.erf, floor=0.1),
    "sigmoid": _Function(ref.sigmoid),
    "silu": _Function(ref.silu),
    "gelu": _Function(ref.gelu, floor=0.1),
    "gelu tanh": _Function(ref.gelu_tanh, floor=0.1, run=partial(tl.gelu, approximate="tanh")),
    "relu": _Function(lambda x: np.maximum(x, 0), (_away_from_zero,)),
    "negative": _Function(np.negative),
    "abs": _Function(np.abs, (_away_from_zero,)),
    "square": _Function(np.square),
    "reciprocal": _Function(np.reciprocal, (_away_from_zero,)),
    "rsqrt": _Function(lambda x: 1 / np.sqrt(x), (_POSITIVE,)),
    "exp2": _Function(np.exp2),
    "log2": _Function(np.log2, (_POSITIVE,), 0.1),
    "log10": _Function(np.log10, (_POSITIVE,), 0.1),
    "asin": _Function(np.arcsin, (uniform(-0.9, 0.9),)),
    "acos": _Function(np.arccos, (uniform(-0.9, 0.9),)),
    "atan": _Function(np.arctan),
    "sinh": _Function(np.sinh),
    "cosh": _Function(np.cosh),
    "asinh": _Function(np.arcsinh),
    "acosh": _Function(np.arccosh, (uniform(1.1, 9),)),
    "atanh": _Function(np.arctanh, (uniform(-0.9, 0.9),)),
    **{
        name: _Function(getattr(np, name), _HALFWAY, smooth=False)
        for name in ("floor", "ceil", "round", "trunc", "sign", "isnan", "isinf", "isfinite")
    },
    "logical_not": _Function(np.logical_not, _TIES[:1], smooth=False),
    **{
        name: _Function(getattr(np, name), _PAIR)
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "atan2")
    },
    "logaddexp": _Function(np.logaddexp, _PAIR, 0.1),
    "pow": _Function(np.power, (_POSITIVE, normal())),
    "remainder": _Function(np.remainder, _PAIR, 0.1, smooth=False),
    "floor_divide": _Function(np.floor_divide, _PAIR, smooth=False),
    **{
        name: _Function(getattr(np, name), _TIES, smooth=False)
        for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    },
    **{
        name: _Function(getattr(np, name), _TIES, smooth=False)
        for name in ("logical_and", "logical_or", "logical_xor")
    },
}
# Between them these use every float node of the expression graph.
_FLOAT_GROUPS = (
    ("exp", "expm1", "log", "log1p", "sqrt"),
    ("sin", "cos", "tan", "tanh", "erf"),
    ("exp2", "log2", "log10", "asin", "acos", "atan"),
    ("sinh", "cosh", "asinh", "acosh", "atanh"),
    ("sigmoid", "silu", "gelu", "gelu tanh", "relu"),
    ("floor", "ceil", "round", "trunc", "isfinite"),
    ("divide", "pow", "atan2", "remainder", "floor_divide"),
    ("maximum", "minimum", "less", "less_equal", "subtract"),
)
_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift")
_INTEGER_GROUPS = (
    ("add", "subtract", "multiply", "floor_divide", "remainder"),
    ("maximum", "minimum", "less", "greater_equal", "equal"),
    _BITS,
    ("negative", "abs", "sign", "bitwise_invert", "square"),
)


def _ours(name: str) -> Callable[..., Any]:
    return (name in _FUNCTIONS and _FUNCTIONS[name].run) or getattr(tl, name)


def _special(count: int, dtype: DType) -> list[Input]:
    return [given(x, dtype) for x in zip(*itertools.product(_SPECIAL, repeat=count), strict=True)]


def _alone() -> Iterator[Case]:
    for name, f in _FUNCTIONS.items():
        op, _, label = name.partition(" ")
        case = partial(Case, op, run=_ours(name), reference=f.reference, floor=f.floor, heavy=True)
        inputs = [Input((_N,), values=values) for values in f.values]
        yield case(inputs, gradient=f.smooth and ref.pointwise_gradient(f.reference), label=label)
        yield case(_special(len(inputs), tl.float32), label=f"{label} special".strip())
    for name in ("exp", "sigmoid", "silu", "tanh", "expm1", "sinh", "cosh"):
        inputs = [given(np.linspace(-89.2, 89.2, 523))]
        yield Case(name, inputs, _ours(name), _FUNCTIONS[name].reference, floor=1e-28, heavy=True)
    for name in ("log", "log1p", "sqrt", "expm1", "tanh", "sin", "cos", "atan"):
        f, inputs = _FUNCTIONS[name], [given(np.geomspace(1e-30, 1e30, 521))]
        yield Case(name, inputs, _ours(name), f.reference, floor=f.floor, heavy=True)
    for name in ("sigmoid", "silu", "gelu", "gelu tanh", "tanh"):
        function, op = _FUNCTIONS[name].reference, name.split()[0]
        case = partial(Case, op, run=_ours(name), reference=function, floor=0.1)
        gradient = ref.pointwise_gradient(function)
        far = [given([-1e4, -100, -14, 0, 21, 44, 100, 1e4])]
        yield case(far, gradient=gradient, label=f"{name} saturated")
        for dtype in HALVES if op in ("gelu", "silu") else ():
            yield case([Input((_N,), dtype)], gradient=gradient, label=name, heavy=True)
        yield case([Input((257, 131))], gradient=name != "gelu" and gradient, label=name)


def _outputs(formula: Formula, stored: Sequence[DType], *args: tl.Tensor) -> list[tl.Tensor]:
    outputs = [empty(args[0].device, dtype, args[0].shape) for dtype in stored]
    formula.into(outputs, *args)
    return outputs


def _together(names: Sequence[str], inputs: list[Input], label: str = "", **options: Any) -> Case:
    """The functions `names` as the outputs of one program."""
    dtype = inputs[0].dtype
    stored = [
        tl.bool if name.startswith(("is", "less", "great", "eq")) else dtype for name in names
    ]
    formula = Formula(lambda *args: tuple(_ours(name)(*args) for name in names), "several")
    floats = dtype in dtypes.FLOATS

    run = partial(_outputs, formula, stored)

    def reference(*args: Any) -> list[Any]:
        return [(_FUNCTIONS[n].reference if floats else getattr(np, n))(*args) for n in names]

    label = f"{','.join(names)} {label}".strip()
    return Case("elementwise", inputs, run, reference, label=label, returns=stored, **options)


def _edges(dtype: DType) -> list[int]:
    low, high = dtypes.integer_range(dtype)
    near = [low, low + 1, -7, -1, 0, 1, 2, 7, 8, 31, 32, 33, 63, 64, high // 2 + 1, high - 1, high]
    return sorted({n for n in near if low <= n <= high})


def _every_dtype() -> Iterator[Case]:
    for dtype, names in itertools.product((tl.float32, tl.float64), _FLOAT_GROUPS):
        count, heavy = len(_FUNCTIONS[names[0]].values), dtype != tl.float32
        positive = Input((_N,), dtype, values=uniform(0.05, 1.4))
        inputs = [positive, Input((_N,), dtype)][:count]
        yield _together(names, inputs, floor=0.1, heavy=heavy)
    for dtype in HALVES:
        yield _together(_FLOAT_GROUPS[-1], _special(2, dtype), "special", slack=0)
    for dtype, names in itertools.product(INTEGERS, _INTEGER_GROUPS):
        count, heavy = 1 + (names[0] != "negative"), dtype.itemsize != 4
        grid = zip(*itertools.product(_edges(dtype), repeat=count), strict=True)
        yield _together(names, [given(x, dtype) for x in grid], "edges", heavy=heavy)
        yield _together(names, [Input((531,), dtype)] * count, heavy=heavy)
    yield _together(("add", "multiply", *_BITS[:3]), [Input((_N,), tl.bool)] * 2)
    pair = [Input((_N,), tl.int32), Input((_N,), tl.int32, values=integers(0, 32))]
    for name in (*_BITS, "pow"):
        yield Case(name, pair, _ours(name), getattr(np, name), heavy=name != "pow")
    wide = [Input((_N,), tl.int64), Input((_N,), tl.int64, values=integers(0, 2**40))]
    yield Case("pow", wide, tl.pow, np.power, heavy=True)
    mixed = [Input((_N,), tl.uint32), Input((_N,), tl.int32, values=integers(-9, 9))]
    for name in ("remainder", "maximum"):  # in int64, from operands of either sign
        yield Case(name, mixed, _ours(name), getattr(np, name), returns=tl.int64, heavy=True)
    big = 2**40 + 3  # as a launch scalar
    yield Case("multiply", wide[:1], lambda x: x * big, lambda x: x * big, heavy=True)
    for dtype in (tl.int32, tl.bool):
        yield Case("bitwise_invert", [Input((_N,), dtype)], tl.bitwise_invert, np.invert)
    yield Case("divide", pair, tl.divide, np.divide, floor=_RELATIVE, heavy=True)


def _converted(x: Any, dtype: DType) -> Any:
    if x.dtype.kind != "f" or dtype not in dtypes.INTEGERS:
        return x.astype(np.float64 if dtype in dtypes.FLOATS else dtype)
    low, high = dtypes.integer_range(dtypes.compute_type(dtype))
    whole = [0 if math.isnan(v) else int(min(max(v, low), high)) for v in x.tolist()]
    return np.array(whole).astype(dtype)


def _conversions() -> Iterator[Case]:
    # Halfway points of both halves, the smallest float16 values, and the ends of each range.
    close = [1 + k * 2.0**-n for n in (8, 11) for k in (1, 3, 1.001, 0.999)]
    small = [2.0**-24, 2.0**-25, 3 * 2.0**-25, 6e-5]
    floats = [*_SPECIAL, *close, *small, 65519, 65520, 3.4e38, 255.9, 2.0**31, -(2.0**31), 2.0**32]
    pairs = [(tl.float32, other) for other in dtypes.ALL if other != tl.float32]
    pairs += [pair[::-1] for pair in pairs] + [HALVES, (tl.float64, tl.int64)]
    pairs += [(tl.uint32, tl.int64), (tl.int64, tl.uint32)]
    pairs += [(tl.int32, other) for other in (*INTEGERS[1:], tl.bool)]
    pairs += [(other, tl.int32) for other in (*INTEGERS[1:], tl.bool)]
    for source, target in pairs:
        values: Any = _edges(source) if source in dtypes.INTEGERS else floats
        yield Case(
            "astype",
            [given(values, source)],
            partial(tl.astype, dtype=target),
            partial(_converted, dtype=target),
            label=f"to {target.name}",
            returns=target,
            slack=0,
            heavy=tl.float32 not in (source, target),
        )
    # Compiled steps fuse a store and a load away, but must still round as those would.
    narrow = (tl.float16, tl.bfloat16, tl.uint8, tl.int8, tl.int16)
    rounded = Formula(lambda x: tuple(expr.stored_as(x, dtype) for dtype in narrow), "narrow")
    yield Case(
        "elementwise",
        [given(floats)],
        partial(_outputs, rounded, [tl.float32] * len(narrow)),
        lambda x: [_converted(x, dtype).astype(dtype).astype(np.float64) for dtype in narrow],
        label="narrow",
        slack=0,
    )
    for dtype in OTHER_FLOATS:
        convert = partial(tl.astype, dtype=dtype)
        label = f"through {dtype.name}"
        yield Case(
            "astype", [Input((5,))], convert, np.copy, gradient=True, label=label, returns=dtype
        )


def _layouts() -> Iterator[Case]:
    def multiply(*inputs: Input, **options: Any) -> Case:
        def gradient(dy: Any, a: Any, b: Any) -> tuple[Any, Any]:
            return ref.unbroadcast(dy * b, a.shape), ref.unbroadcast(dy * a, b.shape)

        return Case("multiply", inputs, tl.multiply, np.multiply, gradient=gradient, **options)

    for size in (0, 1, 3, 5, 9, 17, 257, 513, 1031, 70001):
        yield multiply(Input((size,)), Input((size,)))
    for view, shape in itertools.product(VIEWS, [(5, 19), (67, 521)]):
        yield multiply(Input(shape, view=view), Input(shape), dy_view=view)
    for a, b in [
        ((), ()),
        ((7, 1), (1, 17)),
        ((3, 5, 17), (17,)),
        ((3, 5, 17), (5, 1)),
        ((2, 1, 3, 1, 2, 1, 3), (2, 1, 2, 1, 3, 1)),
        ((0, 3), (1, 3)),
        ((), (33, 1031)),
        ((20011, 2), (2,)),
    ]:
        yield multiply(Input(a), Input(b))
    for dtype in OTHER_FLOATS:
        yield multiply(Input((5, 131), dtype, "offset"), Input((131,), dtype))
        yield multiply(Input((9, 5), dtype, "transposed"), Input((9, 5), dtype), heavy=True)
    for first, second in [HALVES, (tl.bfloat16, tl.float32)]:
        yield multiply(Input((_N,), first), Input((_N,), second), returns=tl.float32, heavy=True)
    for dtype, view in itertools.product(dtypes.ALL, ("transposed", "offset")):
        yield Case("copy", [Input((19, 37), dtype, view)], tl.copy, np.copy, slack=0)
    for view in VIEWS:
        yield Case("copy", [Input((3, 131, 67), view=view)], tl.copy, np.copy, slack=0)


def _choices() -> Iterator[Case]:
    mask, x = Input((5, 1), tl.bool), Input((5, 19))
    yield Case(
        "where", [mask, x, Input((19,))], tl.where, np.where, gradient=True, returns=tl.float32
    )
    yield Case(
        "where",
        [given([True, False], tl.bool), given([1, np.nan])],
        lambda keep, x: tl.where(keep, x, -math.inf),
        lambda keep, x: np.where(keep, x, -math.inf),
        returns=tl.float32,
    )
    for label, f in {
        "clip": lambda xp, x: xp.clip(x, -0.5, 0.75),
        "pow": lambda xp, x: x**2 + x**3,
        "subtract": lambda xp, x: 2.5 - x,
    }.items():
        yield Case(label, [x], partial(f, tl), partial(f, np), gradient=True, heavy=True)

    def formula(xp: Any, a: Any, b: Any) -> Any:
        return xp.where(a > b, xp.maximum(a, 0) ** 2, xp.exp(-b * b)) + 0.5 * a * b

    traced = tl.elementwise(partial(formula, tl))
    for dtype in FLOATS:
        inputs = [Input((5, 7), dtype, values=_away_from_zero), Input((7,), dtype)]
        heavy = dtype != tl.float32
        yield Case("elementwise", inputs, traced, partial(formula, np), gradient=True, heavy=heavy)


def cases() -> Iterator[Case]:
    for family in (_alone, _every_dtype, _conversions, _layouts, _choices):
        yield from family()
