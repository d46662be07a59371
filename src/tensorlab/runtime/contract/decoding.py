"""The fused ops of generation, which have no gradient. The rules of `kernels` hold here too.

projections: dense x [M, K], then (weight, scales?, bias?) for each of 2 or 3 layers
        -> a dense y [M, N] for each; Projections
    y = x @ W.T + bias, for M up to THIN. W is a dense [N, K], or has codes and scales as in
    `quantized`. x, a plain W, the biases and y share one dtype, which is float32 or a half.
    If `gated`, there are two layers of one N, and the only output is silu(y0) * y1.
cache_write: q? [T, H, D], k, v [T, Hkv, D], dense cos?, sin? [T, D / 2], dense int32 slots [T]
        -> dense turned? [T, H, D], updated dense keys, values [Hkv, N, D]; Indexing
    keys[:, slots[t]] = k[t], and likewise for v. The slots are distinct. q, cos and sin come
    together or not at all. With them, k is turned on its way, and `turned` is q turned:
    elements p and p + D / 2, as (a, b), become (a cos - b sin, b cos + a sin). cos and sin have
    the compute type. The other floats share a dtype, and have stride 1 along D.

A compiled step asks for the next two, and uses them only where a backend has a kernel. They must
give the same bits as the ops that they stand for.

fused_projections: the inputs of `projections`, weight?, bias?, dense addend? -> its outputs;
        FusedProjections; eps
    Unless `centered` is None, x first goes through `norm` with this weight and bias, and keeps its
    dtype. There may also be just one layer, which is then as in `quantized_linear`. Only such a
    layer can have an addend, which is stored like y, and is added to y once that is rounded.
cached_projections: the inputs of `fused_projections` for three layers, cos, sin, slots
        -> its outputs, turned, updated keys, values; FusedProjections; eps
    The three outputs also go through `cache_write`, as its q, k and v.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tensorlab.runtime.contract.kernels import Indexing
from tensorlab.runtime.contract.quantized import Quantized

MOST_LAYERS = 3


class Projections(NamedTuple):
    packed: tuple[Quantized | None, ...]  # for each layer; None for a plain weight
    gated: bool

    @property
    def runs(self) -> list[list[int]]:
        """The layers, in runs that are packed alike."""
        kinds = [sizes and sizes[:2] for sizes in self.packed]
        return [list(run) for _, run in itertools.groupby(range(len(kinds)), kinds.__getitem__)]


class FusedProjections(NamedTuple):
    layers: Projections
    centered: bool | None  # of the norm; None without one
    indexing: Indexing | None = None  # of the write to the cache


def operands_of(layer: int) -> range:
    """The positions of a layer's weight, scales and bias among the inputs of `projections`."""
    return range(1 + 3 * layer, 4 + 3 * layer)
