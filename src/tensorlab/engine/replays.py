"""A function that is called again and again in the same way is replayed, with none of its Python.

"The same way" means the same options, numbers and modes, and tensors that differ only in their
values and in where they start. `csrc/engine_replays.h` makes that key. A replay allocates, launches
and releases as the recorded call did, and adds the same nodes to the graph. Profiles, budgets and
captures always get the function itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from tensorlab.core.layout import Layout
from tensorlab.core.weak import alive, remember
from tensorlab.engine.autograd import Node, Rule, order
from tensorlab.engine.recordings import Place, Recorder, Recording
from tensorlab.engine.shortcuts import shortcut
from tensorlab.engine.state import state
from tensorlab.engine.tensor import Tensor
from tensorlab.runtime.interface import Runtime
from tensorlab.runtime.observers import observing

_F = TypeVar("_F", bound=Callable[..., Any])

_MAX_CALLS = 8192
#: A call is recorded once replays would have saved what recording costs: this many times the
#: Python of one elementwise op.
PATIENCE = 16


def replayed(function: _F) -> _F:
    """`function`, replayed where that is possible.

    What it does must follow from its arguments, unless it counts in `state.host_reads`. A call that
    does so, or that transfers, waits or uses other tensors, is never replayed.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **named: Any) -> Any:
        return replay_or_call(_new_op, function, args, named)

    return cast(_F, wrapper)


@shortcut
def replay_or_call(
    unrecorded: Callable[..., Any],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    named: dict[str, Any] | None,
    /,
) -> Any:
    """`function(*args, **named)`. Only the C replays, or goes through `unrecorded`."""
    return function(*args, **named) if named else function(*args)


def has_come_back(runtime: Runtime, key: tuple[Any, ...], saving: int) -> bool:
    """Count a call that a replay would have spared `saving`. True if it is time to record it."""
    if len(runtime.sightings) >= _MAX_CALLS:
        runtime.sightings.clear()
    runtime.sightings[key] = saved = runtime.sightings.get(key, 0) + saving
    return saved > PATIENCE


def keep(runtime: Runtime, key: tuple[Any, ...], recording: object) -> None:
    """File the recording of a call, or None if it can have none."""
    if len(runtime.replays) >= _MAX_CALLS:
        runtime.replays.clear()
    runtime.replays[key] = recording


def _unrecorded(
    saving: int,
    key: tuple[Any, ...],
    operands: tuple[Tensor, ...],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    named: dict[str, Any] | None,
) -> Any:
    """Make a call that is not in `Runtime.replays`. In time, record it."""
    runtime = operands[0]._buffer.runtime
    if not has_come_back(runtime, key, saving):
        return function(*args, **named) if named else function(*args)

    buffers, sources = [x._buffer for x in operands], [x._source for x in operands]
    recorder, reads = Recorder(buffers, [x._offset for x in operands]), state.host_reads
    first_node = next(order)
    with observing(recorder):
        result = function(*args, **(named or {}))
    before = zip(operands, buffers, sources, strict=True)
    is_plain = state.host_reads == reads and all(
        x._buffer is buffer and x._source is source for x, buffer, source in before
    )
    keep(runtime, key, _recording(recorder, operands, result, first_node) if is_plain else None)
    return result


new_elementwise = functools.partial(_unrecorded, 1)
_new_op = functools.partial(_unrecorded, 4)
_new_rule = functools.partial(_unrecorded, PATIENCE)  # its op has come back often enough


def _recording(
    recorder: Recorder, operands: Sequence[Tensor], result: Any, first_node: int
) -> Recording | None:
    is_several = isinstance(result, (tuple, list))
    results = list(result) if is_several else [result]
    if not all(x is None or isinstance(x, Tensor) for x in results):
        return None
    positions = {id(x): position for position, x in reversed(list(enumerate(operands)))}
    new = [x for x in results if x is not None and id(x) not in positions]
    if not all(_stands_alone(x, [*operands, *results]) for x in new):
        return None

    def place_of(x: Tensor | None) -> Place | int | None:
        if x is None or id(x) in positions:
            return positions.get(id(x))
        return recorder.place_of(x._buffer, x._layout, x._offset)

    pack = getattr(result, "_make", type(result)) if is_several else None
    if not any(x._tracked for x in new):
        return recorder.recording([place_of(x) for x in results], pack)
    graph = _Graph(operands, results, pack)
    if not graph.copy_nodes(new, first_node):
        return None
    places, graph.tensors = [place_of(x) for x in graph.tensors], []
    recording = recorder.recording(places, graph.link)
    return None if recording is None or recording.written else recording


