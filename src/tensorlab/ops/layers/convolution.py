"""Convolutions over images [B, C, H, W] and signals [B, C, L]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tensorlab.core import checks
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import InvalidValueError, ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Shape
from tensorlab.engine.autograd import record
from tensorlab.engine.dispatch import Call, Operands
from tensorlab.engine.formula import contiguous
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, same_backend
from tensorlab.ops.arrays.views import reshape
from tensorlab.ops.layers.conv_kernels import CONV, CONV_WEIGHTS
from tensorlab.ops.layers.images import (
    Sizes,
    as_image,
    as_pair,
    as_pixels,
    check_image,
    check_window,
    packed,
    spans,
)
from tensorlab.ops.linalg.matmul import _fit, _gemm_attrs, _operand_type
from tensorlab.runtime.contract.images import Conv, ConvWeights, Window


def _convolved(
    how: Conv | ConvWeights, x: Tensor, weight: Tensor, stored: DType, back: bool
) -> Tensor:
    epilogue = _gemm_attrs(how.operands, stored, None, 0).epilogue
    return CONV((x, weight), Conv(how.operands, epilogue, how.window, how.groups, back))[0]


def _gradients(
    how: Conv, needs: Sequence[bool], dy: Tensor, x: Any, weight: Any, types: Sequence[DType]
) -> Operands:
    """Of the image, the weight and the bias."""
    dy, dx, dweight = contiguous(dy), None, None
    if needs[1]:
        attrs = ConvWeights(how.operands, types[1], how.window, how.groups)
        (dweight,) = CONV_WEIGHTS((dy, x) if how.transposed else (x, dy), attrs)
    if needs[0]:
        dx = _convolved(how, dy, weight, types[0], not how.transposed)
    return dx, dweight, dy


def convolve(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    operands: DType,
    window: Window,
    groups: int,
    transposed: bool = False,
) -> Tensor:
    """The convolution of checked operands, with dense x [B, H, W, C]."""
    x, weight = _fit(x, operands), packed(_fit(weight, operands))
    extras = () if bias is None else (_fit(bias, operands),)
    epilogue = _gemm_attrs(operands, operands, extras[0].dtype if extras else None, 0).epilogue
    how, types = Conv(operands, epilogue, window, groups, transposed), (x.dtype, weight.dtype)

    def rule(needs: list[bool], dy: Tensor, x: Any, weight: Any) -> Operands:
        return _gradients(how, needs, dy, x, weight, types)

    saved = (x if weight._tracked else None, weight if x._tracked else None)
    return record(op, CONV((x, weight, *extras), how)[0], (x, weight, bias), rule, *saved)


def _traced_conv(call: Call, needs: list[bool], given: Any) -> Iterator[tuple[int, Tensor]]:
    x, weight = call.inputs[:2]
    found = _gradients(call.attrs, needs, given[0], x, weight, (x.dtype, weight.dtype))
    return ((i, dx) for i, dx in enumerate(found[: len(needs)]) if needs[i] and dx is not None)


def _traced_weights(call: Call, needs: list[bool], given: Any) -> Iterator[tuple[int, Tensor]]:
    for i, x in enumerate(call.inputs):
        if needs[i]:
            yield (
                i,
                _convolved(call.attrs, call.inputs[1 - i], contiguous(given[0]), x.dtype, not i),
            )


#: Rules for `ops.tracing`, so that second derivatives run on the kernels and keep no patches.
TRACED = {CONV.name: _traced_conv, CONV_WEIGHTS.name: _traced_weights}


def _check_filters(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    axes: int,
    transposed: bool,
) -> tuple[Shape, Shape]:
    """The height and width of the image, and of the kernel."""
    _, channels, *size = check_image(op, x, axes)
    shape = check_float(op, "weight", weight).shape
    form = "in, out / groups" if transposed else "out, in / groups"
    form = f"[{form}, {'k' if axes == 1 else 'kh, kw'}]"
    if len(shape) != axes + 2 or 0 in shape:
        raise ShapeError(f"{op}: weight must be {form}, none of them 0, got {shape}")
    if shape[0] % groups:
        raise ShapeError(f"{op}: {groups} groups do not divide axis 0 of weight {shape}")
    takes, gives = (shape[0], shape[1] * groups) if transposed else (shape[1] * groups, shape[0])
    if channels != takes:
        raise ShapeError(
            f"{op}: x {x.shape} has {channels} channels, but weight {shape}, which is {form}, "
            f"takes {takes} with groups={groups}"
        )
    if bias is not None and check_float(op, "bias", bias).shape != (gives,):
        raise ShapeError(f"{op}: bias must be {(gives,)} for weight {shape}, got {bias.shape}")
    same_backend(op, x, weight, bias)
    return tuple(size), (1, *shape[2:])[-2:]


def _run(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    transposed: bool,
) -> Tensor:
    axes, operands = weight.ndim - 2, _operand_type(op, x, weight, bias)
    check_window(op, x, window, axes)
    filters = weight if axes == 2 else reshape(weight, (*weight.shape[:2], *window.kernel))
    y = convolve(op, as_pixels(x, axes), filters, bias, operands, window, groups, transposed)
    return as_image(y, x, axes)


def padding_for(op: str, padding: Sizes | str, size: Shape, stride: Shape) -> tuple[Shape, Shape]:
    """The pixels to add before and after each axis, for windows of `size`."""
    if not isinstance(padding, str):
        return (as_pair(op, "padding", padding, len(size), 0)[-len(size) :],) * 2
    if checks.choice(op, "padding", padding, ("same", "valid")) == "valid":
        return ((0,) * len(size),) * 2
    if max(stride) > 1:
        raise InvalidValueError(f"{op}: padding 'same' needs a stride of 1, got {stride}")
    return tuple((n - 1) // 2 for n in size), tuple(n // 2 for n in size)


def _conv(
    op: str,
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    groups = checks.size(op, "groups", groups, minimum=1)
    pixels, kernel = _check_filters(op, x, weight, bias, groups, axes, False)
    steps, gaps = as_pair(op, "stride", stride, axes), as_pair(op, "dilation", dilation, axes)
    size = spans(kernel, gaps)
    before, after = ((0, *p)[-2:] for p in padding_for(op, padding, size[-axes:], steps[-axes:]))
    places = tuple((pixels[i] + before[i] + after[i] - size[i]) // steps[i] + 1 for i in (0, 1))
    window = Window(pixels, places, kernel, steps, before, gaps)
    return _run(op, x, weight, bias, window, groups, False)


@replayed
@labelled
def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve signals `[B, C, L]` with `weight` `[out, C / groups, k]`. See `conv2d`."""
    return _conv("conv1d", 1, x, weight, bias, stride, padding, dilation, groups)


