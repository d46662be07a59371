"""Random tensors from a counter-based generator, so that every backend draws the same bits."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

from tensorlab.backends.registry import Device
from tensorlab.core import checks, dtypes, expr
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import DTypeError, InvalidValueError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import ShapeLike, as_shape
from tensorlab.core.locks import new_lock
from tensorlab.engine.capturing import each_step
from tensorlab.engine.formula import Formula, UInt32
from tensorlab.engine.state import state
from tensorlab.engine.tensor import Tensor, check_float
from tensorlab.ops.arrays.creation import blank, check_countable, like


class Generator:
    """A seed and the number of draws made. Each random op is one draw, whatever its size."""

    def __init__(self, seed: int) -> None:
        self._lock = new_lock()
        self.state = (seed, 0)
        self.rank = 0  # in a job of several processes

    def draw(self, *, is_mask: bool = False) -> Sequence[UInt32]:
        """The two words of the next draw's number, then the two of the seed.

        Ranks with one seed draw the same numbers, but each has dropout masks of its own.
        """
        state.host_reads += 1
        return (state.draw or self.fresh_draw)(is_mask)

    def fresh_draw(self, is_mask: bool) -> Sequence[UInt32]:
        return each_step(lambda: self._advance(is_mask))

    def _advance(self, is_mask: bool) -> Sequence[UInt32]:
        with self._lock:
            seed, count = self.state
            self.state = (seed, count + 1)
        seed += is_mask * self.rank * 0x9E3779B97F4A7C15
        return [UInt32(n >> shift & 0xFFFFFFFF) for n in (count, seed) for shift in (0, 32)]

    def _restart(self, seed: int, draws: int = 0) -> None:
        with self._lock:
            self.state = (seed, draws)


generator = Generator(int.from_bytes(os.urandom(8)))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(generator, "_lock", new_lock()))


def manual_seed(seed: int) -> None:
    """Restart the random generator, which all threads and backends share, from `seed`.

    One seed gives the same uniform random bits on every backend.

    >>> tl.manual_seed(7)
    >>> first = tl.rand(3).tolist()
    >>> tl.manual_seed(7)
    >>> tl.rand(3, device="numpy").tolist() == first
    True
    """
    seed = checks.whole("manual_seed", "seed", seed) % 2**64
    each_step(lambda: generator._restart(seed))


def get_rng_state() -> tuple[int, int]:
    """The state of the random generator: its seed, and how many random ops have run since.

    `set_rng_state` goes back to it, on any backend and in any process. A compiled function that
    reads the state runs eagerly, so read it outside.

    >>> state = tl.get_rng_state()
    >>> first = tl.rand(3).tolist()
    >>> tl.set_rng_state(state)
    >>> tl.rand(3).tolist() == first
    True
    """
    if state.capture is not None:
        state.capture.give_up("it reads the state of the random generator")
    return generator.state


def set_rng_state(state: Sequence[int]) -> None:
    """Put the random generator in a `state` from `get_rng_state`, so that its draws repeat."""
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        raise DTypeError("set_rng_state: state must be the two integers from tl.get_rng_state")
    seed, draws = (checks.whole("set_rng_state", "each part of state", n) for n in state)
    if not (0 <= seed < 2**64 and 0 <= draws < 2**64):
        raise InvalidValueError("set_rng_state: each part of state must be from 0 to 2**64 - 1")
    each_step(lambda: generator._restart(seed, draws))


def random_bits(draw: tuple[Expr, ...], stream: Expr | int = 0) -> Expr:
    """32 bits an element: Philox of the counter (element, stream, draw), keyed by the seed."""
    word = stream if isinstance(stream, Expr) else expr.const(stream, dtypes.uint32)
    return Expr("philox", dtypes.uint32, (expr.index(), word, *draw))


def _uniform(bits: Expr, dtype: DType, digits: int = 24) -> Expr:
    return expr.cast(bits >> (32 - digits), dtype) * 2.0**-digits


def _uniform_formula(dtype: DType) -> Formula:
    # A half gets only the digits that it can hold, so that no value rounds up to 1.
    digits = {dtypes.float16: 11, dtypes.bfloat16: 8}.get(dtype, 24)

    def rand(low: Expr, high: Expr, *draw: Expr) -> Expr:
        share = _uniform(random_bits(draw), low.dtype, digits)
        value = low * (1 - share) + high * share
        return expr.where((value >= low) & (value < high), value, low)

    return Formula(rand)


_UNIFORM = {dtype: _uniform_formula(dtype) for dtype in dtypes.FLOATS}


@Formula
def _randn(std: Expr, *draw: Expr) -> Expr:
    radius = expr.sqrt(-2 * expr.log(1 - _uniform(random_bits(draw), std.dtype)))  # Box-Muller
    angle = (_uniform(random_bits(draw, 1), std.dtype) - 0.5) * (2 * math.pi)
    return std * radius * expr.floating("cos", angle)


@Formula
def _randint(low: Expr, count: Expr, *draw: Expr) -> Expr:
    # The top word of a 64-bit fraction times the count, which is too fine to show a bias.
    upper, lower = random_bits(draw), random_bits(draw, 1)
    middle = upper * count
    carry = middle + Expr("mulhi", dtypes.uint32, (lower, count)) < middle
    offset = Expr("mulhi", dtypes.uint32, (upper, count)) + carry
    return low + expr.cast(offset, low.dtype)


_ANY_WORD = Formula(lambda low, *draw: low + expr.cast(random_bits(draw), low.dtype), "randint")


@Formula
def _dropout(x: Expr, scale: Expr, threshold: Expr, *draw: Expr) -> Expr:
    return expr.where(random_bits(draw) >> 8 >= threshold, x * scale, 0)


def fill_uniform(x: Tensor, low: float, high: float) -> Tensor:
    """Overwrite the float tensor `x` with values from [low, high)."""
    check_countable("rand", x.shape)
    _UNIFORM[x.dtype].into((x,), float(low), float(high), *generator.draw())
    return x


def fill_normal(x: Tensor, std: float) -> Tensor:
    """Overwrite the float tensor `x` with normal values of mean 0."""
    check_countable("randn", x.shape)
    _randn.into((x,), float(std), *generator.draw())
    return x


def _blank_floats(op: str, shape: ShapeLike, dtype: Any, device: Device | None) -> Tensor:
    result = blank(op, shape, dtype, device, dtypes.float32)
    if result.dtype not in dtypes.FLOATS:
        raise DTypeError(
            f"{op}: dtype must be a float type, not {result.dtype.name}; pass dtype=tl.float32, "
            "or draw integers with tl.randint"
        )
    return result


@labelled
def rand(
    shape: ShapeLike,
    *,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform random floats from 0 up to but not including 1, float32 by default."""
    result = fill_uniform(_blank_floats("rand", shape, dtype, device), 0, 1)
    return result.requires_grad_(requires_grad)


