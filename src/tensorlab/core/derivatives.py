"""Reverse-mode differentiation of an expression graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorlab.core import dtypes, expr
from tensorlab.core.composites import other_leg
from tensorlab.core.expr import Expr, floating, where
from tensorlab.core.program import lower, ordered

# (gradient of the node, the node, *its arguments) -> a gradient for each argument
_Rule: TypeAlias = Callable[..., Sequence[Expr | None]]


def _extreme(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    # Equal operands share the gradient, as in PyTorch.
    share = where(a == b, g * 0.5, g)
    a_loses, b_loses = (a < b, b < a) if y.op == "max" else (b < a, a < b)
    return where(a_loses, 0, share), where(b_loses, 0, share)


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return (
        where(b == 0, 0, g * b * a ** (b - 1)),
        where((a == 0) & (b >= 0), 0, g * y * expr.log(a)),
    )


def _angle(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    # Scaled, as a * a + b * b would underflow or overflow long before the gradient does.
    size = expr.maximum(abs(a), abs(b))
    a, b = a / size, b / size
    flat, squares = (size == 0) | (size == math.inf), a * a + b * b
    return where(flat, 0, g * b / squares / size), where(flat, 0, -g * a / squares / size)


def _length(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    # Scaled, as y may have overflowed, or have lost digits as a subnormal.
    scale = where(abs(a) + abs(b) < 1, 2.0**60, expr.const(0.5, y.dtype))
    a, b = a * scale, b * scale
    y = floating("hypot", a, b)
    flat = (y == 0) | (y == math.inf)
    y = where(flat, 1, y)
    return where(flat, 0, g * (a / y)), where(flat, 0, g * (b / y))


def _flat(g: Expr, y: Expr, x: Expr) -> tuple[None]:
    return (None,)


def _by_slope(g: Expr, y: Expr, x: Expr) -> tuple[Expr]:
    return (g * floating(f"{y.op}_slope", x),)


_RULES: dict[str, _Rule] = {
    "cast": lambda g, y, x: (expr.cast(g, x.dtype),),
    "narrow": lambda g, y, x: (g,),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (where(x == 0, 0, where(x < 0, -g, g)),),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "rem": lambda g, y, a, b: (g, -g * floating("round", (a - y) / b)),
    "pow": _power,
    "max": _extreme,
    "min": _extreme,
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "atan2": _angle,
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * expr.exp(x),),
    "log": lambda g, y, x: (g / x,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "log2": lambda g, y, x: (g / x / math.log(2),),
    "log10": lambda g, y, x: (g / x / math.log(10),),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
    "sin": lambda g, y, x: (g * floating("cos", x),),
    "cos": lambda g, y, x: (-g * floating("sin", x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g / other_leg(x),),
    "acos": lambda g, y, x: (-g / other_leg(x),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "sinh": lambda g, y, x: (g * floating("cosh", x),),
    "cosh": lambda g, y, x: (g * floating("sinh", x),),
    "asinh": lambda g, y, x: (g / floating("hypot", x, 1),),
    "acosh": lambda g, y, x: (g / (expr.sqrt(x - 1) * expr.sqrt(x + 1)),),
    "atanh": lambda g, y, x: (g / ((1 - x) * (1 + x)),),
    "hypot": _length,
    "softplus": lambda g, y, x: (g * floating("sigmoid", x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "erf": lambda g, y, x: (g * expr.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda g, y, x: (g * y * (1 - y),),
    **dict.fromkeys(("silu", "gelu", "gelu_tanh"), _by_slope),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), _flat),
}


def gradients(output: Expr, seed: Expr) -> dict[int, Expr]:
    """The gradient of each input that `output` depends on, by position, given its own `seed`."""
    (output,) = lower([output], keep={*_RULES, "philox"})
    flowing = {id(output): seed}
    result: dict[int, Expr] = {}
    for node in reversed(ordered([output])):
        g = flowing.pop(id(node), None)
        if g is None:
            continue
        if node.op == "input":
            _add(result, node.value, g)
        elif any(arg.dtype in dtypes.FLOATS for arg in node.args):
            for arg, part in zip(node.args, _RULES[node.op](g, node, *node.args), strict=True):
                if part is not None:
                    _add(flowing, id(arg), part)
    return result


def _add(sums: dict[int, Expr], key: int, term: Expr) -> None:
    sums[key] = sums[key] + term if key in sums else term
