"""The vector functions, copies and reductions of each instruction set, against NumPy."""

import itertools
import math

import numpy as np
import pytest

import tensorlab as tl
from tensorlab.core import dtypes

RNG = np.random.default_rng(0)
EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 2.5, 1e30, -1e30, np.inf, -np.inf, np.nan]


@pytest.fixture(params=[0, -1], ids=["best", "baseline"])
def device(request, tools):
    isa = list(tools.native.kernel_sets().values())[request.param]
    backend = tools.GuardedBackend(tools.native.Target(isa, threads=3))
    with tl.use_backend(backend), np.errstate(all="ignore"):
        yield backend
    assert backend.damaged == 0


def place(array):
    return tl.tensor(array, dtype=array.dtype)


def spread(dtype, count=4000):
    """Values of every magnitude that the type has, ordinary ones, and the edges."""
    bits = RNG.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    usual = RNG.standard_normal(count) * 10 ** RNG.uniform(-3, 3, count)
    turns = np.arange(1, 600_000, 997) * (np.pi / 2)
    return np.concatenate([bits, usual, turns, EDGES, np.linspace(-750, 750, 999)], dtype=dtype)


def assert_within(places, actual, wanted):
    """`actual` is within that many units in the last place, and has the same specials and signs."""
    rounded = wanted.astype(actual.dtype)
    plain = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~plain], rounded[~plain])
    np.testing.assert_array_equal(np.signbit(actual[plain]), np.signbit(rounded[plain]))
    assert np.max(abs(actual - wanted)[plain] / np.spacing(abs(rounded[plain]))) <= places


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_right_to_the_last_places(device, dtype):
    x = spread(dtype)
    names = """sin cos tan exp exp2 expm1 log log2 log10 log1p tanh atan sqrt floor ceil round trunc
        asin acos sinh cosh asinh acosh atanh"""
    for name in names.split():
        wanted = getattr(np, name)(x.astype(np.longdouble))
        assert_within(4, getattr(tl, name)(place(x)).numpy(), wanted)


def test_functions_of_two_floats_are_right_to_the_last_places(device):
    edges = np.array(list(itertools.product(EDGES, repeat=2)), np.float32).T
    x = np.concatenate([spread(np.float32), edges[0]])
    for y in RNG.permutation(spread(np.float32)), np.round(RNG.normal(0, 4, len(x) - 256)):
        y = np.concatenate([y, edges[1]], dtype=np.float32)
        for name, places in {"pow": 1, "atan2": 4, "hypot": 2, "remainder": 0.5}.items():
            wanted = getattr(np, name)(x.astype(np.float64), y.astype(np.float64))
            assert_within(places, getattr(tl, name)(place(x), place(y)).numpy(), wanted)


def test_softplus_erf_and_gelu_are_right_to_the_last_places(device):
    x, erf = spread(np.float32), np.vectorize(math.erf)
    wide = x.astype(np.float64)
    assert_within(4, tl.softplus(place(x)).numpy(), np.logaddexp(wide, 0))
    assert_within(3, tl.erf(place(wide)).numpy(), erf(wide))
    x = x[(abs(x) > 1e-30) & np.isfinite(x)]
    share = 0.5 + 0.5 * erf(x.astype(np.float64) / 2**0.5)
    np.testing.assert_allclose(tl.gelu(place(x)).numpy() / x, share, rtol=0, atol=2e-7)


def test_powers_of_the_base_are_exact(device):
    whole = np.arange(-149, 128, dtype=np.float32)
    powers = np.ldexp(np.float32(1), whole.astype(int))
    np.testing.assert_array_equal(tl.exp2(place(whole)).numpy(), powers)
    np.testing.assert_array_equal(tl.log2(place(powers)).numpy(), whole)
    assert (10 ** tl.arange(11.0)).tolist() == [10**n for n in range(11)]
    assert tl.log10(10 ** tl.arange(11.0)).tolist() == list(range(11))


