"""Batch norm and group norm: statistics over the pixels of x [B, C, ...]."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Layout, dense
from tensorlab.engine.autograd import is_traced, no_grad, record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, contiguous, laid_out
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, empty, same_backend
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.arrays.elementwise import astype
from tensorlab.ops.arrays.views import broadcast_to, reshape, reshaped
from tensorlab.ops.layers.images import image_of, packed, pixels_of
from tensorlab.ops.layers.norms import NORM, NORM_BACKWARD
from tensorlab.ops.layers.softmax import like_first, widened
from tensorlab.runtime.contract.kernels import NormBackward
from tensorlab.runtime.work import per_element


def _infer(attrs: None, *inputs: Any) -> list[Layout]:
    x = inputs[len(inputs) > 1]
    return [dense(dtypes.compute_type(x.dtype), (x.shape[0], x.shape[2]))] * 2


_MEAN = Formula(lambda total, rows: total / rows, "moments")
_SETTLED = Formula(
    lambda near, gaps, squares, rows: (
        near + gaps / rows,
        expr.maximum(squares / rows - (gaps / rows) ** 2, 0),
    ),
    "moments",
)


def _decompose_moments(call: Call) -> Operands:
    (x,), rows = call.inputs, float(call.inputs[0].shape[1])
    near = _MEAN(x.sum(1, dtype=dtypes.compute_type(x.dtype)), rows)  # the mean, but for rounding
    results = [empty(x.device, near.dtype, near.shape) for _ in range(2)]
    _SETTLED.into(results, near, *CENTRED_SUMS((None, x, near)), rows)
    return results


def _decompose_sums(call: Call) -> Operands:
    dy, x, mean = call.inputs
    gaps = x - _over_rows(mean)
    dy = gaps if dy is None else dy
    return dy.sum(1, dtype=mean.dtype), (dy * gaps).sum(1)


MOMENTS = Op("moments", _infer, _decompose_moments, work=per_element(4))
CENTRED_SUMS = Op("centred_sums", _infer, _decompose_sums, work=per_element(4, of=1))


def _over_rows(x: Tensor) -> Tensor:
    return reshape(x, (x.shape[0], 1, x.shape[1]))


_SCALE = Formula(lambda variance, eps, weight: weight / expr.sqrt(variance + eps), "norm")
# A variance that has overflowed would make every result the bias, and no loss would show it.
_OWN_SCALE = Formula(
    lambda variance, eps, weight: (
        weight / expr.sqrt(expr.where(variance == math.inf, math.nan, variance + eps))
    ),
    "norm",
)
_NORMALIZED = Formula(lambda x, mean, scale, bias: (x - mean) * scale + bias, "norm")
_SPREAD = Formula(lambda variance, own, mean: variance + (own - mean) ** 2, "norm")
_DX = Formula(lambda dy, x, mean, scale, a, b: dy * scale - a - (x - mean) * b, "norm_backward")
_LEVEL = Formula(lambda total, factor, rows: total * factor / rows, "norm_backward")
_TILT = Formula(
    lambda total, factor, rows: total * factor * factor * factor / rows, "norm_backward"
)


class _Norm(NamedTuple):
    """Normalizes x [A, R, C] over R and over each run of `width` channels."""

    op: str
    width: int
    eps: float

    def pooled(self, x: Tensor) -> Tensor:
        """[A, C] with each value replaced by the average of its run."""
        if self.width == 1:
            return x
        runs = reshape(x, (len(x), x.shape[1] // self.width, self.width))
        return reshape(broadcast_to(runs.mean(2, keepdims=True), runs.shape), x.shape)

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not x.shape[1]:  # the mean of nothing is NaN, which would reach the weight's gradient
            ones = filled(x.device, dtypes.compute_type(x.dtype), (len(x), x.shape[2]), 1)
            return ones, ones
        own, variance = MOMENTS((x,))
        mean = self.pooled(own)
        return mean, variance if mean is own else self.pooled(_SPREAD(variance, own, mean))

    def apply(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result, the means and the variances."""
        with no_grad():
            mean, variance = self.statistics(x)
            scale = _OWN_SCALE(variance, self.eps, _or(weight, 1.0))
            y = _NORMALIZED.typed(x.dtype, x, _over_rows(mean), _over_rows(scale), _or(bias, 0.0))
        y = record(self.op, y, (x, weight, bias), self.rule, x, weight, mean, variance)
        return y, mean, variance

    def rule(
        self, needs: list[bool], dy: Tensor, x: Tensor, weight: Tensor | None, *moments: Tensor
    ) -> Operands:
        mean, variance = self.statistics(x) if is_traced() else moments
        dy, factor = packed(dy), _SCALE(variance, self.eps, 1.0)
        total, moment = CENTRED_SUMS((dy, x, packed(mean)))
        dx = None
        if needs[0]:
            gain, rows = _or(weight, 1.0), float(x.shape[1])
            level = _LEVEL(self.pooled(total * gain), factor, rows)
            tilt = _TILT(self.pooled(moment * gain), factor, rows)
            dx = _DX.typed(x.dtype, dy, x, *map(_over_rows, (mean, factor * gain, level, tilt)))
        dweight = moment * factor if needs[1] else None
        return dx, *(d if d is None or len(d) != 1 else d.flatten() for d in (dweight, total))


