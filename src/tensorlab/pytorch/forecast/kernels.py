"""The device's kernels in a dry run. Each allocates its results and launches only a price."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorlab.aten import bridge, private
from tensorlab.aten.bridge import aten
from tensorlab.aten.decompositions import DIFFERENTIATED
from tensorlab.backends.dry_run.backend import DryRunBackend
from tensorlab.backends.dry_run.shadows import REACH, Certainty
from tensorlab.pytorch.device import DEVICE
from tensorlab.pytorch.fallback import REFUSED
from tensorlab.pytorch.forecast import prices, recurrent, values, weights
from tensorlab.pytorch.forecast.allocator import CachingPool
from tensorlab.pytorch.forecast.plans import (
    INDEXING,
    Old,
    Out,
    Plan,
    extent,
    kernel_of,
    plan_of,
    signature,
)
from tensorlab.pytorch.lines import charged
from tensorlab.pytorch.tensors import over
from tensorlab.runtime.contract.kernels import Kernel, Launch
from tensorlab.runtime.interface import Runtime, runtime_of
from tensorlab.runtime.memory import Buffer
from tensorlab.runtime.work import Pass, Work

# These launch nothing, or only through other ops. The device's own kernels serve.
_LEFT = {
    *("empty", "empty_strided", "resize_", "resize_as_", "set_", "is_set_to", "record_stream"),
    *("_copy_from_and_resize", "_has_compatible_shallow_copy_type", "is_pinned", "_pin_memory"),
    *("_fused_sdp_choice", "_efficientzerotensor", "lift_fresh", "_unsafe_view"),
}
# CUDA has a kernel for each of these, though the CPU may not.
_ON_CUDA = (
    *("_foreach_", "_fused_", "_thnn_fused_", "_amp_", "_grouped_mm", "convolution"),
    *("_scaled_dot_product_flash", "_scaled_dot_product_efficient", "native_group_norm"),
)
_usual_to_copy = private.cpu_kernel(aten._to_copy.default)
_MOST_PLANS = 4096  # for each op
_MIB = 2**20


class Kernels:
    """Stands for PyTorch's CUDA kernels on one dry run."""

    def __init__(self, backend: DryRunBackend, pool: CachingPool) -> None:
        self._backend, self._runtime, self._pool = backend, runtime_of(backend), pool
        self._follower = values.Follower(backend)
        self._workspaces: dict[bool, Buffer] = {}  # cuBLAS has one for the thread of backward too
        self._copy_on_device = self._kernel(aten.copy_.default)

    def register(self, composites: Mapping[str, Callable[..., Any]]) -> None:
        """Replace the device's kernels, and put `composites` above autograd."""
        special: dict[Any, Callable[..., Any]] = {
            aten.empty_strided.default: self._empty_strided,
            aten.empty.memory_format: self._empty_dense,
            aten._copy_from.default: self._copy,
            aten._to_copy.default: self._to_copy,
            # PyTorch's own kernels, which end in `_copy_from`.
            aten.copy_.default: private.cpu_kernel(aten.copy_.default),
            aten.clone.default: private.cpu_kernel(aten.clone.default),
            aten._local_scalar_dense.default: lambda t: self._read(t).item(),
            aten.nonzero.default: self._nonzero,
            aten.masked_select.default: self._masked_select,
            aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
        }
        library = torch.library.Library("aten", "IMPL")
        _libraries.append(library)
        with warnings.catch_warnings(action="ignore"):  # of each kernel that is replaced
            for op in {*_launching_ops(), *special} - {*REFUSED}:
                name = _SHOWN_AS.get(private.name_of(op), private.name_of(op))
                kernel = charged(name, special.get(op) or self._lazily(op))
                library.impl(op, kernel, "PrivateUse1", allow_override=True)
            for op in DIFFERENTIATED:  # the device takes these apart, and CUDA does not
                if private.has_kernel(op, "CPU"):
                    usual, key = torch.library.get_kernel(op, "AutogradCPU"), "AutogradPrivateUse1"
                    library.impl(op, usual.call_boxed, key, with_keyset=True, allow_override=True)
            for op in recurrent.OPS:
                bridge.library.impl(op, charged("recurrence", self._kernel(op)), "PrivateUse1")
            for name, function in composites.items():
                for key in ("PrivateUse1", "AutogradPrivateUse1"):
                    library.impl(name, function, key, allow_override=True)

    def _lazily(self, op: Any) -> Callable[..., Any]:
        made: list[Callable[..., Any]] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            if not made:
                made.append(self._kernel(op))
            return made[0](*args, **kwargs)

        return run

    def _kernel(self, op: Any) -> Callable[..., Any]:
        name, bind = private.name_of(op), bridge.binder(op)
        # A learning rate changes each step, and no shape with it.
        by_type = torch.Tag.pointwise in op.tags or name.startswith(("_foreach", "_fused", "fill"))
        is_product = name.endswith("mm") or name.startswith("convolution")
        has_out = bridge.has_out(op)
        plans: dict[Any, Plan | None] = {}

        def run(*args: Any, **kwargs: Any) -> Any:
            if name in INDEXING:
                if name.endswith("_") and _fills_by_mask(*args):
                    t, (mask,), value = args[:3]
                    mask = mask.to(DEVICE).view(*mask.shape, *[1] * (t.ndim - mask.ndim))
                    return t.masked_fill_(mask, value)
                args = self._without_masks(name, *args)
            inputs: list[Any] = []
            given = bind(args, kwargs)
            key = signature(given, inputs, by_type), is_product and prices.precision()
            if key not in plans:
                if len(plans) >= _MOST_PLANS:
                    plans.clear()
                plans[key] = plan_of(self._backend.card, op, args, kwargs, inputs)
            plan = plans[key]
            if plan is None:
                return self._sized(op, args, kwargs)
            if name.endswith("mm"):
                self._take_workspace()
            written = [inputs[place] for place in plan.written]
            results = self._made(plan.results, inputs, written)
            self._launch(plan.kernel)
            if written:
                read = inputs[: len(inputs) - len(plan.written)] if has_out else inputs
                self._follower.follow(op, args, kwargs, read, written)
            return results

        return run

    def _made(self, result: Any, inputs: Sequence[Any], written: list[Any]) -> Any:
        if type(result) is Out:
            written.append(self._empty(result))
            return written[-1]
        if type(result) is Old:
            t = inputs[result.place]
            return t if t.shape == result.shape else t.resize_(result.shape)
        if isinstance(result, (list, tuple)):
            return type(result)(self._made(item, inputs, written) for item in result)
        return result

    def _launch(self, kernel: Kernel | None) -> None:
        if kernel is not None:
            self._runtime.issued.work = True
            self._runtime.submit(Launch(kernel, (), ()))

    def _take_workspace(self) -> None:
        in_backward = private.current_node() is not None
        if in_backward not in self._workspaces:
            is_hopper = self._backend.card.capability >= 9
            size = 32 * _MIB if is_hopper else 8 * _MIB + 2**17
            self._workspaces[in_backward] = self._pool.allocate(size)

    # Memory and copies.

    def _empty(self, out: Out) -> Any:
        return over(self._pool.allocate(out.nbytes), out.dtype, out.shape, out.strides)

    def _empty_strided(self, size: Any, stride: Any, dtype: Any = None, **_: Any) -> Any:
        dtype = dtype or torch.get_default_dtype()
        return self._empty(Out(size, stride, dtype, extent(size, stride, dtype)))

    def _empty_dense(
        self, size: Any, dtype: Any = None, memory_format: Any = None, **_: Any
    ) -> Any:
        like = torch.empty(size, device="meta", memory_format=memory_format)
        return self._empty_strided(size, like.stride(), dtype)

    def _to_copy(self, t: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
        if device is None or device.type != "cpu":
            return _usual_to_copy(t, dtype=dtype, device=device, **options)
        host, dtype = self._read(t), dtype or t.dtype
        return host.to(dtype) if values.certainty(t) else values.zeros(t.shape, dtype)

    def _copy(self, source: Any, target: Any, non_blocking: bool = False) -> Any:
        if not target.numel():
            return target
        if target.is_cpu:
            host = self._read(source)
            return target if weights.is_weight(target) else target.copy_(host)
        if not source.is_cpu:
            return self._copy_on_device(target, source)
        # A profile compares uploads by their bytes, which for a weight must not be read.
        if weights.is_weight(source):
            array = np.empty(target.nbytes, np.uint8)
        else:
            sent = source.detach().to(target.dtype).expand(target.shape).contiguous()
            array = sent.as_strided((sent.numel(),), (1,)).view(torch.uint8).numpy()
        Runtime.upload(self._runtime, target.untyped_storage().buffer, 0, array)
        is_followed = target.nbytes <= REACH and (
            not source.is_floating_point() or source.numel() == 1
        )
        self._follower.learn(target, source, values.KNOWN if is_followed else values.UNKNOWN)
        if not non_blocking:  # PyTorch waits for the copy, and so for all that came before it
            self._runtime.synchronize()
        return target

    def _read(self, t: Any) -> Any:
        host, how = values.on_host(t), values.certainty(t)
        self._wait(t, t.nbytes)
        if how is not values.KNOWN:
            self._backend.guess_read(how, host.item() if host.numel() == 1 else "zeros")
        return host

    def _wait(self, t: Any, nbytes: int = 8) -> None:
        """The host reads so many bytes of `t`, or the size of a result that follows from it."""
        Runtime.download(self._runtime, t.untyped_storage().buffer, 0, np.empty(nbytes, np.uint8))

    # Results whose size depends on values. The host waits to learn it.

    def _nonzero(self, mask: Any) -> Any:
        count, places, how = self._follower.nonzero(mask)
        self._launch(kernel_of("nonzero", [Pass("nonzero", "general", Work(0, mask.nbytes))] * 2))
        self._wait(mask)
        result = self._empty_dense((count, mask.ndim), torch.int64)
        self._follower.learn(result, places, how)
        return result

    def _masked_select(self, t: Any, mask: Any) -> Any:
        t, mask = torch.broadcast_tensors(t, mask)
        return t[mask]

    def _without_masks(self, name: str, t: Any, indices: Sequence[Any], *rest: Any) -> Any:
        places: list[Any] = []
        for index in indices:
            if index is None:
                places.append(None)
            elif index.dtype in (torch.bool, torch.uint8):
                places += [x.to(DEVICE) for x in index.nonzero().unbind(1)]
            else:
                places.append(index.to(DEVICE))
        return t, places, *rest

    def _sized(self, op: Any, args: Any, kwargs: Any) -> Any:
        result, how = self._follower.sized(op, args, kwargs)
        inputs = [t for t in private.tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        name = private.name_of(op)
        self._launch(kernel_of(name, [Pass(name, "general", Work(0, inputs[0].nbytes))]))
        if torch.Tag.dynamic_output_shape in op.tags:
            self._wait(inputs[0])
        return private.tree_map_only(torch.Tensor, lambda x: self._like(x, how), result)

    def _like(self, host: Any, how: Certainty) -> Any:
        t = self._empty_dense(host.shape, host.dtype)
        is_made_up = host.is_floating_point() and how is not values.KNOWN
        self._follower.learn(t, host, values.UNKNOWN if is_made_up else how)
        return t


_libraries: list[Any] = []  # a library's kernels go with it
_SHOWN_AS = {
    "_copy_from": "copy_",
    "_to_copy": "to",
    "_local_scalar_dense": "item",
    "_scaled_dot_product_flash_attention": "flash_attention",
    "_scaled_dot_product_efficient_attention": "efficient_attention",
}


def _launching_ops() -> Iterator[Any]:
    """The overloads for which CUDA has a kernel of its own."""
    ops = {*private.ops_with_kernel("CPU"), *private.ops_with_kernel("PrivateUse1")}
    names = {private.name_of(op) for op in private.ops_with_kernel("CompositeExplicitAutograd")}
    for name in names.union(aten):
        ops.update(bridge.overloads(name) if name.startswith(_ON_CUDA) else ())
    for op in ops:
        is_composite = private.has_kernel(op, "CompositeImplicitAutograd")
        is_whole = not is_composite or private.has_kernel(op, "CPU")
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if private.name_of(op) not in _LEFT and is_whole and not is_view:
            yield op


def _fills_by_mask(t: Any, indices: Any, value: Any, accumulate: bool = False, *_: Any) -> bool:
    """Whether this is `t[mask] = number`, which needs no wait."""
    is_mask = len(indices) == 1 and indices[0] is not None and indices[0].dtype == torch.bool
    return is_mask and not value.ndim and not accumulate
