"""Products fused with the work on either side, which `compiler.passes.norm_fusion` asks for."""

from __future__ import annotations

from tensorlab.core.layout import Layout
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import as_type
from tensorlab.ops.arrays.views import reshaped
from tensorlab.ops.attention.decoding import CACHE_WRITE, PROJECTIONS
from tensorlab.ops.layers.norms import NORM
from tensorlab.ops.quantization.kernels import QUANTIZED_LINEAR
from tensorlab.runtime.contract.decoding import FusedProjections, operands_of
from tensorlab.runtime.contract.kernels import Request
from tensorlab.runtime.work import Work, streamed


def _infer(attrs: FusedProjections, *inputs: Layout | None) -> list[Layout | None]:
    assert PROJECTIONS.infer is not None
    return list(PROJECTIONS.infer(attrs.layers, *inputs[:-3]))


def _decompose(call: Call) -> Operands:
    layers, centered, indexing = call.attrs
    end = operands_of(len(layers.packed)).start
    (x, *operands), (weight, bias, addend, *turning) = call.inputs[:end], call.inputs[end:]
    if centered is not None:
        x = as_type(NORM((x, weight, bias), centered, call.scalars)[0], x.dtype)
    if len(layers.packed) == 1:
        (y,) = QUANTIZED_LINEAR((x, *operands), layers.packed[0])
        return (y if addend is None else y + addend,)
    results = PROJECTIONS((x, *operands), layers)
    if indexing is None:
        return results
    assert call.out is not None
    width = call.out[3].shape[2]
    heads = [reshaped(y, (len(y), y.shape[1] // width, width)) for y in results]
    return *results, *CACHE_WRITE((*heads, *turning), indexing, out=call.out[3:])


def _work(request: Request) -> Work:
    """Of the cache, only the new slots count, and those are as large as k and v."""
    x, (packed, gated) = request.inputs[0], request.attrs.layers
    products = request.outputs[: len(packed)]
    columns = sum(y.shape[1] for y in products) * (1 + gated)
    touched = Request(request.op, request.inputs, products, request.attrs)
    return streamed(touched, 2 * x.size * columns)._replace(operands=x.dtype)


FUSED_PROJECTIONS = Op("fused_projections", _infer, _decompose, work=_work)
CACHED_PROJECTIONS = Op(
    "cached_projections", decompose=_decompose, updates=True, checks_indices=True, work=_work
)
