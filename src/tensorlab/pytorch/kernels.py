"""The device's kernels for the ops in the table.

PyTorch's meta kernels check the arguments and give each result's dtype, shape and strides. They
take up to a millisecond, so their answers are cached by the signature of the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tensorlab.aten import bridge, private
from tensorlab.aten.bridge import DTYPES, Entry
from tensorlab.aten.decompositions import DECOMPOSED, DIFFERENTIATED
from tensorlab.aten.table import (
    DECLINED,
    OPS,
    POINTWISE,
    Function,
    Out,
    UnhandledError,
    allocate,
    only_if,
)
from tensorlab.backends.registry import get_backend, use_backend
from tensorlab.core import dtypes
from tensorlab.core.layout import Layout, dense, strided
from tensorlab.engine.formula import Formula, as_type, copy_into
from tensorlab.engine.tensor import Tensor, view
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.arrays.writes import apart
from tensorlab.pytorch.device import kernel, library, registered
from tensorlab.pytorch.fallback import numbers_as_tensors, on_host
from tensorlab.pytorch.generators import drawing
from tensorlab.pytorch.lines import charged
from tensorlab.pytorch.memory import OVERLAPS
from tensorlab.pytorch.replays import Replayed
from tensorlab.pytorch.tensors import lower, over

_MAX_SIGNATURES = 4096  # for each overload
_TorchTensor = torch.Tensor


class _Result(NamedTuple):
    """What a meta kernel said of one result."""

    out: Out
    layout: Layout
    dtype: Any  # PyTorch's
    strides: tuple[int, ...] | None  # None for the usual ones

    @staticmethod
    def of(t: Any) -> _Result:
        only_if(t.dtype in DTYPES)
        out = Out(DTYPES[t.dtype], tuple(t.shape), t.stride())
        is_usual = out.strides == dense(out.dtype, out.shape).strides
        return _Result(out, strided(*out), t.dtype, None if is_usual else out.strides)


def _on_meta(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def meta(t: Any) -> Any:
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")

    options = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    options |= {name: value for name, value in _FOR_META.items() if name in kwargs}
    args, options = private.tree_map_only(_TorchTensor, meta, (args, options))
    try:
        result = op(*numbers_as_tensors(op, args), **options)
    except Exception as error:
        # A meta kernel may be missing or too strict, and its messages are not the usual ones.
        raise UnhandledError from error
    if op is bridge.aten.convolution.default:  # whose meta kernel leaves the format to the device
        formats = {private.suggest_memory_format(t) for t in args[:2]} - {torch.contiguous_format}
        return result.contiguous(memory_format=formats.pop()) if formats else result
    return result


_FOR_META = {"device": "meta", "generator": None}


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= _MAX_SIGNATURES:
        cache.clear()
    cache[key] = value
    return value


def _pointwise_kernel(op: Any, function: Function, in_place: bool) -> Function:
    """A number's type decides the result's, so a new learning rate asks no meta kernel."""
    bind, results = bridge.binder(op), dict[Any, _Result]()

    def compute(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values, key, first = [], [torch.get_default_dtype()], None
        for given in bind(args, kwargs):
            values.append(value := lower(given))
            if type(value) is Tensor:
                key.append(value._layout)
                first = value._buffer
            else:
                key.append(given if type(given) is str else getattr(given, "dtype", type(given)))
        signature = tuple(key)
        result = results.get(signature)
        if result is None:
            result = _remember(results, signature, _Result.of(_on_meta(op, args, kwargs)))
        formula, *operands = function(*values)
        if in_place:
            only_if(type(values[0]) is Tensor)
            _launch(formula, operands, values[0], True)
            return args[0]
        assert first is not None
        buffer = first.runtime.allocate(result.layout.nbytes)
        _launch(formula, operands, view(buffer, result.layout, 0), False)
        return over(buffer, result.dtype, result.out.shape, result.strides)

    return compute


def _launch(formula: Formula, operands: list[Any], target: Tensor, in_place: bool) -> None:
    tensors, dtype = [x for x in operands if type(x) is Tensor], target.dtype
    if in_place and tensors:
        if not target._layout.contiguous and target._layout.repeats:
            raise RuntimeError(OVERLAPS)
        if dtype not in dtypes.FLOATS and any(x is target for x in tensors):
            found = formula.result_type(*operands)  # PyTorch refuses to lose a fraction
            only_if(found == dtype or (found in dtypes.INTEGERS and dtype != dtypes.bool_))
    if dtype.itemsize == 8 and tensors and all(x.dtype != dtype for x in tensors):
        # Python's numbers have made the result 64 bits wide, so it is computed that way.
        operands = [as_type(x, dtype) if type(x) is Tensor else x for x in operands]
    if in_place:
        operands = [apart(x, target) if type(x) is Tensor else x for x in operands]
    formula.into((target,), *operands)


def _signature(value: Any) -> Any:
    kind = type(value)
    if kind is Tensor:
        return value._layout
    if kind is tuple:
        return tuple(map(_signature, value))
    return None if isinstance(value, torch.Generator) else (kind, value)


def _general_kernel(op: Any, function: Function, in_place: bool) -> Function:
    bind, cache = bridge.binder(op), dict[Any, Any]()
    is_random = torch.Tag.nondeterministic_seeded in op.tags

    def compute(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = bind(args, kwargs)
        values = [lower(value) for value in given]
        flat = [x for value in values for x in (value if type(value) is tuple else (value,))]
        buffers = [x._buffer for x in flat if type(x) is Tensor]
        backend = buffers[0].backend if buffers else get_backend()
        if backend is not get_backend():  # entries make their tensors on the default one
            with use_backend(backend):
                return compute(args, kwargs)
        for position, value in enumerate(given):
            if isinstance(value, _TorchTensor) and value.is_cpu:
                only_if(value.dtype in DTYPES and (position or not in_place))
                values[position] = filled(backend, DTYPES[value.dtype], (), values[position])
        signature = torch.get_default_dtype(), *map(_signature, values)
        found = cache.get(signature)
        if found is None:
            found = _remember(cache, signature, _inferred(_on_meta(op, args, kwargs)))
        out, results = found
        made: Any
        if not any(result.layout.size for result in results if result is not None):
            made = [None if r is None else allocate(r.out, backend) for r in results]
        elif in_place and results[0].layout.repeats:
            raise RuntimeError(OVERLAPS)
        elif is_random:
            with drawing(next((x for x in given if isinstance(x, torch.Generator)), None)):
                made = function(out, *values)
        else:
            made = function(out, *values)
        made = [made] if type(made) is Tensor else made
        if in_place:
            if made[0] is not values[0]:
                copy_into(values[0], made[0])
            return args[0]
        tensors = [_own(x, result, buffers) for x, result in zip(made, results, strict=True)]
        return tensors[0] if type(out) is Out else tuple(tensors)

    return compute


def _inferred(meta: Any) -> tuple[Any, list[Any]]:
    """The `out` of an entry, and each result."""
    if isinstance(meta, _TorchTensor):
        return (result := _Result.of(meta)).out, [result]
    results = [None if t is None else _Result.of(t) for t in meta]
    return tuple(None if result is None else result.out for result in results), results


def _own(x: Tensor | None, result: _Result | None, taken: list[Any]) -> Any:
    """`x` as a result: with memory of its own, and the dtype and strides that programs expect."""
    if x is None or result is None:
        return None
    layout, wanted, buffer = x._layout, result.layout, x._buffer
    is_alike = layout is wanted or (layout.dtype, layout.shape, layout.strides) == result.out
    if not is_alike or x._offset or buffer.nbytes != wanted.nbytes or buffer in taken:
        assert layout.shape == wanted.shape
        buffer = copy_into(allocate(result.out, x.device), x)._buffer
    taken.append(buffer)
    return over(buffer, result.dtype, wanted.shape, result.strides)


def table_kernel(op: Any, entry: Entry | None = None) -> Function:
    """The kernel of an overload that the table has."""
    entry = entry or bridge.entry(op)
    assert entry is not None
    make = _pointwise_kernel if entry.is_pointwise else _general_kernel
    compute = make(op, entry.function, entry.in_place)

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return compute(args, kwargs)
        except DECLINED:
            pass
        return on_host(op, *args, **kwargs)

    return run if torch.Tag.nondeterministic_seeded in op.tags else Replayed(run)


def register_table() -> None:
    """Give each overload that has no kernel yet its entry, or else its decomposition."""
    for name in sorted({key.partition(".")[0] for key in (*POINTWISE, *OPS)}):
        for op in (*bridge.overloads(name), *bridge.overloads(f"{name}_")):
            if op not in registered and (entry := bridge.entry(op)):
                kernel(op)(table_kernel(op, entry))
        if hasattr(bridge.ours, name):
            op = getattr(bridge.ours, name).default
            bridge.library.impl(op, charged(name, table_kernel(op)), "PrivateUse1")
    for op, function in (DECOMPOSED | DIFFERENTIATED).items():
        if op not in registered:
            kernel(op)(function)
            if op in DIFFERENTIATED:
                library.impl(op, charged(private.name_of(op), function), "AutogradPrivateUse1")
