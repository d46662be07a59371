"""Tells profiles and budgets which line and op a kernel works for, in backward too."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from tensorlab.aten import private
from tensorlab.core.errors import OutOfMemoryError
from tensorlab.core.frames import declare_library
from tensorlab.core.labels import Role, profiled_as
from tensorlab.engine.origins import Origin, current_origin
from tensorlab.engine.state import state

_MOST_NODES = 200_000
_MOST_VIEWS = 64  # nodes in a row that ran no kernel


def _label() -> set[str]:
    """Give PyTorch's functions their roles, and return the names that cover a whole call."""
    declare_library(os.path.dirname(torch.__file__))
    module = torch.nn.Module
    profiled_as(Role.MODULE)(module.__call__)
    step = torch.optim.Optimizer.profile_hook_step(lambda: None)  # every optimizer's has this code
    del step.__wrapped__
    whole = {step: "optimizer_step", module.load_state_dict: "load_state_dict"}
    whole |= {torch.save: "save", torch.load: "load", torch.Tensor.__deepcopy__: "deepcopy"}
    whole[torch.Tensor.__repr__] = "print"
    for name in ("to", "cuda", "cpu", "to_empty", "float", "half", "bfloat16"):
        whole[getattr(module, name)] = "Module.to"
    for function, name in whole.items():
        profiled_as(Role.WHOLE_OP, name)(function)
    return {*whole.values(), "from_pretrained"}


_WHOLE = _label()


class _Forward(threading.local):
    def __init__(self) -> None:
        self.origins: OrderedDict[int, Origin] = OrderedDict()  # by their nodes' sequence numbers
        self.next = 0
        self.task = ""


_forward = _Forward()


@functools.cache
def _backward_name(node_name: str) -> str:
    """Such as "addmm_backward" for "AddmmBackward0"."""
    op = re.sub(r".*::|^ScaledDotProduct|(?<=To)Copy|Backward\w*$", "", node_name)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", op).lower() + "_backward"


def _origin_of(name: str) -> Origin:
    node, known = private.current_node(), _forward.origins
    if node is not None and not torch.is_grad_enabled():  # else it is computing a forward again
        origin = known.get(private.sequence_number(node)) or current_origin()
        return origin._replace(op=_backward_name(node.name()), is_torch=True)
    origin = current_origin()
    op = origin.op if origin.op in _WHOLE else name
    origin = origin._replace(op=op, task=_forward.task, is_torch=True)
    # Autograd makes an op's node just before it calls the kernel. A view has a node and no kernel,
    # and takes the line of the next op that has one.
    end = private.next_sequence_number()
    for number in range(max(_forward.next, end - _MOST_VIEWS), end):
        known[number] = origin
        if len(known) > _MOST_NODES:
            known.popitem(last=False)
    _forward.next = end
    return origin


def as_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, such as a model's `generate`, with its name as the task of all its work."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        outer, _forward.task = _forward.task, function.__name__
        try:
            return function(*args, **kwargs)
        finally:
            _forward.task = outer

    return run


class DeviceFullError(OutOfMemoryError, torch.OutOfMemoryError):  # type: ignore[misc]
    """Programs catch PyTorch's error, or look for its words, to try a smaller batch."""


def charged(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a kernel: its work has this name, and no torch function mode sees inside it."""
    apply = getattr(function, "apply", None)  # of a `Replayed`, which takes packed arguments

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with private.without_torch_function():
                if state.find_origin is None or state.origin is not None:
                    return apply(args, kwargs) if apply else function(*args, **kwargs)
                state.origin = _origin_of(name)
                try:
                    return function(*args, **kwargs)
                finally:
                    state.origin = None
        except OutOfMemoryError as error:
            if isinstance(error, DeviceFullError):
                raise
            raise DeviceFullError(f"out of memory on {error}") from None

    return run
