"""The kernels for statistics, checked sums, pools, searches and doubles, against float64."""

import itertools
import os

import numpy as np
import pytest

import tensorlab as tl

RNG = np.random.default_rng(0)
EXHAUSTIVE = bool(os.environ.get("TENSORLAB_TEST_EXHAUSTIVE"))
SHAPES = [(3, 37, 21), (17, 2, 70), (2, 17003, 2)]
SHAPES += EXHAUSTIVE * [(1, 1, 1), (300, 1, 1100), (5, 70001, 9), (9000, 3, 1), (33, 16, 48)]
VIEWS = [lambda x: x, lambda x: x[::-1, :, ::2]] + EXHAUSTIVE * [lambda x: x.swapaxes(0, 2)]
FLOATS = {tl.float32: 2e-5, tl.bfloat16: 2**-7} | ({tl.float16: 2**-9} if EXHAUSTIVE else {})


SETTINGS = [(0, 3), pytest.param((-1, 3), marks=pytest.mark.slow)] + EXHAUSTIVE * [(0, 1)]


@pytest.fixture(params=SETTINGS, ids=str)  # a kernel set, best first, and the threads
def device(request, tools):
    isa = list(tools.native.kernel_sets().values())[request.param[0]]
    backend = tools.GuardedBackend(tools.native.Target(isa, threads=request.param[1]))
    with tl.use_backend(backend), np.errstate(all="ignore"):
        yield backend
    assert backend.damaged == 0


def place(array, **options):
    return tl.tensor(array, dtype=array.dtype, **options)


def assert_close(found, wanted, tolerance):
    np.testing.assert_allclose(found.numpy().astype(float), wanted, tolerance, tolerance)


def logsumexp(x, axis, keepdims=False):
    top = x.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    result = np.log(np.exp(x - top).sum(axis, keepdims=True)) + top
    return result if keepdims else result.squeeze(axis)


def log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def norm(x, axis, keepdims=False):
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))


STATISTICS = {tl.mean: np.mean, tl.var: np.var, tl.std: np.std, tl.logsumexp: logsumexp}
STATISTICS |= {tl.linalg.vector_norm: norm, tl.max: np.max, tl.min: np.min}
RESCALINGS = {tl.log_softmax: log_softmax, tl.softmax: lambda x, a: np.exp(log_softmax(x, a))}
RESCALINGS |= {tl.normalize: lambda x, a: x / np.maximum(norm(x, a, True), 1e-12)}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_statistics_along_any_axis(device, shape, dtype):
    x = (RNG.standard_normal(shape) + 3).astype(dtype)
    if len(x) > 2:
        x[0, 0, 0], x[1, -1, 0], x[2, : shape[1] // 2, -1] = np.nan, np.inf, -np.inf
    for view, axis in itertools.product(VIEWS, (0, 1, 2, None)):
        ours, exact = view(place(x)), view(x).astype(float)
        for function, reference in (STATISTICS | ({} if axis is None else RESCALINGS)).items():
            assert_close(function(ours, axis=axis), reference(exact, axis), FLOATS[dtype])


@pytest.mark.parametrize("axis", [0, 1])
def test_statistics_of_far_values(device, axis):
    unit = RNG.standard_normal((20, 20))
    for size in (1e-40, 1e-30, 1e25, 9e37):
        x = np.float32(unit * size)
        exact = x.astype(float)
        assert_close(
            tl.normalize(place(x), axis=axis, eps=0), exact / norm(exact, axis, True), 1e-6
        )
        np.testing.assert_allclose(tl.std(place(x), axis).numpy(), exact.std(axis), 1e-6, 2e-45)
    x = np.float32(unit + 1e6)
    assert_close(tl.var(place(x), axis), x.astype(float).var(axis), 1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, (11, 5, 600)], ids=str)
def test_sums_of_products(device, shape, dtype):
    a, b = (RNG.uniform(0, 1, shape).astype(dtype) / np.array(8, dtype) for _ in range(2))
    for view in VIEWS:
        x, y = view(place(a)), view(place(b))
        first, second = view(a).astype(float), view(b).astype(float)
        for axis in range(3):
            assert_close(tl.vecdot(x, y, axis=axis), (first * second).sum(axis), FLOATS[dtype])
        assert_close(tl.vecdot(x[0, 0], y), (first[0, 0] * second).sum(2), FLOATS[dtype])
        assert_close(tl.mse_loss(x, y) * 400, ((first - second) ** 2).mean() * 400, 1e-5)


def test_logsumexp_joins_pieces_that_are_masked(device):
    x = np.full((4, 40_000), -np.inf, np.float32)
    x[1, -1], x[2, 0], x[3, [0, -1]] = 5, 7, (1, np.inf)
    assert tl.logsumexp(place(x), 1).tolist() == [-np.inf, 5, 7, np.inf]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("shape", [(3, 2), (50, 21), (20_001, 2)], ids=str)
def test_a_sum_is_checked_in_one_launch(device, shape, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for limit, step in (high, 1), (low, -1):
        x = np.zeros(shape, dtype)
        x[-1, -1], x[0, -1] = limit - 5 * step * bool(limit), 5 * step * bool(limit)
        for turn in (lambda x: x), (lambda x: x.mT.copy().mT):
            ours, before = turn(place(x)), device.stats().kernel_launches
            assert ours.sum(0).tolist() == x.sum(0).tolist()
            assert device.stats().kernel_launches == before + 1
            if limit:
                ours[1, -1] = step
                with pytest.raises(OverflowError):
                    ours.sum(0).numpy()
    there_and_back = np.array([high, high, 7, -high, -high], dtype if low else int)
    assert place(there_and_back).sum().item() == 7


@pytest.mark.parametrize("shape", [(16, 16), (35, 43), (17, 1100)], ids=str)
def test_scans_of_many_lines(device, shape):
    x = RNG.uniform(0.9, 1.1, (shape[0], shape[1] + 1)).astype(np.float32)
    for name in ("cumsum", "cumprod"):
        wanted = getattr(np, name)(x[::-1, 1:].astype(float), 1)
        assert_close(getattr(tl, name)(place(x)[::-1, 1:], 1), wanted, 2e-7)
        assert_close(getattr(tl, name)(place(np.flip(x))[:, -2::-1], 1), wanted, 2e-7)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [1, 3, 8, 13, 48, 4099])
