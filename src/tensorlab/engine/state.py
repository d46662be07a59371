"""The modes of the current thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorlab.core.dtypes import DType
    from tensorlab.engine.autograd import Node
    from tensorlab.engine.tensor import Tensor


class _State(threading.local):
    #: Whether ops record what backward needs.
    grad_enabled = True
    #: The type that float products are rounded to.
    autocast: DType | None = None
    #: Takes each op call in place of `Op.run`, with the op and the same arguments.
    interceptor: Callable[..., tuple[Tensor, ...]] | None = None
    #: Called for each recorded node; the result is kept as its `origin`.
    find_origin: Callable[[], Any] | None = None
    #: The node whose gradient is being computed.
    node: Node | None = None


state = _State()


@contextmanager
def changed(**modes: Any) -> Iterator[None]:
    """Set modes of this thread inside the block."""
    previous = {name: getattr(state, name) for name in modes}
    state.__dict__.update(modes)
    try:
        yield
    finally:
        state.__dict__.update(previous)
