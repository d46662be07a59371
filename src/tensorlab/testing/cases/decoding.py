"""The fused ops of generation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import tensorlab as tl
from tensorlab.core.dtypes import DType, bfloat16, float16, float32, int32
from tensorlab.core.layout import Shape
from tensorlab.ops.attention.decoding import CACHE_WRITE, PROJECTIONS
from tensorlab.ops.attention.fused_projections import CACHED_PROJECTIONS, FUSED_PROJECTIONS
from tensorlab.runtime.contract.decoding import FusedProjections, Projections
from tensorlab.runtime.contract.kernels import Indexing
from tensorlab.testing import references as ref
from tensorlab.testing.case import Case
from tensorlab.testing.cases.quantized import _drawn, _loaded
from tensorlab.testing.inputs import Input, among, normal

_WRITE = Indexing("kv_cache", wrap=False)
_EPS = 1e-5


def _projections(
    m: int, k: int, widths: Shape, schemes: Sequence[str | None], dtype: DType, gated: bool
) -> Case:
    """A layer of odd width has a bias. A quantized one ignores its plain weight."""
    layers = list(zip(widths, schemes, strict=True))

    def run(x: tl.Tensor, *given: tl.Tensor) -> Any:
        operands, packed = [x], []
        for (n, scheme), weight, bias in zip(layers, given[::2], given[1::2], strict=True):
            *own, sizes = (
                _loaded(scheme, n, k, x.device)._packed if scheme else (weight, None, None)
            )
            operands += [*own, bias if n % 2 else None]  # type: ignore[list-item]
            packed.append(sizes)
        return PROJECTIONS(operands, Projections(tuple(packed), gated))

    def reference(x: Any, *given: Any) -> Any:
        ys = [
            x @ (_drawn(scheme, n, k)[1] if scheme else weight).T + bias * (n % 2)
            for (n, scheme), weight, bias in zip(layers, given[::2], given[1::2], strict=True)
        ]
        return (ys[0] * (1 + np.tanh(ys[0] / 2)) / 2 * ys[1],) if gated else tuple(ys)

    shapes = [(m, k), *(shape for n in widths for shape in ((n, k), (n,)))]
    return Case(
        "projections",
        [Input(shape, dtype, values=normal(k**-0.25)) for shape in shapes],
        run,
        reference,
        label=" ".join([*(scheme or "plain" for scheme in schemes), *["gated"] * gated]),
    )


def _turned(x: Any, cos: Any, sin: Any) -> Any:
    a, b = np.split(x, 2, -1)
    z = (a + 1j * b) * (cos + 1j * sin)[:, None]
    return np.concatenate([z.real, z.imag], -1)


def _write(tokens: int, heads: int, kv_heads: int, width: int, dtype: DType, view: str) -> Case:
    """Without `heads`, nothing is turned."""
    size = 2 * tokens + 1

    def run(k: Any, v: Any, keys: Any, values: Any, slots: Any, *turning: Any) -> Any:
        q, cos, sin = turning or (None, None, None)
        out = (None if q is None else tl.zeros(q.shape, dtype=dtype), keys.copy(), values.copy())
        return CACHE_WRITE((q, k, v, cos, sin, slots), _WRITE, out=out)[q is None :]

    def reference(k: Any, v: Any, keys: Any, values: Any, slots: Any, *turning: Any) -> Any:
        def turned(x: Any) -> Any:
            return _turned(x, *turning[1:])

        keys, values = keys.copy(), values.copy()
        keys[:, slots] = (turned(k) if turning else k).swapaxes(0, 1)
        values[:, slots] = v.swapaxes(0, 1)
        return (*map(turned, turning[:1]), keys, values)

    new, store = (
        Input((tokens, kv_heads, width), dtype, view),
        Input((kv_heads, size, width), dtype, constant=True),
    )
    slots = Input((tokens,), int32, values=lambda rng, _: rng.permutation(size)[:tokens])
    turning = [Input((tokens, heads, width), dtype, view), *[Input((tokens, width // 2))] * 2]
    inputs = [new, new, store, store, slots, *(turning if heads else ())]
    return Case("cache_write", inputs, run, reference, slack=1 if heads else 0)


def _between_norm_and_sum(m: int, k: int, n: int, scheme: str) -> Case:
    def run(x: tl.Tensor, *others: tl.Tensor) -> Any:
        codes, scales, sizes = _loaded(scheme, n, k, x.device)._packed
        attrs = FusedProjections(Projections((sizes,), False), centered=True)
        return FUSED_PROJECTIONS((x, codes, scales, None, *others), attrs, (_EPS,))[0]

    def reference(x: Any, weight: Any, bias: Any, addend: Any) -> Any:
        return (
            ref.norm(x, weight, bias, eps=_EPS, centered=True) @ _drawn(scheme, n, k)[1].T + addend
        )

    inputs = [Input(shape) for shape in ((m, k), (k,), (k,), (m, n))]
    return Case("fused_projections", inputs, run, reference, label=scheme)


def _cached(m: int, k: int, width: int) -> Case:
    """Two query heads share one head of keys. The slots are the last m of m + 1."""

    def run(x: Any, gain: Any, cos: Any, sin: Any, *weights: Any) -> Any:
        layers = [operand for weight in weights for operand in (weight, None, None)]
        inputs = (x, *layers, gain, None, None, cos, sin, tl.arange(1, m + 1, dtype=int32))
        shapes = [*((m, len(w)) for w in weights), (m, 2, width), *[(1, m + 1, width)] * 2]
        attrs = FusedProjections(Projections((None,) * 3, False), False, _WRITE)
        return CACHED_PROJECTIONS(inputs, attrs, (_EPS,), [tl.zeros(s) for s in shapes])[3:]

    def reference(x: Any, gain: Any, cos: Any, sin: Any, *weights: Any) -> Any:
        x = ref.norm(x, gain, eps=_EPS, centered=False)
        q, k, v = ((x @ weight.T).reshape(m, -1, width) for weight in weights)
        stores = (np.insert(y, 0, 0, axis=0).swapaxes(0, 1) for y in (_turned(k, cos, sin), v))
        return _turned(q, cos, sin), *stores

    shapes = [(m, k), (k,), *[(m, width // 2)] * 2, *((n * width, k) for n in (2, 1, 1))]
    return Case("cached_projections", list(map(Input, shapes)), run, reference)


def _bad_slot(slot: int) -> Case:
    def run(k: Any, slots: Any) -> Any:
        stores = [tl.zeros((1, 3, 2)) for _ in range(2)]
        return CACHE_WRITE((None, k, k, None, None, slots), _WRITE, out=(None, *stores))[1]

    inputs = [Input((1, 1, 2)), Input((1,), int32, values=among(slot))]
    label = f"slot {slot}"
    return Case(
        "cache_write", inputs, run, lambda k, _: k, label=label, raises=tl.InvalidIndexError
    )


def cases() -> Iterator[Case]:
    plain = (None, None, None)
    yield _projections(1, 64, (37, 16, 5), plain, bfloat16, False)
    yield _projections(7, 96, (21, 21), plain[:2], bfloat16, True)
    yield _projections(3, 19, (6, 6), plain[:2], float32, True)
    yield _projections(8, 1184, (200, 33, 64), plain, float16, False)
    yield _projections(5, 8200, (35, 2), plain[:2], float32, False)
    yield _projections(1, 64, (19, 19), ("q8_0", "q8_0"), bfloat16, True)
    yield _projections(8, 256, (150, 17, 32), ("q4_k", "q4_k", "q6_k"), bfloat16, False)
    yield _projections(2, 1152, (70, 70), ("q5_0", None), float32, True)
    yield _between_norm_and_sum(2, 1152, 70, "q5_0")
    yield _cached(3, 19, 10)
    yield _write(1, 4, 2, 64, bfloat16, "dense")
    yield _write(5, 3, 1, 10, float32, "padded")
    yield _write(3, 0, 2, 7, float16, "offset")
    yield _write(150, 4, 4, 48, float32, "dense")
    yield from map(_bad_slot, (-1, 3))
