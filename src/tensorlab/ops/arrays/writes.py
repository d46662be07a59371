"""Writing into existing tensors. Writes act as in NumPy, through views and overlaps too."""

from __future__ import annotations

from typing import Any

from tensorlab.core import dtypes
from tensorlab.core.errors import AutogradError, DTypeError, ShapeError
from tensorlab.core.labels import Role, profiled_as
from tensorlab.core.layout import Shape, broadcast
from tensorlab.engine.autograd import tracking
from tensorlab.engine.formula import Formula, converted, copy_into, is_scalar
from tensorlab.engine.replays import replayed
from tensorlab.engine.state import state
from tensorlab.engine.tensor import Tensor, same_backend, seen_as
from tensorlab.ops.arrays.aliases import (
    can_move,
    folds,
    is_alone,
    keep_saved,
    move,
    owner_of,
    record_replacement,
    record_write,
    take_over,
    views_of,
)
from tensorlab.ops.arrays.creation import fill
from tensorlab.ops.arrays.elementwise import in_place_formula
from tensorlab.ops.arrays.views import reshape
from tensorlab.ops.transfer import host_array, upload
from tensorlab.runtime.memory import Buffer


def check_writable(op: str, target: Tensor, source: Any = None) -> None:
    """Raise unless `source` may be written to `target` outside any graph."""
    if state.grad_enabled and target._tracked:
        raise AutogradError(
            f"{op}: cannot write to a tensor that requires a gradient; build a new one with "
            "`x = x + y`, tl.where or tl.concat, or write inside `with tl.no_grad():`"
        )
    if state.grad_enabled and isinstance(source, Tensor) and source._tracked:
        raise AutogradError(
            f"{op}: a write would lose the gradient of its value; use `x = x + y`, tl.where or "
            "tl.concat, or write value.detach()"
        )
    if target._layout.repeats:
        raise ShapeError(f"{op}: a broadcast view is read-only; write to its copy()")


def begin_write(op: str, target: Tensor, source: Any) -> bool:
    """Whether a write of `source` to `target` passes gradients. Raises if it cannot be made."""
    if not tracking((target, source if isinstance(source, Tensor) else None)):
        check_writable(op, target)
        return False
    owner = owner_of(target)
    for x in (owner, *views_of(owner)):
        if x._tracked and x._source is None:  # a leaf would no longer be one
            check_writable(op, x)
    if target.dtype not in dtypes.FLOATS:
        check_writable(op, target, source)
    if target._layout.repeats or folds(owner._layout):
        raise ShapeError(f"{op}: a broadcast view is read-only; write to its copy()")
    if state.capture is not None and not state.capture.has_made(target):
        state.capture.before_write(target)
    return True


def overlaps(a: Tensor, b: Tensor) -> bool:
    """Whether `a` and `b` may share memory."""
    if a._buffer is not b._buffer:
        return a._buffer.meets(b._buffer)
    (a_low, a_high), (b_low, b_high) = a._layout.extent(), b._layout.extent()
    return a._offset + a_low < b._offset + b_high and b._offset + b_low < a._offset + a_high


def same_elements(a: Tensor, b: Tensor) -> bool:
    return a._buffer is b._buffer and a._layout is b._layout and a._offset == b._offset


def apart(source: Tensor, target: Tensor) -> Tensor:
    """`source`, or a copy of it if an elementwise write to `target` could change it midway."""
    safe = same_elements(source, target) or not overlaps(source, target)
    return source if safe else converted(source, source.dtype)


def value_for(op: str, value: Any, target: Tensor, shape: Shape) -> Tensor:
    """A user's value as a tensor that broadcasts to `shape`. Host data is uploaded."""
    if not isinstance(value, Tensor):
        value = upload(target.device, host_array(op, value, target.dtype))
    same_backend(op, target, value)
    extra = value.ndim - len(shape)
    if extra > 0 and set(value.shape[:extra]) == {1}:  # NumPy drops leading axes of size 1
        value = reshape(value, value.shape[extra:])
    broadcast(value._layout, shape, op)
    return value  # type: ignore[no-any-return]


@replayed
def assign(op: str, target: Tensor, value: Any) -> Tensor:
    return write(op, target, value, begin_write(op, target, value))


def write(op: str, target: Tensor, value: Any, recorded: bool) -> Tensor:
    """`assign`, given what `begin_write` said."""
    source = None if is_scalar(value) else value_for(op, value, target, target.shape)
    if source is not None and same_elements(source, target):  # the second half of `x[i] += y`
        if recorded and owner_of(source) is not owner_of(target):
            record_write(op, target, source)
        return target
    if recorded:
        keep_saved(target._buffer)
    if source is None:
        fill(op, target, value)
    else:
        copy_into(target, apart(source, target))
    if recorded:
        record_write(op, target, source)
    return target


def update_by_product(target: Tensor, other: Tensor) -> Tensor:
    """`target @= other`, which must leave the shape as it is."""
    op, result = "in-place matmul", target @ other
    if result.shape != target.shape:
        raise ShapeError(f"{op}: a result of shape {result.shape} does not fit {target.shape}")
    if result.dtype in dtypes.FLOATS and target.dtype not in dtypes.FLOATS:
        raise DTypeError(f"{op}: a {result.dtype.name} result does not fit {target.dtype.name}")
    return assign(op, target, result)


@replayed
def update(name: str, target: Tensor, other: Any) -> Tensor:
    """The in-place operators: `target = name(target, other)`."""
    formula, args = in_place_formula(name, target, other)
    if target._source and state.grad_enabled and _keeps_layout(target, other) and is_alone(target):
        result = formula.typed(None, *args)  # the commonest case: nobody can tell that it moves
        if result._layout is target._layout:
            take_over(target, result)
            return target
    return _update(formula, args, target, other)


@profiled_as(Role.OP, "in_place")
def _memory_like(buffer: Buffer) -> Buffer:
    return buffer.runtime.allocate(buffer.nbytes)


def _keeps_layout(target: Tensor, other: Any) -> bool:
    """Whether an elementwise result of the two is likely to be laid out as `target` is."""
    own = target._layout
    layout = other._layout if isinstance(other, Tensor) else own
    is_alike = layout is own or (layout.dtype == own.dtype and not layout.channels_last)
    return is_alike and (own.contiguous or own.channels_last)


def _update(formula: Formula, args: tuple[Any, ...], target: Tensor, other: Any) -> Tensor:
    op = f"in-place {formula.__name__}"
    recorded = begin_write(op, target, other)
    if target.dtype not in dtypes.FLOATS:
        dtype = formula.result_type(*args)
        if dtype in dtypes.FLOATS or (dtype in dtypes.INTEGERS and target.dtype == dtypes.bool_):
            raise DTypeError(f"{op}: a {dtype.name} result does not fit {target.dtype.name}")
    if isinstance(other, Tensor):
        broadcast(other._layout, target.shape, op)
    result, buffer = target, target._buffer
    if recorded:
        result = seen_as(target, target._layout)
        formula.record(result, *args)  # first, since it may save what is about to be overwritten
        # New memory spares copying what is saved, and leaves the compiler free to fuse.
        if (buffer.saved or state.capture is not None) and can_move(target):
            result._buffer = _memory_like(buffer)
        else:
            keep_saved(buffer)
    if isinstance(other, Tensor):
        args = target, apart(other, result)
    formula.into((result,), *args)
    if result._buffer is not buffer:
        move(target, result._buffer)
    if recorded:
        record_replacement(op, target, result)
    return target
