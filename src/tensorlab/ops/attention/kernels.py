"""The attention op and its gradient, for checked operands. `kernels.Attention` defines them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorlab.core import dtypes, expr
from tensorlab.core.layout import Layout, dense, strided
from tensorlab.engine.autograd import record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, contiguous, copy_into
from tensorlab.engine.tensor import Tensor, empty, seen_as
from tensorlab.ops.arrays.creation import counting, filled
from tensorlab.ops.arrays.elementwise import astype, exp, where
from tensorlab.ops.arrays.joining import pad
from tensorlab.ops.arrays.reductions import sum_to
from tensorlab.ops.arrays.statistics import logsumexp
from tensorlab.ops.arrays.views import add_into, expanded, permuted, reshaped
from tensorlab.ops.attention import dropout as dropping
from tensorlab.ops.layers.softmax import widened
from tensorlab.runtime.contract.kernels import DROPOUT_FLOPS, Attention, Request
from tensorlab.runtime.work import Work, streamed

_QUERY_BLOCK = 128  # the decomposition holds the scores of this many queries at a time
_BIAS_SCORES = 2**20  # a broadcast bias gets its gradient from about this many scores at a time
_FEWEST_QUERIES = 64  # in such a slice, whose scores are then about as large as the keys


class Masks(NamedTuple):
    """The optional operands, in the kernel's order."""

    spans: Tensor | None = None
    keep: Tensor | None = None
    bias: Tensor | None = None
    chosen: Tensor | None = None


class _Block(NamedTuple):
    """Some queries against the keys that they may see.

    The heads of a group are stacked as rows, so that grouped keys are not repeated.
    """

    rows: slice
    cols: slice
    q: Tensor  # [B, Hkv, group * rows, D]
    k: Tensor  # [B, Hkv, cols, D]
    v: Tensor
    scores: Tensor  # [B, H, rows, cols]; -inf where the key is not seen
    kept: Tensor | None  # [B, Hkv, group * rows, cols]; which weights dropout keeps