@replayed
@labelled
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide the filters `weight` over the images `x`, and add `bias`, as PyTorch does.

    `x` is `[B, C, H, W]` or `[C, H, W]`, `weight` is `[out, C / groups, kh, kw]`, and `bias` is
    `[out]`. The result has `out` channels. Each size below is one integer, or one for each axis.

    - `stride` is the step from one window to the next.
    - `padding` is the number of zeros on each side. `"valid"` means none, and `"same"` keeps the
      image's size, which needs a stride of 1.
    - `dilation` is the step between the pixels of one window.
    - `groups` splits the input and output channels into that many independent convolutions.

    Channels that do not fit the weight, or a window larger than the padded image, raise
    `ShapeError`.

    >>> x, weight = tl.randn((1, 3, 8, 8)), tl.randn((16, 3, 3, 3))
    >>> tl.conv2d(x, weight, stride=2, padding=1).shape
    (1, 16, 4, 4)
    """
    return _conv("conv2d", 2, x, weight, bias, stride, padding, dilation, groups)


@replayed
@labelled
def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv2d`, which enlarges images by `stride`, as in PyTorch.

    `x` is `[B, C, H, W]` or `[C, H, W]`, `weight` is `[C, out / groups, kh, kw]`, and `bias` is
    `[out]`. The result's height is
    `(H - 1) * stride + dilation * (kh - 1) + 1 - 2 * padding + output_padding`, and its width
    follows the same rule. `output_padding` adds rows at the bottom and columns on the right, and
    must be below `stride` or `dilation`.
    """
    op = "conv_transpose2d"
    groups = checks.size(op, "groups", groups, minimum=1)
    places, kernel = _check_filters(op, x, weight, bias, groups, 2, True)
    steps, gaps = as_pair(op, "stride", stride, 2), as_pair(op, "dilation", dilation, 2)
    cut, more = (
        as_pair(op, "padding", padding, 2, 0),
        as_pair(op, "output_padding", output_padding, 2, 0),
    )
    if any(more[i] >= max(steps[i], gaps[i]) for i in (0, 1)):
        raise ShapeError(
            f"{op}: output_padding {more} must be below stride {steps} or dilation {gaps}"
        )
    size = spans(kernel, gaps)
    pixels = tuple((places[i] - 1) * steps[i] + size[i] - 2 * cut[i] + more[i] for i in (0, 1))
    return _run(op, x, weight, bias, Window(pixels, places, kernel, steps, cut, gaps), groups, True)
