"""On `opencl`, the counters equal the calls that PyOpenCL really gets."""

from collections import Counter

import numpy as np
import pytest
from support import open_backend, require_module

import tensorlab as tl

FLAG_BYTES = 12  # the device's error flag, which is read at a wait and is no transfer


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_counters_equal_the_pyopencl_calls(monkeypatch, compiled):
    open_backend("opencl")
    cl = require_module("pyopencl")
    backend, seen = tl.create_backend("opencl", strict=True), Counter()
    buffer, launch, copy = cl.Buffer, cl.enqueue_nd_range_kernel, cl.enqueue_copy
    made = set()  # the buffers of tensors; the error flag is older

    def counted_buffer(*args, **options):
        seen["driver_allocations"] += 1
        block = buffer(*args, **options)
        made.add(block.int_ptr)
        return block

    def counted_launch(*args, **options):
        seen["kernel_launches"] += 1
        return launch(*args, **options)

    def counted_copy(queue, target, source, **options):
        reads = isinstance(target, np.ndarray)
        host, block = (target, source) if reads else (source, target)
        if block.int_ptr in made:
            way = "device_to_host" if reads else "host_to_device"
            seen.update({f"{way}_transfers": 1, f"{way}_bytes": host.nbytes})
        else:
            assert reads and host.nbytes == FLAG_BYTES
        return copy(queue, target, source, **options)

    monkeypatch.setattr(cl, "Buffer", counted_buffer)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", counted_launch)
    monkeypatch.setattr(cl, "enqueue_copy", counted_copy)

    with tl.use_backend(backend), tl.profile() as profile:
        config = tl.models.GPTConfig(vocab_size=16, context=8, layers=2, heads=2, dim=16)
        model = tl.models.GPT(config)
        optimizer = tl.optim.AdamW(model.parameters(), max_grad_norm=1.0)

        def step(ids):
            optimizer.zero_grad()
            loss = tl.cross_entropy(model(ids), ids)
            loss.backward()
            optimizer.step()
            return loss

        run = tl.compile(step) if compiled else step
        for _ in range(4):
            run(tl.tensor([[1, 2, 3]])).item()
        model.wte.weight.T.numpy()
        tl.ones(100_000).sum().item()  # one op, but more than one kernel

    assert len(seen) == 6
    for stats in (backend.stats(), profile.stats):
        assert {name: getattr(stats, name) for name in seen} == seen
    assert profile.seconds_by_op()["linear_backward"] > 0
