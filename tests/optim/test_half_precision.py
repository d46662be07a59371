"""16-bit weights keep small updates, and float16 gradients are scaled."""

import copy

import numpy as np
import pytest
from support import EXHAUSTIVE

import tensorlab as tl

HALVES = [tl.bfloat16, tl.float16]


class Momentum(tl.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @tl.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["average"] = tl.zeros_like(p)
                state["average"].copy_(0.5 * state["average"] + p.grad)
                p -= group["lr"] * state["average"]


class Wrapping(tl.optim.AdamW):
    def step(self):
        super().step()


OPTIMIZERS = {
    "sgd": tl.optim.SGD,
    "momentum": lambda params, lr: tl.optim.SGD(params, lr, momentum=0.5),
    "nesterov": lambda params, lr: tl.optim.SGD(params, lr, momentum=0.5, nesterov=True),
    "adam": tl.optim.Adam,
    "adamw": tl.optim.AdamW,
    "custom": Momentum,
    "subclass": Wrapping,
}


def floats(x):
    return x.detach().astype(tl.float32).numpy()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", HALVES)
def test_half_weights_are_the_rounded_float32_ones(backend, dtype, name, compiled):
    start = tl.tensor(np.random.default_rng(0).uniform(1, 1.2, (3, 23)), dtype=dtype)

    def trained(w):
        optimizer = OPTIMIZERS[name]([w], 4e-4)  # under half the last digit of either type

        def step():
            w.grad = tl.ones_like(w.detach())
            optimizer.step()

        step = tl.compile(step) if compiled else step
        for _ in range(24):
            step()
        assert not compiled or step.captures <= 2
        return w, optimizer.state_dict()["state"][0]

    half, state = trained(tl.nn.Parameter(start.copy()))
    wide = floats(trained(tl.nn.Parameter(start.astype(tl.float32)))[0])
    assert half.dtype == half.grad.dtype == dtype and (floats(half) < floats(start)).all()
    np.testing.assert_allclose(floats(half) + state["weight_remainder"].numpy(), wide, rtol=3e-6)


@pytest.mark.parametrize("name", ["sgd", "nesterov", "custom"])
def test_a_weight_that_is_overwritten_drops_its_remainder(backend, name):
    w = tl.nn.Parameter(tl.full((5,), 64.0, dtype=tl.bfloat16))
    optimizer = OPTIMIZERS[name]([w], 0.01)
    w.grad = tl.ones_like(w.detach())
    optimizer.step()
    tl.nn.init.zeros_(w)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert w.tolist() == [0] * 5


@pytest.mark.parametrize("dtype", HALVES)
def test_adamw_step_adds_small_updates_up_on_average(backend, dtype):
    def run():
        p, ones = tl.full((2048,), 1.0, dtype=dtype), tl.ones(2048, dtype=dtype)
        m, v = tl.zeros(2048), tl.zeros(2048)
        for step in range(1, 41):
            tl.ops.adamw_step(p, ones, m, v, lr=1e-4, weight_decay=0, step=step)
        return floats(p)

    first = run()
    assert 1 - first.mean() == pytest.approx(4e-3, rel=0.06)
    np.testing.assert_array_equal(run(), first)


# Each gives float16 values gradients near 1e-8, which is below the smallest float16.
LOSSES = {
    "mean": lambda y, table, ids: (y * 1e-2).mean() * 1e-2,
    "mse": lambda y, table, ids: tl.mse_loss(y, tl.ones(y.shape)) * 1e-4,
    "classes": lambda y, table, ids: tl.cross_entropy(tl.linear(y, table), ids) * 1e-4,
    "chunked": lambda y, table, ids: tl.linear_cross_entropy(y, table, ids) * 1e-4,
    "two terms": lambda y, table, ids: (y * 1e-2).mean() * 1e-2 + (y * y * 1e-2).mean() * 1e-2,
}


@pytest.mark.parametrize("way", ["eager", "compiled", "grad", "checkpoint", "twice"])
@pytest.mark.parametrize("loss", LOSSES)
def test_float16_gradients_are_the_true_ones(backend, loss, way):
    tl.manual_seed(0)
    x, table, ids = tl.randn((256, 16)) + 1, tl.randn((32, 16)), tl.randint(0, 32, (256,))
    w = tl.nn.Parameter(tl.randn((16, 16)) / 4)

    def gradient(dtype):
        w.grad = None
        for _ in range(1 + (way == "twice")):
            with tl.autocast(dtype):
                y = tl.checkpoint(tl.matmul, x, w) if way == "checkpoint" else x @ w
                value = LOSSES[loss](y, table, ids)
            if way == "grad":
                return tl.grad(value, w)[0]
            value.backward()
        return w.grad

    wanted = gradient(tl.float32).numpy()
    run = tl.compile(gradient) if way == "compiled" else gradient
    run(tl.float16)
    with tl.budget(transfers=0, synchronizations=0):
        found = run(tl.float16)
    assert np.linalg.norm(found.numpy() - wanted) < 0.01 * np.linalg.norm(wanted)


def test_hooks_and_retained_gradients_are_not_scaled(backend):
    w, seen = tl.nn.Parameter(tl.ones((4, 4))), []
    with tl.autocast(tl.float16):
        y = tl.ones((64, 4)) @ w
    y.register_hook(lambda gradient: seen.append(gradient.max().item()) or gradient * 2)
    y.retain_grad()
    w.register_hook(lambda gradient: seen.append(gradient.max().item()))
    y.mean().backward()
    assert seen == [1 / 256, 0.5] and y.grad.max().item() == 1 / 128


def test_a_sum_that_fits_float16_is_not_made_to_overflow(backend):
    w = tl.nn.Parameter(tl.ones(2, dtype=tl.float16))
    (tl.full((1000, 2), 60.0, dtype=tl.float16) * w).sum(dtype=tl.float32).backward()
    assert w.grad.tolist() == [60000] * 2


def overflowing(name, compiled):
    """A step whose float16 gradient is `factor` squared times the scale."""
    model = tl.nn.Linear(4, 4, bias=False)
    tl.nn.init.zeros_(model.weight)
    optimizer = OPTIMIZERS[name](list(model.parameters()), 0.125)

    def step(factor):
        optimizer.zero_grad()
        with tl.autocast(tl.float16):
            y = model(tl.ones((2, 4)))
        (y * factor * factor).sum(dtype=tl.float32).backward()
        optimizer.step()

    return model, optimizer, tl.compile(step) if compiled else step


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["nesterov", "adamw", "custom", "subclass"])
def test_a_step_that_overflows_is_skipped_and_the_scale_adapts(backend, tmp_path, name, compiled):
    model, optimizer, step = overflowing(name, compiled)
    factor = tl.tensor(512.0, dtype=tl.float16)  # 2**18 fits once the scale is 1 / 8
    for _ in range(3):
        with tl.budget(transfers=0, synchronizations=0):
            step(factor)
        assert not model.weight.numpy().any()
    tl.save_checkpoint(tmp_path / "run", model=model, optimizer=optimizer)
    step(factor)
    assert (model.weight.grad.numpy() == 2**19).all()

    plain = tl.nn.Parameter(tl.zeros((4, 4)))  # the skipped steps have left no trace
    plain.grad = model.weight.grad
    OPTIMIZERS[name]([plain], 0.125).step()
    np.testing.assert_allclose(model.weight.numpy(), plain.numpy(), rtol=1e-5)

    again, other, resumed = overflowing(name, compiled)
    tl.load_checkpoint(tmp_path / "run", model=again, optimizer=other)
    resumed(factor)
    assert again.weight.tolist() == model.weight.tolist()


