"""Rounds the operands of products beforehand, for a backend that wants them stored as halves.

An autocast block keeps each copy until its source is written or freed, so none is made twice.
"""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any

from tensorlab.core.dtypes import DType
from tensorlab.core.layout import dense, strided
from tensorlab.engine.autograd import Rule, record_all, tracking
from tensorlab.engine.dispatch import Operands
from tensorlab.engine.formula import converted
from tensorlab.engine.sharded import in_half
from tensorlab.engine.state import state
from tensorlab.engine.tensor import Tensor, seen_as
from tensorlab.ops.arrays.aliases import fills_buffer
from tensorlab.runtime.contract.kernels import THIN


class Copies(dict[Any, Any]):
    """The rounded copies that an autocast block keeps.

    Each key is a weak reference to a source buffer. Its value is the state of that buffer when it
    was rounded, and the flat copy.
    """

    def of(self, flat: Tensor, dtype: DType) -> Tensor:
        buffer = flat._buffer
        # To a capture, an argument's offset tells it from the same memory reached another way.
        stamp = buffer.version, flat._layout, dtype, type(flat._offset)
        known: tuple[Any, Tensor] | None = self.get(weakref.ref(buffer))
        if known is None or known[0] != stamp or buffer.shared:
            forget = functools.partial(operator.delitem, weakref.proxy(self))  # no Python code
            known = self[weakref.ref(buffer, forget)] = stamp, converted(flat, dtype)
        return known[1]


def wants_rounding(x: Tensor, operands: DType, m: int, n: int) -> bool:
    """Whether to round the operands of a product with an [m, n] result before multiplying.

    It does not pay for a thin product, which reads its operands only once.
    """
    return operands in x._buffer.backend.product_types and min(m, n) > THIN


def rounded(x: Tensor, dtype: DType) -> Tensor:
    """`x` stored as `dtype`, outside any graph, or `x` itself if a copy would not pay."""
    layout = x._layout
    is_repeated = any(n > 1 and not s for n, s in zip(layout.shape, layout.strides, strict=True))
    if layout.dtype == dtype or is_repeated or not layout.size:
        return x
    if x._buffer.is_sharded:
        return in_half(x, dtype)
    if not fills_buffer(x):
        return converted(x, dtype)
    state.host_reads += 1
    flat, copies = seen_as(x, dense(layout.dtype, (layout.size,))), state.rounded
    copy = converted(flat, dtype) if copies is None or state.traced else copies.of(flat, dtype)
    return seen_as(copy, strided(dtype, layout.shape, layout.strides))


def record_product(
    op: str, out: Tensor, inputs: Operands, rule: Rule, a: Tensor, b: Tensor
) -> Tensor:
    """`record` for a product that has read its first two inputs as `a` and `b`.

    The rule is given each of those if the other needs a gradient, and must ignore what follows.
    """
    if not tracking(inputs):
        return out
    first: Any = inputs[0]
    second: Any = inputs[1]
    saved = [a if second._tracked else None, b if first._tracked else None]
    if a is first and b is second:
        record_all(op, (out,), inputs, rule, saved)
        return out
    # A write to a weight must still be noticed, and to anything that a checkpoint reads again.
    for x, copy in zip((first, second), saved[:2], strict=True):
        if copy is not None and copy is not x and (x._source is None or state.recorded is not None):
            saved.append(x)
    node = record_all(op, (out,), inputs, rule, saved)
    node.identities = [id(first), id(second), *(node.identities or ())[2:]]  # they stand for those
    return out
