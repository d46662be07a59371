"""A compiled decode step has its norms, sums and cache writes inside its products."""

import numpy as np
import pytest

import tensorlab as tl
from tensorlab.models.decoding.cache import CachedBatch, KVCache
from tensorlab.nn.quantized import QuantizedLinear
from tensorlab.runtime.observers import Observer, observing


class Launches(Observer):
    def __init__(self):
        self.ops = []

    def record(self, event):
        if event.kind == "launch":
            self.ops.append(event.subject.kernel.request.op)


def replayed(function, *args):
    """The results of a replay, after checking them against an eager call's, and its ops."""
    with tl.no_grad():
        step, wanted = tl.compile(function), [x.numpy().tobytes() for x in function(*args)]
        step(*args)
        with observing(launches := Launches()):
            results = step(*args)
    assert [x.numpy().tobytes() for x in results] == wanted
    return wanted, launches.ops


def decode_step(rows, dtype, scheme):
    """Heads of 24 end inside a vector, and with many threads inside a task."""
    tl.manual_seed(0)
    sizes = {"dim": 520, "heads": 6, "kv_heads": 2, "head_dim": 24, "mlp_dim": 530}
    config = tl.models.LlamaConfig(vocab_size=40, context=16, layers=1, qkv_bias=True, **sizes)
    model, cache = tl.models.Llama(config, dtype=dtype), KVCache(16)
    with tl.no_grad():
        for x in model.parameters():
            if x.ndim == 1:
                x.copy_(tl.randn(x.shape))
    for parent in list(model.modules()) if scheme else ():
        for name, layer in list(parent.named_children()):
            if isinstance(layer, tl.nn.Linear):
                setattr(
                    parent, name, QuantizedLinear(tl.quantize(layer.weight, scheme), layer.bias)
                )
    cache.add_layer(tl.zeros(1, dtype=dtype), 2, 24)

    def step(ids, positions, slots):
        for store in cache.stores[0]:
            store[...] = 1
        logits = model._next_logits(ids, CachedBatch(cache, positions, slots, range(16)))
        return logits, *(store.copy() for store in cache.stores[0])

    ids = tl.arange(rows, dtype=tl.int32)[:, None]
    return step, ids, ids * 0 + 1, ids * 2 + 1


@pytest.mark.parametrize(
    ("rows", "dtype", "scheme"),
    [(1, tl.bfloat16, "int4"), (8, tl.float32, "int8"), (3, tl.float16, None)],
)
def test_a_decode_step_has_the_same_bits_in_fewer_launches(tools, rows, dtype, scheme):
    best, results = next(iter(tools.native.kernel_sets().values())), set()
    for threads in (1, 16):
        with tl.use_backend(tools.backend.CpuBackend(tools.native.Target(best, threads))):
            bits, ops = replayed(*decode_step(rows, dtype, scheme))
        results.add(tuple(bits))
    first = ops.index("cached_projections")
    summed = "fused_projections" if scheme else "gemm"
    assert ops[first + 1 :].count("elementwise") <= 3 and "cache_write" not in ops
    products = [op for op in ops[first + 1 :] if op != "elementwise"]
    assert products[:4] == ["attention", summed, "fused_projections", summed]
    assert len(results) == 1


def test_a_bad_slot_is_reported_by_a_replay():
    with tl.use_backend("cpu"), tl.no_grad():
        step, ids, positions, slots = decode_step(1, tl.float32, None)
        step = tl.compile(step)
        step(ids, positions, slots)
        with pytest.raises(tl.InvalidIndexError, match="kv_cache"):
            step(ids, positions, slots + 15)


def whole(x, w):
    return (tl.linear(tl.layer_norm(x, x[0], x[1]), w) + x,)


def norm_used_twice(x, w):
    y = tl.rms_norm(x)
    return tl.linear(y, w), y * 2


def norm_of_other_rows(x, w):
    return (tl.linear(tl.rms_norm(x.reshape(4, 32)).reshape(2, 64), w),)


def product_used_twice(x, w):
    y = tl.linear(x, w)
    return y + x, y + y


def addend_made_later(x, w):
    y = tl.linear(x, w)
    return (y + tl.softmax(x),)


def added_in_place(x, w):
    x = x.copy()
    x += tl.linear(x, w)
    return (x,)


def wider_addend(x, w):
    return (tl.linear(x.astype(tl.bfloat16), w) + x,)


@pytest.mark.parametrize(
    "program",
    [
        whole,
        norm_used_twice,
        norm_of_other_rows,
        product_used_twice,
        addend_made_later,
        added_in_place,
        wider_addend,
    ],
)
def test_only_what_changes_no_result_is_merged(program):
    with tl.use_backend("cpu"):
        x, w = (
            tl.tensor(np.random.default_rng(n).normal(size=(n, 64)), dtype=tl.float32)
            for n in (2, 64)
        )
        packed = tl.quantize(w, "int8")
        _, ops = replayed(lambda x: program(x, packed), x)
    assert ops == ["fused_projections"] if program is whole else "fused_projections" not in ops
