"""SGD, AdamW and the schedule."""

import copy
import math

import numpy as np
import pytest
from support import require_module

import tensorlab as tl


def parameter(values, gradient=None, **options):
    x = tl.tensor(values, requires_grad=True, **{"dtype": tl.float32, **options})
    if gradient is not None:
        x.grad = tl.tensor(gradient, dtype=x.dtype, device=x.device)
    return x


@pytest.mark.parametrize(
    "name, settings, limit",
    [
        ("SGD", {}, None),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, 8.0),
        ("AdamW", {}, None),
        ("AdamW", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}, 8.0),
    ],
)
def test_steps_match_pytorch(backend, name, settings, limit):
    torch, rng = require_module("torch"), np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(5, 7), (33,), (), (0, 2)]]
    ours = [parameter(array) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]

    def groups(params):
        return [{"params": params[:2]}, {"params": params[2:], "lr": 0.02, "weight_decay": 0}]

    def share(step):
        return (step + 1) / 3 if step < 3 else (1 + math.cos(math.pi * min(step - 3, 7) / 7)) / 2

    optimizer = getattr(tl.optim, name)(groups(ours), lr=0.1, max_grad_norm=limit, **settings)
    reference = getattr(torch.optim, name)(groups(theirs), lr=0.1, **settings)
    schedules = [
        tl.optim.WarmupCosine(optimizer, warmup_steps=3, total_steps=10),
        torch.optim.lr_scheduler.LambdaLR(reference, share),
    ]
    for step in range(12):
        for position, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            gradient = np.array(rng.normal(size=x.shape) * (0.5 + step % 2))
            skipped = position == 1 and step in (0, 4)  # so that the step counts differ
            x.grad = None if skipped else tl.tensor(gradient)
            y.grad = None if skipped else torch.tensor(gradient)
        if limit:
            torch.nn.utils.clip_grad_norm_(theirs, limit)
        for stepper in (optimizer, reference, *schedules):
            stepper.step()
        assert schedules[0].get_last_lr() == pytest.approx(schedules[1].get_last_lr())
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x.numpy(), y.detach().numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "listing", [lambda w: [w], lambda w: [w, w], lambda w: [{"params": w}, {"params": [w]}]]
)
def test_the_first_adamw_step_of_a_weight_however_often_it_is_listed(backend, listing):
    w = parameter([1], [2])
    optimizer = tl.optim.AdamW(listing(w), lr=0.1, weight_decay=0.01)
    optimizer.step()
    state = optimizer.state_dict()["state"][0]
    found = [x.item() for x in (w, state["exp_avg"], state["exp_avg_sq"])]
    assert found == pytest.approx([0.899, 0.2, 0.004], rel=1e-6)


@pytest.mark.parametrize("gradient", [[3e38, 3e38], [math.nan, 1], [math.inf, 1]])
def test_a_norm_that_is_not_finite_skips_the_step(backend, gradient):
    w = parameter([1, 2], gradient)
    optimizer = tl.optim.AdamW([w], lr=0.1, max_grad_norm=1)
    optimizer.step()
    assert w.tolist() == [1, 2] and optimizer.state[w]["exp_avg_sq"].tolist() == [0, 0]


def test_strided_parameters_and_gradients(backend):
    values = [[1.0, 2, 3], [4, 5, 6]]
    strided, dense = tl.nn.Parameter(tl.tensor(values).T), parameter(np.transpose(values))
    strided.grad, dense.grad = tl.tensor(np.transpose(values)), tl.tensor(values).T
    tl.optim.SGD([strided, dense], lr=0.5).step()
    assert strided.tolist() == dense.tolist() == [[0.5, 2], [1, 2.5], [1.5, 3]]


def test_a_gradient_may_be_a_view_of_its_parameter():
    w = parameter([[1, 2], [3, 4]])
    w.grad = w.detach().T
    tl.optim.SGD([w], lr=1).step()
    assert w.tolist() == [[0, -1], [1, 0]]


def test_a_step_moves_nothing_and_waits_for_nothing(backend):
    optimizer = tl.optim.AdamW([parameter([1], [2]), parameter([3], [4])], max_grad_norm=1)
    before = backend.stats()
    optimizer.step()
    used = backend.stats() - before
    assert used.host_to_device_transfers == used.device_to_host_transfers == 0
    assert used.synchronizations == 0


