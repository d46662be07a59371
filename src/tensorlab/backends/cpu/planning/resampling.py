"""Plans resample.c: which old pixels make up each new one, and with what weights."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorlab.backends.cpu.native import (
    FLOAT_CODES,
    PLANNERS,
    WORKSPACE_BYTES,
    Target,
    parts_of,
)
from tensorlab.backends.cpu.structs import Struct, fill
from tensorlab.core.dtypes import Array
from tensorlab.runtime.contract.images import Resampling
from tensorlab.runtime.contract.kernels import Kernel, Request

_MOST_PIXELS = 1 << 14  # along an axis, so that the tables stay small
_MOST_SHARES = 512  # in one sum, which is of floats
_BAND_FLOATS = 1 << 15  # of old rows at a time


class _Shares(NamedTuple):
    """Old pixel `old[i]` goes into new pixel `new[i]` with `weights[i]`. `new` is ascending."""

    new: Array
    old: Array
    weights: Array
    divisors: Array  # of each new pixel

    def transposed(self, size: int) -> _Shares:
        order = np.argsort(self.old, kind="stable")
        weights = self.weights / self.divisors[self.new]
        return _Shares(self.old[order], self.new[order], weights[order], np.ones(size))

    def starts(self) -> Array:
        return np.searchsorted(self.new, np.arange(len(self.divisors) + 1))


def _runs(starts: Array, ends: Array, divisors: Array) -> _Shares:
    """Each new pixel is the sum of a run of old ones, over its divisor."""
    lengths = ends - starts
    old = np.repeat(ends - lengths.cumsum(), lengths) + np.arange(lengths.sum())
    new = np.repeat(np.arange(len(starts)), lengths)
    return _Shares(new, old, np.ones(len(old)), divisors.astype(float))


def _shares(how: Resampling, axis: int) -> _Shares:
    """Positions are in float32, as they are in the op's decomposition."""
    size, count, scale = how.old[axis], how.new[axis], np.float32(how.scales[axis])
    new, ones = np.arange(count), np.ones(count)
    if how.window is not None:
        _, _, kernel, stride, padding, _ = (field[axis] for field in how.window)
        starts, border = new * stride - padding, padding * (how.mode == "padded_windows")
        counts = np.minimum(starts + kernel, size + border) - np.maximum(starts, -border)
        return _runs(np.maximum(starts, 0), np.minimum(starts + kernel, size), counts)
    if count == size:
        return _Shares(new, new, ones, ones)
    if how.mode == "nearest":
        return _Shares(
            new, np.minimum((new.astype(np.float32) * scale).astype(int), size - 1), ones, ones
        )
    if how.mode == "area":
        starts, ends = new * size // count, -(-(new + 1) * size // count)
        return _runs(starts, ends, ends - starts)
    half = np.float32(0.5 * (how.mode != "corners"))
    position = np.maximum((new.astype(np.float32) + half) * scale - half, 0)
    low = np.minimum(position.astype(int), size - 1)
    share = np.minimum(position - low, 1)
    old = np.stack([low, np.minimum(low + 1, size - 1)], 1).ravel()
    return _Shares(np.repeat(new, 2), old, np.stack([1 - share, share], 1).ravel(), ones)


def _words(*columns: Array) -> list[int]:
    """Structs with a field for each column. A double goes as its bits."""
    fields = [x.view(np.int64) if x.dtype == np.float64 else x for x in columns]
    words: list[int] = np.stack(fields, 1).ravel().tolist()
    return words


@PLANNERS.register("resample", "avg_pool")
def _resample(target: Target, request: Request) -> Kernel | None:
    (x,), (y,), how = request.inputs, request.outputs, request.attrs
    (batch, height, width, channels), new = x.shape, y.shape[1:3]
    if x.dtype not in FLOAT_CODES or max(*how.old, *how.new) > _MOST_PIXELS:
        return None
    if how.window and max(how.window.kernel) * max(how.new) > 4 * _MOST_PIXELS:
        return None
    axes = [_shares(how, axis) for axis in (0, 1)]
    if how.transposed:
        axes = [shares.transposed(size) for shares, size in zip(axes, how.old, strict=True)]
    rows, cols = (shares.starts() for shares in axes)
    if max(np.diff(rows).max(), np.diff(cols).max()) > _MOST_SHARES:
        return None
    tasks, old_row = target.tasks_for(x.size + y.size), width * channels
    bands = max(parts_of(height * old_row, _BAND_FLOATS), parts_of(tasks, batch))
    band_rows = parts_of(new[0], bands)
    edges = np.append(rows[:-1:band_rows], rows[-1])
    read = [axes[0].old[a:b] for a, b in pairwise(edges) if a < b]
    tallest = max(int(np.ptp(band)) + 1 for band in read)
    if 4 * ((tallest + 1) * old_row + new[1] * channels + 8 * target.isa.lanes) > WORKSPACE_BYTES:
        return None
    plan = fill(
        "Resample",
        batch=batch,
        channels=channels,
        old=(height, width),
        new=new,
        dtype=FLOAT_CODES[x.dtype],
        channel_stride=1 if x.contiguous else height * width,
        band_rows=band_rows,
        task_bands=parts_of(batch * parts_of(new[0], band_rows), tasks),
    )
    tables = [
        Struct("Blend", _words(starts[:-1], starts[1:], shares.divisors))
        for starts, shares in zip((rows, cols + rows[-1]), axes, strict=True)
    ]
    tables += [Struct("Share", _words(shares.old, shares.weights)) for shares in axes]
    return target.kernel("resample", request, plan.followed_by(tables))
