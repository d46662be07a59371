"""The fused ops on images. The rules of `kernels.py` hold, and every operand but an extra is dense.

Channels come last: an image is [B, H, W, C]. A weight is [O, C / groups, kh, kw], as users hold it.

    conv: x, weight, strided extras... -> outputs; Conv; the epilogue's scalars
    conv_weights: x, dy -> dweight; ConvWeights
        The gradient of the weight of a convolution that is not transposed.
    max_pool: x -> y, int32 taps?; Window
        The largest value under each window, and its tap `i * kw + j`. Positions outside the image
        take no part, and every window has one inside. The first of equal values wins, but a NaN
        beats whatever came before it.
    max_pool_of_planes: as max_pool, where x is a view of dense [B, C, H, W]
    max_pool_backward: dy, taps -> dx; Window
        Each dy is added where its tap points.
    resample, avg_pool: x -> y; Resampling
        x may also be a view of dense [B, C, H, W].
    group_norm: x [B, G, K, P], weight? [G * K], bias? [G * K] -> y; eps
        Layer norm of each [K, P], for images whose channels come first.
    group_norm_backward: x, weight?, dy -> dx, dweight?, dbias?; NormBackward; eps
    moments: x [A, R, C] -> mean [A, C], variance [A, C]
        Over R, in the compute type. A large mean costs the variance no accuracy.
    centred_sums: dy? [A, R, C], x, mean [A, C] -> the sums over R of dy, and of dy * (x - mean)
        If absent, dy is x - mean. The mean and both outputs have the compute type.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from tensorlab.core.dtypes import DType
from tensorlab.core.layout import Shape
from tensorlab.core.program import Program

Pair: TypeAlias = Shape  # along the height and the width


class Window(NamedTuple):
    """Along each axis, tap t of window p lies on pixel p * stride + t * dilation - padding."""

    pixels: Pair  # the size of the image that the windows lie on
    places: Pair  # the number of windows; they may reach past the image on any side
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]


class Resampling(NamedTuple):
    """Each axis whose size changes is resampled by itself. New pixel i is, in the `mode`:

    - "nearest": old pixel floor(i * scale), found in float32.
    - "linear": the blend of the two old pixels round (i + 0.5) * scale - 0.5.
    - "corners": the same, round i * scale.
    - "area": the mean of the old pixels from floor(i * old / new) up to ceil((i + 1) * old / new).

    `avg_pool` has the modes "windows", the mean of the pixels under each of `window`, and
    "padded_windows", which counts the padding too, as zeros.

    If `transposed`, it is the adjoint, from the `new` size to the `old`.
    """

    mode: str
    old: Pair
    new: Pair
    scales: tuple[float, ...] = (1.0, 1.0)
    window: Window | None = None
    transposed: bool = False


class Conv(NamedTuple):
    """A convolution whose sums go through an elementwise program, as in `Gemm`.

    x is [B, *pixels, C], with zeros round it, and the outputs are [B, *places, O]. If `transposed`,
    it is the adjoint: x is [B, *places, O] and the outputs are [B, *pixels, C].
    """

    operands: DType
    epilogue: Program
    window: Window
    groups: int
    transposed: bool


class ConvWeights(NamedTuple):
    operands: DType  # x and dy are rounded to this first
    stored: DType
    window: Window
    groups: int
