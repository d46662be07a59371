"""The op table: how Tensor's methods reach `ops`, which imports Tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tensorlab.engine.tensor import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


class _Table:
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Tensor]: ...


table = _Table()


def listed(function: _F) -> _F:
    """Enter `function` in the table under its own name."""
    setattr(table, function.__name__, function)
    return function
