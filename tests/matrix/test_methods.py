"""Every computing method of Matrix, against float64 NumPy that shares no code with it."""

import functools
import math

import numpy as np
import pytest

import tensorlab as tl
from tensorlab import Matrix


def data(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32).astype(float)


def check(matrix, expected, tolerance=2e-5):
    found = matrix.to_numpy()
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def up(*arrays):
    return [Matrix.from_numpy(array) for array in arrays]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x, gamma, beta, eps):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + eps) * gamma + beta


def attention(q, k, v, heads):
    width, out = q.shape[1] // heads, np.empty_like(q)
    for cols in (slice(h * width, (h + 1) * width) for h in range(heads)):
        for t in range(len(q)):
            out[t, cols] = softmax(k[: t + 1, cols] @ q[t, cols] / width**0.5) @ v[: t + 1, cols]
    return out


def differences(function, arrays, dy):
    """The gradient of sum(function(*arrays) * dy) for each array, by central differences."""
    gradients = [np.empty_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            kept, sums = array[index], []
            for change in (1e-6, -1e-6):
                array[index] = kept + change
                sums.append((function(*arrays) * dy).sum())
            array[index], gradient[index] = kept, (sums[0] - sums[1]) / 2e-6
    return gradients


@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (7, 13, 65), (2, 0, 3), (0, 3, 2)])
def test_products(backend, m, k, n):
    a, b, bias = data(m, k), data(k, n, seed=1), data(1, n, seed=2)
    x, row = up(a, bias)
    for weights in (Matrix.from_numpy(b), Matrix.from_inference_weights(b)):
        check(x.dot_product(weights), a @ b)
        check(x @ weights, a @ b)
        check(x.linear_bias_gelu(weights, row), gelu(a @ b + bias))


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_batched_product(backend, transpose_a, transpose_b):
    a, b = data(3, 2, 5), data(3, 5, 4)
    stored_a, stored_b = a.mT if transpose_a else a, b.mT if transpose_b else b
    x, y = up(*(items.reshape(-1, items.shape[2]) for items in (stored_a, stored_b)))
    sizes = (*stored_a.shape[1:], *stored_b.shape[1:])
    check(x.batched_dot_product(y, 3, *sizes, transpose_a, transpose_b), (a @ b).reshape(6, 4))


def test_permute_batch_heads(backend):
    merged = data(2 * 3, 4 * 5)
    expected = np.empty((2 * 4 * 3, 5))
    for b, t, h in np.ndindex(2, 3, 4):
        expected[(b * 4 + h) * 3 + t] = merged[b * 3 + t, h * 5 : (h + 1) * 5]
    split = Matrix.from_numpy(merged).permute_batch_heads(2, 3, 4, 5, True)
    check(split, expected, 0)
    check(split.permute_batch_heads(2, 3, 4, 5, False), merged, 0)


@pytest.mark.parametrize("shape", [(1, 1), (5, 17), (0, 3)])
def test_arithmetic(backend, shape):
    a, b, bias = data(*shape), data(*shape, seed=1), data(1, shape[1], seed=2)
    x, y, row = up(a, b, bias)
    for found, expected in [
        (x.add(y), a + b),
        (x + y, a + b),
        (x.subtract(y), a - b),
        (x - y, a - b),
        (x.element_wise_multiply(y), a * b),
        (x * y, a * b),
        (x.scale(-2), a * -2),
        (0.5 * x, a * 0.5),
        (np.float32(3) * x, a * 3),
        (x.add_row_bias(row), a + bias),
        (x.sum_rows(), a.sum(0, keepdims=True)),
        (x.transpose(), a.T),
        (x.apply_glu(y), a * sigmoid(b)),
        (x.apply_swiglu(y), a * b * sigmoid(b)),
        (x.scale(100).apply_softmax(), softmax((a * 100).astype(np.float32).astype(float))),
    ]:
        check(found, expected)


def test_copies_share_nothing(backend):
    a = data(4, 3)
    (x,) = up(a)
    copies = [x.copy(), x.transpose(), x.extract_batch(1, 3), x.apply_activation("linear")]
    x.fill(0)
    for found, expected in zip(copies, [a, a.T, a[1:3], a], strict=True):
        check(found, expected, 0)


ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "swish": lambda x: x * sigmoid(x),
    "gelu": gelu,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_named_activations_and_their_derivatives(backend, name):
    a, function = np.concatenate([data(3, 4) * 2, [[-100, -14, 44, 100]]]), ACTIVATIONS[name]
    (x,) = up(a)
    check(x.apply_activation(name), function(a))
    slope = (function(a + 1e-6) - function(a - 1e-6)) / 2e-6
    check(x.apply_activation(f"{name}_derivative"), slope)


def test_our_functions_run_on_the_device_and_others_on_the_host(backend):
    a = data(3, 4)
    (x,) = up(a)
    for function, expected, fallbacks in [
        (tl.relu, np.maximum(a, 0), 0),
        (functools.partial(tl.gelu, approximate="tanh"), gelu(a), 0),
        (tl.nn.ReLU(), np.maximum(a, 0), 0),
        (tl.elementwise(lambda v: v * v), a * a, 0),
        (math.atan, np.arctan(a), 1),
        (lambda v: v if v > 0 else 0, np.maximum(a, 0), 1),
    ]:
        before = backend.stats()
        result = x.apply_activation(function)
        used = backend.stats() - before
        assert used.host_fallbacks == fallbacks
        assert used.device_to_host_transfers == used.host_to_device_transfers == fallbacks
        check(result, expected)


