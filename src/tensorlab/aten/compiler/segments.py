"""A run of ops that we have, as one function under `tl.compile`.

Its steps are plain data, since `tl.compile` cannot replay a function that reaches a torch object.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorlab.aten import bridge
from tensorlab.aten.bridge import DTYPES
from tensorlab.aten.compiler import host
from tensorlab.aten.compiler.entries import entry
from tensorlab.aten.compiler.sizes import SYMBOLIC, Formulas, Symbols
from tensorlab.aten.table import DECLINED, Function, Out, allocate
from tensorlab.backends.registry import get_backend, use_backend
from tensorlab.compiler.function import compile
from tensorlab.core.layout import strided
from tensorlab.core.locks import new_lock
from tensorlab.engine.formula import as_type, converted, copy_into
from tensorlab.engine.state import changed
from tensorlab.engine.tensor import Tensor, seen_as
from tensorlab.ops.arrays.random import Generator


class DeclinedError(Exception):
    """An entry does not cover its arguments. `args[0]` is the name of the graph's node."""


class _Slot(NamedTuple):
    """Stands for an operand of the segment, or for the result of a step."""

    name: str


class _Size(NamedTuple):
    """Stands for a number that changes with the shapes."""

    place: int


class _Step(NamedTuple):
    name: str
    function: Function
    out: Any
    args: tuple[Any, ...]
    spent: list[str]  # the slots that no later step reads


def _filled_in(value: Any, slots: Mapping[str, Any], sizes: Sequence[Any]) -> Any:
    kind = type(value)
    if kind is _Slot:
        return slots[value.name]
    if kind is _Size:
        return sizes[value.place]
    if kind is tuple or kind is Out:
        items = [_filled_in(item, slots, sizes) for item in value]
        return Out(*items) if kind is Out else tuple(items)
    return value


def _item(out: Out, parts: Sequence[Tensor], position: int) -> Tensor:
    return parts[position]


def _result(function: Function, out: Any, args: Sequence[Any]) -> Any:
    if type(out) is Out:
        return allocate(out) if 0 in out.shape else as_type(function(out, *args), out.dtype)
    if all(own is None or 0 in own.shape for own in out):
        return [own and allocate(own) for own in out]
    return function(out, *args)


def _own(x: Tensor, out: Out, keeps_strides: bool, taken: set[int]) -> Tensor:
    """`x` in memory of its own, and with PyTorch's strides if a program can see them."""
    layout, buffer = x._layout, x._buffer
    is_own = id(buffer) not in taken and not x._offset and buffer.nbytes == layout.nbytes
    axes = zip(out.shape, layout.strides, out.strides, strict=True)
    if keeps_strides and (not is_own or any(n > 1 and a != b for n, a, b in axes)):
        x = copy_into(seen_as(allocate(out), host.layout_of(*out)), x)
    elif not is_own:
        x = converted(x, x.dtype)
    taken.add(id(x._buffer))
    return seen_as(x, strided(*out)) if keeps_strides else x


def _program(names: Sequence[str], steps: Sequence[_Step], results: Sequence[Any]) -> Function:
    def torch_graph(sizes: tuple[Any, ...], *operands: Tensor) -> list[Tensor]:
        slots: dict[str, Any] = dict(zip(names, operands, strict=True))
        for name, function, out, args, spent in steps:
            try:
                slots[name] = _result(function, *_filled_in((out, args), slots, sizes))
            except DECLINED as error:
                raise DeclinedError(name) from error
            for old in spent:
                del slots[old]
        taken = {id(x._buffer) for x in operands}
        return [_own(x, out, keeps, taken) for x, out, keeps in _filled_in(results, slots, sizes)]

    return torch_graph


class Segment:
    """Computes `nodes` from the nodes in `operands`.

    `results` tells, for each node that is needed later, whether its strides must be PyTorch's.
    """

    def __init__(
        self, nodes: Sequence[Any], operands: Sequence[Any], results: Mapping[Any, bool], size: int
    ) -> None:
        self.operands, self.results = operands, results
        self._formulas, self._backend = Formulas(), get_backend("cpu")
        steps = [self._step(node) for node in nodes]
        last = {source: i for i, node in enumerate(nodes) for source in node.all_input_nodes}
        for node in nodes:
            if node in last and node not in results:
                steps[last[node]].spent.append(node.name)
        wanted = [(_Slot(n.name), self._out(n.meta["val"]), keeps) for n, keeps in results.items()]
        program = _program([node.name for node in operands], steps, tuple(wanted))
        self._function = compile(program, cache_size=size)
        self._borrowers = [host.Borrower(self._backend) for _ in operands]
        tags = [tag for node in nodes for tag in getattr(node.target, "tags", ())]
        self._generator = Generator(0) if torch.Tag.nondeterministic_seeded in tags else None
        self._lock = new_lock()

    def _step(self, node: Any) -> _Step:
        function: Any = _item
        args = node.args
        if node.target is not operator.getitem:
            function, args = entry(node.target), bridge.binder(node.target)(args, node.kwargs)
        return _Step(node.name, function, self._out(node.meta["val"]), self._plain(args), [])

    def _out(self, traced: Any) -> Any:
        if isinstance(traced, torch.Tensor):
            shape, strides = self._plain((tuple(traced.shape), traced.stride()))
            return Out(DTYPES[traced.dtype], shape, strides)
        return None if traced is None else tuple(map(self._out, traced))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            traced = value.meta["val"]
            is_number = isinstance(traced, (*SYMBOLIC, int, float))
            return self._plain(traced) if is_number else _Slot(value.name)
        if isinstance(value, SYMBOLIC):
            return _Size(self._formulas.add(value))
        if isinstance(value, (tuple, list)):
            return tuple(map(self._plain, value))
        if isinstance(value, torch.dtype):
            return DTYPES[value]
        return value if isinstance(value, (int, float, str)) else None  # `out` shows the rest

    def _drawing(self) -> Any:
        """Random ops take their seed from PyTorch's generator, so its state governs them."""
        generator = self._generator
        if generator is None:
            return contextlib.nullcontext()
        generator._restart(int(torch.randint(2**63 - 1, (), device="cpu")))
        return changed(draw=generator.fresh_draw)

    def __call__(self, values: Sequence[Any], symbols: Symbols) -> list[Any]:
        sizes = self._formulas.values(symbols)
        with (
            self._lock,
            host.sharing_cores(self._backend),
            use_backend(self._backend),
            changed(autocast=None),
            self._drawing(),
        ):
            operands = map(operator.call, self._borrowers, values)
            return list(map(host.lend, self._function(sizes, *operands)))
