"""Reverse-mode differentiation: one walk of the recorded graph, for `backward` and `tl.grad`."""

from __future__ import annotations

import heapq
import itertools
import math
import operator
import traceback
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from tensorlab.core import dtypes
from tensorlab.core.errors import AutogradError, DTypeError, OutOfMemoryError, ShapeError
from tensorlab.core.labels import Role, labelled, profiled_as
from tensorlab.core.layout import Layout
from tensorlab.engine import loss_scale
from tensorlab.engine.autograd import Cleared, Edge, Node, Part, edge_of, record_all, record_traced
from tensorlab.engine.averaging import Handover, handover
from tensorlab.engine.capturing import guard
from tensorlab.engine.dispatch import Operands, owns_buffer, used_dtypes
from tensorlab.engine.hooks import Hooks
from tensorlab.engine.state import changed, state
from tensorlab.engine.table import table
from tensorlab.engine.tensor import Tensor, check_like, check_tensor, empty
from tensorlab.runtime.memory import Buffer

#: The modes of a pass, by `create_graph`.
_MODES = [changed(grad_enabled=value, autocast=None, node=None) for value in (False, True)]
_order = operator.attrgetter("order")


def backward(root: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
    try:
        with _MODES[False]:
            walk = _Pass("backward", retain_graph)
            walk.run([root], [gradient])
            walk.deliver()
    except OutOfMemoryError as error:
        _release(error)
        raise


@labelled
def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Iterable[Tensor],
    *,
    gradient: Tensor | Sequence[Tensor | None] | None = None,
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> tuple[Tensor, ...]:
    """The gradient of `outputs` with respect to each of `inputs`, as a tuple. No `grad` changes.

    `gradient` holds the gradient to start from for each output, in that output's shape. It may be
    left out for an output that holds a single value. With `create_graph=True` the results can be
    differentiated in turn. `retain_graph` keeps the saved values for another pass, and defaults to
    `create_graph`.

    An input that requires no gradient, or that the outputs do not depend on, raises
    `AutogradError`.

    >>> x = tl.tensor(2.0, requires_grad=True)
    >>> (slope,) = tl.grad(x**3, x, create_graph=True)
    >>> slope.item(), tl.grad(slope, x)[0].item()
    (12.0, 12.0)
    """
    roots, wanted = _tensors("outputs", outputs), _tensors("inputs", inputs)
    given = list(gradient) if isinstance(gradient, (list, tuple)) else [gradient]
    if gradient is None:
        given *= len(roots)
    if len(given) != len(roots):
        raise ShapeError(f"grad: {len(roots)} outputs need as many gradients, got {len(given)}")
    for position, x in enumerate(wanted):
        if not x._tracked:
            raise AutogradError(f"grad: input {position} does not require a gradient")
    try:
        with _MODES[bool(create_graph)]:
            walk = _Pass("grad", create_graph if retain_graph is None else retain_graph, wanted)
            walk.run(roots, given)
            return tuple(map(walk.gradient_of, wanted))
    except OutOfMemoryError as error:
        _release(error)
        raise


def _tensors(name: str, value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = list(value) if isinstance(value, (list, tuple, Iterable)) else [value]
    if not items:
        raise DTypeError(f"grad: {name} must hold at least one Tensor")
    for x in items:
        if not isinstance(x, Tensor):
            check_tensor("grad", f"each of the {name}", x)
    return items


def _release(error: OutOfMemoryError) -> None:
    traceback.clear_frames(error.__traceback__)  # they hold the gradients made so far


def _key(x: Tensor) -> Edge:
    """The edge of `x`, with the user's own leaf in place of a stand-in."""
    return x._itself() if x._source is None else edge_of(x)


def _layout(edge: Edge) -> Layout:
    return edge._layout if isinstance(edge, Tensor) else edge[0].outputs[edge[1]]


class _Pass:
    """One backward pass. No `grad` changes until every gradient has been computed."""

    def __init__(self, op: str, retain_graph: bool, wanted: Sequence[Tensor] = ()) -> None:
        self._op = op
        self._retain_graph = retain_graph
        self._create_graph = state.grad_enabled
        self._capture = state.capture
        self._queue: list[tuple[int, Node]] = []  # latest first, so a node follows all its users
        self._pending: dict[Node, list[Tensor | None]] = {}
        self._found: dict[Edge, Tensor] = {}  # for the leaves, and others that keep a gradient
        self._leaves: dict[Tensor, Tensor] = {}  # each, and it or the stand-in that was reached
        self._own: set[int] = set()  # the ids of the sums that nothing else has seen
        self._shared: set[Buffer] = set()  # memory that a user can reach
        self._wanted = [*map(_key, wanted)]
        self._targets = set(self._wanted)
        # With targets, the nodes that lead to one, and which of their edges do.
        self._useful: dict[Node, list[bool]] | None = None
        self._has_computed_targets = False
        self._scale: Tensor | None = None  # of all gradients, from the first float16 one on
        self._handover: Handover | None = None

    def run(self, roots: Sequence[Tensor], gradients: Sequence[Any]) -> None:
        edges = [*map(self._checked_edge, roots, gradients)]
        if self._targets:
            self._find_useful(edges)
        else:
            self._handover = handover(edges)
        for position, edge in enumerate(edges):
            gradient = gradients[position]
            seed = table.ones_like(roots[position]) if gradient is None else gradient
            self._shared.add(seed._buffer)
            if self._is_needed(edge):
                self._send(edge, seed if self._create_graph else seed.detach())
        may_scale = dtypes.float16 in used_dtypes
        while self._queue:
            node = heapq.heappop(self._queue)[1]
            if may_scale and self._scale is None and loss_scale.reaches_float16(node):
                self._start_scaling(node)
            else:
                self._step(node)
            while self._handover and self._handover.complete:
                self._hand_over(self._handover.complete.pop(0))
        for leaf in list(self._handover.waiting) if self._handover else ():
            self._hand_over(leaf)
        state.node = None
        if self._scale is not None:
            for edge, gradient in self._found.items():
                self._found[edge] = loss_scale.unscaled(gradient, self._scale)
        for leaf in self._leaves:
            if leaf._hooks and leaf in self._found:
                self._found[leaf] = leaf._hooks.run(self._found[leaf])
                self._shared.add(self._found[leaf]._buffer)
        if self._capture is not None:
            references = [weakref.ref(leaf) for leaf in self._leaves.values()]
            guard(lambda: any((x := ref()) is not None and x._hooks for ref in references))

    @profiled_as(Role.OP, "average_gradients")
    def _hand_over(self, leaf: Tensor) -> None:
        """Let the complete gradient of a distributed leaf leave, while the pass goes on."""
        assert self._handover is not None
        exchange, gradient = self._handover.waiting.pop(leaf), self._found.pop(leaf, None)
        if gradient is None:
            return
        self._own.discard(id(gradient))
        if self._scale is not None:  # each rank has its own
            gradient = loss_scale.unscaled(gradient, self._scale)
        if leaf._hooks:
            gradient = leaf._hooks.run(gradient)
            self._shared.add(gradient._buffer)
        others = itertools.chain(self._found.values(), *self._pending.values())
        is_shared = any(x is not None and x._buffer is gradient._buffer for x in others)
        if is_shared or gradient._buffer in self._shared or not owns_buffer(gradient):
            gradient = table.converted(gradient, gradient.dtype)
        exchange.add(leaf, gradient)

    def _start_scaling(self, first: Node) -> None:
        # All that needs no float16 goes first, so that each term of the loss has passed its mean.
        held, ahead = [first], loss_scale.Ancestry()
        ahead.add(first)
        while self._queue:
            node = heapq.heappop(self._queue)[1]
            if node in ahead.nodes or loss_scale.reaches_float16(node):
                held.append(node)
                ahead.add(node)
            else:
                self._step(node)
        self._queue += [(-node.order, node) for node in held]  # sorted, and so a heap
        waiting = [x for slots in self._pending.values() for x in slots if x is not None]
        self._scale = scale = loss_scale.choose_scale(ahead.leaves.values(), waiting)
        for slots in self._pending.values():
            slots[:] = [None if x is None else loss_scale.scaled(x, scale) for x in slots]
        self._found = {edge: loss_scale.scaled(x, scale) for edge, x in self._found.items()}
        self._own.clear()

    def _through(self, hooks: Hooks, gradient: Tensor) -> Tensor:
        """The gradient as the hooks leave it. They see its true size."""
        if self._scale is None:
            return hooks.run(gradient)
        true = loss_scale.unscaled(gradient, self._scale)
        return loss_scale.rescaled(hooks.run(true), true, gradient, self._scale)

    def _checked_edge(self, root: Tensor, gradient: Any) -> Edge:
        if not root._tracked:
            raise AutogradError(
                f"{self._op}: this tensor depends on nothing that requires a gradient, "
                "or was computed under no_grad"
            )
        if gradient is not None:
            check_like(self._op, gradient, root)
        elif root._layout.size != 1:
            raise AutogradError(
                f"{self._op}: a tensor of shape {root.shape} needs a `gradient`; or reduce it first"
            )
        return edge_of(root)

    def _find_useful(self, roots: Sequence[Edge]) -> None:
        oldest = math.inf
        for target in self._wanted:
            age = target[0].order if type(target) is tuple else -1
            oldest = age if age < oldest else oldest
            self._has_computed_targets |= age >= 0
        reached: set[Edge] = set()
        nodes: set[Node] = set()
        waiting: list[Any] = [*roots]
        while waiting:
            if type(edge := waiting.pop()) is tuple:
                reached.add(edge)
                if (node := edge[0]).order > oldest and node not in nodes:
                    nodes.add(node)
                    waiting += node.edges
            elif edge is not None:
                reached.add(edge._itself())
        self._useful, is_whole = {}, True
        for node in sorted(nodes, key=_order):
            if self._capture is not None:
                self._check_age(node)
            needs = [*map(self._is_needed, node.edges)]
            # A node that has been freed no longer says where it led, so it has to raise.
            is_whole &= node.saved is not None
            if True in needs or node.saved is None:
                self._useful[node] = needs
        if is_whole and not reached >= self._targets:
            position = [edge in reached for edge in self._wanted].index(False)
            raise AutogradError(f"grad: the outputs do not depend on input {position}")

    def _is_needed(self, edge: Any) -> bool:
        if edge is None or self._useful is None:
            return edge is not None
        if type(edge) is tuple:
            return edge[0] in self._useful or edge in self._targets
        return edge._itself() in self._targets

    def _check_age(self, node: Node) -> None:
        if self._capture is not None and node.order < self._capture.first_node:
            self._capture.give_up("its backward goes through a graph from before the call")

    @profiled_as(Role.BACKWARD)
    def _step(self, node: Node) -> None:
        state.node = node
        gradients, saved, edges = self._pending.pop(node), node.saved, node.edges
        is_own = False
        if self._own:
            is_own = id(gradients[0]) in self._own
            self._own.difference_update(map(id, gradients))
        if self._capture is not None:
            self._check_age(node)
        if node.hooks or self._has_computed_targets:
            is_own &= not self._show(node, gradients)
        if self._useful is None:
            needs = [edge is not None for edge in edges]
        elif node in self._useful:
            needs = self._useful[node]
        else:
            return
        if saved is None:
            raise AutogradError(
                f"{self._op}: the values that {node.name} saved were freed by an earlier backward; "
                "compute the result again, or pass retain_graph=True the first time"
            )
        for position, x in enumerate(saved):
            if x is not None and x._buffer.version != node.versions[position]:
                raise AutogradError(
                    f"{self._op}: a {x.dtype.name} {x.shape} value that {node.name} needs was "
                    "written after it was used; write to a copy, or write after backward"
                )
        given: Any = gradients[0] if len(gradients) == 1 else gradients
        if self._create_graph:
            results: Sequence[Any] = _differentiable(node, needs, gradients, saved)
        else:
            results = node.rule(needs, given, *saved)
        if saved and not self._retain_graph:
            node.saved, node.edges = None, []
            del node.rule
        assert len(results) == len(edges)
        for position, result in enumerate(results):
            if result is None or not needs[position] or (edge := edges[position]) is None:
                continue
            if type(result) is Cleared:
                self._send(edge, _cleared(result, given, in_place=is_own), is_own=True)
            else:
                self._send(edge, result)
        if self._handover is not None:
            self._handover.passed(node)

    def _show(self, node: Node, gradients: list[Tensor | None]) -> bool:
        """Let hooks and targets see the gradients of a node's outputs. True if any did."""
        is_seen = False
        for position, gradient in enumerate(gradients):
            hooks = node.hooks.get(position) if node.hooks else None
            if gradient is None or not (hooks or (node, position) in self._targets):
                continue
            is_seen = True
            if hooks:
                gradient = gradients[position] = self._through(hooks, gradient)
                self._shared.add(gradient._buffer)
            if (node, position) in self._targets:
                self._found[node, position] = gradient
            elif not self._targets and hooks and hooks.keeper and (x := hooks.keeper()) is not None:
                self._found[x] = gradient
        return is_seen

    def _send(self, edge: Any, gradient: Tensor | Part, is_own: bool = False) -> None:
        if type(edge) is not tuple:
            leaf = edge._itself()
            if leaf is edge or leaf not in self._leaves:
                self._leaves[leaf] = edge
            self._found[leaf] = self._sum(self._found.get(leaf), gradient, edge._layout, is_own)
            return
        node, position = edge
        slots = self._pending.get(node)
        if slots is None:
            slots = self._pending[node] = [None] * len(node.outputs)
            heapq.heappush(self._queue, (-node.order, node))
        slots[position] = self._sum(slots[position], gradient, node.outputs[position], is_own)

    def _sum(
        self, total: Tensor | None, gradient: Tensor | Part, layout: Layout, is_own: bool
    ) -> Tensor:
        if not isinstance(gradient, Tensor):
            if total is not None and (gradient.dtype is None or gradient.dtype == layout.dtype):
                if id(total) not in self._own:
                    total = table.converted(total, layout.dtype)
                    self._own.add(id(total))
                gradient.add(total)
                return total
            gradient, is_own = _dense(gradient, layout), True
        if gradient._layout is not layout:
            if gradient._layout.shape != layout.shape:
                gradient = table.sum_to(gradient, layout)
            elif gradient._layout.dtype != layout.dtype:
                gradient = table.astype(gradient, layout.dtype)
        if total is not None:
            self._own.discard(id(total))
            return table.add(total, gradient)
        if is_own:
            self._own.add(id(gradient))
        return gradient

    def _private(self, gradient: Tensor) -> Tensor:
        """`gradient` in memory that nobody else can write to."""
        if gradient._buffer in self._shared or not owns_buffer(gradient):
            gradient = table.copy(gradient)
        self._shared.add(gradient._buffer)
        return gradient

    def gradient_of(self, x: Tensor) -> Tensor:
        found = self._found.get(_key(x))
        if found is None:
            return table.copy_into(empty(x.device, x.dtype, x.shape), 0)
        return self._private(found)

    def deliver(self) -> None:
        found: dict[Any, Tensor] = self._found
        for leaf, gradient in found.items():
            if self._leaves.get(leaf, leaf).grad is None:
                found[leaf] = self._private(gradient)
            else:
                self._shared.add(gradient._buffer)
        for leaf, gradient in found.items():
            if leaf._grad is None:
                leaf._grad = gradient
            else:
                table.update("add", leaf._grad, gradient)
        for exchange in self._handover.exchanges.values() if self._handover else ():
            exchange.finish()


def _dense(part: Part, layout: Layout) -> Tensor:
    dtype = layout.dtype if part.dtype is None else part.dtype
    total = table.copy_into(empty(part.values.device, dtype, layout.shape), 0)
    part.add(total)
    return total


def _cleared(result: Cleared, given: Tensor, *, in_place: bool = False) -> Tensor:
    total = given if in_place else table.converted(given, given.dtype)
    result.clear(total)
    return total


def _differentiable(
    node: Node, needs: list[bool], gradients: Operands, saved: Operands
) -> Operands:
    """Run the rule of `node`, and record its results as a function of all that it read."""
    if node.identities is None:
        raise AutogradError(
            f"grad: create_graph cannot go through {node.name} inside tl.checkpoint; "
            "call the function without it"
        )
    rule, count = node.rule, len(gradients)
    pairs = zip(node.edges, needs, strict=True)
    layouts = [_layout(edge) if need and edge is not None else None for edge, need in pairs]

    def whole(*operands: Any) -> list[Tensor | None]:
        given: Any = operands[0] if count == 1 else list(operands[:count])
        results: list[Tensor | None] = []
        for result, layout in zip(rule(needs, given, *operands[count:]), layouts, strict=True):
            if layout is None:
                results.append(None)
            elif isinstance(result, Part):
                results.append(_dense(result, layout))
            else:
                results.append(_cleared(result, given) if isinstance(result, Cleared) else result)
        return results

    with changed(grad_enabled=False):
        results = whole(*gradients, *saved)
    # A result that is tracked already is a gradient passed on, or the rule has recorded it.
    places = [i for i, x in enumerate(results) if x is not None and not x._tracked]
    if places:
        outputs = [x.detach() for x in results if x is not None and not x._tracked]
        for place, output in zip(places, outputs, strict=True):
            results[place] = output

        def again(*operands: Any) -> Operands:
            found = whole(*operands)
            return [found[place] for place in places]

        sources = _sources(node, saved)
        new = record_traced(f"{node.name}_backward", outputs, (*gradients, *saved), again)
        # With the node's own edges too, the rule is traced, and so checked, even if it seems to
        # read nothing that has a gradient.
        new.edges[count:] = [*sources, *node.edges]
    return results


def _sources(node: Node, saved: Operands) -> list[Edge | None]:
    """Where each value that `node` saved came from."""
    identities = node.identities or ()
    own = [(node, position) for position in range(len(node.outputs))]
    known: dict[int, Edge | None] = dict(
        zip(identities[len(saved) :], [*own, *node.edges], strict=False)
    )
    sources = []
    for x, identity in zip(saved, identities, strict=False):
        if x is not None and x.dtype in dtypes.FLOATS and identity not in known:
            known[identity] = _dead_end(node, x)
        sources.append(None if x is None else known.get(identity))
    return sources


def _dead_end(node: Node, x: Tensor) -> Edge:
    """A graph edge for a saved value of unknown origin. Differentiating through it raises."""
    name, value = node.name, f"{x.dtype.name} {x.shape}"

    def rule(*_: Any) -> NoReturn:
        raise AutogradError(
            f"{name} has no second derivative: it saved a {value} value that is none of its "
            "arguments or results; save those, and compute the rest from them in backward"
        )

    end = record_all(name, (x.detach(),), (), rule)
    end.edges = list(node.edges)
    return end, 0
