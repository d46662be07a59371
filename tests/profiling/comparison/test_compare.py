"""`compare` finds planted faults, names their kind, and is quiet on honest work."""

import dataclasses
import sys

import numpy as np
import pytest

import tensorlab as tl
from tensorlab import nn
from tensorlab.backends.numpy.backend import NumpyBackend, _arrays


class Spoiled(NumpyBackend):
    """Applies `spoil` to the output of each kernel that is named `target`."""

    def __init__(self, target, spoil):
        super().__init__("spoiled")
        self.target, self.spoil = target, spoil

    def plan(self, request):
        kernel = super().plan(request)
        if kernel is None or getattr(request.attrs, "name", request.op) != self.target:
            return kernel

        def run(launch):
            kernel.run(launch)
            self.spoil(_arrays(launch, (*request.inputs, *request.outputs))[-1])

        return dataclasses.replace(kernel, run=run)


def scale(out):
    if out.dtype != bool:
        out *= 1.002


def last_element(value):
    return lambda out: out.__setitem__((-1,) * out.ndim, value)


def last_bit_up(out):
    out[..., -1] = np.nextafter(out[..., -1], np.float32(np.inf))


class Inner(nn.Module):
    def forward(self, x):
        return tl.tanh(x)


TANH = Inner.forward.__code__.co_firstlineno + 1
X = np.random.default_rng(0).standard_normal((5, 4))


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.LayerNorm(4), Inner()), nn.Linear(4, 2))


@pytest.mark.parametrize("spoil", [scale, last_element(0), last_element(np.nan)])
@pytest.mark.parametrize("op", ["tanh", "tanh_backward"])
def test_a_wrong_kernel_is_found_with_its_line_and_module(backend, op, spoil):
    report = tl.compare(model(), X, devices=(backend, Spoiled(op, spoil)), backward=True)
    [found] = report.divergences
    assert not report.ok and not report and found is report.first_divergence
    assert (found.kind, found.op, found.module) == ("kernel", op, "1.1")
    assert (found.filename, found.lineno) == (__file__, TANH)
    assert found.max_error > 0
    assert f"{op} at " in str(report) and "identical inputs" in str(report)


def test_max_error_is_the_largest_difference():
    devices = ("numpy", Spoiled("add", last_element(10)))
    report = tl.compare(lambda x: x + 1, tl.tensor([1, 2]), devices=devices)
    assert report.first_divergence.max_error == 7


def test_backward_runs_only_if_asked_and_rtol_sets_the_tolerance():
    assert tl.compare(model(), X, devices=("numpy", Spoiled("tanh_backward", scale))).ok
    assert tl.compare(model(), X, devices=("numpy", Spoiled("tanh", scale)), rtol=0.01).ok


def test_a_primitive_inside_a_fused_op_is_blamed_on_that_op():
    report = tl.compare(model(), X, devices=("numpy", Spoiled("reduce", scale)))
    assert (report.first_divergence.op, report.first_divergence.module) == ("layer_norm", "1.0")


def test_the_faulty_device_may_be_the_one_that_holds_the_tensors():
    faulty = Spoiled("tanh", scale)
    report = tl.compare(model().to(faulty), tl.tensor(X), devices=("numpy", faulty))
    assert [found.op for found in report.divergences] == ["tanh"]


def test_a_huge_mask_value_hides_no_error():
    x = np.array([-1e9, -np.inf, np.nan, 1, 2, 3])
    assert not tl.compare(lambda x: x + 1, x, devices=("numpy", Spoiled("add", last_element(5)))).ok


