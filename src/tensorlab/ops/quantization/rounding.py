"""Chooses the codes and factors that stand for blocks of floats."""

from __future__ import annotations

import functools
import itertools

from tensorlab.core import expr
from tensorlab.core.dtypes import float32, int32
from tensorlab.core.expr import Expr
from tensorlab.engine.formula import Formula, converted
from tensorlab.engine.tensor import Tensor, empty
from tensorlab.ops.arrays.views import permuted
from tensorlab.runtime.contract.quantized import Scheme

_REFITS = 6
# A weight's error counts this much plus its share of the block's largest magnitude: large weights
# matter more to a model than their squared error says.
_LEAST_IMPORTANCE = 0.15
_FINER = 16  # than the importance, is its product with a place
_TERM_BITS = 9  # no term of a fit is above 1.15 * 15 * 16 units of importance


def rounded(blocks: Tensor, coding: Scheme) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The int32 codes of `blocks` [N, B, block], and each kind of factor [N, B, 1]."""
    if coding.offsets:
        return _fitted(blocks, coding)
    scales = abs(blocks).max(-1, keepdims=True).astype(float32)
    if coding.table is not None:
        return _nearest_entry(coding.table).typed(int32, blocks, scales), (scales,)
    largest = 2 ** (coding.bits - 1) - 1
    scales = scales / largest
    return _nearest_integer(largest).typed(int32, blocks, scales), (scales,)


def _ratio(x: Expr, scale: Expr) -> Expr:
    return x / expr.where(scale == 0, 1, scale)


def _nearest(x: Expr, least: Expr | int, most: Expr | int) -> Expr:
    return expr.minimum(expr.maximum(expr.floating("round", x), least), most)


@functools.cache
def _nearest_entry(table: tuple[float, ...]) -> Formula:
    def nearest(x: Expr, scale: Expr) -> Expr:
        share, code = _ratio(x, scale), expr.const(0, int32)
        for below, above in itertools.pairwise(table):
            code = code + (share > (below + above) / 2)
        return code

    return Formula(nearest, "quantize")


@functools.cache
def _nearest_integer(largest: int) -> Formula:
    def nearest(x: Expr, scale: Expr) -> Expr:
        return expr.cast(_nearest(_ratio(x, scale), -largest, largest), int32) & (2 * largest + 1)

    return Formula(nearest, "quantize")


def _start(x: Expr, low: Expr, high: Expr, unit: Expr) -> tuple[Expr, ...]:
    """Where x lies in its block's range, from 0 to 1; its importance; and their product.

    The last two are integers, whose sums do not depend on the order in which a device adds.
    """
    place = _ratio(x / 2 - low / 2, high / 2 - low / 2)  # halved, so that it cannot overflow
    importance = _LEAST_IMPORTANCE + _ratio(abs(x), expr.maximum(high, -low))
    w = expr.floating("round", importance * unit)
    return place, expr.cast(w, int32), expr.cast(expr.floating("round", w * place * _FINER), int32)


def _terms(place: Expr, w: Expr, wx: Expr, steps: Expr, first: Expr, top: Expr) -> tuple[Expr, ...]:
    code = expr.cast(_nearest((place - first) * steps, 0, top), int32)
    return w * code, w * code * code, wx * code


def _line(top: Expr, *sums: Expr) -> tuple[Expr, ...]:
    """From a block's sums, the weighted least-squares line: codes per unit, and code 0's place."""
    w, wx, wq, wqq, wqx = (expr.cast(x, float32) for x in sums)
    wx, wqx = wx / _FINER, wqx / _FINER
    spread, rise = w * wqq - wq * wq, w * wqx - wq * wx
    steps = expr.where(rise > 0, spread / rise, top)  # a block of equal values has no slope
    return steps, (wx - wq / steps) / w


def _factors(low: Expr, high: Expr, steps: Expr, first: Expr) -> tuple[Expr, ...]:
    half = high / 2 - low / 2
    return half / steps * 2, low + half * first * 2


def _code(x: Expr, scale: Expr, offset: Expr, top: Expr) -> Expr:
    steps = _ratio(x - offset, scale)
    return expr.cast(_nearest(expr.where(expr.isnan(steps), 0, steps), 0, top), int32)


_START, _TERMS, _LINE, _FACTORS, _CODE = (
    Formula(function, "quantize") for function in (_start, _terms, _line, _factors, _code)
)


def _fitted(blocks: Tensor, coding: Scheme) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Starts from each block's range, then takes turns to round and to refit scale and offset."""
    backend, top = blocks.device, float(2**coding.bits - 1)
    x = converted(permuted(blocks, (2, 0, 1)), float32)  # a sum over a block then adds vectors
    low, high = x.min(0), x.max(0)
    place = empty(backend, float32, x.shape)
    w, wx, *terms = (empty(backend, int32, x.shape) for _ in range(5))
    unit = 2.0 ** (31 - _TERM_BITS - (len(x) - 1).bit_length())  # so that a block's sums fit
    _START.into((place, w, wx), x, low, high, unit)
    fixed = [term.sum(0, dtype=int32) for term in (w, wx)]
    line: tuple[Tensor, ...] | tuple[float, float] = (top, 0.0)
    for _ in range(_REFITS if unit * _LEAST_IMPORTANCE >= 1 else 0):
        _TERMS.into(terms, place, w, wx, *line, top)
        line = tuple(empty(backend, float32, low.shape) for _ in range(2))
        _LINE.into(line, top, *fixed, *(term.sum(0, dtype=int32) for term in terms))
    stored = [empty(backend, coding.dtype, low.shape) for _ in range(2)]
    _FACTORS.into(stored, low, high, *line)
    factors = tuple(factor[:, :, None] for factor in stored)
    return _CODE.typed(int32, blocks, *factors, top), factors