def test_the_scale_recovers_and_belongs_to_one_optimizer(backend):
    def gain(optimizer):
        return optimizer.state_dict()["loss_scale"]["gain"].item()

    (_, optimizer, step), (_, other, other_step) = (overflowing("sgd", True) for _ in range(2))
    large, one = (tl.tensor(value, dtype=tl.float16) for value in (512.0, 1.0))
    step(large)
    other_step(one)
    assert (gain(optimizer), gain(copy.deepcopy(optimizer)), gain(other)) == (0.5, 0.5, 1)
    for _ in range(200):
        step(one)
    assert gain(optimizer) == 1 and step.captures == 1


def gpt_run(precision, weights, lr, start=None):
    """A small GPT, its optimizer, and a function that takes some steps and gives their losses."""
    tl.manual_seed(0)
    config = tl.models.GPTConfig(vocab_size=128, context=16, layers=2, heads=2, dim=32)
    model = tl.models.GPT(config)
    if start is not None:
        model.load_state_dict(start)
    model.to(weights)
    optimizer = tl.optim.AdamW(model.parameters(), lr=lr)
    text = np.frombuffer(b"sphinx of black quartz, judge my vow; and pack my box. " * 9, np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(text.astype(np.int32), 17)

    @tl.compile
    def step(batch):
        optimizer.zero_grad()
        with tl.autocast(precision):
            loss = tl.cross_entropy(model(batch[:, :-1]), batch[:, 1:])
        loss.backward()
        optimizer.step()
        return loss.detach()

    def steps(first, last):
        batches = (np.random.default_rng(n).choice(windows, 8) for n in range(first, last))
        return [step(tl.tensor(batch)).item() for batch in batches]

    return model, optimizer, steps


@pytest.mark.parametrize(
    "precision, weights, lr, count",
    [(tl.float16, tl.float32, 2e-3, 60), (tl.float32, tl.bfloat16, 2e-5, 700)],
    ids=["float16 autocast", "bfloat16 weights"],
)
@pytest.mark.slow
def test_a_gpt_reaches_the_float32_loss_and_resumes(
    backend, tmp_path, precision, weights, lr, count
):
    if count > 100 and backend.name != "cpu" and not EXHAUSTIVE:
        pytest.skip("takes a minute on this backend; set TENSORLAB_TEST_EXHAUSTIVE")
    base, _, steps = gpt_run(tl.float32, tl.float32, 3e-3)
    steps(0, 30 if weights == tl.bfloat16 else 0)  # fine-tuning starts from a trained model
    start = base.to(weights).state_dict()
    wanted = gpt_run(tl.float32, tl.float32, lr, start)[2](0, count)

    model, optimizer, steps = gpt_run(precision, weights, lr, start)
    steps(0, count - 10)
    tl.save_checkpoint(tmp_path / "run", model=model, optimizer=optimizer)
    found = steps(count - 10, count)
    assert np.mean(wanted[-10:]) < 0.9 * np.mean(wanted[:10])
    assert np.mean(found) == pytest.approx(np.mean(wanted[-10:]), rel=0.02)

    again, optimizer, steps = gpt_run(precision, weights, lr)
    tl.load_checkpoint(tmp_path / "run", model=again, optimizer=optimizer)
    assert steps(count - 10, count) == found
    for x, y in zip(again.parameters(), model.parameters(), strict=True):
        assert x.numpy().tobytes() == y.numpy().tobytes()
