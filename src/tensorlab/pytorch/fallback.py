"""What happens to an op without a kernel: it runs as another form of itself, or on the host."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from tensorlab.aten import bridge, private
from tensorlab.backends.registry import get_backend, use_backend
from tensorlab.core.errors import UnsupportedError
from tensorlab.pytorch.device import DEVICE, fallbacks, kernel, registered
from tensorlab.pytorch.lines import charged
from tensorlab.runtime.interface import runtime_of

_OPTIONS = {"dtype", "layout", "device", "pin_memory"}  # which a factory's `out=` form lacks


def _tensors_in(value: Any) -> list[Any]:
    return [t for t in private.tree_leaves(value) if isinstance(t, torch.Tensor)]


def numbers_as_tensors(op: Any, args: Sequence[Any]) -> list[Any]:
    """A kernel gets the 2 of `x * 2` as a number, but few ops take it back as one."""
    args, tensors = list(args), _tensors_in(args)
    for position, argument in enumerate(private.schema_of(op).arguments[: len(args)]):
        value = args[position]
        if isinstance(argument.type, torch.TensorType) and isinstance(value, (int, float, complex)):
            like = tensors[0] if tensors else torch.tensor(value, device="cpu")
            dtype = torch.result_type(like, value)
            number = torch.tensor(value, dtype=_WIDEST[type(value)], device="cpu")
            args[position] = number if like.ndim and dtype == like.dtype else number.to(dtype)
    return args


_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run PyTorch's CPU kernel on copies of the operands. It counts as a `host_fallbacks`."""
    ours = [t for t in _tensors_in((args, kwargs)) if not t.is_cpu]
    backend = ours[0].untyped_storage().buffer.backend if ours else get_backend()
    copies = {id(t): t.cpu() for t in ours}
    host_args, host_kwargs = private.tree_map_only(
        torch.Tensor, lambda t: copies.get(id(t), t), (args, kwargs)
    )
    if "device" in kwargs:
        host_kwargs["device"] = "cpu"
    result = op(*numbers_as_tensors(op, host_args), **host_kwargs)
    runtime_of(backend).count_fallback()
    written = {}
    arguments = private.schema_of(op).arguments
    for argument, value in zip(arguments, bridge.binder(op)(args, kwargs), strict=True):
        # Batch norm's schema does not own up to its writes.
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if is_written or argument.name in ("running_mean", "running_var"):
            for t in _tensors_in(value):
                copy = copies.get(id(t), t)
                written[id(copy)] = t if copy is t else _store(t, copy)
    with use_backend(backend):
        return private.tree_map_only(
            torch.Tensor, lambda t: written[id(t)] if id(t) in written else t.to(DEVICE), result
        )


def _store(target: Any, value: Any) -> Any:
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(
            f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
        )
    return (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)


@functools.cache
def _functional_form(op: Any) -> Any:
    """The overload with a kernel that computes what this in-place or `out=` form stores."""

    def inputs(form: Any) -> list[tuple[str, str]]:
        arguments = private.schema_of(form).arguments
        return [(a.name, str(a.type)) for a in arguments if not a.is_out and a.name not in _OPTIONS]

    name = private.name_of(op)
    if op.namespace != "aten" or not (bridge.has_out(op) or name.endswith("_")):
        return None
    forms = (form for form in bridge.overloads(name.removesuffix("_")) if form in registered)
    return next((form for form in forms if inputs(form) == inputs(op)), None)


def _without_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    form = _functional_form(op)
    if form is None:
        return on_host(op, *args, **kwargs)
    outs = [kwargs.pop(a.name) for a in private.schema_of(op).arguments if a.is_out] or args[:1]
    names = {argument.name for argument in private.schema_of(form).arguments}
    if "dtype" in names and kwargs.get("dtype") is None:
        kwargs["dtype"] = outs[0].dtype
    if "device" in names:
        kwargs["device"] = DEVICE
    results = form(*numbers_as_tensors(form, args), **kwargs)
    if len(outs) == 1:
        return _store(outs[0], results)
    return tuple(_store(*pair) for pair in zip(outs, results, strict=True))


@functools.cache
def _fallback_for(op: Any) -> Any:
    return charged(private.name_of(op), functools.partial(_without_kernel, op))


fallbacks.fallback(lambda op, *args, **kwargs: _fallback_for(op)(*args, **kwargs), "PrivateUse1")


def _refuse(kind: str, *args: Any, **kwargs: Any) -> NoReturn:
    advice = "Use dense tensors" + " and no `sparse=True` in embeddings" * (kind == "sparse")
    raise UnsupportedError(f"tensorlab's device has no {kind} tensors. {advice}")


_KEYS = {
    "Sparse": "sparse",
    "SparseCsr": "sparse",
    "NestedTensor": "nested",
    "Quantized": "quantized",
}
for _key, _kind in _KEYS.items():
    fallbacks.fallback(functools.partial(_refuse, _kind), f"{_key}PrivateUse1")

_MAKERS = {
    "sparse": [f"_to_sparse{layout}" for layout in ("", "_csr", "_csc", "_bsr", "_bsc")],
    "quantized": [f"quantize_per_{part}" for part in ("tensor", "tensor_dynamic", "channel")],
}
#: These take a dense tensor, so they do not reach the fallbacks above.
REFUSED = {op: kind for kind in _MAKERS for x in _MAKERS[kind] for op in bridge.overloads(x)}
for _op, _kind in REFUSED.items():
    kernel(_op)(functools.partial(_refuse, _kind))
