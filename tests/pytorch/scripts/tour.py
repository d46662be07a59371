"""Uses "cuda" in many ways, and prints what each gave as JSON. It knows nothing of tensorlab."""

import contextlib
import copy
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

found = {}
MIB = 2**20


def case(function):
    try:
        found[function.__name__] = function()
    except Exception as error:
        found[function.__name__] = f"{type(error).__name__}: {error}"


def rand(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def nbytes(count):
    return torch.empty(count, dtype=torch.uint8, device="cuda")


@case
def memory():
    cuda, seen = torch.cuda, []

    def note():
        seen.append([cuda.memory_allocated() / MIB, cuda.memory_reserved() / MIB])

    held = [nbytes(1)]
    note()
    held = [nbytes(4 * MIB) for _ in range(2)]
    note()
    held.append(nbytes(11 * MIB + 512))  # the 12 MiB that are left, as the rest is too small to cut
    note()
    del held[:2]
    held.append(nbytes(7 * MIB))  # the two have joined
    note()
    held.append(nbytes(31 * MIB))
    note()
    del held[1:]
    cuda.empty_cache()
    note()
    return seen


@case
def card():
    cuda = torch.cuda
    return [cuda.get_device_name(), cuda.get_device_capability(), cuda.mem_get_info()[1] / 2**30]


@case
def names():
    with torch.device("cuda"):
        made = nn.Linear(2, 2).weight
    ones = torch.ones(2, pin_memory=True)
    tensors = [made, ones.cuda(), ones.to(0), ones.to(made), ones.type(torch.cuda.FloatTensor)]
    tensors += [rand(2, generator=torch.Generator("cuda")), torch.cuda.LongTensor([1])]
    tensors += [nn.DataParallel(nn.Linear(2, 2)).cuda()(ones)]
    with torch.autocast("cuda", torch.bfloat16):
        half = made @ made
    return [sorted({f"{t.device} {t.is_cuda}" for t in tensors}), str(ones.device), str(half.dtype)]


@case
def known():
    x = torch.arange(6, device="cuda")
    y = x.clone()
    y[x > 3] = 0
    mask = torch.tensor([1, 1, 0]).cuda()
    sums = [x.float().mean().item(), mask.cumsum(0).tolist()]
    return [x[x > 3].tolist(), y.tolist(), len(y.unique()), *sums]


@case
def files():
    os.makedirs("run")
    torch.save({"ids": torch.arange(3).cuda()}, "run/a.pt")
    ids, host = (torch.load("run/a.pt", map_location=x)["ids"] for x in (None, "cpu"))
    return [str(ids.device), str(host.device), copy.deepcopy(ids).tolist()]


@case
def layers():
    vision = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Dropout())
    lstm = nn.LSTM(4, 8, 2, batch_first=True, bidirectional=True)
    y, state = lstm.cuda()(rand(2, 5, 4))
    results = [vision.cuda()(rand(2, 3, 8, 8)), y, *state]
    sum(t.sum() for t in results).backward()
    weights = [*vision.parameters(), *lstm.parameters()]
    return [[t.shape for t in results], all(p.grad.shape == p.shape for p in weights)]


@case
def values():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))
    x, labels, results = torch.randn(5, 4), torch.arange(5) % 3, []
    for device in ("cpu", "cuda"):
        moved = copy.deepcopy(model).to(device)
        loss = functional.cross_entropy(moved(x.to(device)), labels.to(device))
        loss.backward()
        results.append([loss.item(), moved[0].weight.grad.norm().item()])
    return results


@case
def waits():
    x, double = rand(8), torch.compile(lambda x: 2 * x)
    for n in range(4):
        double(x)  # compiled
        bool(x.sum() < 1)  # a read
        x[x > 0]  # a size
        str(x)  # printed
        x[x > 0] = 1  # no wait
        torch.full((8,), n).cuda()  # an upload
        torch.full((8,), n).pin_memory().cuda(non_blocking=True)  # no wait


@case
def habits():
    cuda, x = torch.cuda, torch.arange(2).cuda()
    cuda.manual_seed(7)
    cuda.set_stream(cuda.Stream())
    cuda.ipc_collect()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        x + 1
    torch.save(torch.ones(1), "run/b.pt")
    loaded = torch.load("run/b.pt", map_location=lambda storage, _: storage.cuda(0))
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    tensors = [loaded, torch.ones(1), x.cpu().type(x.type())]
    torch.set_default_tensor_type(torch.FloatTensor)
    flags = [t.is_cuda for t in (*tensors, torch.ones(1))]
    return [f"{x}", x.type(), cuda.initial_seed(), flags, len(profiler.events()) > 0]


@case
def scaler():
    weight = rand(4, requires_grad=True)
    optimizer = torch.optim.Adam([weight], capturable=True)
    scaler = torch.amp.GradScaler(init_scale=4.0, growth_interval=2)
    for _ in range(3):
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)  # a scaler
        scaler.update()
    return scaler.get_scale()


@case
def mistakes():
    x, ids, missed = rand(2, 3), torch.tensor([0, 3]).cuda(), []
    for name, mistake in {
        "linear": lambda: functional.linear(x.half(), x),
        "conv": lambda: functional.conv1d(x.half(), x[None]),
        "index": lambda: torch.ones(4)[ids],
        "token": lambda: functional.embedding(ids, x),
        "label": lambda: functional.cross_entropy(x, ids),
        "int32": lambda: functional.cross_entropy(x, ids.int() * 0),
    }.items():
        with contextlib.suppress(RuntimeError, IndexError):
            mistake().cpu()
            missed.append(name)
    functional.cross_entropy(x, ids, ignore_index=3)
    return missed


@case
def events():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    x = rand(2**30 if "H100" in torch.cuda.get_device_name() else 1)
    start.record()
    x.mul_(2)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


@case
def events_of_any_device():
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    with torch.Stream("cuda") as stream:
        start.record(stream)
        rand(9).mul_(2)
        end.record(torch.accelerator.current_stream())
    return start.elapsed_time(end) > 0


@case
def sparse_gradient():
    torch.nn.Embedding(3, 2, sparse=True).cuda()(torch.tensor([1]).cuda()).sum().backward()


@case
def sparse():
    rand(2).to_sparse()


@case
def quantized():
    torch.quantize_per_tensor(rand(2), 0.1, 0, torch.qint8)


@case
def nested():
    torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], device="cuda").relu()


@case
def wider_product():
    x = torch.full((1, 2), 256.0, dtype=torch.float16, device="cuda")
    y = torch.mm(x, x.T, out_dtype=torch.float32)
    return [str(y.dtype), y.item()]


@case
def mesh():
    importlib.import_module("torch.distributed.device_mesh").init_device_mesh("cuda", (1,))


@case
def second_card():
    torch.ones(1).to("cuda:1")


@case
def distributed():
    torch.distributed.init_process_group("nccl")


@case
def graph():
    (torch.cuda.CUDAGraph | None).__args__[0]()  # libraries name it in annotations


@case
def extension():
    from torch.utils import cpp_extension

    cpp_extension.load("fast", ["fast.cu"])


@case
def triton():
    with tempfile.TemporaryDirectory() as folder:  # a mock, with the real one's names
        Path(folder, "triton", "runtime").mkdir(parents=True)
        Path(folder, "triton", "runtime", "jit.py").write_text("class JITFunction: run = print")
        sys.path.insert(0, folder)
        importlib.import_module("triton.runtime.jit").JITFunction.run(None)


print(json.dumps(found))
