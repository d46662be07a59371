"""`x[key]` and `x[key] = value`, with NumPy's rules for basic indices, arrays and masks."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorlab.core import dtypes, expr
from tensorlab.core import layout as layouts
from tensorlab.core.errors import (
    DTypeError,
    InvalidIndexError,
    InvalidValueError,
    UnsupportedError,
)
from tensorlab.core.expr import Expr
from tensorlab.engine.formula import Formula, Int32, as_type, converted, copy_into, is_scalar
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, empty, view
from tensorlab.ops.arrays.aliases import keep_saved, record_write
from tensorlab.ops.arrays.creation import fill, filled
from tensorlab.ops.arrays.elementwise import where
from tensorlab.ops.arrays.gather import SCATTER, index_tensor, scattered_gradient, taken, whole_rows
from tensorlab.ops.arrays.views import (
    around,
    expanded,
    part,
    permute_dims,
    permuted,
    reshaped,
    viewing,
)
from tensorlab.ops.arrays.writes import begin_write, overlaps, value_for, write
from tensorlab.ops.transfer import as_array
from tensorlab.runtime.contract.kernels import Indexing, bad_index

_WHOLE = slice(None)
_SIMPLE = frozenset({int, slice})


class _Key(NamedTuple):
    basic: list[Any]  # an int, a slice or None for each step; an array's axis is taken whole
    arrays: list[Any]  # None for a further axis of a mask, whose first array indexes them all
    order: tuple[int, ...]  # permutes the basic view so that the arrays' axes are adjacent
    axis: int  # where they then start


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == dtypes.bool_


def _item(item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, Tensor):
        return item
    if isinstance(item, (list, tuple, range)) or np.ndim(item) or hasattr(item, "flat"):
        array = as_array("index", item)
        if array.ndim or array.dtype != dtypes.bool_:
            return array
    raise DTypeError(f"index: expected integers, a slice, None or ..., not {type(item).__name__}")


def _width(item: Any) -> int:
    """How many axes an index item uses up."""
    if isinstance(item, (np.ndarray, Tensor)) and item.dtype == dtypes.bool_:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _simple(items: tuple[Any, ...], shape: layouts.Shape) -> tuple[Any, ...] | None:
    """The steps of a key of integers and slices, perhaps after `...`. None for any other key."""
    if items and items[0] is Ellipsis:
        items = (_WHOLE,) * (len(shape) + 1 - len(items)) + items[1:]
    return items if len(items) <= len(shape) and _SIMPLE.issuperset(map(type, items)) else None


def _parse(shape: layouts.Shape, key: Any) -> _Key:
    given = key if isinstance(key, tuple) else (key,)
    if (steps := _simple(given, shape)) is not None:
        return _Key(list(steps), [], (), 0)
    items = [_item(item) for item in given]
    rest = len(shape) - sum(map(_width, items))
    dots = sum(item is Ellipsis for item in items)
    if rest < 0 or dots > 1:
        problem = "too many indices" if rest < 0 else "more than one ..."
        raise InvalidIndexError(f"index: {problem} for shape {shape}")
    basic: list[Any] = []
    arrays: list[Any] = []
    axes: list[int] = []  # of the arrays, in the basic view
    places: list[int] = []  # of arrays and integers in the key: NumPy treats them alike
    for place, item in enumerate(items if dots else [*items, Ellipsis]):
        if item is Ellipsis:
            basic += [_WHOLE] * rest
        elif item is None or isinstance(item, slice):
            basic.append(item)
        elif isinstance(item, int):
            places.append(place)
            basic.append(item)
        else:
            places.append(place)
            used = sum(step is not None for step in basic)
            for array in _integer_arrays(item, shape[used:]):
                axes.append(sum(not isinstance(step, int) for step in basic))
                arrays.append(array)
                basic.append(_WHOLE if _width(item) else None)  # a mask of shape () adds an axis
    if not arrays:
        return _Key(basic, [], (), 0)
    order = range(sum(not isinstance(step, int) for step in basic))
    if places[-1] - places[0] == len(places) - 1:
        return _Key(basic, arrays, tuple(order), axes[0])
    return _Key(basic, arrays, (*axes, *(axis for axis in order if axis not in axes)), 0)


def _integer_arrays(item: Any, shape: layouts.Shape) -> tuple[Any, ...]:
    if item.dtype != dtypes.bool_:
        return (item,)
    if item.shape != shape[: item.ndim]:
        raise InvalidIndexError(f"index: a mask of shape {item.shape} does not fit axes {shape}")
    if not isinstance(item, Tensor):
        return np.nonzero(item)
    from tensorlab.ops.arrays import searching  # here, to keep `import tensorlab` short

    return (*searching.true_places("index", item, (item.size,)), *[None] * (item.ndim - 1))


def _span(size: int, step: slice) -> range:
    try:
        return range(size)[step]
    except TypeError:
        raise DTypeError(f"index: slice bounds must be integers, got {step}") from None
    except ValueError:
        raise InvalidValueError("index: a slice's step must not be 0") from None


def _basic_view(x: Tensor, basic: Sequence[Any]) -> Tensor:
    """The axes that `basic` leaves over are taken whole."""
    old = x._layout
    shape, strides, shift, axis = [], [], 0, 0
    for step in basic:
        if step is None:
            shape.append(1)
            strides.append(0)
            continue
        size, stride = old.shape[axis], old.strides[axis]
        axis += 1
        if type(step) is slice:
            span = _span(size, step)
            shape.append(count := len(span))
            strides.append(stride * span.step if count > 1 else stride)  # a step may be absurd
            shift += stride * span.start
        elif -size <= step < size:
            shift += step % size * stride
        else:
            raise bad_index("index", size, step)
    layout = layouts.strided(
        old.dtype, tuple(shape) + old.shape[axis:], tuple(strides) + old.strides[axis:]
    )
    return view(x._buffer, layout, x._offset + shift if layout.size else x._offset)


@lru_cache(1024)
def _rows(layout: layouts.Layout, count: int | None, step: int) -> layouts.Layout:
    """The layout of `count` rows that are `step` apart, or for None of one without its axis."""
    shape, strides = layout.shape[1:], layout.strides[1:]
    if count is not None:
        shape, strides = (count, *shape), (layout.strides[0] * (step if count > 1 else 1), *strides)
    return layouts.strided(layout.dtype, shape, strides)


def _row_view(x: Tensor, key: int | slice) -> Tensor:
    """`_basic_view` for an index of the first axis alone."""
    layout = x._layout
    size = layout.shape[0]
    if isinstance(key, slice):
        span = _span(size, key)
        rows, start = _rows(layout, len(span), span.step), span.start
    elif -size <= key < size:
        rows, start = _rows(layout, None, 1), key % size
    else:
        raise bad_index("index", size, key)
    return view(x._buffer, rows, x._offset + start * layout.strides[0] if rows.size else x._offset)


def _append_axis(flat: Expr, index: Expr, size: Expr) -> Expr:
    inside = (flat >= 0) & (index >= -size) & (index < size)
    return expr.where(inside, flat * size + expr.where(index < 0, index + size, index), -1)


_APPEND_AXIS = Formula(_append_axis, "index")


def _flat_index(x: Tensor, key: _Key) -> tuple[Tensor, Indexing]:
    """The key's arrays as one index into their axes of `x` taken together."""
    arrays: list[Any] = []
    sizes: list[int] = []
    for array, size in zip(key.arrays, x.shape[key.axis :], strict=False):
        if array is None:
            sizes[-1] *= size
        else:
            arrays.append(array)
            sizes.append(size)
    attrs = Indexing("index", wrap=True)
    if len(arrays) == 1:
        return index_tensor(arrays[0], x.device, sizes[0], attrs, wide=True), attrs
    tensors = [index_tensor(a, x.device, n, attrs) for a, n in zip(arrays, sizes, strict=True)]
    if math.prod(sizes) >= 2**31:
        raise UnsupportedError(f"index: axes {tuple(sizes)} are too long for int32 indices")
    flat: Any = Int32(0)
    for index, size in zip(tensors, sizes, strict=True):
        flat = _APPEND_AXIS(flat, index, Int32(size))
    return flat, Indexing("index", wrap=False)


