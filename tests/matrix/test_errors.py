"""Matrix refuses bad input with a typed error that names the method, before any work."""

import math

import pytest

import tensorlab as tl
from tensorlab import Matrix as M  # noqa: N817

CONFIG = tl.OptimizerUpdateConfig()
SHAPE, INDEX, TYPE = tl.ShapeError, tl.InvalidIndexError, tl.DTypeError

# Each is a method of a (2, 4) matrix. A tuple among the arguments is a matrix of that shape.
BAD_CALLS = [
    ("dot_product", [(2, 4)], SHAPE),
    ("dot_product", [3.0], TYPE),
    ("add", [(1, 4)], SHAPE),
    ("subtract", [(2, 1)], SHAPE),
    ("element_wise_multiply", [(4, 2)], SHAPE),
    ("scale", ["2"], TYPE),
    ("add_row_bias", [(2, 4)], SHAPE),
    ("linear_bias_gelu", [(4, 3), (1, 4)], SHAPE),
    ("batched_dot_product", [(4, 2), 2, 2, 4, 2, 2], SHAPE),
    ("batched_dot_product", [(4, 2), 2, 1, 4, 2, 2], SHAPE),
    ("permute_batch_heads", [1, 2, 3, 2, True], SHAPE),
    ("extract_batch", [1, 1], INDEX),
    ("extract_batch", [-1, 1], INDEX),
    ("extract_batch", [0, 3], INDEX),
    ("get", [2, 0], INDEX),
    ("get", [0, -1], INDEX),
    ("get", [0.0, 0], TYPE),
    ("set", [0, 4, 1.0], INDEX),
    ("write_f32", [[1.0] * 7], SHAPE),
    ("randomize", [1, 0], ValueError),
    ("randomize", [0, math.inf], ValueError),
    ("apply_activation", ["rellu"], ValueError),
    ("apply_activation", [3], TYPE),
    ("apply_glu", [(2, 2)], SHAPE),
    ("apply_swiglu", [(1, 4)], SHAPE),
    ("layer_norm", [(1, 4), (4, 1), 1e-5], SHAPE),
    ("layer_norm", [(1, 4), (1, 4), -1.0], ValueError),
    ("layer_norm_backward", [(1, 4), (1, 4), 1e-5], SHAPE),
    ("causal_self_attention", [(2, 4), (2, 4), 3], SHAPE),
    ("causal_self_attention", [(2, 4), (2, 4), 0], SHAPE),
    ("causal_self_attention_backward", [(2, 4), (2, 4), (1, 4), 2], SHAPE),
    ("cached_self_attention", [(1, 4), (1, 4), (3, 4), (3, 4), 0, 2], SHAPE),
    ("embedding_lookup", [[0, 2]], INDEX),
    ("embedding_lookup", [[-1]], INDEX),
    ("embedding_lookup", [(1, 2)], SHAPE),
    ("embedding_gradient", [[0], 3], SHAPE),
    ("embedding_gradient", [[0, 3], 3], INDEX),
    ("optimizer_update", [(2, 4), (2, 4), (4, 2), (1, 1), CONFIG], SHAPE),
    ("optimizer_update", [(2, 4), (2, 4), (2, 4), (1, 2), CONFIG], SHAPE),
    ("optimizer_update", [(2, 4), (2, 4), (2, 4), (1, 1), "adamw"], TYPE),
]


@pytest.mark.parametrize("method, args, error", BAD_CALLS)
def test_bad_calls(method, args, error):
    x = M(2, 4)
    x.fill(1)
    with pytest.raises(error, match=method):
        getattr(x, method)(*[M(*arg) if isinstance(arg, tuple) else arg for arg in args])
    assert x.read_f32().tolist() == [1] * 8


def test_bad_construction():
    for make in (
        lambda: M(-1, 2),
        lambda: M(2**40, 2**40),
        lambda: M.from_numpy([1, 2]),
        lambda: M.from_numpy([[1, 2], [3]]),
        lambda: M.from_tensor(tl.zeros((2,))),
    ):
        with pytest.raises(SHAPE):
            make()
    for make in (lambda: M(2.0, 2), lambda: M.from_tensor(tl.zeros((2, 2), dtype=tl.int32))):
        with pytest.raises(TYPE):
            make()


@pytest.mark.parametrize("position, heads", [(3, 2), (-1, 2), (0, 3)])
def test_a_refused_cached_step_leaves_the_caches_alone(position, heads):
    row, caches = M.from_numpy([[1, 2, 3, 4]]), [M(3, 4), M(3, 4)]
    with pytest.raises(INDEX if heads == 2 else SHAPE):
        row.cached_self_attention(row, row, *caches, position, heads)
    assert not any(cache.read_f32().any() for cache in caches)


def test_operands_on_two_backends():
    with pytest.raises(tl.BackendMismatchError, match="add"):
        M(1, 1, device="cpu") + M(1, 1, device="numpy")


def test_a_parameter_and_its_moments_must_differ():
    x = M(2, 2)
    with pytest.raises(ValueError, match="share memory"):
        x.optimizer_update(M(2, 2), x, M(2, 2), M(1, 1), CONFIG)


@pytest.mark.parametrize(
    "setting",
    [
        {"kind": "adam"},
        {"learning_rate": -1},
        {"learning_rate": math.nan},
        {"beta1": 1},
        {"beta2": -0.1},
        {"epsilon": 0},
        {"weight_decay": -1},
        {"bias_correction1": 0},
        {"bias_correction2": 0},
        {"max_gradient_norm": -1},
    ],
)
def test_a_config_is_checked_when_built(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        tl.OptimizerUpdateConfig(**setting)


def test_a_kind_may_be_named():
    assert tl.OptimizerUpdateConfig(" AdamW").kind is tl.OptimizerUpdateKind.ADAMW