@labelled
def randn(
    shape: ShapeLike,
    *,
    dtype: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Random floats from the normal distribution of mean 0 and variance 1, float32 by default.

    >>> weight = tl.randn((4, 2), requires_grad=True)
    >>> weight.shape, weight.dtype.name
    ((4, 2), 'float32')
    """
    return fill_normal(_blank_floats("randn", shape, dtype, device), 1).requires_grad_(
        requires_grad
    )


@labelled
def rand_like(
    x: Tensor, *, dtype: Any = None, device: Device | None = None, requires_grad: bool = False
) -> Tensor:
    """`rand` with the shape, dtype and device of `x`."""
    return rand(requires_grad=requires_grad, **like("rand_like", x, dtype, device))


@labelled
def randn_like(
    x: Tensor, *, dtype: Any = None, device: Device | None = None, requires_grad: bool = False
) -> Tensor:
    """`randn` with the shape, dtype and device of `x`."""
    return randn(requires_grad=requires_grad, **like("randn_like", x, dtype, device))


@labelled
def randint(
    low: int, high: int, shape: ShapeLike, *, dtype: Any = None, device: Device | None = None
) -> Tensor:
    """Random integers from `low` up to but not including `high`, int32 by default.

    A range that is empty, or holds more than `2**32` values, raises `InvalidValueError`.
    """
    low, high = checks.whole("randint", "low", low), checks.whole("randint", "high", high)
    if not 0 < high - low <= 2**32:
        raise InvalidValueError(f"randint: [{low}, {high}) must hold from 1 to 2**32 values")
    check_countable("randint", as_shape("randint", shape))
    result = blank("randint", shape, dtype, device, dtypes.int32)
    if result.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"randint: dtype must be an integer type, not {result.dtype.name}")
    dtypes.check_fits("randint", low, result.dtype)
    dtypes.check_fits("randint", high - 1, result.dtype)
    if high - low == 2**32:
        _ANY_WORD.into((result,), low, *generator.draw())
    else:
        _randint.into((result,), low, UInt32(high - low), *generator.draw())
    return result


@labelled
def dropout(x: Tensor, p: float = 0.5, *, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    With `training=False` or `p=0` it returns `x` itself. The backward pass draws the same random
    bits again, so no mask is stored.
    """
    check_float("dropout", "x", x)
    p = checks.number("dropout", "p", p, minimum=0, maximum=1)
    if p == 0 or not training:
        return x
    check_countable("dropout", x.shape)
    draw = generator.draw(is_mask=True)
    return _dropout(x, 1 / (1 - p) if p < 1 else 0.0, UInt32(p * 2**24), *draw)
