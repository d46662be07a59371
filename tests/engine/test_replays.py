"""A replayed call does what the function does. An observer makes the function itself run."""

import contextlib
import gc
import os
import sys

import numpy as np
import pytest
from support import require_module

import tensorlab as tl
from tensorlab.engine import replays
from tensorlab.runtime.interface import runtime_of
from tensorlab.runtime.observers import Observer, observing
from tensorlab.testing import conformance

require_module("tensorlab.backends.cpu._kernels")


@pytest.fixture
def device(monkeypatch):
    """A new backend, on which the first call is recorded and the second is replayed."""
    monkeypatch.setattr(replays, "PATIENCE", 0)
    with tl.use_backend(tl.create_backend("cpu")) as backend:
        yield backend


def values(*shape, seed=0, **options):
    return tl.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32), **options)


def functions_called(call):
    called = set()
    sys.setprofile(lambda frame, event, arg: called.add(frame.f_code.co_qualname))
    try:
        call()
    finally:
        sys.setprofile(None)
    return called


def outcome(case, device, seed):
    """The results and gradients of a case, and what it cost."""
    rng = np.random.default_rng(seed)
    inputs = [x.place(x.draw(rng), device) for x in case.inputs]
    pairs = zip(inputs, case.inputs, strict=True)
    free = [x for x, given in pairs if x.dtype.kind in "fV" and not given.constant]
    for x in free if case.gradient else ():
        x.requires_grad = True
    tl.manual_seed(seed)
    device.reset_stats()
    result = case.run(*inputs)
    results = list(result) if isinstance(result, (tuple, list)) else [result]
    for y in results:
        if y.requires_grad:
            y.backward(tl.rand_like(y), retain_graph=True)
    found = [*results, *(x.grad for x in free if x.grad is not None)]
    counts = device.stats()
    costs = counts.kernel_launches, counts.buffer_allocations, counts.peak_bytes
    return [(y.dtype, y.shape, y.numpy().tobytes()) for y in found], costs


def cases():
    table = [case for case in conformance.select(small=True) if case.raises is None]
    if os.environ.get("TENSORLAB_TEST_EXHAUSTIVE"):
        return table
    return list({case.op: case for case in sorted(table, key=lambda c: bool(c.gradient))}.values())


@pytest.mark.slow
def test_every_op_gives_the_same_bits_and_counts_on_new_values_and_keeps_no_memory(device):
    for case in cases():
        outcome(case, device, 0), outcome(case, device, 1)  # these record the op, then its rules
        replayed = outcome(case, device, 2)
        with observing(Observer()):
            assert replayed == outcome(case, device, 2), case.name
        if device.stats().live_bytes:
            gc.collect()
        assert device.stats().live_bytes == 0, case.name


def test_a_repeated_op_and_its_rule_run_none_of_their_python(device):
    x = values(3, 4, requires_grad=True)

    def step():
        return tl.grad(tl.layer_norm(x), x, gradient=x.detach())

    op, rule = "layer_norm", "_norm.<locals>.rule"
    assert [functions_called(step) & {op, rule} for _ in range(3)] == [{op, rule}, {rule}, set()]


def test_a_replay_follows_its_operands_to_other_rows(device):
    x, y = values(5, 4), values(5, 4, seed=1)
    for i in range(1, 5):
        assert tl.roll(x[i], 1).tolist() == np.roll(x.numpy()[i], 1).tolist()
        assert (x[i] - y[5 - i]).tolist() == (x.numpy()[i] - y.numpy()[5 - i]).tolist()
        assert (x[i] - x[5 - i]).tolist() == (x.numpy()[i] - x.numpy()[5 - i]).tolist()


def test_a_write_is_replayed_only_for_operands_that_overlap_as_before(device):
    for source in (slice(6, 9), slice(0, 3), slice(1, 4)) * 2:
        x, expected = tl.arange(9.0), np.arange(9.0)
        x[1:4] += x[source]
        expected[1:4] += expected[source].copy()
        assert x.tolist() == expected.tolist()


def test_a_replayed_write_spoils_a_saved_value(device):
    for _ in range(3):
        w, x = values(3, requires_grad=True), values(3)
        y = (w * x).sum()
        x += 1
        with pytest.raises(tl.AutogradError, match="written after"):
            y.backward()


def test_a_recorded_write_keeps_what_a_replay_saved(device):
    for _ in range(3):
        w = values(3, requires_grad=True)
        h = w * 1.0
        y = (h * h).sum()
        h[1:] += 1
        y.backward()
        assert w.grad.tolist() == (2 * w.numpy()).tolist()


def test_numbers_that_are_equal_but_differ_are_told_apart(device):
    x, n = tl.ones(1), tl.ones(1, dtype=tl.int32)
    for _ in range(2):
        assert [(x / zero).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]
        assert [(n * one).dtype for one in (1, 1.0)] == [tl.int32, tl.float32]
        tl.sum(x, 0)
        with pytest.raises(tl.DTypeError, match="axis"):
            tl.sum(x, False)


def test_gradients_go_to_each_operand_whichever_are_the_same_object(device):
    for _ in range(3):
        a = tl.tensor([3.0], requires_grad=True)
        b = a.detach().requires_grad_()
        assert tl.grad(a * a, a)[0].item() == 6
        assert [g.item() for g in tl.grad(a * b, [a, b])] == [3, 3]
        assert tl.grad(a * a.detach(), a)[0].item() == 3
        with tl.no_grad():
            assert not (a * a).requires_grad


def test_a_replayed_op_has_its_second_derivative(device):
    def curvature(block):
        x = values(2, 3, requires_grad=True)
        with block:
            (slope,) = tl.grad((tl.softmax(x, 0) ** 3).sum(), x, create_graph=True)
            return tl.grad((slope * slope).sum(), x)[0].tolist()

    expected = curvature(observing(Observer()))
    assert [curvature(contextlib.nullcontext()) for _ in range(3)] == [expected] * 3


def test_a_replay_counts_a_wait_and_heeds_the_memory_limit(device):
    x = values(64)
    for _ in range(3):
        before = device.stats()
        tl.roll(x, 1)
        device.synchronize()
        assert (device.stats() - before).synchronizations == 1
    runtime_of(device).pool.limit = x.nbytes
    with pytest.raises(tl.OutOfMemoryError):
        tl.roll(x, 1)


def test_a_call_that_draws_random_numbers_draws_again(device):
    q = values(1, 8, 1, 4)
    assert len({str(tl.attention(q, q, q, dropout=0.5).tolist()) for _ in range(3)}) == 3


def test_a_replay_still_checks_indices_and_heeds_autocast(device):
    x = values(2, 2)
    for _ in range(2):
        tl.take(x, tl.tensor([1]), 0), x @ x
    with pytest.raises(tl.InvalidIndexError):
        tl.take(x, tl.tensor([2]), 0)
    with tl.autocast():
        assert (x @ x).dtype == tl.bfloat16


@pytest.mark.parametrize("patience", [0, 100])  # recorded, and only counted
def test_a_users_op_does_not_keep_its_model_alive(device, monkeypatch, patience):
    class Model:
        def __init__(self):
            self.weight, self.slope = values(64, requires_grad=True), 0.5
            self.activation = tl.elementwise(lambda x: x * self.slope)

    monkeypatch.setattr(replays, "PATIENCE", patience)
    model = Model()
    for _ in range(3):
        model.activation(model.weight).sum().backward()
    assert model.weight.grad.tolist() == [1.5] * 64
    del model
    gc.collect()
    assert device.stats().live_bytes == 0
