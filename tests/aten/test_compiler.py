"""`torch.compile(backend="tensorlab")` against eager PyTorch."""

import copy
import gc
import os
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from support import require_module

import tensorlab as tl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:compile:RuntimeWarning")]


@pytest.fixture
def torch():
    torch = require_module("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch


def compiled(function, **options):
    import torch

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["tensorlab"]
    backend = EntryPoint("tensorlab", target, "torch_dynamo_backends").load()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def counted(function, *args):
    before = tl.get_backend("cpu").stats()
    return function(*args), tl.get_backend("cpu").stats() - before


def assert_trains_alike(torch, model, batches, **options):
    twin = copy.deepcopy(model)
    fast = compiled(twin, **options)
    for x in batches:
        found, stats = counted(fast, x)
        expected = model(x)
        torch.testing.assert_close(found, expected, check_stride=True, atol=1e-4, rtol=1e-4)
        weights = torch.randn_like(expected)
        _, back = counted(found.backward, weights)
        expected.backward(weights)
        assert stats.kernel_launches and not stats.host_fallbacks + back.host_fallbacks
        for a, b in zip(twin.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(a.grad, b.grad, atol=1e-4, rtol=1e-4)
            for p in (a, b):
                p.data -= 0.01 * p.grad
                p.grad = None
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_transformer_trains_on_changing_shapes(torch):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm, self.qkv = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 24)

        def forward(self, ids):
            x = self.table(ids)
            parts = self.qkv(self.norm(x)).chunk(3, -1)
            q, k, v = (t.unflatten(-1, (2, 4)).transpose(1, 2) for t in parts)
            y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return nn.functional.gelu(x + y.transpose(1, 2).flatten(2))[:, 1:] / ids.shape[1]

    batches = [torch.randint(9, shape) for shape in [(3, 5), (3, 5), (2, 7), (6, 3), (3, 5)]]
    assert_trains_alike(torch, Block(), batches, dynamic=True)


def test_a_convolutional_network_trains_and_keeps_its_statistics(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    assert_trains_alike(torch, model, torch.randn(3, 2, 3, 8, 8))
    x = torch.randn(2, 3, 8, 8)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(model.eval())(x), model(x), check_stride=True)


@pytest.mark.parametrize("is_bool", [True, False])
def test_attention_takes_a_mask_or_a_bias(torch, is_bool):
    def f(x, mask):
        mask = mask if is_bool else torch.where(mask, 0.0, -2.0)
        return torch.nn.functional.scaled_dot_product_attention(x, x * 2, x + 1, mask)

    x, mask = torch.randn(2, 2, 5, 4, requires_grad=True), torch.rand(2, 1, 5, 5) < 0.6
    mask[0, 0, 1] = False  # a query that sees no key
    results = [function(x, mask) for function in (compiled(f), f)]
    torch.testing.assert_close(*[(y, torch.autograd.grad((y * y).sum(), x)) for y in results])


def test_a_pools_indices_are_pytorchs_where_the_program_reads_them(torch):
    def f(x):
        return torch.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)

    x = torch.randn(2, 3, 5, 6, requires_grad=True)
    results = [function(x) for function in (compiled(f), f)]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y[0].sum(), x)) for y in results])


@pytest.mark.parametrize("order", ["contiguous_format", "channels_last"])
def test_as_strided_sees_pytorchs_order_of_an_image(torch, order):
    def f(x):
        y = torch.nn.functional.conv2d(x, x[:, :, :1, :1])
        part = y[1].as_strided((2, 5), (7, 2), 1)
        return (part * part).sum() + torch.nn.functional.adaptive_avg_pool2d(y * y, 1)

    x = torch.randn(2, 3, 4, 4).to(memory_format=getattr(torch, order)).requires_grad_()
    results = [function(x) for function in (compiled(f), f)]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])


def test_a_checkpointed_block_draws_its_dropout_again(torch):
    from torch.utils.checkpoint import checkpoint

    def block(x):
        return torch.nn.functional.dropout(x * 2, 0.5) ** 2

    fast = compiled(lambda x: checkpoint(block, x, use_reentrant=False))
    for _ in range(2):
        x = torch.ones(64, requires_grad=True)
        y = fast(x)
        y.sum().backward()
        assert set(y.tolist()) == {0, 16} and x.grad.equal(2 * y)


def test_autocast_gives_pytorchs_types(torch):
    nn = torch.nn
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()), torch.randn(3, 8)
    results = []
    for forward in (compiled(model), model):
        with torch.autocast("cpu", torch.bfloat16):
            y = forward(x)
        results.append((y, torch.autograd.grad(y.sum(), list(model.parameters()))))
    torch.testing.assert_close(*results, atol=0.05, rtol=0.02)  # a few roundings to 8 bits


def test_the_entries_that_only_graphs_use(torch):
    def f(x, n):
        y = x.clone()
        y[1, ::2] = x[0, :2].long()
        y.T[-1] *= 0.5
        padded = torch.nn.functional.pad(y, (2, -1, -1, 1), value=3)
        made = x.new_ones(2, dtype=torch.bool), torch.full_like(n, 2**40), torch.tensor([1.5, 2])
        parts = *y.split([2, 2], -1), *y.unbind(), y[None].expand(2, -1, -1).permute(2, 0, 1)
        mixed = n * 0.1, (n + 2**33) // 3, x.double() / 3, x[:0].sum(0), x.half().repeat(2, 1, 2)
        return padded, made, [part + 1 for part in parts], mixed, y.diagonal(), y.view(torch.int32)

    fast = compiled(f)
    for _ in range(2):
        args = 9 * torch.randn(4, 3).T, torch.randint(9, (5,))
        torch.testing.assert_close(fast(*args), f(*args), check_stride=True)