def training(steps, dtype=None):
    config = tl.models.GPTConfig(vocab_size=16, context=8, layers=1, heads=2, dim=16, dropout=0.1)
    gpt = tl.models.GPT(config)
    optimizer = tl.optim.AdamW(gpt.parameters(), lr=3e-3, max_grad_norm=1.0)

    def train(batches):
        for batch in batches:
            with tl.autocast(tl.bfloat16, enabled=dtype is not None):
                loss = tl.cross_entropy(gpt(batch[:, :-1]), batch[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss

    return train, np.random.default_rng(1).integers(0, 16, (steps, 4, 9))


def test_twenty_honest_training_steps_agree(backend):
    reference = tl.create_backend("cpu" if backend.name == "numpy" else "numpy")
    report = tl.compare(*training(20), devices=(reference, backend))
    assert report.ok and report.first_divergence is None, str(report)
    assert report.ops > 20 * 50


def test_honest_mixed_precision_agrees():
    report = tl.compare(*training(3, tl.bfloat16), devices=("numpy", "cpu"))
    assert report.ok, str(report)


def test_a_wrong_update_in_place_is_found():
    report = tl.compare(*training(2), devices=("numpy", Spoiled("optimizer_step", scale)))
    assert [found.op for found in report.divergences] == ["optimizer_step"]


class PlainSums(NumpyBackend):
    """Honest, but adds in float32, one row at a time."""

    def plan(self, request):
        kernel = super().plan(request)
        if request.op != "reduce":
            return kernel

        def run(launch):
            x, out = _arrays(launch, (*request.inputs, *request.outputs))
            out[...] = np.cumsum(x, axis=1)[:, -1]

        return dataclasses.replace(kernel, run=run)


def test_a_sum_that_cancels_is_no_wrong_kernel():
    x = np.random.default_rng(0).standard_normal((64, 3))
    x, plain = x - x.mean(0), PlainSums()
    a, b = (tl.tensor(x, device=device).sum(0).numpy() for device in ("numpy", plain))
    assert np.abs(a - b).max() > 0.1 * np.abs(a).max()
    assert tl.compare(lambda x: x.sum(0), x, devices=("numpy", plain)).ok


def test_attention_that_has_become_one_hot_is_no_wrong_kernel():
    keys, values = np.random.default_rng(0).standard_normal((2, 1, 8, 1, 32))
    args = (10 * keys, keys, values)
    report = tl.compare(tl.attention, *args, devices=("numpy", "cpu"), backward=True)
    assert report.ok, str(report)


def test_rounding_that_grows_is_told_from_a_wrong_kernel():
    def chaos(x, steps):
        for _ in range(steps):
            x = 3.9 * x * (1 - x)
        return x

    devices = ("numpy", Spoiled("subtract", last_bit_up))
    assert tl.compare(chaos, np.array([0.3]), 5, devices=devices).ok
    found = tl.compare(chaos, np.array([0.3]), 100, devices=devices).first_divergence
    assert (found.kind, found.lineno) == ("rounding", chaos.__code__.co_firstlineno + 2)


@pytest.mark.parametrize(
    ("op", "choose"),
    [("topk", lambda x: tl.topk(x, 1).values), ("argmax", lambda x: x.argmax())],
)
def test_a_flipped_choice_is_reported_as_such(op, choose):
    devices = ("numpy", Spoiled("multiply", last_bit_up))
    report = tl.compare(lambda x: choose(x * 2), np.array([0.0, 1, 1]), devices=devices)
    assert [(found.kind, found.op) for found in report.divergences] == [("choice", op)]
    assert "flipped" in str(report)
    # A tie among the losers changes nothing.
    assert tl.compare(lambda x: choose(x * 2), np.array([5.0, 1, 1]), devices=devices).ok


def test_views_writes_packed_weights_and_compiled_functions_carry_over(backend):
    @tl.compile
    def scramble(x, rows):
        x[1:] += x[:-1]
        x[rows] = x[::-1][:2]
        return x.T

    def program(x, rows):
        m = tl.Matrix.from_inference_weights(X[:4])
        product = tl.Matrix.from_tensor(scramble(x, rows).T).dot_product(m)
        product.set(0, 0, 3.0)
        return product.scale(2.0), tl.zeros((0, 2)) + 1

    x, rows = tl.tensor(X), tl.tensor([0, 3])
    for _ in range(2):
        scramble(x.copy(), rows)
    assert tl.compare(program, x, rows, devices=(tl.create_backend("numpy"), backend)).ok
    assert not tl.compare(program, x, rows, devices=(backend, Spoiled("scatter", scale))).ok


def test_the_module_and_the_arguments_stay_as_they_are():
    module, x = model(), tl.ones((2, 4))
    assert tl.compare(module, x, devices=("numpy", "cpu"), backward=True).ok
    assert tl.compare(lambda x: x.fill_(5), x, devices=("numpy", "cpu")).ok
    assert all(p.grad is None for p in module.parameters())
    assert not x.requires_grad and x.tolist() == [[1] * 4] * 2


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (tl.exp, {"devices": "cpu"}, ValueError, "must be a pair"),
        (tl.exp, {"devices": ("cpu", "CPU")}, ValueError, "same instance"),
        (tl.exp, {"devices": ("cpu", "numpy:7")}, tl.BackendUnavailableError, "no device 7"),
        (tl.exp, {"rtol": -1}, ValueError, "rtol"),
        (tl.argmax, {"backward": True}, tl.AutogradError, "no result has a gradient"),
        (lambda x: x, {}, ValueError, "ran no op"),
        (lambda x: x + tl.ones(1, device="numpy"), {}, tl.BackendMismatchError, "add"),
        ("exp", {}, TypeError, "expected a function"),
    ],
)
def test_misuse_is_named(function, options, error, message):
    with pytest.raises(error, match=message):
        tl.compare(function, X, **{"devices": ("numpy", "cpu"), **options})
    assert sys.modules["tensorlab.engine.state"].state.interceptor is None
