"""Matrix products, and the linear layer with its fused epilogues."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

from tensorlab.core import dtypes, expr
from tensorlab.core import layout as layouts
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import DTypeError, ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Layout, Shape, broadcast_shapes, dense
from tensorlab.core.program import Program
from tensorlab.engine.autograd import Rule, record, tracking
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import ELEMENTWISE, Formula, as_type, laid_out
from tensorlab.engine.replays import replayed
from tensorlab.engine.state import state
from tensorlab.engine.tensor import Tensor, check_float, check_tensor, empty, same_backend
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.arrays.elementwise import astype
from tensorlab.ops.arrays.joining import pad
from tensorlab.ops.arrays.overflow import exactly
from tensorlab.ops.arrays.views import permute_dims, permuted, reshape, reshaped, transposed
from tensorlab.ops.rounding import record_product, rounded, wants_rounding
from tensorlab.runtime.contract.kernels import Gemm, Request
from tensorlab.runtime.interface import runtime_of
from tensorlab.runtime.work import Work, moved


def _work(request: Request) -> Work:
    a, b = request.inputs[:2]
    operands = request.attrs.operands if request.op == "gemm" else a.dtype
    flops = 2 * request.outputs[0].size * a.shape[-1]
    layouts = (a, b, *request.inputs[3:], *request.outputs)  # panels only stand in for b
    return moved(layouts, flops, operands if operands in dtypes.FLOATS else dtypes.float32)


MATMUL = Op("matmul", work=_work)


def _result_shape(a: Shape, b: Shape) -> Shape:
    return (*broadcast_shapes("matmul", [a[:-2], b[:-2]]), a[-2], b[-1])


def _plain(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    shape = _result_shape(a.shape, b.shape)
    if a.shape[-1] == 0:
        return filled(same_backend("matmul", a, b), dtype, shape, 0)
    return MATMUL((a, b), out=(empty(a.device, dtype, shape),))[0]


def _infer(attrs: Gemm, a: Layout, b: Layout, *rest: Layout | None) -> list[Layout]:
    return [dense(dtype, _result_shape(a.shape, b.shape)) for dtype in attrs.epilogue.stored]


def _decompose(call: Call) -> Operands:
    a, b, _, *extras = call.inputs
    operands, epilogue = call.attrs
    a, b = as_type(a, operands), as_type(b, operands)
    wide = dtypes.compute_type(operands)
    if len(epilogue.steps) == len(epilogue.stored) == 1 and epilogue.stored[0] in (operands, wide):
        return (_plain(a, b, epilogue.stored[0]),)
    return ELEMENTWISE((_plain(a, b, wide), *extras), epilogue, call.scalars, call.out)


GEMM = Op("gemm", _infer, _decompose, pointwise_from=3, padded_from=0, panels=2, work=_work)


@lru_cache(256)
def _gemm_attrs(operands: DType, stored: DType, bias: DType | None, gelu: int) -> Gemm:
    """`gelu` is 1 for tanh GELU of the result, and 2 to store its argument as well."""
    result = expr.load(0, operands)
    if bias is not None:
        result = result + expr.load(1, bias)
    outputs = [expr.floating("gelu_tanh", result), result][:gelu] or [result]
    return Gemm(operands, Program("matmul", outputs, [stored] * len(outputs)))


def product(a: Tensor, b: Tensor, operands: DType, stored: DType) -> Tensor:
    """The float product of checked operands, outside any graph."""
    return GEMM((a, b, None), _gemm_attrs(operands, stored, None, 0))[0]


def _operand_type(op: str, *tensors: Tensor | None) -> DType:
    dtype = dtypes.bool_
    for x in tensors:
        dtype = dtype if x is None else dtypes.promote(dtype, x._layout.dtype)
    if dtype == dtypes.bool_:
        raise DTypeError(f"{op}: bool has no products; convert with astype")
    if state.autocast is not None and dtypes.compute_type(dtype) == dtypes.float32:
        return state.autocast
    return dtype


def _fit(x: Tensor, operands: DType) -> Tensor:
    """`x` in a type that gemm reads for these operands: narrow floats are not widened in memory."""
    dtype = x._layout.dtype
    if dtype == operands or (dtype in dtypes.FLOATS and operands != dtypes.float64):
        return x
    return astype(x, operands)


_GELU_BACKWARD = Formula(lambda dy, z: dy * expr.floating("gelu_tanh_slope", z), "gelu_backward")


def affine(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out_in: bool = False,
    gelu: bool = False,
    panels: Tensor | None = None,
) -> Tensor:
    """`x @ weight + bias` over the last axis of `x`, as one launch, for checked float operands.

    `weight` is [in, out], or [out, in] if `out_in`. `panels` is its result of `pack`.
    """
    same_backend(op, x, weight, bias)
    operands = _operand_type(op, x, weight, bias)
    x, weight = _fit(x, operands), _fit(weight, operands)
    x_shape, x_type, weight_type = x._layout.shape, x._layout.dtype, weight._layout.dtype
    rows = (math.prod(x_shape[:-1]), x_shape[-1])
    if not x._layout.contiguous and layouts.reshaped(x._layout, rows) is None:
        x = x.copy()
    inputs = (x, weight, bias)
    extras = () if bias is None else (as_type(bias, operands) if operands.itemsize == 8 else bias,)
    stages = gelu + (gelu and tracking(inputs))
    attrs = _gemm_attrs(operands, operands, extras[0].dtype if extras else None, stages)
    if wants_rounding(x, operands, rows[0], weight._layout.shape[not out_in]):
        x, weight = rounded(x, operands), rounded(weight, operands)
    elif weight._buffer.is_sharded and operands in dtypes.HALVES:  # half as much has to travel
        weight = rounded(weight, operands)
    b = transposed(weight) if out_in else weight
    results = GEMM((reshaped(x, rows), b, panels, *extras), attrs)
    shape = (*x_shape[:-1], results[0]._layout.shape[1])
    rule = _affine_rule(x_shape, shape[-1], out_in, operands, x_type, weight_type)
    z = record_product(op, reshaped(results[-1], shape), inputs, rule, x, weight)
    if stages < 2:
        return z
    return record(
        op, reshaped(results[0], shape), (z,), lambda _, dy, z: (_GELU_BACKWARD(dy, z),), z
    )


@lru_cache(1024)
def _affine_rule(
    x_shape: Shape, width: int, out_in: bool, operands: DType, x_type: DType, weight_type: DType
) -> Rule:
    count = math.prod(x_shape[:-1])
    rows, flat = (count, x_shape[-1]), (count, width)

    def rule(needs: list[bool], dy: Tensor, x: Tensor, weight: Tensor, *_: Tensor) -> Operands:
        dy = reshaped(dy, flat)
        dx = dweight = None
        if needs[0]:
            b = weight if out_in else transposed(weight)
            dx = reshaped(product(dy, b, operands, x_type), x_shape)
        if needs[1]:
            left, right = (dy, reshaped(x, rows)) if out_in else (reshaped(x, rows), dy)
            dweight = product(transposed(left), right, operands, weight_type)
        return dx, dweight, dy

    return rule


def pack(weight: Tensor) -> Tensor | None:
    """A copy of `weight` [in, out] in the order that its backend multiplies fastest, if any."""
    backend = weight.device
    # An op on every backend, so that all count the same waits.
    runtime_of(backend).issued.work = True
    width, (rows, cols) = backend.panel_width, weight.shape
    if width == 0 or weight.size == 0:
        return None
    padded = pad(weight.detach(), ((0, 0), (0, -cols % width))) if cols % width else weight.detach()
    return permuted(reshaped(padded, (rows, padded.shape[1] // width, width)), (1, 0, 2)).copy()


class PackedWeight(ABC):
    """A weight that is no Tensor and brings its own product."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """`[out, in]`, as for a plain weight."""

    @abstractmethod
    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`linear`, once the shapes are checked."""