def test_rows_of_any_length(device, classes, dtype):
    x = RNG.standard_normal((3 + 700 // classes, classes)).astype(dtype)
    ours, exact, tolerance = place(x, requires_grad=True), x.astype(float), FLOATS[dtype]
    for function, reference in (RESCALINGS | {tl.sum: np.sum, tl.argmin: np.argmin}).items():
        assert_close(function(ours, axis=1).detach(), reference(exact, 1), tolerance)
    standard = (exact - exact.mean(1)[:, None]) / np.sqrt(exact.var(1)[:, None] + 1e-5)
    assert_close(tl.layer_norm(ours.detach()), standard, tolerance)
    targets = np.where(np.arange(len(x)) % 3, RNG.integers(0, classes, len(x)), -100)
    log_p, chosen = log_softmax(exact, 1), targets[:, None] == np.arange(classes)
    losses = tl.cross_entropy(ours, targets, reduction="none")
    assert_close(losses.detach(), -(log_p * chosen).sum(1), 2e-5)
    slopes = (np.exp(log_p) - chosen) * (targets >= 0)[:, None]
    assert_close(tl.grad(losses.sum(), ours)[0], slopes, tolerance)


@pytest.mark.parametrize("shape", [(700, 37), (5, 2100), (3, 2)], ids=str)
def test_reductions_of_bytes(device, shape):
    x = RNG.integers(200, 256, shape, np.uint8)
    for axis in (0, 1, None):
        for name in ("sum", "max", "min"):
            assert getattr(tl, name)(place(x), axis).tolist() == getattr(x, name)(axis).tolist()
        assert tl.any(place(x == 255), axis).tolist() == (x == 255).any(axis).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_searches(device, dtype):
    for size, side in itertools.product((1, 2, 77), ("left", "right")):
        x, values = (RNG.integers(-9, 9, n).astype(dtype) for n in (size, 2005))
        if x.dtype.kind == "f":
            x[0] = values[3] = np.nan
        found = tl.searchsorted(place(np.sort(x)), place(values), side=side)
        np.testing.assert_array_equal(found.numpy(), np.searchsorted(np.sort(x), values, side))


def test_products_and_softmax_of_doubles(device):
    for m, n, k in (1, 1, 1), (7, 9, 3), (50, 301, 530), (300, 5, 17):
        a, b = RNG.standard_normal((2, 1, m, k)), RNG.standard_normal((3, k, n))
        turned = [place(x).mT.copy().mT for x in (a, b)]
        assert_close(place(a) @ place(b), a @ b, 1e-12)
        assert_close(turned[0][:, :, ::-1] @ turned[1], a[:, :, ::-1] @ b, 1e-12)
        a[0, 0, 0, 0], a[1, 0, 0, -1] = np.nan, -np.inf
        for function in (tl.softmax, tl.log_softmax):
            assert_close(function(place(a)), RESCALINGS[function](a, -1), 1e-13)


IMAGE_OPS = [
    lambda x, w: tl.group_norm(x, x.shape[1] // 3, w, w * w),
    lambda x, w: tl.group_norm(x, 1),
    lambda x, w: tl.max_pool2d(x, 3, stride=2, padding=1),
    lambda x, w: tl.max_pool1d(x.reshape(*x.shape[:2], -1), 2),
    lambda x, w: tl.avg_pool2d(x, (3, 4), stride=(2, 3), padding=1, ceil_mode=True),
    lambda x, w: tl.nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False)(x),
    lambda x, w: tl.interpolate(x[:1, :2, :2, :1], size=(3, 600)),  # its adjoint has no kernel
    lambda x, w: tl.adaptive_avg_pool2d(x, (3, 17)),
    lambda x, w: tl.interpolate(x, size=(3, 20)),
    lambda x, w: tl.interpolate(x, scale_factor=(1.7, 0.4), mode="bilinear"),
    lambda x, w: tl.interpolate(x, size=(1, 9), mode="bilinear", align_corners=True),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (2, 48, 31, 14)], ids=str)
def test_image_ops_with_their_channels_first_or_last(device, shape, dtype):
    x, w = (RNG.standard_normal(s).astype(dtype) for s in (shape, shape[1:2]))

    def results(function, stored, channels_last=False, **options):
        image, weight = (place(a.astype(stored), requires_grad=True, **options) for a in (x, w))
        moved = tl.moveaxis(tl.moveaxis(image, 1, -1).copy(), -1, 1) if channels_last else image
        y = function(moved, weight)
        dy = np.cos(np.arange(y.size)).reshape(y.shape).astype(dtype).astype(stored)
        y.backward(place(dy, **options))
        return [t.detach() for t in (y, image.grad, weight.grad) if t is not None]

    for function in IMAGE_OPS:
        wanted = [y.numpy() for y in results(function, np.float64, device="numpy")]
        for channels_last in (False, True):
            for found, exact in zip(results(function, dtype, channels_last), wanted, strict=True):
                scale = max(abs(exact).max(), 1)
                assert_close(found.astype(tl.float64) / scale, exact / scale, 2 * FLOATS[dtype])
