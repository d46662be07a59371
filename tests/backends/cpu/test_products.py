"""Products large enough to fill the packed blocks, on many thread counts."""

import itertools

import numpy as np
import pytest

import tensorlab as tl
from tensorlab.runtime.contract.quantized import SCHEMES
from tensorlab.testing.cases.quantized import _loaded

# m, k, n: several blocks each way, then tall, wide and deep ones with ragged edges.
SHAPES = [(517, 1031, 523), (2503, 300, 70), (7, 130, 4099), (3, 8200, 67), (50, 20001, 33)]


def check_large_products(backend):
    random = np.random.default_rng(0)
    for (m, k, n), dtype in itertools.product(SHAPES, (tl.float32, tl.bfloat16)):
        # Small whole numbers, so that every order of summation is exact.
        a, b, bias = (random.integers(-2, 3, shape) for shape in ((m, k), (n, k), (n,)))
        expected = (a.astype(np.float64) @ b.T.astype(np.float64) + bias).astype(dtype)
        for flip_a, flip_b in itertools.product((False, True), repeat=2):
            x, weight = (
                tl.tensor(v.T if flip else v, dtype=dtype, device=backend)
                for v, flip in ((a, flip_a), (b, flip_b))
            )
            x, weight = x.T if flip_a else x, weight.T if flip_b else weight
            result = tl.linear(x, weight, tl.tensor(bias, dtype=dtype, device=backend))
            assert np.array_equal(result.numpy(), expected), (m, k, n, dtype, flip_a, flip_b)


@pytest.mark.parametrize("threads", [1, 16])
def test_large_products_are_exact(tools, threads):
    best = next(iter(tools.native.kernel_sets().values()))
    backend = tools.GuardedBackend(tools.native.Target(best, threads))
    check_large_products(backend)
    assert backend.damaged == 0


@pytest.mark.parametrize("k", [200, 1100])  # one pass over the depth, and several
@pytest.mark.parametrize("dtype", [tl.float32, tl.bfloat16])
def test_threads_that_help_with_a_block_change_no_bit(tools, monkeypatch, k, dtype):
    best = next(iter(tools.native.kernel_sets().values()))
    # Blocks of 996 rows and of 5, so that all threads but one have nothing of their own to do.
    monkeypatch.setattr("tensorlab.backends.cpu.planning.gemm._blocks", lambda *_: (996, 128, 256))
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in ((1001, k), (k, 1001), (100, k), (100,))]

    def products(threads, repeats):
        backend = tools.GuardedBackend(tools.native.Target(best, threads))
        x, flipped, weight, bias = (tl.tensor(v, dtype=dtype, device=backend) for v in arrays)
        for _ in range(repeats):
            yield [tl.linear(a, weight, bias).numpy() for a in (x, flipped.T)]
        assert backend.damaged == 0

    (alone,) = products(1, 1)
    for helped in products(3, 20):
        assert np.array_equal(helped, alone)


def test_attention_gradients_do_not_depend_on_how_threads_share_a_head(tools):
    best = next(iter(tools.native.kernel_sets().values()))
    data = np.random.default_rng(0).standard_normal((3, 1, 700, 1, 24))

    def gradients(threads):
        backend = tools.GuardedBackend(tools.native.Target(best, threads))
        qkv = tl.tensor(data, device=backend, requires_grad=True)
        (tl.attention(*qkv, mask="causal") ** 2).sum().backward()
        return qkv.grad.numpy()

    shared = gradients(7)
    np.testing.assert_allclose(shared, gradients(1), rtol=0, atol=2e-5)
    assert np.array_equal(shared, gradients(7))


@pytest.mark.parametrize("holes", [0, 1, 400])
def test_a_mask_whose_rows_are_ranges_hides_what_it_says(tools, holes):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, n, 2, 8)) for n in (270, 150, 150))
    starts, lengths = (random.integers(0, 140, (2, 1, 270, 1)) for _ in range(2))
    lengths[:, :, ::9] = 0
    keep = (starts <= np.arange(150)) & (np.arange(150) < np.minimum(starts + lengths, 149))
    keep.flat[random.choice(np.flatnonzero(keep), holes)] = False
    k[:, -1] = v[:, -1] = np.nan  # which no query sees

    def results(backend):
        inputs = [tl.tensor(x, device=backend, requires_grad=True) for x in (q, k, v)]
        y = tl.attention(*inputs, keep=tl.tensor(keep, device=backend))
        (y**2).sum().backward()
        return [x.numpy() for x in (y, *(x.grad for x in inputs))]

    for found, expected in zip(results(tools.backend.CpuBackend()), results("numpy"), strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-5, equal_nan=False)