def getitem(x: Tensor, key: Any) -> Tensor:
    shape = x._layout.shape
    if not x._tracked:
        if type(key) in _SIMPLE and shape:
            return viewing(x, _row_view(x, key))
        if type(key) is tuple and (steps := _simple(key, shape)) is not None:
            return viewing(x, _basic_view(x, steps))
    return (_looked_up if type(key) is Tensor else _selected)(x, key)


def _selected(x: Tensor, key: Any) -> Tensor:
    parsed = _parse(x._layout.shape, key)
    basic = parsed.basic
    whole = parsed.arrays and all(step == _WHOLE for step in basic)
    seen = x if whole else part("index", x, lambda t: _basic_view(t, basic))
    if not parsed.arrays:
        return seen
    if parsed.order != tuple(range(seen.ndim)):
        seen = permute_dims(seen, parsed.order)
    index, attrs = _flat_index(seen, parsed)
    return taken(seen, index, parsed.axis, attrs, len(parsed.arrays))


_looked_up = replayed(_selected)


def _target(x: Tensor, seen: Tensor) -> Tensor:
    """Mark `seen` as a view of `x`, so that a write to it is recorded on the memory's owner."""
    seen._base = x if x._base is None else x._base
    return seen


def setitem(x: Tensor, key: Any, value: Any) -> Tensor:
    recorded = begin_write("assignment", x, value)
    items = key if isinstance(key, tuple) else (key,)
    if any(map(_is_mask, items)) and _is_uniform(x, items, value):
        return _assign_masked(x, items, value, recorded)
    parsed = _parse(x.shape, key)
    target = _basic_view(x, parsed.basic)
    if not parsed.arrays:
        return write("assignment", _target(x, target), value, recorded)

    target = permuted(target, parsed.order)
    index, attrs = _flat_index(target, parsed)
    axis, count = parsed.axis, len(parsed.arrays)
    shape = (*target.shape[:axis], *index.shape, *target.shape[axis + count :])
    source = _values(x, value, shape)
    index, values = (converted(t, t.dtype) if overlaps(t, x) else t for t in (index, source))
    outer, _, inner = sizes = around(target.shape, axis, count)

    def put(target: Tensor, index: Tensor, values: Tensor) -> None:
        rows = reshaped(target, sizes)  # a copy, if the strides do not allow a view
        values = reshaped(expanded(as_type(values, rows.dtype), shape), (outer, index.size, inner))
        SCATTER((whole_rows(index, outer, inner), values), attrs, out=(rows,))
        if rows._buffer is not target._buffer:
            copy_into(target, reshaped(rows, target.shape))

    def gradient(dy: Tensor, index: Tensor) -> Tensor:
        rows = whole_rows(index, outer, inner)
        return reshaped(scattered_gradient(reshaped(dy, sizes), rows, attrs), shape)

    def clear(dy: Tensor, index: Tensor) -> None:
        put(dy, index, filled(dy.device, dy.dtype, (), 0))

    if recorded:
        keep_saved(x._buffer)
    put(target, index, values)
    if recorded:
        record_write("assignment", _target(x, target), source, gradient, clear, index)
    return x