def _stacked(x: Tensor, kv_heads: int) -> Tensor:
    """[B, H, rows, N] as [B, Hkv, group * rows, N]."""
    batch, heads, rows, width = x.shape
    return reshaped(x, (batch, kv_heads, heads // kv_heads * rows, width))


def by_head(x: Tensor) -> Tensor:
    """[B, T, H, D] as [B, H, T, D], or back."""
    return permuted(x, (0, 2, 1, 3))


def _visible(attrs: Attention, masks: Masks, query: Tensor, key: Tensor, rows: slice) -> Any:
    """Which keys each query sees: a bool tensor that broadcasts to [B, H, rows, cols], or True."""
    seen: Any = True if attrs.diagonal is None else key <= query + attrs.diagonal
    if masks.spans is not None:
        spans = masks.spans[:, None, rows]
        seen = seen & (key >= spans[..., :1]) & (key < spans[..., 1:])
    if masks.keep is not None:
        seen = seen & masks.keep[:, :, rows, : key.size]
    if masks.chosen is not None:
        chosen, chunk = by_head(masks.chosen[:, rows]), key // attrs.chunk
        near = chunk == query // attrs.chunk
        for rank in range(chosen.shape[3]):
            near = near | (chunk == chosen[..., rank : rank + 1])
        seen = seen & near
    return seen


def _blocks(call: Call) -> Iterator[_Block]:
    q, k, v = (by_head(x) for x in call.inputs[:3])
    masks, attrs = Masks(*call.inputs[3:7]), call.attrs
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    query, key = counting(q.device, (queries, 1)), counting(q.device, (keys,))
    k, v = widened(k), widened(v)
    seeds = call.inputs[-1] if len(call.scalars) > 1 else None
    for start in range(0, queries, _QUERY_BLOCK):
        end = min(start + _QUERY_BLOCK, queries)
        count = keys if attrs.diagonal is None else max(min(end + attrs.diagonal, keys), 0)
        rows, cols, shape = slice(start, end), slice(count), (batch, heads, end - start, count)
        block_q, block_k, block_v = widened(q[:, :, rows]), k[:, :, cols], v[:, :, cols]
        seen = _visible(attrs, masks, query[rows], key[cols], rows)
        if masks.spans is not None or masks.keep is not None:
            # A weight of 0 would not stop a NaN in a key or value that nothing sees.
            used = expanded(seen.any(-2, keepdims=True), (batch, heads, 1, count))
            used = _stacked(used, kv_heads).any(2)[..., None]
            block_k, block_v = where(used, block_k, 0), where(used, block_v, 0)
        block_q = _stacked(block_q, kv_heads)
        scores = reshaped(block_q @ block_k.mT, shape) * call.scalars[0]
        if masks.bias is not None:
            scores = scores + masks.bias[:, :, rows, cols]
        scores = scores if seen is True else where(seen, scores, -math.inf)
        kept = None
        if seeds is not None:
            own, numbers = seeds[:, :, rows], astype(key[cols], dtypes.uint32)
            kept = dropping.survives(own[..., :1], own[..., 1:], numbers, call.scalars[2])
            kept = _stacked(kept, kv_heads)
        yield _Block(rows, cols, block_q, block_k, block_v, scores, kept)


def _infer(attrs: Attention, q: Layout, *rest: Layout | None) -> tuple[Layout, Layout]:
    batch, queries, heads, _ = q.shape
    return dense(q.dtype, q.shape), dense(dtypes.compute_type(q.dtype), (batch, heads, queries))


_NO_KEY_IS_INFINITE = Formula(lambda lse: expr.where(lse == -math.inf, math.inf, lse), "attention")


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    """The softmax of `scores`. The division mends the rounding of a large `lse`."""
    powers = exp(scores - lse)
    total = powers.sum(-1, keepdims=True)
    return powers / where(total == 0, 1, total)


def _dropped(x: Tensor, call: Call, block: _Block) -> Tensor:
    """`x`, one value for each score of the block, under the call's dropout if it has one."""
    return x if block.kept is None else dropping.attention_dropout(x, block.kept, call.scalars[1])


def _decompose(call: Call) -> Operands:
    q, kv_heads = call.inputs[0], call.inputs[1].shape[2]
    out, lse = (empty(q.device, x.dtype, x.shape) for x in _infer(call.attrs, q._layout))
    for block in _blocks(call):
        block_lse = _NO_KEY_IS_INFINITE(logsumexp(block.scores, -1, keepdims=True))
        weights = _stacked(_weights(block.scores, block_lse), kv_heads)
        mixed = _dropped(weights, call, block) @ block.v
        target = by_head(out)[:, :, block.rows]
        copy_into(target, reshaped(mixed, target.shape))
        copy_into(lse[:, :, block.rows, None], block_lse)
    return out, lse


def _decompose_backward(call: Call) -> Operands:
    assert call.out is not None
    (q, k), (lse, dout) = call.inputs[:2], call.inputs[8:10]
    dq, dscores, kv_heads = call.out[0], call.out[3], k.shape[2]
    dk, dv = (filled(q.device, lse.dtype, by_head(k).shape, 0) for _ in range(2))
    if dscores is not None:
        copy_into(dscores, 0)
    for block in _blocks(call):
        weights = _stacked(_weights(block.scores, lse[:, :, block.rows, None]), kv_heads)
        block_dout = _stacked(widened(by_head(dout)[:, :, block.rows]), kv_heads)
        dweights = _dropped(block_dout @ block.v.mT, call, block)
        ds = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
        if dscores is not None:
            copy_into(dscores[:, :, block.rows, block.cols], reshaped(ds, block.scores.shape))
        ds = ds * call.scalars[0]
        target = by_head(dq)[:, :, block.rows]
        copy_into(target, reshaped(ds @ block.k, target.shape))
        dk[:, :, block.cols] += ds.mT @ block.q
        dv[:, :, block.cols] += _dropped(weights, call, block).mT @ block_dout
    return dq, by_head(dk), by_head(dv), dscores


def _work(products: int, plain: int = 0) -> Callable[[Request], Work]:
    """The work of so many matrix products, and of `plain` operations for each score.

    A mask that is data counts as hiding nothing, except that the texts in a KV cache, which decode
    over one run of keys, each see their own share of it.
    """

    def work(request: Request) -> Work:
        q, k, chosen, attrs = *request.inputs[:2], request.inputs[6], request.attrs
        (batch, queries, heads, width), keys = q.shape, k.shape[1]
        pairs = queries * keys
        if attrs.diagonal is not None:  # query i sees i + diagonal + 1 keys, within 0..keys
            pairs = _ramp(queries + attrs.diagonal, keys) - _ramp(attrs.diagonal, keys)
        if chosen is not None:  # whole earlier chunks, and on average half of its own
            pairs = min(pairs, queries * attrs.chunk * (2 * chosen.shape[3] + 1) // 2)
        in_one_cache = queries == 1 and k.strides[0] == 0 and request.inputs[3] is not None
        scores = (1 if in_one_cache else batch) * heads * pairs
        found = streamed(request, 2 * products * width * scores)
        return found._replace(operands=q.dtype, plain_flops=plain * scores)

    return work


def _ramp(end: int, cap: int) -> int:
    """The sum of min(i, cap) for i in 1..end."""
    rising = min(max(end, 0), cap)
    return rising * (rising + 1) // 2 + max(end - cap, 0) * cap


ATTENTION = Op("attention", _infer, _decompose, work=_work(2))
ATTENTION_BACKWARD = Op("attention_backward", decompose=_decompose_backward, work=_work(5))
# With dropout they have their own names, so that a kernel without it never gets them.
DROPOUT_ATTENTION = Op("dropout_attention", _infer, _decompose, work=_work(2, DROPOUT_FLOPS))
DROPOUT_ATTENTION_BACKWARD = Op(
    "dropout_attention_backward", decompose=_decompose_backward, work=_work(5, DROPOUT_FLOPS + 2)
)


def _unit_stride(x: Tensor) -> Tensor:
    return x if x._layout.strides[3] == 1 else x.copy()


def _gradient_tensors(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Room for dq, dk and dv.

    If q, k and v are the three parts of one projection, so are these, and `split` can pass them
    back without a copy.
    """
    batch, queries, _, width = q.shape
    heads = q.shape[2] + 2 * k.shape[2]
    if q._buffer is k._buffer is v._buffer and q._offset < k._offset and queries == k.shape[1]:
        whole = empty(q.device, q.dtype, (batch, queries, heads, width))
        starts = (0, q.shape[2], q.shape[2] + k.shape[2])
        return [
            seen_as(whole, strided(q.dtype, x.shape, whole._layout.strides), start * width)
            for x, start in zip((q, k, v), starts, strict=True)
        ]
    return [empty(q.device, q.dtype, x.shape) for x in (q, k, v)]


def _backward_in_slices(
    backward: Op, operands: list[Any], attrs: Attention, scalars: Any, step: int, dbias: Tensor
) -> Operands:
    """The gradients, from `step` queries at a time, since the kernel stores every score's."""
    q, k, v, spans, keep, bias, _, out, lse, dout, *seeds = operands
    dq = empty(q.device, q.dtype, q.shape)
    dk, dv = (filled(q.device, lse.dtype, k.shape, 0) for _ in range(2))
    own = [empty(q.device, k.dtype, k.shape) for _ in range(2)]
    copy_into(dbias, 0)
    for start in range(0, q.shape[1], step):
        rows = slice(start, start + step)
        masks = Masks(
            None if spans is None else spans[:, rows],
            None if keep is None else keep[:, :, rows],
            bias[:, :, rows],
        )
        results = [contiguous(x) for x in (out[:, rows], lse[:, :, rows], dout[:, rows])]
        results += [contiguous(x[:, :, rows]) for x in seeds]
        dscores = empty(q.device, bias.dtype, bias[:, :, rows].shape)
        shifted = Attention(None if attrs.diagonal is None else attrs.diagonal + start)
        targets = (dq[:, rows], *own, dscores)
        backward((q[:, rows], k, v, *masks, *results), shifted, scalars, targets)
        add_into(dk, own[0])
        add_into(dv, own[1])
        target = dbias[:, :, rows] if dbias.shape[2] > 1 else dbias
        add_into(
            target, dscores if target.shape == dscores.shape else sum_to(dscores, target._layout)
        )
        del dscores, targets  # the next slice reuses the memory
    return dq, dk, dv, dbias


def attend(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: Masks,
    attrs: Attention,
    scale: float,
    dropout: float = 0.0,
) -> Tensor:
    """Attention with its gradient, which reaches `masks.bias` too.

    `masks.keep` and `masks.bias` have four axes, which broadcast to the scores.
    """
    (batch, queries, heads, width), (_, keys, _, own_width) = q.shape, v.shape
    if own_width != width:  # the kernels have one head size, and zeros change no sum
        widest = max(width, own_width)
        q, k, v = (
            x if x.shape[3] == widest else pad(x, [(0, 0)] * 3 + [(0, widest - x.shape[3])])
            for x in (q, k, v)
        )
        out = attend(op, q, k, v, masks, attrs, scale, dropout)
        return out if own_width == widest else out[..., :own_width].copy()
    q, k, v = _unit_stride(q), _unit_stride(k), _unit_stride(v)
    shape = (batch, heads, queries, keys)
    scalars = (scale, *dropping.DropoutScalars.of(dropout)) if dropout else (scale,)
    seeds = [dropping.draw_seeds(q.device, shape[:3])] if dropout else []
    forward, backward = (
        (DROPOUT_ATTENTION, DROPOUT_ATTENTION_BACKWARD)
        if dropout
        else (ATTENTION, ATTENTION_BACKWARD)
    )

    def spread(operands: Operands) -> list[Any]:
        return [
            expanded(x, shape) if x is not None and i in (4, 5) else x
            for i, x in enumerate(operands)
        ]

    def rule(needs: list[bool], dout: Tensor, *saved: Any) -> Operands:
        q, k, v, _, _, bias, *_ = saved
        operands = [*spread(saved[:9]), contiguous(dout), *saved[9:]]
        step = max(_BIAS_SCORES // max(batch * heads * keys, 1), _FEWEST_QUERIES)
        is_large = needs[3] and bias.shape != shape and queries > step
        dbias = None
        if needs[3]:
            dbias = empty(q.device, bias.dtype, bias.shape if is_large else shape)
        if is_large and dbias is not None:
            return *_backward_in_slices(backward, operands, attrs, scalars, step, dbias), None
        return *backward(operands, attrs, scalars, (*_gradient_tensors(q, k, v), dbias)), None

    out, lse = forward(spread((q, k, v, *masks, *seeds)), attrs, scalars)
    # As an input, `lse` is a constant of second derivatives: `_weights` does not depend on it.
    return record(op, out, (q, k, v, masks.bias, lse), rule, q, k, v, *masks, out, lse, *seeds)