def _or(x: Tensor | None, default: float) -> Any:
    return default if x is None else x


def _checked_type(op: str, x: Tensor, **channelwise: Tensor | None) -> DType:
    """The type of a user's x, checked with its vectors; float64 if one of those is."""
    if check_float(op, "x", x).ndim < 2:
        raise ShapeError(f"{op}: x must be [B, C, ...], got {x.shape}")
    dtype: DType = x.dtype
    for name, vector in channelwise.items():
        if vector is not None:
            if check_float(op, name, vector).shape != x.shape[1:2]:
                raise ShapeError(
                    f"{op}: x {x.shape} has {x.shape[1]} channels, but {name} is {vector.shape}"
                )
            dtype = vector.dtype if vector.dtype == dtypes.float64 else dtype
    same_backend(op, x, *channelwise.values())
    return dtype


def _pixels(op: str, x: Tensor, **channelwise: Tensor | None) -> Tensor:
    """A user's x, checked, as [B, ..., C]."""
    dtype = _checked_type(op, x, **channelwise)
    return astype(pixels_of(x), dtype)


_AFFINE = Formula(lambda x, gain, shift: x * gain + shift, "group_norm")
_TIMES = Formula(lambda a, b: a * b, "group_norm_backward")


def _group_rows(x: Tensor) -> Tensor:
    return reshaped(widened(x), (*x.shape[:2], x.shape[2] * x.shape[3]))


def _by_group(x: Tensor, vector: Tensor | None, default: float) -> Any:
    return default if vector is None else reshaped(vector, (*x.shape[1:3], 1))


def _decompose_groups(call: Call) -> Operands:
    x, weight, bias = call.inputs
    y = reshaped(NORM((_group_rows(x), None, None), True, call.scalars)[0], x.shape)
    return (_AFFINE.typed(x.dtype, y, _by_group(x, weight, 1.0), _by_group(x, bias, 0.0)),)


def _infer_group_gradients(attrs: NormBackward, x: Layout, *_: Any) -> list[Layout | None]:
    channels, wanted = (x.shape[1] * x.shape[2],), (attrs.dweight, attrs.dbias)
    return [dense(x.dtype, x.shape), *(d if d is None else dense(d, channels) for d in wanted)]


