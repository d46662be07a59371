"""The interpreter's instructions for idioms and for bytes, against the graphs they replace."""

import itertools
import operator

import numpy as np
import pytest

import tensorlab as tl
from tensorlab.core import dtypes
from tensorlab.engine.formula import Formula

RNG = np.random.default_rng(0)
NEAR_POWERS = [s * 2**n + d for n in (5, 8, 24, 31, 50, 63) for s in (1, -1) for d in (-1, 0)]
FRACTIONS = [-0.0, 0.1, -2.5, 1e-42, 3e38, np.inf, -np.inf, np.nan]


@pytest.fixture(params=[0, -1], ids=["best", "baseline"])
def agrees(request, tools):
    """Checks that a function gives the bits that it gives on the `numpy` backend."""
    isa = list(tools.native.kernel_sets().values())[request.param]
    target = tools.native.Target(isa, threads=3, cache_bytes=4096)  # larger operands are fetched
    backends = tools.GuardedBackend(target), tl.get_backend("numpy")

    def check(function, *arrays):
        ours, wanted = (
            function(*[tl.tensor(x, dtype=x.dtype, device=backend) for x in arrays]).numpy()
            for backend in backends
        )
        np.testing.assert_array_equal(ours, wanted, strict=True)
        np.testing.assert_array_equal(*(np.signbit(x[x == 0]) for x in (ours, wanted)))

    with np.errstate(all="ignore"):
        yield check
    assert backends[0].damaged == 0


def edges(dtype):
    whole = [0, 1, -1, 3, -7, 100, *NEAR_POWERS]
    if dtype.kind == "f":
        return np.array(whole + FRACTIONS, dtype)
    return np.array([n % 2**64 for n in whole], np.uint64).astype(dtype)


def pairs(dtype):
    """Every two edges, then ordinary values. The count is no multiple of a vector."""
    usual = (RNG.standard_normal((2, 1001)) * [[1e4], [30]]).astype(
        np.int64 if dtype.kind != "f" else dtype
    )
    return np.concatenate(
        [np.reshape(np.meshgrid(*[edges(dtype)] * 2), (2, -1)), usual.astype(dtype)], 1
    )


@pytest.mark.parametrize("dtype", [tl.float32, tl.int32, tl.uint32, tl.int64], ids=str)
def test_idioms(agrees, dtype):
    x, y = pairs(dtype)
    shifts = () if dtype.kind == "f" else (operator.lshift, operator.rshift)
    for function in operator.floordiv, operator.mod, *shifts:
        agrees(function, x, y)
    agrees(tl.clip, x, y, y[::-1] + 2)
    agrees(lambda x, y: x.clip(y), x, y)
    agrees(lambda x, y: x.clip(None, y), x, y)
    for function in tl.sign, tl.isfinite, tl.isinf:
        agrees(function, x)


@pytest.mark.parametrize("dtype", [tl.float32, tl.float64, tl.int64, tl.bool], ids=str)
def test_casts(agrees, dtype):
    for target in dtypes.ALL:
        agrees(lambda x, target=target: x.astype(target).astype(dtype), pairs(dtype)[0])


@pytest.mark.parametrize("dtype", [tl.float32, tl.int32, tl.uint32, tl.float64, tl.int64], ids=str)
def test_choices_by_each_comparison(agrees, dtype):
    for test in operator.lt, operator.le, operator.eq, operator.ne:
        agrees(test, *pairs(dtype))
        agrees(
            tl.elementwise(lambda x, y, test=test: tl.where(test(x, y), x, y + 1)), *pairs(dtype)
        )


# Some need only the low byte of each value, and the others must not be computed in bytes.
ON_BYTES = [
    lambda x, y: (x * y - x ^ ~y) + 300,
    lambda x, y: tl.where(x < y, -x, tl.maximum(x, y) | 7),
    lambda x, y: (x <= y) & (x != 200) | ~(x == y),
    lambda x, y: tl.logical_xor(x & y, tl.minimum(x, y)),
    lambda x, y: x + y < 100,
    lambda x, y: tl.logical_not(x * y),
    lambda x, y: tl.maximum(x - y, 3),
    lambda x, y: x < 257,
]


@pytest.mark.parametrize("types", ["uint8 uint8", "int8 int8", "uint8 bool"])
def test_bytes(agrees, types):
    x, y = (RNG.integers(-4, 4, 9011) * 32 + RNG.integers(0, 2, 9011) for _ in range(2))
    x, y = (values.astype(dtype) for values, dtype in zip((x, y), types.split(), strict=True))
    for function in ON_BYTES:
        agrees(tl.elementwise(function), x, y)
    agrees(lambda x, y: (x + 3) * y, x[:59], y[:59])
    agrees(lambda x, y: x[1:, ::2] + y[0, ::2], x[:9000].reshape(90, -1), y[:9000].reshape(90, -1))


def test_outputs_may_be_the_inputs(agrees):
    formulas = Formula(lambda x, y: (x + y, x * y)), Formula(lambda x, y: (y, x))

    def both(formula, order, x, y):
        formula.into((x, y)[::order], x, y)
        return tl.stack([x, y])

    for formula, order in itertools.product(formulas, (1, -1)):
        agrees(lambda x, y, f=formula, n=order: both(f, n, x, y), *RNG.random((2, 4096), "f4"))


def test_outputs_that_bypass_the_caches(agrees, monkeypatch):
    monkeypatch.setattr("tensorlab.backends.cpu.planning.elementwise._STREAMED_BYTES", 0)
    x, y = RNG.random((2, 70_001), "f4")
    for function in (
        operator.add,
        operator.iadd,
        operator.lt,
        lambda x, y: x.astype("f8")[1:].copy(),
    ):
        agrees(function, x, y)
    x, y = RNG.random((3, 70, 208), "f4"), RNG.random((3, 208, 70), "f4")
    agrees(lambda x, y: x + y.mT, x, y)


@pytest.mark.parametrize("name", ["log", "log1p", "log10", "sin", "tan"])
def test_a_result_does_not_depend_on_its_neighbours(tools, name):
    x = np.exp(RNG.normal(0, 3, (2, 999))).astype(np.float32)
    x[1, ::4] = np.inf  # which takes the whole vector down the slow path
    x[1, 1::4] = x[0, 1::4]
    y = getattr(tl, name)(tl.tensor(x, device="cpu")).numpy()
    np.testing.assert_array_equal(y[0, 1::4], y[1, 1::4])