def _values(x: Tensor, value: Any, shape: layouts.Shape, op: str = "assignment") -> Tensor:
    if is_scalar(value):
        return fill(op, empty(x.device, x.dtype, ()), value)
    return value_for(op, value, x, shape).astype(x.dtype)


def _is_uniform(x: Tensor, items: tuple[Any, ...], value: Any) -> bool:
    """Whether one mask alone selects slices that all get the same value. That needs no wait."""
    arrays = [item for item in map(_item, items) if isinstance(item, (Tensor, np.ndarray))]
    if len(arrays) > 1:
        return False
    shape = value.shape if isinstance(value, Tensor) else as_array("assignment", value).shape
    varying = len(shape) - (x.ndim - arrays[0].ndim if len(items) == 1 else 0)
    return all(size == 1 for size in shape[: max(varying, 0)])


def _assign_masked(x: Tensor, items: tuple[Any, ...], value: Any, recorded: bool) -> Tensor:
    """`x[..., mask, ...] = value` for a mask on the device: each selected slice gets one value."""
    place = [_is_mask(item) for item in items].index(True)
    mask, before, after = items[place], items[:place], items[place + 1 :]
    parsed = _parse(x.shape, (*before, *[_WHOLE] * mask.ndim, *after))
    target = _basic_view(x, parsed.basic)
    leads = not any(item is Ellipsis for item in before)
    kept = sum(item is None or type(item) is slice for item in (before if leads else after))
    start = kept if leads else target.ndim - kept - mask.ndim
    if mask.shape != target.shape[start : start + mask.ndim]:
        raise InvalidIndexError(f"index: a mask of shape {mask.shape} does not fit {x.shape}")
    rest = target.shape[start + mask.ndim :]
    op = "assignment through a bool tensor"
    values = _values(x, value, rest if len(items) == 1 else (), op)
    chosen = reshaped(mask, (*mask.shape, *(1 for _ in rest)))
    if recorded:
        keep_saved(x._buffer)
    copy_into(target, where(chosen, values.detach(), target))
    if recorded:
        record_write(op, _target(x, target), values, _where_chosen, _clear_chosen, chosen)
    return x


def _where_chosen(dy: Tensor, chosen: Tensor) -> Tensor:
    return where(chosen, dy, 0)


def _clear_chosen(dy: Tensor, chosen: Tensor) -> None:
    copy_into(dy, where(chosen, 0, dy))
