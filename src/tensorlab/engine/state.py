"""The modes of the current thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from tensorlab.core.scopes import Scope

if TYPE_CHECKING:
    from tensorlab.core.dtypes import DType
    from tensorlab.engine.autograd import Node
    from tensorlab.engine.capturing import Capture
    from tensorlab.engine.tensor import Tensor


class _State(threading.local):
    #: Whether ops record what backward needs.
    grad_enabled = True
    #: The type that float products are rounded to.
    autocast: DType | None = None
    #: The operands that have been rounded in this autocast block, or in this captured call.
    rounded: Any = None
    #: Takes each op call in place of `Op.run`, with the op and the same arguments.
    interceptor: Callable[..., tuple[Tensor, ...]] | None = None
    #: Called for each recorded node; the result is kept as its `origin`.
    find_origin: Callable[[], Any] | None = None
    #: The frame at which the search for an origin stops. See `origins.recording`.
    boundary: FrameType | None = None
    #: The frame that began the outermost profile. Its own callers are not recorded.
    outermost: FrameType | None = None
    #: Numbers the user's calls into tensorlab, while a profile or budget is looking for origins.
    calls = 0
    #: What `find_origin` gave, while one op allocates and launches.
    origin: Any = None
    #: The node whose gradient is being computed.
    node: Node | None = None
    #: Whether a gradient rule is being traced, in order to differentiate it.
    traced = False
    #: The call that `tl.compile` is recording.
    capture: Capture | None = None
    #: Whether a user's optimizer is stepping, so that a capture follows its changing settings.
    live_settings = False
    #: The squared gradient norm of that optimizer, if its step may be skipped.
    step_squares: Tensor | None = None
    #: Collects the nodes that are recorded inside `tl.checkpoint`.
    recorded: list[Node] | None = None
    #: Gives each random op its draw, in place of the generator. It is told if that is for a mask.
    draw: Callable[[bool], Any] | None = None
    #: Counts the uses of host state, such as the generator, which keep a call from being replayed.
    host_reads = 0


state = _State()


class Modes(Scope[None], on=state):
    """Sets modes of the current thread inside a `with` block or a decorated function."""

    __slots__ = ()

    def __init__(self, **modes: Any) -> None:
        self._result, self._values = None, modes


changed = Modes