@replayed
@labelled
def linear(x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`.

    `x` is `[..., in]`, `weight` is `[out, in]`, `bias` is `[out]`, and the result is `[..., out]`.
    `weight` is a tensor of floats or the result of `tl.quantize`.

    >>> tl.linear(tl.ones((1, 3)), tl.ones((2, 3)), tl.tensor([0.0, 1.0])).tolist()
    [[3.0, 4.0]]
    """
    x_shape = check_tensor("linear", "x", x)._layout.shape
    if isinstance(weight, Tensor) or not isinstance(weight, PackedWeight):
        check_float("linear", "weight", weight)
    shape = weight.shape
    if len(shape) != 2 or x_shape[-1:] != shape[1:]:
        raise ShapeError(f"linear: x {x_shape} does not fit weight {shape}, which is [out, in]")
    if bias is not None and check_float("linear", "bias", bias)._layout.shape != shape[:1]:
        raise ShapeError(f"linear: bias must be {shape[:1]} for weight {shape}, got {bias.shape}")
    if not isinstance(weight, Tensor):
        return weight._linear(x, bias)
    return affine("linear", x, weight, bias, out_in=True)


@replayed
@labelled
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product `a @ b`: `[..., M, K]` times `[..., K, N]` gives `[..., M, N]`.

    The leading axes broadcast. As in NumPy, a vector counts as a row on the left and as a column on
    the right, and that axis is dropped from the result. Inner sizes that differ raise `ShapeError`,
    and two bool operands raise `DTypeError`. So does an int32 result that does not fit, by the next
    wait.

    >>> tl.matmul(tl.tensor([[1, 2], [3, 4]]), tl.tensor([1, 1])).tolist()
    [3, 7]
    """
    a_shape, b_shape = check_tensor("matmul", "a", a).shape, check_tensor("matmul", "b", b).shape
    if not a_shape or not b_shape:
        raise ShapeError(f"matmul: operands need at least one axis, {a_shape} @ {b_shape}; use *")
    if a_shape[-1] != b_shape[-2 if len(b_shape) > 1 else 0]:
        raise ShapeError(f"matmul: inner sizes differ, {a_shape} @ {b_shape}")
    if len(b_shape) == 1:
        return reshape(matmul(a, reshape(b, (*b_shape, 1))), a_shape[:-1])
    operands = _operand_type("matmul", a, b)
    if len(b_shape) == 2 and operands in dtypes.FLOATS:
        return affine("matmul", a, b)
    if len(a_shape) == 1:
        return reshape(matmul(reshape(a, (1, *a_shape)), b), (*b_shape[:-2], b_shape[-1]))
    shape = _result_shape(a_shape, b_shape)
    if len(shape) > 4:
        return _with_one_batch_axis(a, b, shape)
    if operands not in dtypes.FLOATS:
        return _of_integers(a, b, operands)
    return _batched(_fit(a, operands), _fit(b, operands), operands)


def _of_integers(a: Tensor, b: Tensor, operands: DType) -> Tensor:
    def total(dtype: DType) -> Tensor:
        return _plain(as_type(a, dtype), as_type(b, dtype), dtype)

    is_default = operands == dtypes.int32
    return exactly("matmul", total, a, operands, None) if is_default else total(operands)


def _padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def _with_one_batch_axis(a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """Batch axes that only one operand has join its rows or columns, so neither is repeated."""
    a, b = (reshape(x, _padded(x.shape, len(shape))) for x in (a, b))
    row, col = len(shape) - 2, len(shape) - 1
    both = [axis for axis in range(row) if a.shape[axis] == b.shape[axis]]
    rows = [axis for axis in range(row) if axis not in both and b.shape[axis] == 1]
    cols = [axis for axis in range(row) if axis not in both and a.shape[axis] == 1]

    def merged(x: Tensor, *groups: list[int]) -> Tensor:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return reshape(permute_dims(x, [axis for group in groups for axis in group]), sizes)

    a, b = merged(a, both + cols, [*rows, row], [col]), merged(b, both + rows, [row], [*cols, col])
    order = [*both, *rows, row, *cols, col]
    result = reshape(matmul(a, b), [shape[axis] for axis in order])
    return laid_out(permute_dims(result, sorted(range(len(order)), key=order.__getitem__)))


def _batched(a: Tensor, b: Tensor, operands: DType) -> Tensor:
    inputs, like = (a, b), (a._layout, b._layout)
    if wants_rounding(a, operands, like[0].shape[-2], like[1].shape[-1]):
        a, b = rounded(a, operands), rounded(b, operands)

    def rule(needs: list[bool], dy: Tensor, a: Any, b: Any, *_: Tensor) -> Operands:
        return product_gradients(needs, dy, a, b, operands, like)

    return record_product("matmul", product(a, b, operands, operands), inputs, rule, a, b)


def product_gradients(
    needs: list[bool],
    dy: Tensor,
    a: Tensor,
    b: Tensor,
    operands: DType,
    like: tuple[Layout, Layout],
) -> Operands:
    """The gradients of `a` and `b` in `a @ b`. `like` holds the operands' original layouts.

    Each gradient reads only the other operand.
    """
    return (
        _summed_product(dy, transposed(b), operands, like[0]) if needs[0] else None,
        _summed_product(transposed(a), dy, operands, like[1]) if needs[1] else None,
    )


def _summed_product(a: Tensor, b: Tensor, operands: DType, like: Layout) -> Tensor:
    """`a @ b` as the gradient of an operand that may have been broadcast along batch axes.

    Those axes can join the inner one, so that the product sums over them. That may copy a and b,
    and is done if they are smaller than the product for every batch would be.
    """
    shape = _result_shape(a.shape, b.shape)
    if like.size == math.prod(shape) or math.prod(shape) <= a.size + b.size:
        return product(a, b, operands, like.dtype)
    own, row, col = _padded(like.shape, len(shape)), len(shape) - 2, len(shape) - 1
    summed = [axis for axis in range(row) if own[axis] != shape[axis]]
    kept = [axis for axis in range(row) if axis not in summed]
    a, b = (reshaped(x, _padded(x.shape, len(shape))) for x in (a, b))
    inner = math.prod(shape[axis] for axis in summed) * a.shape[col]
    a = reshaped(
        permuted(a, (*kept, row, *summed, col)), (*(a.shape[i] for i in kept), shape[row], inner)
    )
    b = reshaped(
        permuted(b, (*kept, *summed, row, col)), (*(b.shape[i] for i in kept), inner, shape[col])
    )
    return reshaped(product(a, b, operands, like.dtype), like.shape)