def test_layer_norm_and_its_backward(backend):
    arrays, dy = [data(3, 7) + 5, data(1, 7), data(1, 7, seed=1)], data(3, 7, seed=2)
    x, gamma, beta, dout = up(*arrays, dy)
    check(x.layer_norm(gamma, beta, 0.1), layer_norm(*arrays, 0.1))
    found = x.layer_norm_backward(gamma, dout, 0.1)
    expected = differences(lambda *args: layer_norm(*args, 0.1), arrays, dy)
    for matrix, gradient in zip((found.input, found.gamma, found.beta), expected, strict=True):
        check(matrix, gradient)


def test_causal_attention_and_its_backward(backend):
    *arrays, dy = (data(5, 6, seed=seed) for seed in range(4))
    q, k, v, dout = up(*arrays, dy)
    check(q.causal_self_attention(k, v, 2), attention(*arrays, 2))
    found = q.causal_self_attention_backward(k, v, dout, 2)
    expected = differences(lambda *args: attention(*args, 2), arrays, dy)
    for matrix, gradient in zip((found.query, found.key, found.value), expected, strict=True):
        check(matrix, gradient)


def test_cached_attention_equals_causal_and_ignores_unused_rows(backend):
    arrays = [data(5, 6, seed=seed) for seed in range(3)]
    caches, expected = up(*np.full((2, 7, 6), np.nan)), attention(*arrays, 2)
    for t in range(5):
        q, k, v = up(*(array[t : t + 1] for array in arrays))
        check(q.cached_self_attention(k, v, *caches, t, 2), expected[t : t + 1])
    for cache, rows in zip(caches, arrays[1:], strict=True):
        check(cache, np.concatenate([rows, np.full((2, 6), np.nan)]), 0)


def test_embeddings_take_every_kind_of_indices(backend):
    a = data(3, 4)
    table, gradient = up(a, [[1], [2], [4]])
    ids = [1, 1, 0]
    for indices in (ids, np.array(ids), tl.tensor(ids), Matrix.from_numpy([[1], [1], [0]])):
        check(table.embedding_lookup(indices), a[ids], 0)
        check(gradient.embedding_gradient(indices, 3), np.array([[4], [3], [0]]), 0)
    check(table.embedding_lookup([]), a[:0])
    check(Matrix(0, 2).embedding_gradient([], 3), np.zeros((3, 2)))


@pytest.mark.parametrize("bad", [3, -1, 0.5, math.nan, 1e20])
def test_a_bad_row_number_raises_by_the_next_read(backend, bad):
    table, indices = up(data(3, 1), [[0], [1], [bad]])
    with pytest.raises(tl.InvalidIndexError):
        table.embedding_lookup(indices).to_numpy()
    with pytest.raises(tl.InvalidIndexError):
        table.embedding_gradient(indices, 3).to_numpy()
    check(table + table, 2 * data(3, 1))


@pytest.mark.parametrize("kind", tl.OptimizerUpdateKind)
@pytest.mark.parametrize("limit, total", [(0, math.nan), (2, 3), (2, 25), (2, 0), (2, math.inf)])
def test_optimizer_update(backend, kind, limit, total):
    p, g, m, v = data(3, 5), data(3, 5, seed=1), data(3, 5, seed=2), data(3, 5, seed=3) ** 2
    weights, gradient, first, second, squares = up(p, g, m, v, [[total]])
    config = tl.OptimizerUpdateConfig(kind, 0.1, 0.8, 0.9, 1e-3, 0.05, 0.36, 0.19, limit)
    before = backend.stats()
    weights.optimizer_update(gradient, first, second, squares, config)
    used = backend.stats() - before
    assert (used.kernel_launches, used.device_to_host_transfers, used.synchronizations) == (1, 0, 0)
    if total != math.inf:
        direction = g * (limit / total**0.5 if limit and total > limit**2 else 1)
        if kind == "momentum":
            direction = m = 0.8 * m + direction
        elif kind == "adamw":
            m, v = 0.8 * m + 0.2 * direction, 0.9 * v + 0.1 * direction**2
            direction = (m / 0.36) / (np.sqrt(v / 0.19) + 1e-3)
        p = p * (1 - 0.1 * 0.05) - 0.1 * direction
    for found, expected in [(weights, p), (first, m), (second, v), (gradient, g)]:
        check(found, expected)


def test_strided_matrices_act_like_dense_ones(backend):
    a = data(3, 4)
    x, gradient = Matrix.from_tensor(tl.tensor(a.T).T), Matrix.from_numpy(a)
    check(x @ x.transpose(), a @ a.T)
    check(x.apply_softmax(), softmax(a))
    x.optimizer_update(gradient, x, x, Matrix(1, 1), tl.OptimizerUpdateConfig("sgd", 0.25))
    check(x, a * 0.75)


def test_gradients_flow_through(backend):
    arrays, dy = [data(3, 4), data(4, 2), data(1, 2)], data(3, 2, seed=1)
    tensors = [tl.tensor(array, requires_grad=True) for array in arrays]
    x, weights, bias = map(Matrix.from_tensor, tensors)
    assert x.tensor is tensors[0]
    x.linear_bias_gelu(weights, bias).tensor.backward(tl.tensor(dy))
    expected = differences(lambda x, w, b: gelu(x @ w + b), arrays, dy)
    for tensor, gradient in zip(tensors, expected, strict=True):
        check(Matrix.from_tensor(tensor.grad), gradient)


def test_a_matrix_stays_float32_under_autocast():
    a = data(4, 4)
    x, bias = up(a, a[:1])
    with tl.autocast(tl.bfloat16):
        check(x @ x, a @ a, 0.03)
        check(x.linear_bias_gelu(x, bias), gelu(a @ a + a[:1]), 0.03)
        check(x.batched_dot_product(x, 1, 4, 4, 4, 4), a @ a, 0.03)
