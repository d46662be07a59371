"""Records the graph that `engine.backward` walks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tensorlab.core.dtypes import DType
from tensorlab.core.layout import Layout
from tensorlab.core.weak import remember
from tensorlab.engine.dispatch import Operands
from tensorlab.engine.state import Modes, state
from tensorlab.engine.table import table
from tensorlab.engine.tensor import Tensor, view

if TYPE_CHECKING:
    from tensorlab.engine.hooks import Hooks

# rule(needs, gradient, *saved) gives a gradient or None for each input. `needs` says which inputs
# want one. With several outputs, `gradient` is a list with None for the unused ones. A result may
# have the shape that its input was broadcast to, and any float type. A rule takes tensors from
# `saved`, never from its closure, so that writes to them are noticed and they are freed in time.
# A rule can itself be differentiated if each float that it reads is an input or an output.
Rule: TypeAlias = Callable[..., "Sequence[Tensor | Part | Cleared | None]"]
Edge: TypeAlias = "tuple[Node, int] | Tensor"  # an output of a node, or a leaf

order = itertools.count()
#: The source of a view whose memory has been written since it was last used.
STALE = ()


class SameStrides(weakref.ref[Tensor]):
    """Refers to a saved value that must keep its strides if it is moved to a copy."""

    __slots__ = ()


class Part(NamedTuple):
    """A gradient that is zero outside some elements, and stores only those."""

    values: Tensor
    add: Callable[[Tensor], object]  # adds them to a dense total of the input's shape
    dtype: DType | None = None  # that total's, if it cannot be the input's


class Cleared(NamedTuple):
    """The gradient that the rule was given, with some elements set to zero."""

    clear: Callable[[Tensor], object]  # does that to a dense copy


class Node:
    """One recorded op."""

    __slots__ = (
        "edges", "hooks", "identities", "name", "order", "origin", "outputs", "rule", "saved",
        "versions",
    )  # fmt: skip

    edges: list[Edge | None]
    hooks: dict[int, Hooks] | None  # by output
    # The `id`s of the saved values, the outputs and the inputs, in that order. They show which
    # input or output each saved value is. None if the rule cannot be differentiated.
    identities: Sequence[int] | None
    name: str
    order: int
    origin: Any
    outputs: list[Layout]
    rule: Rule
    saved: list[Tensor | None] | None  # None once backward has released them
    versions: list[int]


class no_grad(Modes):  # noqa: N801 (it is used like a function)
    """Record no gradients on this thread, inside a `with` block or a decorated function.

    >>> w = tl.ones(2, requires_grad=True)
    >>> with tl.no_grad():
    ...     (w * 2).requires_grad
    False
    """

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__(grad_enabled=False)


def is_grad_enabled() -> bool:
    """Whether this thread records gradients."""
    return state.grad_enabled


def tracking(inputs: Operands) -> bool:
    """Whether an op on `inputs` has to be recorded."""
    for x in inputs:
        if x is not None and x._tracked:
            return state.grad_enabled
    return False


def edge_of(x: Tensor) -> Edge:
    """Where the gradient of `x` goes: to the node that computed it, or to `x` if it is a leaf."""
    return x._source or (x if x._source is None else table.relink(x))


def is_traced() -> bool:
    """Whether a rule is being differentiated. It must then compute again, from its op's inputs,
    any saved float that is neither an input nor an output."""
    return state.traced


def record(name: str, out: Tensor, inputs: Operands, rule: Rule, *saved: Tensor | None) -> Tensor:
    """Make gradients flow from `out`, a new object, to `inputs` if any wants one. Returns `out`."""
    if tracking(inputs):
        record_all(name, (out,), inputs, rule, saved)
    return out


def record_all(
    name: str, outputs: Sequence[Tensor], inputs: Operands, rule: Rule, saved: Operands = ()
) -> Node:
    """`record` for several outputs. The caller has checked `tracking`."""
    node = Node()
    node.name, node.rule, node.hooks = name, rule, None
    node.edges = [  # `edge_of`, without a call
        None
        if x is None or not x._tracked
        else x._source or (x if x._source is None else table.relink(x))
        for x in inputs
    ]
    node.order = next(order)  # after the nodes of stale views, which have only now been made
    node.outputs, node.saved, node.versions = [], [], []
    node.identities = [*map(id, (*saved, *outputs, *inputs))] if saved else ()
    for x in saved:  # as plain views: a saved output would otherwise make a reference cycle
        if x is None:
            node.saved.append(None)
            node.versions.append(0)
            continue
        # Another library's write would go unnoticed. A checkpoint keeps its own copies.
        if x._buffer.shared and state.recorded is None:
            x = table.converted(x, x.dtype)
        buffer = x._buffer
        value = view(buffer, x._layout, x._offset)
        if x._source is not None or not x._tracked:  # no recorded write goes to a leaf
            buffer.saved = remember(buffer.saved, value)
        node.saved.append(value)
        node.versions.append(buffer.version)
    find_origin = state.find_origin
    node.origin = None if find_origin is None else find_origin()
    for position, out in enumerate(outputs):
        node.outputs.append(out._layout)
        out._tracked, out._source = True, (node, position)
    if state.recorded is not None:
        state.recorded.append(node)
    return node


def record_traced(
    name: str, outputs: Sequence[Tensor], inputs: Operands, function: Callable[..., Operands]
) -> Node:
    """`record_all` with no rule to write: `function(*inputs)` computes the outputs again.

    Backward traces that call down to the primitives, so it may use any Op, view or write.
    """

    def rule(needs: list[bool], given: Any, *values: Tensor | None) -> Operands:
        gradients = given if isinstance(given, list) else [given]
        found = table.pullback(name, function, values, needs, gradients)
        return [*found, *[None] * (len(needs) - len(found))]

    return record_all(name, outputs, inputs, rule, inputs)
