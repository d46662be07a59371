"""One program gives the same transfers and waits on every backend."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlab as tl

PORTABLE = (
    "host_to_device_transfers",
    "host_to_device_bytes",
    "device_to_host_transfers",
    "device_to_host_bytes",
    "synchronizations",
    "host_fallbacks",
)


def gradient(function):
    def step(x, y):
        leaf = x.detach().requires_grad_()
        function(leaf, y).sum().backward()
        return leaf.grad

    return step


def optimize(x, y):
    weight = tl.nn.Parameter(x.copy())
    weight.grad = y.copy()
    tl.optim.AdamW([weight], max_grad_norm=1.0).step()
    return weight.detach()


def edit(x, y):
    m = tl.Matrix.from_tensor(x)
    if x.size:
        m.set(0, 0, m.get(0, 0))


def packed(x, y):
    weights = tl.Matrix.from_tensor(y.copy())
    weights.prepare_inference_weight()
    x.device.synchronize()
    weights.prepare_inference_weight()
    return weights.tensor


def attend(x, y):
    return tl.attention(x[None, :, None], y[None, :, None], y[None, :, None], mask="causal")[
        0, :, 0
    ]


def replay(x, y):
    function = tl.compile(lambda x, y: tl.softmax(x @ y) + 1)
    return [function(x, y) for _ in range(3)][-1]


# Each takes two square tensors, and may give a new one.
STEPS = {
    "add": lambda x, y: x + y,
    "matmul": lambda x, y: x @ y,
    "transpose": lambda x, y: x.T,
    "reverse": lambda x, y: x[::-1],
    "softmax": lambda x, y: tl.softmax(x),
    "norm": lambda x, y: tl.layer_norm(x),
    "sort": lambda x, y: tl.sort(x),
    "scan": lambda x, y: x.cumsum(0),
    "half": lambda x, y: x.astype(tl.bfloat16).astype(tl.float32),
    "random": lambda x, y: tl.dropout(x),
    "attention": lambda x, y: attend(x, y) if x.size else None,
    "gather": lambda x, y: x[list(range(len(x)))],
    "write": lambda x, y: x.copy_(y.T),
    "write from host": lambda x, y: x.copy_(np.ones(x.shape)),
    "upload": lambda x, y: tl.tensor(np.ones(x.shape)),
    "matmul backward": gradient(tl.matmul),
    "norm backward": gradient(lambda x, y: tl.rms_norm(x)),
    "loss backward": gradient(lambda x, y: tl.cross_entropy(x, tl.arange(len(x))) if x.size else x),
    "optimize": optimize,
    "edit": edit,
    "pack": packed,
    "replay": replay,
    "fallback": lambda x, y: tl.Matrix.from_tensor(x).apply_activation(lambda v: v).tensor,
    "read": lambda x, y: x.numpy(),
    "read part": lambda x, y: x[::2].tolist(),
    "item": lambda x, y: x.sum().item(),
    "print": lambda x, y: repr(x),
    "wait": lambda x, y: x.device.synchronize(),
}


def run(backend, size, program):
    """The portable counters after each step."""
    backend.synchronize()
    before, history = backend.stats(), []
    with tl.use_backend(backend):
        tensors = [tl.tensor(np.eye(size))]
        for name, first, second, then_wait in program:
            result = STEPS[name](tensors[first % len(tensors)], tensors[second % len(tensors)])
            if isinstance(result, tl.Tensor):
                tensors.append(result)
            if then_wait:
                backend.synchronize()
            stats = backend.stats() - before
            history.append([getattr(stats, counter) for counter in PORTABLE])
    return history


def test_random_programs_count_the_same_as_on_numpy(backend):
    reference = tl.create_backend("numpy")
    picks = st.integers(0, 20)
    steps = st.tuples(st.sampled_from(list(STEPS)), picks, picks, st.booleans())

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from([0, 1, 4]), st.lists(steps, min_size=5, max_size=20))
    def check(size, program):
        assert run(backend, size, program) == run(reference, size, program)

    check()