def test_numbers_that_change_between_calls(torch):
    def f(x, scale, start):
        return x[start:] * scale + torch.arange(len(x) - start) / len(x), len(x) // 2

    fast = compiled(f, dynamic=True)
    for args in [(torch.randn(n), 1 / n, n // 2) for n in (5, 9, 9, 6)]:
        torch.testing.assert_close(fast(*args), f(*args))


def test_arguments_that_share_memory_see_each_others_writes(torch):
    def f(a, b):
        a.mul_(2)
        return a + b

    fast = compiled(f)
    for _ in range(2):
        x, y = torch.arange(6.0), torch.arange(6.0)
        assert fast(x[1:4], x[2:5]).equal(f(y[1:4], y[2:5])) and x.equal(y)


def test_a_missing_op_costs_one_op(torch):
    def f(x):
        return (torch.lgamma((x * x + 1).T) * 2 + 1).sin()

    fast, x = compiled(f), torch.randn(3, 4)
    fast(x)
    y, stats = counted(fast, x)
    torch.testing.assert_close(y, f(x), check_stride=True)
    assert stats.host_fallbacks == 1
    assert 2 <= stats.kernel_launches <= 3 and stats.transfers == 0


def test_an_op_that_declines_its_arguments_costs_one_op(torch):
    def f(x, index):
        return (x + 1).scatter_reduce(0, index, x * 2, "amax").exp()

    fast, index = compiled(f), torch.tensor([0, 0, 2])
    for x in torch.randn(3, 3):
        y, stats = counted(fast, x, index)
        torch.testing.assert_close(y, f(x, index))
        assert stats.host_fallbacks == 1


def test_a_size_that_depends_on_values(torch):
    def f(x):
        return (x * 2)[x > 0].exp() + 1

    fast = compiled(f)
    for x in torch.randn(3, 9):
        torch.testing.assert_close(fast(x), f(x))


def test_results_share_memory_as_in_eager_pytorch(torch):
    def f(x, total):
        total += x.sum()
        y = x * 2
        return x[1:], x.clone(), y, y.T[1], y.clone(), torch.zeros_like(x)

    fast = compiled(f)
    for _ in range(3):
        found, expected = [torch.arange(8.0)[2:].view(2, 3), torch.ones(())], []
        expected += copy.deepcopy(found)
        for function, tensors in ((fast, found), (f, expected)):
            tensors += function(*tensors)
            for number, t in enumerate(tensors):
                t += 10**number
        torch.testing.assert_close(found, expected, check_stride=True)


def test_a_result_outlives_later_calls_and_is_then_freed(torch):
    fast, backend = compiled(lambda x: x + 1), tl.get_backend("cpu")
    results = [fast(torch.full((1000,), float(n))) for n in range(4)]
    assert [y.unique().item() for y in results] == [1, 2, 3, 4]
    gc.collect()
    before = backend.stats().live_bytes
    del results
    assert before - backend.stats().live_bytes >= 3 * 4000


def test_pytorchs_seed_governs_dropout(torch):
    fast = compiled(lambda x: torch.nn.functional.dropout(x, 0.5))
    x, results = torch.ones(200, requires_grad=True), []
    for _ in range(2):
        torch.manual_seed(1)
        results += [fast(x), fast(x)]
    assert results[0].equal(results[2]) and results[1].equal(results[3])
    assert not results[0].equal(results[1])
    assert torch.autograd.grad(results[1].sum(), x)[0].equal(results[1])


def test_a_bad_index_raises_and_later_calls_are_right(torch):
    fast, table = compiled(torch.nn.functional.embedding), torch.randn(3, 2)
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(torch.tensor([3]), table)
        y, stats = counted(fast, torch.tensor([2]), table)
        assert y.equal(table[2:]) and not stats.host_fallbacks


def test_a_later_backward_may_retain_the_graph(torch):
    fast, x = compiled(lambda x: x.exp().sin().sum()), torch.randn(3, requires_grad=True)
    fast(x).backward()
    loss = fast(x)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 3 * x.exp() * x.exp().cos())


def test_an_unknown_option_is_named(torch):
    with pytest.raises(Exception, match=r"only option is 'cache_size'.*max_autotune"):
        compiled(lambda x: x + 1, options={"max_autotune": True})(torch.ones(1))


_ON_PYTORCHS_THREADS = """
import os, signal, torch
import tensorlab as tl
from tensorlab.aten.compiler import backend

def threads():
    return set(os.listdir("/proc/self/task"))

torch.set_num_threads(2)
x = torch.randint(-2, 3, (600, 600)).float()
fast = torch.compile(lambda x: x @ x + 1, backend=backend)
expected = x @ x + 1
fast(x)
before = threads()
for count in (2, 1):  # teams that are smaller than the three threads that the kernels plan for
    torch.set_num_threads(count)
    assert torch.equal(fast(x), expected) and threads() == before
torch.set_num_threads(2)
if not os.fork():  # the child has none of the team's threads
    signal.alarm(60)
    os._exit(int((fast(x).numpy() != expected.numpy()).any()))
assert os.wait()[1] == 0
ours = tl.tensor(x.numpy(), device="cpu")
ours @ ours
assert len(threads() - before) == 2  # only now has the pool started its workers
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_run_on_pytorchs_threads(torch):
    environment = os.environ | {"TENSORLAB_NUM_THREADS": "3"}
    subprocess.run([sys.executable, "-c", _ON_PYTORCHS_THREADS], env=environment, check=True)
