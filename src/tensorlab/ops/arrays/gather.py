"""Reading and adding at positions that a tensor of indices names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorlab.core import checks, dtypes, expr
from tensorlab.core.dtypes import Scalar
from tensorlab.core.errors import DTypeError, ShapeError, UnsupportedError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Layout, Shape, as_axis, broadcast_shapes, dense, strided
from tensorlab.engine.autograd import Part, record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.formula import Formula, as_scalar, as_type, converted, is_scalar
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor, empty, same_backend, seen_as
from tensorlab.ops.arrays.creation import blank, counting, fill, filled
from tensorlab.ops.arrays.views import along, around, broadcast_to, expanded, reshaped
from tensorlab.ops.transfer import as_array, upload
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.contract.kernels import Indexing, Request, bad_index
from tensorlab.runtime.work import Work, moved


def _infer(attrs: Indexing, x: Layout, indices: Layout) -> tuple[Layout]:
    return (dense(x.dtype, indices.shape),)


def _scatter_nothing(call: Call) -> Operands:
    """No indices leave the target as it is. A backend is never asked to run that."""
    assert call.out is not None
    if call.inputs[0].size:
        raise UnsupportedError(f"{call.attrs.label}: {call.out[0].device.name} cannot scatter")
    return call.out


def _gather_work(request: Request) -> Work:
    (x, indices), (out,) = request.inputs, request.outputs
    return moved((x if x.size < out.size else out, indices, out))


def _scatter_work(request: Request) -> Work:
    (indices, values), (out,) = request.inputs, request.outputs
    touched, adds = (out if out.size < values.size else values), "add" in request.op
    return moved((indices, values, *[touched] * (1 + adds)), values.size * adds)


_INT32_MAX = 2**31 - 1
# Saturates, so that a huge index cannot wrap into range.
_NARROWED = Formula(
    lambda i: expr.minimum(
        i if i.dtype == dtypes.uint32 else expr.maximum(i, -(2**31)), _INT32_MAX
    ),
    "index",
)


def _narrowed(indices: Tensor) -> Tensor:
    """Indices as int32. Those that repeat along an axis still do, and so name whole rows."""
    if indices.dtype not in (dtypes.int64, dtypes.uint32):
        return as_type(indices, dtypes.int32)
    shape, strides = indices.shape, indices._layout.strides
    if all(strides):
        return _NARROWED.typed(dtypes.int32, indices)
    distinct = tuple(n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True))
    once = seen_as(indices, strided(indices.dtype, distinct, strides))
    return expanded(_NARROWED.typed(dtypes.int32, once), shape)


class _IndexOp(Op):
    """A primitive, and the fused op that stands in for it if its input `at` is int64 indices."""

    def __init__(self, name: str, at: int, **options: Any) -> None:
        super().__init__(name, checks_indices=True, **options)
        options["decompose"] = self._with_int32
        self._at, self._int64 = at, Op(f"{name}_int64", checks_indices=True, **options)

    def __call__(
        self,
        inputs: Operands,
        attrs: Any = None,
        scalars: Sequence[Scalar] = (),
        out: Operands | None = None,
    ) -> tuple[Tensor, ...]:
        indices = inputs[self._at]
        assert indices is not None
        op = self._int64 if indices._layout.dtype == dtypes.int64 else self
        return Op.__call__(op, inputs, attrs, scalars, out)

    def _with_int32(self, call: Call) -> Operands:
        inputs = list(call.inputs)
        inputs[self._at] = _narrowed(inputs[self._at])
        return self(inputs, call.attrs, out=call.out)


GATHER = _IndexOp("gather", 1, infer=_infer, work=_gather_work)
SCATTER, SCATTER_ADD = (
    _IndexOp(name, 0, decompose=_scatter_nothing, updates=True, work=_scatter_work)
    for name in ("scatter", "scatter_add")
)


def index_tensor(
    indices: Any,
    backend: Backend,
    size: int,
    attrs: Indexing,
    *,
    allowed: int | None = None,
    wide: bool = False,
) -> Tensor:
    """A user's indices into an axis of `size`, as an int32 tensor.

    Indices on the host are checked here and uploaded; a kernel checks those on the device.
    `allowed` is one more value to accept. With `wide`, an int64 tensor stays as it is, which suits
    the gathers and scatters here.
    """
    op = attrs.label
    if size > _INT32_MAX:
        raise UnsupportedError(f"{op}: an axis of size {size} is too long for int32 indices")
    if not isinstance(indices, Tensor):
        array = as_array(op, indices)
        if array.size and array.dtype.kind not in "iu":
            raise DTypeError(f"{op}: indices must be integers, not {array.dtype.name}")
        bad = ((array < (-size if attrs.wrap else 0)) | (array >= size)) & (array != allowed)
        if bad.any():
            raise bad_index(op, size, int(array[bad][0]))
        return upload(backend, array.astype(np.int32, order="C"))
    if indices.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{op}: indices must be integers, not {indices.dtype.name}")
    if size == 0 and indices.size:
        raise bad_index(op, size)
    return indices if wide and indices.dtype == dtypes.int64 else _narrowed(indices)


def whole_rows(indices: Tensor, outer: int, inner: int) -> Tensor:
    """`indices`, flattened to M, as the [outer, M, inner] operand of a primitive."""
    return expanded(reshaped(indices, (1, indices.size, 1)), (outer, indices.size, inner))


def _gathered(x: Tensor, sizes: Shape, indices: Tensor, attrs: Indexing, shape: Shape) -> Tensor:
    """A recorded gather into `shape`. x is seen as `sizes` [A, N, C]; indices: [A, M, C]."""

    def rule(needs: Any, dy: Tensor, indices: Tensor) -> tuple[Part]:
        def add(total: Tensor) -> None:
            values = reshaped(dy, indices.shape)
            SCATTER_ADD((indices, values), attrs, out=(reshaped(total, sizes),))

        return (Part(dy, add, dtypes.compute_type(dy.dtype)),)

    (picked,) = GATHER((reshaped(x, sizes), indices), attrs)
    return record(attrs.label, reshaped(picked, shape), (x,), rule, indices)


def taken(x: Tensor, indices: Tensor, axis: int, attrs: Indexing, count: int = 1) -> Tensor:
    """Slices of `x` along `count` axes from `axis` on, which are indexed as one."""
    outer, _, inner = sizes = around(x.shape, axis, count)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + count :])
    return _gathered(x, sizes, whole_rows(indices, outer, inner), attrs, shape)


_IF_LAST = Formula(lambda dy, turn, last: expr.where(turn == last, dy, 0), "scatter_backward")


def scattered_gradient(dy: Tensor, indices: Tensor, attrs: Indexing) -> Tensor:
    """The gradient of a scatter's values, given that of its target. Overwritten values get 0."""
    turns = expanded(counting(dy.device, (indices.shape[1], 1)), indices.shape)
    (last,) = SCATTER((indices, turns), attrs, out=(empty(dy.device, dtypes.int32, dy.shape),))
    return _IF_LAST(GATHER((dy, indices), attrs)[0], turns, GATHER((last, indices), attrs)[0])


