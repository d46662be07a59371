"""The modes of the current thread."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from tensorlab.core.dtypes import DType
    from tensorlab.engine.autograd import Node
    from tensorlab.engine.capturing import Capture
    from tensorlab.engine.tensor import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


class _State(threading.local):
    #: Whether ops record what backward needs.
    grad_enabled = True
    #: The type that float products are rounded to.
    autocast: DType | None = None
    #: Takes each op call in place of `Op.run`, with the op and the same arguments.
    interceptor: Callable[..., tuple[Tensor, ...]] | None = None
    #: Called for each recorded node; the result is kept as its `origin`.
    find_origin: Callable[[], Any] | None = None
    #: What `find_origin` gave, while one op allocates and launches.
    origin: Any = None
    #: The node whose gradient is being computed.
    node: Node | None = None
    #: The call that `tl.compile` is recording.
    capture: Capture | None = None
    #: Collects the nodes that are recorded inside `tl.checkpoint`.
    recorded: list[Node] | None = None
    #: Gives each random op its draw, in place of the generator.
    draw: Callable[[], Any] | None = None


state = _State()


class Modes:
    """Sets modes of the current thread inside a `with` block or a decorated function."""

    __slots__ = ("_modes",)

    def __init__(self, **modes: Any) -> None:
        self._modes = modes

    def __enter__(self) -> None:
        # The old values are kept by thread, so that one object can be entered by several.
        own = state.__dict__
        own.setdefault("_outer", []).append({name: getattr(state, name) for name in self._modes})
        own.update(self._modes)

    def __exit__(self, *exception: Any) -> None:
        own = state.__dict__
        own.update(own["_outer"].pop())

    def __call__(self, function: _F) -> _F:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(_F, wrapper)


changed = Modes
