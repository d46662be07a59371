"""Plans the ops of generation for decoding.c and fused_projections.c."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorlab.backends.cpu.native import (
    FLOAT_CODES,
    PLANNERS,
    WORKSPACE_BYTES,
    Target,
    all_floats,
    parts_of,
    round_up,
)
from tensorlab.backends.cpu.planning import quantized
from tensorlab.backends.cpu.planning.gemm import GEMV_COLS
from tensorlab.backends.cpu.structs import Struct, fill, padded
from tensorlab.core.layout import Layout, dense
from tensorlab.runtime.contract.decoding import Projections, operands_of
from tensorlab.runtime.contract.kernels import Kernel, Request
from tensorlab.runtime.contract.quantized import PANEL, Quantized

_PLAIN = -1  # as in decoding.c


def _products(
    target: Target, inputs: Sequence[Any], attrs: Projections, taken: int = 0, adds: bool = False
) -> tuple[Struct, int] | None:
    """The plan and the scratch bytes, if the layers can spare `taken` bytes of the workspace."""
    x, (packed, gated) = inputs[0], attrs
    (m, k), operands = x.shape, [operands_of(layer) for layer in range(len(packed))]
    if any(
        q and not (quantized.decodes(q) and quantized.few_rows(target, m, q, taken)) for q in packed
    ):
        return None
    weights = [inputs[at[0]] for at in operands]
    widths = [q.n if q else weight.shape[0] for q, weight in zip(packed, weights, strict=True)]
    costs = (
        quantized.cost_in_bytes(q) if q else w.nbytes for q, w in zip(packed, weights, strict=True)
    )
    streams = target.streams_for(sum(costs))
    step = quantized.group_width(target) if any(packed) else PANEL
    steps = sum(parts_of(n, step) for n in (widths[:1] if gated else widths))
    tasks = min(max(streams, parts_of(steps * step, GEMV_COLS)), steps)
    scratch, layers = gated * m * widths[0] * x.dtype.itemsize, []
    if len(packed) == 1 and packed[0]:
        tasks, scratch = quantized.shared_parts(target, m, packed[0])
    for sizes, n, at in zip(packed, widths, operands, strict=True):
        rows, form = m, _PLAIN
        if sizes is not None:
            rows, form = quantized.few_rows(target, m, sizes), quantized.form_of(sizes)
        sizes = sizes or Quantized("int8", 32, n, k)
        pairs, bias = quantized.thin_pairs(target, x.dtype, sizes), inputs[at[2]]
        layers.append(
            quantized.struct_of(
                target, sizes, form, m, x.dtype, bias, pairs, (rows, n, k), tasks, adds
            )
        )
    struct = fill(
        "Projections",
        count=len(layers),
        gated=gated,
        tasks=tasks,
        step=step,
        steps=steps,
        layer=layers,
    )
    return struct, scratch


def _write(target: Target, q: Layout | None, k: Layout, v: Layout, size: int) -> Struct:
    (tokens, kv_heads, width), heads = k.shape, 0 if q is None else q.shape[1]
    return fill(
        "CacheWrite",
        tokens=tokens,
        heads=heads,
        kv_heads=kv_heads,
        width=width,
        size=size,
        dtype=FLOAT_CODES[k.dtype],
        task_tokens=target.share(tokens, (heads + 2 * kv_heads) * width),
        q_stride=(q or k).strides[:2],
        k_stride=k.strides[:2],
        v_stride=v.strides[:2],
    )


@PLANNERS.register("projections")
def _projections(target: Target, request: Request) -> Kernel | None:
    found = _products(target, request.inputs, request.attrs)
    return found and target.kernel("projections", request, found[0], scratch=found[1])


@PLANNERS.register("cache_write")
def _cache_write(target: Target, request: Request) -> Kernel | None:
    (q, k, v, *_), size = request.inputs, request.outputs[1].shape[1]
    if k.dtype not in FLOAT_CODES:
        return None
    struct = _write(target, q, k, v, size)
    return target.kernel("cache_write", request, struct, indexes=(request.attrs.label, size))


@PLANNERS.register("fused_projections", "cached_projections")
def _fused_projections(target: Target, request: Request) -> Kernel | None:
    x, (layers, centered, indexing) = request.inputs[0], request.attrs
    weight, bias, addend = (request.inputs[at] for at in operands_of(len(layers.packed)))
    rows, cols = 0 if centered is None else x.shape[0], x.shape[1]
    taken = round_up(4 * rows * cols, 64)  # by the norm's result
    if not all_floats((x, weight, bias, request.inputs[3])) or taken > WORKSPACE_BYTES // 2:
        return None
    if (found := _products(target, request.inputs, layers, taken, addend is not None)) is None:
        return None
    products, scratch = found
    codes = [FLOAT_CODES[(y or x).dtype] for y in (x, weight, bias, x)]
    norm = fill(
        "Rows",
        rows=rows,
        cols=cols,
        task_rows=rows,
        option=bool(centered),
        stride=0,
        dtype=padded(codes, 6),
    )
    q = k = dense(x.dtype, (0, 0, 0))
    size, indexes = 0, None
    if indexing is not None:
        q, (kv_heads, size, width) = request.outputs[3], request.outputs[4].shape
        k, indexes = dense(x.dtype, (x.shape[0], kv_heads, width)), (indexing.label, size)
        scratch = 8 * (q.shape[1] + 2 * kv_heads)  # a count for each head
    struct = fill("FusedProjections", norm=norm, write=_write(target, q, k, k, size))
    plan = struct.followed_by([products])
    return target.kernel("fused_projections", request, plan, scratch=scratch or 8, indexes=indexes)
