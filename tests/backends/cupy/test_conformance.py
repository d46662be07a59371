"""The real CuPy driver and the CUDA and HIP kernel text, run on the CPU by the stand-in."""

import numpy as np
import pytest
from support import EXHAUSTIVE, gpu_tour, require
from support.cupy_stand_in import HAS_COMPILER, Machine, kernels, open_on
from support.cupy_stand_in.table import collect, table_texts, texts_of

import tensorlab as tl
from tensorlab.backends.gpu import plans
from tensorlab.testing import conformance

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_kernel_cache(monkeypatch, tmp_path):
    require(HAS_COMPILER, "the stand-in for CuPy needs g++ on Linux")
    monkeypatch.setenv("TENSORLAB_CACHE_DIR", str(tmp_path))


def test_cuda():
    kernels.build(table_texts(False), hip=False)
    backend = open_on(Machine())
    tl.testing.assert_conforms(backend)
    assert backend.stats().vendor_gemm_launches > 0
    assert not any(backend._verdicts.flaws.values())


def test_cuda_without_fast_paths(monkeypatch):
    monkeypatch.setenv("TENSORLAB_FAST_PATHS", "0")
    small = not EXHAUSTIVE  # `webgpu` has these plans too
    kernels.build(texts_of(conformance.select(small=small)), hip=False)
    backend = open_on(Machine())
    tl.testing.assert_conforms(backend, small=small)
    assert backend.prove_fast_paths() == {}


def test_rocm_at_both_wavefront_widths():
    small = not EXHAUSTIVE  # only the prelude differs from CUDA
    kernels.build(table_texts(True, small), hip=True)
    tl.testing.assert_conforms(open_on(Machine(hip=True, warp=64, backwards=True)), small=small)
    tl.testing.assert_conforms(open_on(Machine(hip=True, warp=32)), small=True)


@pytest.mark.parametrize("hip", [False, True], ids=["cuda", "rocm"])
def test_the_paths_of_huge_tensors(monkeypatch, hip):
    """Every path of every kernel, with 64-bit indices."""
    monkeypatch.setattr(plans, "_NARROW", 0)

    def plan_all(backend):
        with gpu_tour.low_thresholds():
            for stop in gpu_tour.STOPS.values():
                stop()

    settings = {"hip": hip, "warp": 64 if hip else 32, "has_blas": False}
    with pytest.warns(RuntimeWarning, match="BLAS cannot be started"):
        kernels.build(collect(plan_all, **settings), hip)
        backend = open_on(Machine(**settings))
        for name in gpu_tour.STOPS:
            gpu_tour.check(name, backend)


def train(backend):
    """The losses of a small GPT whose step is compiled, and the counters."""
    with tl.use_backend(backend):
        tl.manual_seed(0)
        model = tl.models.GPT(
            tl.models.GPTConfig(vocab_size=32, context=16, layers=1, heads=2, dim=32)
        )
        optimizer = tl.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)

        @tl.compile
        def step(ids):
            optimizer.zero_grad()
            loss = tl.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
            loss.backward()
            optimizer.step()
            return loss

        batches = (np.arange(17) + np.random.default_rng(0).integers(0, 32, (20, 4, 1))) % 32
        return [step(tl.tensor(batch)).item() for batch in batches], backend.stats()


def test_training_follows_the_cpu():
    kernels.build(collect(train), hip=False)
    expected, on_cpu = train(tl.create_backend("cpu"))
    losses, on_cuda = train(open_on(Machine()))
    assert expected[-1] < expected[0] / 2
    assert losses == pytest.approx(expected, abs=1e-3)
    for counter in ("host_to_device_transfers", "device_to_host_transfers", "synchronizations"):
        assert getattr(on_cuda, counter) == getattr(on_cpu, counter)
    assert on_cuda.host_fallbacks == 0
