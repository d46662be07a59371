"""Layer norm and RMS norm over the last axis."""

from __future__ import annotations

import math

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.errors import ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Layout, dense
from tensorlab.engine.autograd import record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, contiguous, laid_out
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_float, same_backend
from tensorlab.ops.arrays.elementwise import astype, rsqrt
from tensorlab.ops.arrays.views import reshaped
from tensorlab.ops.layers.softmax import widened
from tensorlab.runtime.contract.kernels import NormBackward, shrink
from tensorlab.runtime.work import per_element

_IS_LARGE = Formula(lambda x, bound: abs(x) > bound, "norm")
_SHARE = Formula(lambda test, share: expr.where(test > 0, expr.cast(share, test.dtype), 1), "norm")


def _normalized(x: Tensor, centered: bool, eps: float) -> tuple[Tensor, Tensor]:
    """The normalized rows, and the factor that each was scaled by."""
    x = widened(x)
    # A power of two, which rounds nothing, keeps the sum of a large row's squares in range.
    is_large = _IS_LARGE(x, 2.0**-16 / shrink(x.dtype)).any(-1, keepdims=True)
    share = _SHARE(astype(is_large, x.dtype), 2.0**-16 * shrink(x.dtype))
    x = x * share
    if centered:
        x = x - x.mean(-1, keepdims=True)
        x = x - x.mean(-1, keepdims=True)  # what rounding left of a large mean
    variance = (x * x).mean(-1, keepdims=True)
    share = _SHARE(variance.detach(), share)  # in a row of equal values, eps is all there is
    factor = rsqrt(variance + eps * share * share)
    return x * factor, factor * share


def _infer(centered: bool, x: Layout, *parameters: Layout | None) -> tuple[Layout]:
    dtype = x.dtype
    for parameter in parameters:
        dtype = dtype if parameter is None else dtypes.promote(dtype, parameter.dtype)
    return (dense(dtype, x.shape),)


def _decompose(call: Call) -> Operands:
    x, weight, bias = call.inputs
    y, _ = _normalized(x, call.attrs, call.scalars[0])
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias,)


def _infer_backward(attrs: NormBackward, x: Layout, *rest: Layout | None) -> list[Layout | None]:
    wanted = (attrs.dweight, attrs.dbias)
    return [dense(x.dtype, x.shape), *(d if d is None else dense(d, x.shape[-1:]) for d in wanted)]


def _decompose_backward(call: Call) -> Operands:
    x, weight, dy = call.inputs
    y, factor = _normalized(x, call.attrs.centered, call.scalars[0])
    dy = widened(dy)
    scaled = dy if weight is None else dy * weight
    dx = scaled - y * (scaled * y).mean(-1, keepdims=True)
    if call.attrs.centered:
        dx = dx - scaled.mean(-1, keepdims=True)
    rows = (math.prod(x.shape[:-1]), x.shape[-1])
    return (
        dx * factor,
        None if call.attrs.dweight is None else reshaped(dy * y, rows).sum(0),
        None if call.attrs.dbias is None else reshaped(dy, rows).sum(0),
    )


NORM = Op("norm", _infer, _decompose, work=per_element(7))
NORM_BACKWARD = Op("norm_backward", _infer_backward, _decompose_backward, work=per_element(14))


def norm_operands(op: str, x: Tensor, **parameters: Tensor | None) -> list[Tensor | None]:
    """`x` and its parameters, checked, and all float64 if one of them is."""
    width = check_float(op, "x", x)._layout.shape[-1:]
    if not width:
        raise ShapeError(f"{op}: x needs at least one axis")
    double = x._layout.dtype == dtypes.float64
    for name, parameter in parameters.items():
        if parameter is not None:
            if check_float(op, name, parameter)._layout.shape != width:
                raise ShapeError(
                    f"{op}: {name} must be {width} for x {x.shape}, got {parameter.shape}"
                )
            double = double or parameter._layout.dtype == dtypes.float64
    same_backend(op, x, *parameters.values())
    operands = [x, *parameters.values()]
    return [t if t is None or not double else astype(t, dtypes.float64) for t in operands]


def _norm(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Tensor:
    scalars = (checks.number(op, "eps", eps, minimum=0),)
    inputs = [
        t if t is None else laid_out(t) for t in norm_operands(op, x, weight=weight, bias=bias)
    ]
    wanted = [t.dtype if t is not None and t._tracked else None for t in inputs[1:]]

    def rule(needs: list[bool], dy: Tensor, x: Tensor, weight: Tensor | None) -> Operands:
        return NORM_BACKWARD((x, weight, contiguous(dy)), NormBackward(centered, *wanted), scalars)

    return record(op, NORM(inputs, centered, scalars)[0], inputs, rule, *inputs[:2])


@replayed
@labelled
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Normalize the last axis of `x` to mean 0 and variance 1, then scale and shift it.

    `x` is `[..., D]`, and the scale `weight` and the shift `bias` are `[D]`. `eps` is added to the
    variance.

    >>> tl.layer_norm(tl.tensor([[1.0, 3.0]]), eps=0).tolist()
    [[-1.0, 1.0]]
    """
    return _norm("layer_norm", x, weight, bias, eps, centered=True)


@replayed
@labelled
def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, with the mean taken over the last axis.

    `x` is `[..., D]` and `weight` is `[D]`.
    """
    return _norm("rms_norm", x, weight, None, eps, centered=False)
