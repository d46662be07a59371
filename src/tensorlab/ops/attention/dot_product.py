"""Scaled dot-product attention."""

from __future__ import annotations

from typing import Any

from tensorlab.core import checks, dtypes
from tensorlab.core.errors import DTypeError, InvalidValueError, ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Shape, broadcast
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, same_backend
from tensorlab.ops.arrays.elementwise import astype
from tensorlab.ops.arrays.views import reshape
from tensorlab.ops.attention import masks as attention_masks
from tensorlab.ops.attention.kernels import Masks, attend
from tensorlab.ops.transfer import tensor
from tensorlab.runtime.contract.kernels import Attention


def checked_heads(op: str, q: Tensor, k: Tensor, v: Tensor, ndim: int) -> list[Tensor]:
    """q, k and v, checked against each other, as [B, T, H, D] of one dtype. v has its own D."""
    q_shape, k_shape, v_shape = (
        check_float(op, *item).shape for item in zip("qkv", (q, k, v), strict=True)
    )
    shapes = f"q {q_shape}, k {k_shape}, v {v_shape}"
    if len(q_shape) != ndim or len(k_shape) != ndim:
        expected = "[B, T, H, D]" if ndim == 4 else "[T, H, D] with cu_seqlens"
        hint = "; packed [T, H, D] input needs cu_seqlens" if (ndim, op) == (4, "attention") else ""
        raise ShapeError(f"{op}: operands must be {expected}, got {shapes}{hint}")
    if k_shape[:-1] != v_shape[:-1] or q_shape[:-3] != k_shape[:-3] or q_shape[-1] != k_shape[-1]:
        raise ShapeError(
            f"{op}: k and v need one shape, but for v's head size, with q's batch and head size; "
            f"got {shapes}"
        )
    if k_shape[-2] == 0 or q_shape[-2] % k_shape[-2]:
        raise ShapeError(
            f"{op}: {k_shape[-2]} key heads do not divide {q_shape[-2]} query heads; got {shapes}"
        )
    same_backend(op, q, k, v)
    operands = [q, k, v]
    if not q.dtype == k.dtype == v.dtype:
        dtype = dtypes.promote(dtypes.promote(q.dtype, k.dtype), v.dtype)
        operands = [astype(x, dtype) for x in operands]
    return operands if ndim == 4 else [reshape(x, (1, *x.shape)) for x in operands]


def checked_scale(op: str, scale: float | None, width: int) -> float:
    return max(width, 1) ** -0.5 if scale is None else checks.number(op, "scale", scale)


def _per_score(name: str, value: Any, q: Tensor, shape: Shape) -> Tensor | None:
    """`keep` or `bias`, with four axes that broadcast to [B, H, Tq, Tkv]."""
    if value is None:
        return None
    x = value if isinstance(value, Tensor) else tensor(value, device=q.device)
    same_backend("attention", q, x)
    broadcast(x._layout, shape, f"attention: {name}")
    if (x.dtype == dtypes.bool_) != (name == "keep"):
        raise DTypeError(
            f"attention: {name} cannot be {x.dtype.name}; keep is bool, and bias is added to scores"
        )
    x = x if name == "keep" else astype(x, dtypes.compute_type(q.dtype))
    return reshape(x, (1,) * (4 - x.ndim) + x.shape)


@replayed
@labelled
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: str = "no_mask",
    keep: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    kv_lengths: Any = None,
    cu_seqlens: Any = None,
    cu_seqlens_kv: Any = None,
    dropout: float = 0.0,
) -> Tensor:
    """`softmax(scale * q @ k.T + bias) @ v` for each head, over the keys that a query may see.

    `q` is `[B, Tq, H, D]`: batch, tokens, heads and head size. `k` is `[B, Tkv, Hkv, D]`, and `v`
    is the same but may have a head size of its own. The result has the shape of `q`, with the head
    size of `v`. `Hkv` must divide `H`: query head `h` reads key head `h // (H // Hkv)`, without a
    copy.

    - `mask` is the name of a mask. `"no_mask"` shows every key, `"causal"` shows query `i` the keys
      up to `i`, and `"causal_bottom_right"` lines the last query up with the last key, as decoding
      from a cache needs. The page on attention lists the other names.
    - `keep` is a bool tensor that broadcasts to `[B, H, Tq, Tkv]`. False hides a key.
    - `bias` broadcasts to the same shape. It is added to the scaled scores, and gets a gradient.
    - `scale` defaults to `D ** -0.5`.
    - `window` needs a causal mask. A query then sees its diagonal key and the `window - 1` before
      it.
    - `kv_lengths` gives the number of real keys in each sequence. The rest are padding.
    - `cu_seqlens` gives the boundaries of sequences that are packed end to end. `q`, `k` and `v`
      then have no batch axis. Add `cu_seqlens_kv` if the keys have other boundaries than the
      queries.
    - `dropout` is the share of the softmax's weights that are zeroed, with the rest scaled up. Pass
      0 when not training.

    A query that sees no key gives zeros.

    >>> q, kv = tl.randn((2, 6, 4, 16)), tl.randn((2, 6, 2, 16))
    >>> tl.attention(q, kv, kv, mask="causal").shape
    (2, 6, 4, 16)
    """
    op, is_packed = "attention", cu_seqlens is not None
    if hasattr(mask, "shape") and not isinstance(mask, str):
        raise InvalidValueError(f"{op}: mask is a name; pass a bool array as `keep`, or a `bias`")
    alignment = attention_masks.ALIGNMENTS[
        checks.choice(op, "mask", mask, attention_masks.ALIGNMENTS)
    ]
    if mask in ("general", "arbitrary") and keep is None:
        raise InvalidValueError(f"{op}: mask {mask!r} needs `keep`")
    if window is not None and alignment is None:
        raise InvalidValueError(f"{op}: `window` needs a causal mask, not {mask!r}")
    if cu_seqlens_kv is not None and not is_packed:
        raise InvalidValueError(f"{op}: cu_seqlens_kv needs cu_seqlens")
    dropout = checks.number(op, "dropout", dropout, minimum=0, maximum=1)
    q, k, v = checked_heads(op, q, k, v, 3 if is_packed else 4)
    (batch, queries, heads, width), keys, backend = q.shape, k.shape[1], q.device
    scale = checked_scale(op, scale, width)

    spans, diagonal = None, {None: None, "top_left": 0, "bottom_right": keys - queries}[alignment]
    if is_packed or kv_lengths is not None or window is not None:
        reach = 0 if window is None else checks.size(op, "window", window, minimum=1)
        if is_packed:
            own = attention_masks.packed(
                backend, queries, keys, cu_seqlens, cu_seqlens_kv, kv_lengths
            )
        else:
            own = attention_masks.padded(backend, batch, queries, keys, kv_lengths)
        reach = min(reach, queries + keys)
        spans = attention_masks.key_spans(backend, batch, queries, own, alignment, reach)
        diagonal = None
    shape = (batch, heads, queries, keys)
    masks = Masks(spans, _per_score("keep", keep, q, shape), _per_score("bias", bias, q, shape))
    out = attend(op, q, k, v, masks, Attention(diagonal), scale, dropout)
    return reshape(out, out.shape[1:]) if is_packed else out
