"""The generator's bits, and the distributions made from them."""

import math
import threading

import numpy as np
import pytest

import tensorlab as tl


def philox(counter, key):
    """Philox4x32-10 in Python integers."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def test_the_reference_gives_the_published_vector():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


def test_uniform_bits_are_philox_on_every_backend(backend):
    tl.manual_seed(5 * 2**32 + 7)
    for draw in range(2):
        expected = [(philox((i, 0, draw, 0), (7, 5))[0] >> 8) / 2**24 for i in range(69)]
        assert tl.rand((3, 23)).flatten().tolist() == expected


def test_normal_values(backend):
    values = np.sort(tl.randn((20_000,)).numpy())
    cdf = np.array([(1 + math.erf(value / 2**0.5)) / 2 for value in values])
    # Kolmogorov-Smirnov: a true sample exceeds this distance once in a thousand seeds.
    assert np.abs(cdf - np.linspace(0, 1, values.size)).max() < 1.95 / values.size**0.5


def test_integers_cover_their_range_evenly(backend):
    values, counts = np.unique(tl.randint(-3, 4, (14_000,)).numpy(), return_counts=True)
    assert values.tolist() == list(range(-3, 4)) and np.abs(counts - 2000).max() < 170
    widest = tl.randint(-(2**31), 2**31, (1000,)).numpy()
    assert widest.min() < -(2**30) and widest.max() > 2**30


@pytest.mark.parametrize("dtype", [tl.float16, tl.bfloat16, tl.float64])
def test_no_uniform_value_rounds_up_to_one(dtype):
    values = tl.rand((50_000,), dtype=dtype).numpy()
    assert values.dtype == dtype and values.min() >= 0 and 0.99 < values.max() < 1


def test_dropout_backward_uses_the_same_mask(backend):
    x = tl.ones((10_000,), requires_grad=True)
    y = tl.dropout(x, 0.25)
    tl.rand((1,))
    y.backward(tl.ones_like(x))
    values = y.numpy()
    assert (x.grad.numpy() == values).all()
    assert (
        set(values.tolist()) == {0, np.float32(4 / 3)} and abs((values == 0).mean() - 0.25) < 0.02
    )
    assert not tl.dropout(x * math.nan, 1).numpy().any()
    assert tl.dropout(x, 0) is x and tl.dropout(x, 0.5, training=False) is x


def test_threads_never_share_a_draw():
    found = []
    threads = [
        threading.Thread(target=lambda: found.extend(tl.rand((2,)).tolist() for _ in range(100)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    tl.manual_seed(0)
    assert sorted(found) == sorted(tl.rand((2,)).tolist() for _ in range(400))


def test_a_refused_call_draws_nothing():
    for call, error in [
        (lambda: tl.rand((2,), dtype=tl.int32), tl.DTypeError),
        (lambda: tl.randn((-1,)), tl.ShapeError),
        (lambda: tl.randint(3, 3, (1,)), ValueError),
        (lambda: tl.randint(0, 300, (1,), dtype=tl.uint8), tl.DTypeError),
        (lambda: tl.dropout(tl.ones((2,)), 1.5), ValueError),
        (lambda: tl.manual_seed(0.5), tl.DTypeError),
    ]:
        with pytest.raises(error):
            call()
    assert tl.rand(()).item() == (0x6627E8D5 >> 8) / 2**24
