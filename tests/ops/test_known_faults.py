"""Inputs that have broken other frameworks, with their right results written out."""

import numpy as np
import pytest

import tensorlab as tl
from tensorlab.testing import assert_close


def test_a_leading_axis_does_not_drift(backend):
    assert_close(tl.full((2**20, 2), 0.1).sum(axis=0), [104857.6] * 2, rtol=1e-5, atol=0)


def test_variance_does_not_cancel(backend):
    x = tl.tensor([40000.0, 40001, 40002, 40003])
    assert_close(tl.layer_norm(x), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_activations_do_not_overflow(backend):
    assert tl.tanh(tl.tensor([44.0, 100])).tolist() == [1, 1]
    assert_close(tl.gelu(tl.tensor([-14.0, 21]), approximate="tanh"), [0, 21], rtol=0, atol=1e-30)


def test_an_empty_product_shows_no_stale_memory(backend):
    assert tl.full((2, 3), 7.0).sum().item() == 42
    assert (tl.ones((2, 0)) @ tl.ones((0, 3))).tolist() == [[0, 0, 0], [0, 0, 0]]


def test_more_rows_than_a_grid_dimension(backend):
    assert_close(tl.softmax(tl.zeros((65537, 2))), 0.5)


def test_a_long_inner_loop(backend):
    assert (tl.ones((1, 70000)) @ tl.ones((70000, 1))).item() == 70000


@pytest.mark.slow
def test_more_than_two_to_the_31_elements(backend):
    column, row = tl.ones((65536, 1), dtype=tl.uint8), tl.ones((1, 32769), dtype=tl.uint8)
    launches = backend.stats().kernel_launches
    try:
        total = column + row
    except (tl.UnsupportedError, tl.OutOfMemoryError):
        assert backend.stats().kernel_launches == launches
    else:
        assert total[-1, -1].item() == 2
        assert total[::4369, ::4096].tolist() == [[2] * 9] * 16
        del total
    backend.empty_cache()


@pytest.mark.parametrize(
    "call",
    [
        lambda: tl.zeros((2**40, 2**40)),
        lambda: tl.zeros((2**25, 2**25)),
        lambda: tl.zeros(10**30),
        lambda: tl.arange(2**60),
        lambda: tl.eye(2**25),
        lambda: tl.rand((2**25, 2**25)),
        lambda: tl.broadcast_to(tl.ones(1), (2**25, 2**25)).numpy(),
        lambda: tl.repeat(tl.ones(2), 2**50),
        lambda: tl.repeat(tl.ones(2), [2**50, 1]),
        lambda: tl.pad(tl.ones(2), 2**50),
    ],
)
def test_an_absurd_size_is_refused(backend, call):
    with pytest.raises((tl.ShapeError, tl.OutOfMemoryError, tl.UnsupportedError)):
        call()
    assert (tl.ones(1) + 1).item() == 2


def test_repeated_indices_add_up(backend):
    table = tl.zeros((3, 1), requires_grad=True)
    tl.embedding(tl.tensor([1, 1, 0]), table).backward(tl.tensor([[1.0], [2], [4]]))
    assert table.grad.tolist() == [[4], [3], [0]]


@pytest.mark.parametrize("token", [3, -1])
def test_a_bad_token_id(backend, token):
    with pytest.raises(tl.InvalidIndexError):
        tl.embedding(tl.tensor([token]), tl.ones((3, 2))).numpy()


def test_strided_data(backend):
    array = np.array([[1.0, 2, 3], [4, 5, 6]], np.float32)
    assert tl.tensor(array.T).tolist() == [[1, 4], [2, 5], [3, 6]]
    assert tl.zeros((3, 2)).copy_(array.T).tolist() == [[1, 4], [2, 5], [3, 6]]
    weight = tl.tensor(array).T.requires_grad_()
    weight.grad = tl.tensor([[1.0, 2], [3, 4], [5, 6]])
    tl.optim.SGD([weight], lr=1.0).step()
    assert weight.tolist() == [[0, 2], [-1, 1], [-2, 0]]


def test_an_overlapping_write(backend):
    x = tl.tensor([[1, 2], [3, 4]])
    x += x.T
    assert x.tolist() == [[2, 5], [5, 8]]


def test_a_write_behind_a_saved_view(backend):
    x, w = tl.ones((2, 2)), tl.ones((2, 2), requires_grad=True)
    y = x.T @ w
    x += 1
    with pytest.raises(tl.AutogradError):
        y.sum().backward()


@pytest.mark.parametrize("listed", [1, 2])
def test_the_first_adamw_step_of_a_weight_listed_once_or_twice(backend, listed):
    w = tl.ones(1, requires_grad=True)
    w.grad = tl.full(1, 2.0)
    optimizer = tl.optim.AdamW([w] * listed, lr=0.1, weight_decay=0.01)
    optimizer.step()
    state = optimizer.state_dict()["state"][0]
    assert_close(tl.concat([w, state["exp_avg"], state["exp_avg_sq"]]), [0.899, 0.2, 0.004], atol=0)


class Descent(tl.optim.Optimizer):
    def __init__(self, params, lr, max_grad_norm):
        super().__init__(params, {"lr": lr}, max_grad_norm=max_grad_norm)

    @tl.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= p.grad


@pytest.mark.parametrize("kind", [tl.optim.SGD, Descent])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_whose_squares_overflow_are_clipped(backend, kind, compiled):
    w = tl.zeros(2, requires_grad=True)
    optimizer = kind([w], lr=1.0, max_grad_norm=1.0)

    def step(x):
        optimizer.zero_grad()
        (w * x).sum().backward()
        optimizer.step()

    run = tl.compile(step) if compiled else step
    for count, size in enumerate([1, 1e10, 1e19, 1e30, 1e37], 1):
        run(tl.tensor([3.0, 4.0]) * size)
        assert_close(w, [-0.6 * count, -0.8 * count])


@pytest.mark.parametrize("norm", [tl.layer_norm, tl.rms_norm])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_norm_of_rows_whose_squares_overflow(backend, norm, compiled):
    rows, dy = np.random.default_rng(0).normal(1, 1, (2, 6, 200)).astype(np.float32)
    sizes = np.float32([[1], [1e18], [1e19], [1e30], [1e37], [3e37]])
    rows[5] = 1  # its sum overflows too, and its variance is 0

    def run(x, weight, dy):
        y = norm(x + x, weight)  # compiled for a GPU, this is one kernel
        return y, *tl.grad((y * dy).sum(), (x, weight))

    def results(run, **options):
        operands = rows * sizes / 2, np.ones(200), dy
        y, dx, dweight = run(*(tl.tensor(x, requires_grad=True, **options) for x in operands))
        dx = dx.numpy()
        return (
            y.numpy(),
            dx / abs(dx).max(1, keepdims=True),
            np.log(abs(dx).max(1)),
            dweight.numpy(),
        )

    wanted, function = results(run, dtype=tl.float64, device="numpy"), tl.compile(run)
    for _ in range(1 + compiled):
        found = results(function if compiled else run, dtype=tl.float32)
    for x, y in zip(found, wanted, strict=True):
        np.testing.assert_allclose(x, y, 1e-4, 1e-4)


def test_a_variance_that_overflows_does_not_pass_for_a_result(backend):
    x = tl.tensor([[1e20, 1.0], [-1e20, 3.0]])
    assert_close(tl.nn.BatchNorm1d(2)(x), [[np.nan, -1], [np.nan, 1]])


def test_a_norm_of_doubles_whose_squares_overflow(backend):
    if tl.float64 in backend.dtypes:
        x = tl.tensor([[1e300, 3e300]], dtype=tl.float64)
        assert_close(tl.layer_norm(x), [[-1, 1]])


def test_the_last_partial_tile_of_keys(backend):
    values = tl.arange(33.0).reshape(1, 33, 1, 1)
    assert_close(tl.attention(tl.zeros((1, 1, 1, 1)), values, values), 16)


def test_logarithms_of_whole_powers_are_whole(backend):
    exponents = np.arange(-120, 121)
    assert tl.log2(tl.tensor(2.0**exponents)).tolist() == exponents.tolist()
    assert tl.log10(tl.tensor(10.0 ** np.arange(10))).tolist() == list(range(10))


def test_the_same_call_gives_the_same_bits(backend):
    def run():
        tl.manual_seed(3)
        table, ids = tl.randn((7, 131), requires_grad=True), tl.randint(0, 7, (1031,))
        hidden = tl.layer_norm(tl.embedding(ids, table), table[0], table[1])
        tl.cross_entropy(hidden @ table.T, ids).backward()
        return table.grad.numpy().tobytes()

    assert len({run() for _ in range(3)}) == 1