def test_a_training_step_runs_no_numpy_kernel(tools):
    class Strict(tools.backend.CpuBackend):
        def plan(self, request):
            kernel = super().plan(request)
            assert kernel is None or tools.native.prepared_of(kernel), request
            return kernel

    backend = Strict()
    config = tl.models.GPTConfig(vocab_size=50, context=9, layers=1, heads=2, dim=16, dropout=0.1)
    model = tl.models.GPT(config, device=backend)
    optimizer = tl.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    ids = tl.randint(0, 50, (2, 9), device=backend)
    before = model.wte.weight.numpy()
    tl.cross_entropy(model(ids), ids).backward()
    optimizer.step()
    assert not np.array_equal(model.wte.weight.numpy(), before)
    assert backend.stats().vendor_gemm_launches == 0


@pytest.mark.parametrize("cache_bytes", [1 << 17, 1 << 24])
def test_blocks_for_any_cache_are_exact(tools, cache_bytes):
    best = next(iter(tools.native.kernel_sets().values()))
    backend = tools.GuardedBackend(tools.native.Target(best, 2, cache_bytes))
    check_large_products(backend)
    assert backend.damaged == 0


def on_many_thread_counts(tools, compute):
    """The result on one thread, after checking that it has the same bits on more."""
    best = next(iter(tools.native.kernel_sets().values()))
    results = []
    for threads in (1, 3, 16):
        backend = tools.GuardedBackend(tools.native.Target(best, threads))
        results.append(compute(backend))
        assert backend.damaged == 0
        assert np.array_equal(results[-1], results[0]), threads
    return results[0]


@pytest.mark.parametrize("scheme", ["int4", "int8", "nf4"])
def test_threads_that_share_the_depth_of_a_quantized_product_change_no_bit(tools, scheme):
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal((n, 2100)).astype(np.float32) for n in (8, 70))

    def products(backend):
        packed = tl.quantize(tl.tensor(weight, device=backend), scheme)
        rows = tl.tensor(x, device=backend)
        ys = [tl.linear(rows[:m], packed).numpy() for m in (8, 3, 1)]
        np.testing.assert_allclose(ys[0], x @ packed.dequantize().numpy().T, atol=2e-4)
        assert all(np.array_equal(y, ys[0][: len(y)]) for y in ys)
        return ys[0]

    on_many_thread_counts(tools, products)


def test_how_threads_group_masked_queries_changes_no_bit(tools):
    data = np.random.default_rng(0).standard_normal((3, 1, 200, 1, 16))
    keep = abs(np.arange(200) - np.arange(200)[:, None]) < 37

    def attend(backend):
        qkv, mask = (tl.tensor(x, device=backend) for x in (data, keep))
        return tl.attention(*qkv, keep=mask).numpy()

    on_many_thread_counts(tools, attend)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_row_of_whole_blocks_has_the_same_bits_alone_and_among_eight(tools, scheme):
    x = np.random.default_rng(0).standard_normal((8, 512)).astype(np.float32)
    x[2, 5], x[5, 300] = np.inf, np.nan
    backend = tools.backend.CpuBackend()
    rows = tl.tensor(x, device=backend)
    if SCHEMES[scheme].file_only:
        packed = _loaded(scheme, 19, 512, backend)
    else:
        packed = tl.quantize(tl.randn((19, 512), device=backend), scheme)
    alone = np.concatenate([tl.linear(rows[n : n + 1], packed).numpy() for n in range(8)])
    assert np.isfinite(alone[[0, 1, 3, 4, 6, 7]]).all()
    for m in (5, 8):
        np.testing.assert_array_equal(tl.linear(rows[:m], packed).numpy(), alone[:m])


@pytest.mark.parametrize("width", [64, 21])
def test_threads_that_share_a_long_context_change_no_bit(tools, width):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((1, n, 2, width)).astype(np.float32) for n in (2, 900, 900))

    def attend(backend):
        return tl.attention(*(tl.tensor(x, device=backend) for x in (q, k, v))).numpy()

    weights = np.exp(np.einsum("bqhd,bkhd->bqhk", q, k, dtype=np.float64) / width**0.5)
    expected = np.einsum("bqhk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(on_many_thread_counts(tools, attend), expected, atol=1e-6)
