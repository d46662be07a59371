"""What Matrix promises about transfers and memory, and that its host copies never go stale."""

import contextlib

import numpy as np
import pytest

import tensorlab as tl
from tensorlab import Matrix


@contextlib.contextmanager
def costs(backend, uploads=0, downloads=0):
    before = backend.stats()
    yield
    used = backend.stats() - before
    assert (used.host_to_device_transfers, used.device_to_host_transfers) == (uploads, downloads)
    assert used.synchronizations <= downloads


def counting(rows, cols):
    return np.arange(rows * cols, dtype=np.float32).reshape(rows, cols)


def test_any_layout_is_copied_in_and_out(backend):
    a = counting(2, 3)
    for source in (a.T, a[::-1, ::2], a.astype(">f8"), a.astype(int), a.tolist()):
        with costs(backend, uploads=1, downloads=1):
            assert np.asarray(Matrix.from_numpy(source)).tolist() == np.asarray(source).tolist()
    matrix = Matrix.from_numpy(a)
    a[0, 0] = matrix.to_numpy()[0, 1] = 9
    assert matrix.read_f32().tolist() == [0, 1, 2, 3, 4, 5]
    assert (matrix.rows, matrix.cols, matrix.shape, matrix.device) == (2, 3, (2, 3), backend)


def test_filling_and_copying_stay_on_the_device(backend):
    with costs(backend):
        zeros, filled, drawn = Matrix(2, 3), Matrix(2, 3), Matrix(40, 50)
        filled.fill(1.5)
        drawn.randomize(-2, 3)
        copied = filled.copy()
        assert repr(zeros) == f"Matrix(2, 3, device={backend.name})"
    assert zeros.read_f32().tolist() == [0] * 6
    assert copied.read_f32().tolist() == [1.5] * 6
    values = drawn.read_f32()
    assert -2 <= values.min() < -1.9 and 2.9 < values.max() < 3
    tl.manual_seed(0)
    drawn.randomize(-2, 3)
    assert (drawn.read_f32() == values).all()


def test_a_run_of_gets_is_one_download(backend):
    matrix = Matrix.from_numpy(counting(4, 5))
    with costs(backend, downloads=1):
        assert [matrix.get(*at) for at in np.ndindex(4, 5)] == list(range(20))


def test_a_run_of_sets_is_one_upload_when_next_used(backend):
    matrix, expected = Matrix.from_numpy(counting(4, 5)), counting(4, 5)
    with costs(backend):
        for row, col, value in [(0, 0, 7), (3, 4, -1), (0, 0, 8), (1, 2, np.inf)]:
            matrix.set(row, col, value)
            expected[row, col] = value
    with costs(backend, uploads=1):
        doubled, again = matrix + matrix, matrix.copy()
    assert (doubled.to_numpy() == 2 * expected).all() and (again.to_numpy() == expected).all()


def test_gets_and_sets_in_turn_cost_one_transfer_each_way(backend):
    matrix = Matrix.from_numpy(counting(3, 3))
    with costs(backend, uploads=1, downloads=1):
        for at in np.ndindex(3, 3):
            matrix.set(*at, matrix.get(*at) + 0.1)
        assert matrix.get(2, 2) == float(np.float32(8.1))
        result = matrix.copy()
    np.testing.assert_allclose(result.to_numpy(), counting(3, 3) + 0.1)


@pytest.mark.parametrize("strided", [False, True])
def test_whole_reads_and_writes_are_one_transfer(backend, strided):
    matrix = Matrix.from_tensor(tl.zeros((3, 2)).T if strided else tl.zeros((4, 3))[1:3])
    with costs(backend, uploads=1):
        matrix.write_f32(np.arange(6))
    with costs(backend, downloads=1):
        found = matrix.read_f32()
    assert found.dtype == np.float32 and found.tolist() == [0, 1, 2, 3, 4, 5]


def _update(matrix):
    gradient = Matrix.from_numpy(np.full((2, 2), -4))
    config = tl.OptimizerUpdateConfig("sgd", 1.0)
    matrix.optimizer_update(gradient, gradient, gradient, Matrix(1, 1), config)


WRITES = {
    "fill": lambda matrix: matrix.fill(5),
    "set": lambda matrix: [matrix.set(*at, 5) for at in np.ndindex(2, 2)],
    "write_f32": lambda matrix: matrix.write_f32([5] * 4),
    "randomize": lambda matrix: matrix.randomize(5, 5),
    "update": _update,
    "view": lambda matrix: matrix.tensor.T.fill_(5),
    "another matrix": lambda matrix: WRITES["set"](Matrix.from_tensor(matrix.tensor.T)),
}


@pytest.mark.parametrize("write", WRITES)
def test_every_write_drops_the_host_copy_and_the_packed_one(backend, write):
    weights, x = Matrix.from_inference_weights(np.ones((2, 2))), Matrix.from_numpy(np.ones((7, 2)))
    assert weights.get(1, 0) == 1 and (x @ weights).get(0, 0) == 2
    WRITES[write](weights)
    assert (x @ weights).get(0, 0) == 10 and weights.get(1, 0) == 5


def test_moving_a_module_drops_the_copies_of_its_parameters():
    layer = tl.nn.Module()
    layer.weight = tl.nn.Parameter(np.ones((2, 2)))
    matrix = Matrix.from_tensor(layer.weight)
    assert matrix.get(0, 0) == 1
    layer.to("numpy")
    with tl.no_grad():
        layer.weight.fill_(3)
    layer.weight._buffer.version = 0  # as it was for the first copy
    assert matrix.get(0, 0) == 3


def test_a_pending_set_comes_before_later_writes_and_reads(backend):
    matrix = Matrix(2, 2)
    row = matrix.tensor[1]
    matrix.set(1, 1, 3)
    assert row.tolist() == [0, 3]
    matrix.set(0, 0, 4)
    matrix.write_f32([1, 1, 1, 1])
    assert matrix.read_f32().tolist() == [1, 1, 1, 1]


def test_free_and_garbage_collection_release_at_once():
    backend = tl.create_backend("cpu")
    kept, dropped = (Matrix.from_inference_weights(np.ones((3, 3)), device=backend) for _ in "ab")
    kept.set(0, 0, 1)
    kept.free()
    kept.free()
    del dropped
    assert backend.stats().live_buffers == backend.stats().live_bytes == 0
    other = Matrix(3, 3, device=backend)
    for use in (kept.to_numpy, lambda: kept.get(0, 0), lambda: other + kept, lambda: kept.rows):
        with pytest.raises(tl.TensorlabError, match="freed"):
            use()