def test_int64_keeps_all_its_bits(device):
    x = RNG.integers(-(2**63), 2**63, 99) >> RNG.integers(0, 63, 99)
    for number in (2**63 - 1, -(2**63), 2**53 + 1, -3):
        np.testing.assert_array_equal((place(x) + number).numpy(), x + number)
        np.testing.assert_array_equal((place(x) // number).numpy(), x // number)
    np.testing.assert_array_equal(place(x).clip(-(2**60) - 1, 7).numpy(), x.clip(-(2**60) - 1, 7))
    for dtype in (np.float32, np.float64, np.int32, np.int8):
        np.testing.assert_array_equal(place(x).astype(dtype).numpy(), x.astype(dtype))


VIEWS = [
    lambda x: x.swapaxes(0, 2),
    lambda x: x.mT,
    lambda x: x[..., :3].mT,
    lambda x: x[..., ::-1],
    lambda x: x[..., ::2],
    lambda x: x[..., 1:],
]


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_copies_convert_from_and_to_any_layout(device, dtype):
    x = RNG.integers(-100 * (dtype.kind not in "ub"), 100, (19, 41, 35)).astype(dtype)
    ours = place(x)
    for view, target in itertools.product(VIEWS, (dtype, tl.float32, tl.int16)):
        result = tl.zeros(view(x).shape, dtype=target)
        result[...] = view(ours).astype(target)
        np.testing.assert_array_equal(result.numpy(), view(x).astype(target))
        back = tl.zeros(x.shape, dtype=dtype)
        view(back)[...] = view(ours)
        np.testing.assert_array_equal(view(back.numpy()), view(x))
    column = tl.broadcast_to(ours[..., :1], x.shape).copy()
    np.testing.assert_array_equal(column.numpy(), np.broadcast_to(x[..., :1], x.shape))


@pytest.mark.parametrize("dtype", [tl.float32, tl.float64, tl.int8, tl.uint32, tl.int64], ids=str)
def test_reductions_of_any_shape(device, dtype):
    for shape in (3, 37, 1030), (1, 20011, 3), (2100, 5, 1), (7, 4500, 1):
        x = RNG.integers(-100 * (dtype.kind != "u"), 100, shape).astype(dtype)
        if dtype.kind == "f":
            x[0, 3, 0] = np.nan
        for name, axis in itertools.product(("sum", "max", "min", "argmin"), (0, 1, 2)):
            result = getattr(tl, name)(place(x), axis).numpy()
            np.testing.assert_array_equal(result, getattr(np, name)(x, axis))
        signs = np.where(x > 0, 1, -1 if dtype.kind != "u" else 1).astype(dtype)
        np.testing.assert_array_equal(tl.prod(place(signs), 1).numpy(), signs.prod(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_whose_parts_overflow_is_taken_in_order(device, dtype):
    assert tl.prod(place(np.arange(70_000, dtype=dtype))).item() == 0
    x = np.tile(np.array([2.0**100, 2.0**-100], dtype), (2, 3, 1100))
    wanted = np.array([[1, -2, 0], [4, np.nan, 6]], dtype)
    x[..., -1] *= wanted
    np.testing.assert_array_equal(tl.prod(place(x), 2).numpy(), wanted)
    np.testing.assert_array_equal(tl.prod(tl.flip(place(x)).mT, 1).numpy(), np.flip(wanted))


@pytest.mark.parametrize("length", [77, 2**19 + 3])
def test_softmax_of_halves_that_fit_the_workspace_or_do_not(device, length):
    x = RNG.standard_normal((2, length)).astype(tl.bfloat16)
    powers = np.exp(x.astype(np.float64))
    wanted = powers / powers.sum(1, keepdims=True)
    for function, values in (tl.softmax, wanted), (tl.log_softmax, np.log(wanted)):
        np.testing.assert_allclose(function(place(x)).numpy().astype(float), values, rtol=2**-8)