@replayed
@labelled
def take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or its elements if `axis` is None.

    `indices` holds integers, as a tensor, array or list of any shape. That shape takes the place of
    `axis` in the result. Negative indices count from the end, and one out of range raises
    `InvalidIndexError`.

    >>> tl.take(tl.arange(6).reshape(2, 3), [2, 0], axis=1).tolist()
    [[2, 0], [5, 3]]
    """
    (x, axis), attrs = along("take", x, axis), Indexing("take", wrap=True)
    return taken(x, index_tensor(indices, x.device, x.shape[axis], attrs, wide=True), axis, attrs)


@replayed
@labelled
def embedding(ids: Any, weight: Tensor) -> Tensor:
    """Look up a row of `weight` for each of `ids`.

    `weight` is `[vocabulary, dim]`, and the result is `[*ids.shape, dim]`. An id that is negative
    or too large raises `InvalidIndexError`.

    >>> tl.embedding([[0, 9, 9]], tl.randn((10, 4))).shape
    (1, 3, 4)
    """
    if check_tensor("embedding", "weight", weight).ndim != 2:
        raise ShapeError(f"embedding: weight must be [vocabulary, dim], got {weight.shape}")
    attrs = Indexing("embedding", wrap=False)
    return taken(weight, index_tensor(ids, weight.device, len(weight), attrs, wide=True), 0, attrs)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@replayed
@labelled
def take_along_axis(x: Tensor, indices: Any, axis: int | None = -1) -> Tensor:
    """Pick single elements of `x` along `axis`, as PyTorch's `gather` does.

    `indices` has as many axes as `x`, and broadcasts with it on all but `axis`. For a matrix and
    `axis=1`, `result[i, j]` is `x[i, indices[i, j]]`. With `axis=None`, `x` is flattened first.

    >>> tl.take_along_axis(tl.tensor([[1, 2], [3, 4]]), [[1], [0]]).tolist()
    [[2], [3]]
    """
    op = "take_along_axis"
    (x, axis), attrs = along(op, x, axis), Indexing(op, wrap=True)
    size = x.shape[axis]
    positions = index_tensor(indices, x.device, size, attrs, wide=True)
    if positions.ndim != x.ndim:
        raise ShapeError(f"{op}: indices {positions.shape} need as many axes as x {x.shape}")
    shape = broadcast_shapes(op, [_with(x.shape, axis, 1), positions.shape])
    outer, count, inner = around(shape, axis)
    whole = _with(shape, axis, size)
    source = x if x.shape == whole else broadcast_to(x, whole)
    positions = reshaped(expanded(positions, shape), (outer, count, inner))
    return _gathered(source, (outer, size, inner), positions, attrs, shape)


@replayed
@labelled
def scatter_add(x: Tensor, indices: Any, values: Tensor | float, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` added at `indices` along `axis`; repeated indices add up.

    Indices with as many axes as `x` name single elements, as in `take_along_axis`. 1-D indices name
    whole slices. `values` broadcasts to what the indices select.

    >>> tl.scatter_add(tl.zeros(3), [0, 2, 2], 1.0).tolist()
    [1.0, 0.0, 2.0]
    """
    op = "scatter_add"
    axis, attrs = as_axis(op, axis, check_tensor(op, "x", x).ndim), Indexing(op, wrap=True)
    if is_scalar(values):
        dtype = dtypes.promote_scalar(x.dtype, type(as_scalar(op, values)))
        values = fill(op, empty(x.device, dtype, ()), values)
    addends = check_tensor(op, "values", values)
    same_backend(op, x, addends)
    if x.dtype == dtypes.bool_ or (addends.dtype in dtypes.FLOATS and x.dtype not in dtypes.FLOATS):
        raise DTypeError(f"{op}: cannot add {addends.dtype.name} values to {x.dtype.name}")
    positions = index_tensor(indices, x.device, x.shape[axis], attrs, wide=True)
    if positions.ndim == 1:
        positions = reshaped(positions, _with((1,) * x.ndim, axis, positions.size))
    if positions.ndim != x.ndim:
        raise ShapeError(f"{op}: indices {positions.shape} need 1 axis or as many as x {x.shape}")
    shape = _with(x.shape, axis, positions.shape[axis])
    selected, whole = around(shape, axis), around(x.shape, axis)
    positions = reshaped(expanded(positions, shape, op), selected)
    spread = reshaped(expanded(addends, shape, op), selected)
    sums = converted(x, dtypes.compute_type(x.dtype))
    SCATTER_ADD((positions, spread), attrs, out=(reshaped(sums, whole),))

    def rule(needs: list[bool], dy: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        if not needs[1]:
            return dy, None
        return dy, reshaped(GATHER((reshaped(dy, whole), positions), attrs)[0], shape)

    return record(op, as_type(sums, x.dtype), (x, addends), rule, positions)


@replayed
@labelled
def one_hot(indices: Tensor, num_classes: int, *, dtype: Any = None) -> Tensor:
    """A tensor `[*indices.shape, num_classes]` with 1 at each index and 0 elsewhere.

    It is float32 by default. An index that is negative or too large raises `InvalidIndexError`.
    """
    backend, attrs = check_tensor("one_hot", "indices", indices).device, Indexing("one_hot", False)
    classes = checks.size("one_hot", "num_classes", num_classes)
    positions = reshaped(index_tensor(indices, backend, classes, attrs), (indices.size, 1, 1))
    result = blank("one_hot", (*indices.shape, classes), dtype, backend, dtypes.float32)
    rows = reshaped(fill("one_hot", result, 0), (indices.size, classes, 1))
    one = fill("one_hot", empty(backend, result.dtype, ()), 1)
    SCATTER((positions, expanded(one, positions.shape)), attrs, out=(rows,))
    return result


def check_on_device(ok: Tensor, problem: str) -> None:
    """Raise InvalidIndexError by the next wait unless all of the bool tensor `ok` is true."""
    positions = reshaped(_FAULTS.typed(dtypes.int32, ok), (1, ok.size, 1))
    GATHER((filled(ok.device, dtypes.int32, (1, 1, 1), 0), positions), Indexing(problem, False))


_FAULTS = Formula(lambda ok: ~ok, "check")