def _stands_alone(x: Tensor, others: Sequence[Tensor | None]) -> bool:
    """Whether a new result is tied to no other tensor that the caller sees."""
    if type(x) is not Tensor or sum(y is x for y in others) > 1:
        return False
    is_noted = x._base is not None or any(y is x for y in alive(x._buffer.aliases))
    sharers = [y for y in others if y is not None and y._buffer is x._buffer]
    return not is_noted or len(sharers) == 1


#: A node's name, rule, outputs and identities, then the numbers of its edges, and those of its
#: saved values with whether the buffer lists each.
_NodeCopy: TypeAlias = tuple[str, Rule, list[Layout], Any, list[int], list[tuple[int, bool]]]


class _Graph:
    """The nodes that a call recorded.

    Its *tensors* are the results, the tracked operands and the saved values. Its *edges* are None,
    those of the tracked operands, and then the outputs of each node.
    """

    def __init__(self, operands: Sequence[Tensor], results: list[Any], pack: Any) -> None:
        self._count, self._pack = len(results), pack
        self.tensors = [*results, *{id(x): x for x in operands if x._tracked}.values()]
        self._inputs = [*range(self._count, len(self.tensors))]
        self._nodes: list[_NodeCopy] = []
        self._sources: list[tuple[int, int]] = []  # each computed result, and its edge

    def copy_nodes(self, new: Sequence[Tensor], first_node: int) -> bool:
        """Copy the nodes behind the `new` results. False if they reach more than the operands."""
        tensors = self.tensors
        given = [None, *[tensors[i]._source or tensors[i] for i in self._inputs]]
        numbers: dict[Any, int] = {id(edge): number for number, edge in enumerate(given)}
        if len(numbers) < len(given):
            return False
        nodes: set[Node] = set()
        waiting: list[Any] = [x._source or x for x in new if x._tracked]
        while waiting:
            if id(edge := waiting.pop()) in numbers:
                continue
            if type(edge) is not tuple or edge[0].order < first_node or edge[0].hooks:
                return False
            if edge[0] not in nodes:
                nodes.add(edge[0])
                waiting += edge[0].edges

        def number_of(edge: Any) -> int:
            return numbers[id(edge) if id(edge) in numbers else edge]

        for node in sorted(nodes, key=lambda node: node.order):
            saved = []
            for x, version in zip(node.saved or (), node.versions, strict=True):
                if x is not None and x._buffer.version != version:
                    return False
                is_listed = x is not None and any(y is x for y in alive(x._buffer.saved))
                saved.append((len(tensors), is_listed))
                tensors.append(x)
            edges, rule = [number_of(edge) for edge in node.edges], _replayed_rule(node.rule)
            self._nodes.append((node.name, rule, node.outputs, node.identities, edges, saved))
            for position in range(len(node.outputs)):
                numbers[node, position] = len(numbers)
        for i, x in enumerate(tensors[: self._count]):
            if any(x is y for y in new) and x._tracked:
                self._sources.append((i, number_of(x._source)))
        return True

    def link(self, tensors: tuple[Any, ...]) -> Any:
        """Add the nodes to the graph, as `record_all` would, and give the call's result."""
        links: list[Any] = [None]
        for i in self._inputs:
            links.append(tensors[i]._source or tensors[i])
        for name, rule, outputs, identities, edges, saved in self._nodes:
            node = Node()
            node.name, node.rule, node.order = name, rule, next(order)
            node.outputs, node.identities = outputs, identities
            node.hooks = node.origin = None
            node.edges, node.saved, node.versions = [], [], []
            for i in edges:
                node.edges.append(links[i])
            for i, is_listed in saved:
                node.saved.append(x := tensors[i])
                node.versions.append(0 if x is None else x._buffer.version)
                if is_listed:
                    x._buffer.saved = remember(x._buffer.saved, x)
            for position in range(len(outputs)):
                links.append((node, position))
        for i, edge in self._sources:
            tensors[i]._tracked, tensors[i]._source = True, links[edge]
        return tensors[0] if self._pack is None else self._pack(tensors[: self._count])


def _replayed_rule(rule: Rule) -> Rule:
    """Every replay shares the rule, so its own calls repeat too."""
    return lambda *args: replay_or_call(_new_rule, rule, args, None)