def _decompose_group_gradients(call: Call) -> Operands:
    (x, weight, dy), attrs = call.inputs, call.attrs
    rows, wide = _group_rows(x), dtypes.compute_type(x.dtype)

    def total(terms: Tensor) -> Tensor:
        return terms.sum(3, dtype=wide).sum(0).flatten()

    dweight = None
    if attrs.dweight is not None:
        y = reshaped(NORM((rows, None, None), True, call.scalars)[0], x.shape)
        dweight = total(_TIMES.typed(wide, dy, y))
    scaled = dy if weight is None else _TIMES.typed(wide, dy, _by_group(x, weight, 1.0))
    plain = NormBackward(True, None, None)
    dx = NORM_BACKWARD((rows, None, _group_rows(scaled)), plain, call.scalars)[0]
    return reshaped(dx, x.shape), dweight, None if attrs.dbias is None else total(dy)


GROUP_NORM = Op("group_norm", like_first, _decompose_groups, work=per_element(7))
GROUP_NORM_BACKWARD = Op(
    "group_norm_backward", _infer_group_gradients, _decompose_group_gradients, work=per_element(14)
)


def _planar_group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Group norm of dense x [B, groups, channels of a group, pixels]."""
    inputs = [x, *(t if t is None else laid_out(t) for t in (weight, bias))]
    wanted = [t.dtype if t is not None and t._tracked else None for t in inputs[1:]]

    def rule(needs: list[bool], dy: Tensor, x: Tensor, weight: Tensor | None) -> Operands:
        return GROUP_NORM_BACKWARD((x, weight, contiguous(dy)), NormBackward(True, *wanted), (eps,))

    return record("group_norm", GROUP_NORM(inputs, None, (eps,))[0], inputs, rule, *inputs[:2])


@replayed
@labelled
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each group of channels, in each item of a batch, to mean 0 and variance 1.

    `x` is `[B, C, ...]`, and `groups` must divide `C`. `eps` is added to the variance. The result
    is then multiplied by `weight` and shifted by `bias`, which are both `[C]`.
    """
    op = "group_norm"
    groups, eps = (
        checks.size(op, "groups", groups, minimum=1),
        checks.number(op, "eps", eps, minimum=0),
    )
    dtype = _checked_type(op, x, weight=weight, bias=bias)
    batch, channels, *size = x.shape
    if channels % groups:
        raise ShapeError(f"{op}: {groups} groups do not divide the channels of x {x.shape}")
    if x._layout.contiguous and x.size and math.prod(size) > 1:  # each group is one row
        rows = reshape(astype(x, dtype), (batch, groups, channels // groups, -1))
        return reshape(_planar_group_norm(rows, weight, bias, eps), x.shape)
    pixels = astype(pixels_of(x), dtype)
    rows = reshape(pixels, (batch, math.prod(size), channels))
    y, _, _ = _Norm(op, max(channels // groups, 1), eps).apply(rows, weight, bias)
    return image_of(reshape(y, pixels.shape))


@replayed
@labelled
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """x normalized by its own statistics; and each channel's mean and variance, as [C]."""
    op = "batch_norm"
    pixels = _pixels(op, x, weight=weight, bias=bias)
    count = math.prod(pixels.shape[:-1])
    if count == 1:
        raise ShapeError(
            f"{op}: x {x.shape} has one value for each channel, which gives no variance; "
            "use a larger batch, or call eval()"
        )
    rows = reshape(pixels, (1, count, x.shape[1]))
    y, mean, variance = _Norm(op, 1, eps).apply(rows, weight, bias)
    return image_of(reshape(y, pixels.shape)), mean.flatten(), variance.flatten()


_SHIFT = Formula(lambda mean, scale, bias: bias - mean * scale, "batch_norm")
_FOLDED = Formula(lambda x, scale, shift: x * scale + shift, "batch_norm")


@replayed
@labelled
def frozen_batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """x normalized by given statistics: a scale and a shift, which a convolution can take in."""
    pixels = _pixels(
        "batch_norm", x, running_mean=mean, running_var=variance, weight=weight, bias=bias
    )
    wide = dtypes.compute_type(pixels.dtype)
    scale = _SCALE.typed(wide, astype(variance, wide), eps, _or(weight, 1.0))
    shift = _SHIFT.typed(wide, mean, scale, _or(bias, 0.0))
    return image_of(_FOLDED.typed(pixels.dtype, pixels, scale, shift))