def test_half_parameters_have_float32_moments():
    w = parameter([1], [1e-4], dtype=tl.float16)  # the gradient's square is 0 in float16
    optimizer = tl.optim.AdamW([w], lr=0.25, weight_decay=0)
    optimizer.step()
    assert w.item() == 0.75 and optimizer.state[w]["exp_avg_sq"].dtype == tl.float32


def test_zero_grad():
    w = parameter([1], [2])
    optimizer, gradient = tl.optim.SGD([w]), w.grad
    optimizer.zero_grad(set_to_none=False)
    assert w.grad is gradient and gradient.item() == 0
    optimizer.zero_grad()
    optimizer.step()
    assert w.grad is None and w.item() == 1


def trained(w, optimizer, schedule, steps):
    for _ in range(steps):
        w.grad = w.detach() * w.detach()
        optimizer.step()
        schedule.step()
    return w.tolist()


def training(w):
    optimizer = tl.optim.AdamW([w], lr=0.1)
    return (
        w,
        optimizer,
        tl.optim.WarmupCosine(optimizer, warmup_steps=2, total_steps=8, min_lr=0.01),
    )


def test_a_restored_state_continues_with_the_same_bits():
    first = training(parameter([1, 2]))
    second = training(parameter(trained(*first, 3)))
    second[1].load_state_dict(first[1].state_dict())
    assert second[2].state_dict() == first[2].state_dict() == {"step": 3}
    assert trained(*first, 7) == trained(*second, 7)
    assert second[2].get_last_lr() == [0.01]


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("param_groups"),
        lambda state: state["param_groups"][0].update(params=[0, 1]),
        lambda state: state["param_groups"][0].update(lr=-1),
        lambda state: state["state"][0].update(exp_avg=np.zeros(3)),
        lambda state: state["state"][0].pop("exp_avg"),
        lambda state: state["state"].update({-1: state["state"].pop(0)}),
    ],
)
def test_a_damaged_state_is_refused_whole(damage):
    first, second = training(parameter([1, 2])), training(parameter([1, 2]))
    assert trained(*first, 2) == trained(*second, 2)
    state = copy.deepcopy(first[1].state_dict())
    damage(state)
    with pytest.raises(tl.FormatError):
        second[1].load_state_dict(state)
    assert trained(*first, 2) == trained(*second, 2)


def test_state_follows_a_model_that_moves():
    layer = tl.nn.Module()
    layer.weight = tl.nn.Parameter([1.0, 2.0])
    moved, still = training(layer.weight), training(parameter([1, 2]))
    trained(*moved, 2)
    layer.to("numpy", dtype=tl.float64)
    assert trained(*moved, 2) == pytest.approx(trained(*still, 4))


def test_bad_arguments():
    w = parameter([1], [1])
    for make, error in [
        (lambda: tl.optim.SGD(w), tl.DTypeError),
        (lambda: tl.optim.SGD([]), ValueError),
        (lambda: tl.optim.SGD([w * 2]), tl.AutogradError),
        (lambda: tl.optim.SGD([tl.tensor([1])]), tl.DTypeError),
        (lambda: tl.optim.SGD([{"params": [w]}, w]), ValueError),
        (lambda: tl.optim.SGD([w], lr=-1), ValueError),
        (lambda: tl.optim.AdamW([w], betas=(0.9, 1)), ValueError),
        (lambda: tl.optim.AdamW([w], max_grad_norm=0), ValueError),
        (lambda: tl.optim.WarmupCosine([w], warmup_steps=1, total_steps=2), tl.DTypeError),
        (
            lambda: tl.optim.WarmupCosine(tl.optim.SGD([w]), warmup_steps=3, total_steps=2),
            ValueError,
        ),
    ]:
        with pytest.raises(error):
            make()
    optimizer = tl.optim.SGD([{"params": [w]}, {"params": [parameter([1], [1])]}])
    optimizer.param_groups[1]["lr"] = math.nan
    with pytest.raises(ValueError, match="lr"):
        optimizer.step()
    assert w.item() == 1
