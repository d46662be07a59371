"""Collectives on MPI, for every backend that has none of its own.

They are made of plain messages between each pair of ranks. MPI's own reductions know no 16-bit
floats and choose their order of adding by the size; these always add in the order of the ranks.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorlab.backends.numpy.backend import NumpyBackend
from tensorlab.core import dtypes
from tensorlab.core.dtypes import Array
from tensorlab.distributed.world import Exchange, Messages, World, describe
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.contract.collectives import AWAIT, ticket
from tensorlab.runtime.contract.kernels import Kernel, Launch, Request
from tensorlab.runtime.interface import runtime_of

_PIECE = 2**16  # elements that are added at a time, so that the sum stays in the cache
_SMALL = 2**14  # bytes of a tensor for which a second round of messages costs more than it saves


class MpiCommunicator:
    """Works on the tensors' own memory where that is the host's, and on copies otherwise."""

    def __init__(self, world: World, backend: Backend) -> None:
        self._world, self._backend = world, backend
        self._others = [(world.rank + n) % world.size for n in range(1, world.size)]
        self._is_staged = not isinstance(backend, NumpyBackend)
        self._in_flight: dict[Hashable, tuple[Exchange, list[Array]]] = {}
        # Kept by size, since fresh pages cost as much as the sum.
        self._spare: defaultdict[int, list[Array]] = defaultdict(list)

    def plan(self, request: Request) -> Kernel:
        if request.op == AWAIT:
            return Kernel(AWAIT, functools.partial(self._await, request))
        rounds = getattr(self, f"_{request.op}")
        return Kernel(
            request.op, functools.partial(self._start, request, describe(request), rounds)
        )

    def _start(
        self, request: Request, what: tuple[int, int], rounds: Callable[..., Any], launch: Launch
    ) -> None:
        count, arrays = len(request.inputs), []
        layouts = (*request.inputs, *request.outputs)
        places: Any = list(zip(launch.buffers, launch.offsets, layouts, strict=True))
        for buffer, offset, x in places:
            first = offset * x.dtype.itemsize
            memory = self._take(x.nbytes) if self._is_staged else buffer.block.bytes[first:]
            arrays.append(memory[: x.nbytes].view(x.dtype))
        if self._is_staged:
            read = slice(count or None)  # without inputs, the outputs are updated
            runtime_of(self._backend).stage(places[read], arrays[read], to_host=True)
        work = functools.partial(rounds, arrays[:count], arrays[count:], request.attrs.mean)
        self._in_flight[ticket(launch)] = self._world.start(what, work, launch.buffers), arrays

    def _await(self, request: Request, launch: Launch) -> None:
        exchange, arrays = self._in_flight.pop(ticket(launch))
        self._world.settle(exchange)
        if self._is_staged:
            count = len(request.inputs)
            places: Any = zip(launch.buffers[count:], launch.offsets[count:], strict=True)
            runtime_of(self._backend).stage(list(places), arrays[count:], to_host=False)
            self._give_back(arrays)

    def _take(self, nbytes: int) -> Array:
        spare = self._spare[nbytes]
        return spare.pop() if spare else np.empty(nbytes, np.uint8)

    def _give_back(self, arrays: Sequence[Array]) -> None:
        for x in arrays:
            self._spare[x.nbytes].append(x.view(np.uint8))

    # Each of these posts a round of messages, and yields to wait for them.

    def _broadcast(
        self, _: list[Array], tensors: list[Array], mean: bool, post: Messages
    ) -> Iterator[None]:
        # A binary tree, so that no rank sends more than twice.
        rank, size = self._world.rank, self._world.size
        if rank:
            for x in tensors:
                post.receive(x, (rank - 1) // 2)
            yield
        for child in range(2 * rank + 1, min(2 * rank + 3, size)):
            for x in tensors:
                post.send(x, child)
        yield

    def _all_gather(
        self, shares: list[Array], wholes: list[Array], mean: bool, post: Messages
    ) -> Iterator[None]:
        for share, whole in zip(shares, wholes, strict=True):
            parts = self._parts(whole)
            self._swap(post, [share] * len(parts), parts)
            parts[self._world.rank][:] = share
        yield

    def _reduce_scatter(
        self, wholes: list[Array], shares: list[Array], mean: bool, post: Messages
    ) -> Iterator[None]:
        return self._reduce([self._parts(x) for x in wholes], shares, mean, post)

    def _all_reduce(
        self, _: list[Array], tensors: list[Array], mean: bool, post: Messages
    ) -> Iterator[None]:
        # Each rank adds up its part and hands that round. A small tensor is added up by all.
        rank, size = self._world.rank, self._world.size
        split = [[x.copy()] * size if x.nbytes <= _SMALL else self._parts(x) for x in tensors]
        pairs = list(zip(tensors, split, strict=True))
        totals = [x if x.nbytes <= _SMALL else parts[rank] for x, parts in pairs]
        yield from self._reduce(split, totals, mean, post)
        for x, parts in pairs:
            if x.nbytes > _SMALL:
                self._swap(post, [parts[rank]] * size, parts)
        yield

    def _reduce(
        self, split: list[list[Array]], totals: list[Array], mean: bool, post: Messages
    ) -> Iterator[None]:
        """Send part r of each tensor to rank r, and add up the parts that come here."""
        rank, terms = self._world.rank, []
        for parts, total in zip(split, totals, strict=True):
            theirs = [
                own if other == rank else self._take(total.nbytes).view(total.dtype)
                for other, own in enumerate(parts)
            ]
            self._swap(post, parts, theirs)
            terms.append(theirs)
        yield
        for theirs, total in zip(terms, totals, strict=True):
            _add_up(theirs, total, len(theirs) if mean else 1)
            self._give_back([theirs[other] for other in self._others])

    def _swap(self, post: Messages, outgoing: list[Array], incoming: list[Array]) -> None:
        for other in self._others:
            post.receive(incoming[other], other)
            post.send(outgoing[other], other)

    def _parts(self, x: Array) -> list[Array]:
        size = self._world.size
        return [x[x.size * n // size : x.size * (n + 1) // size] for n in range(size)]


def _add_up(terms: list[Array], out: Array, divisor: int) -> None:
    """`out` may be one of the `terms`. Halves are added in float32."""
    wide = dtypes.compute_type(out.dtype)
    sums = np.empty(min(out.size, _PIECE), wide)
    with np.errstate(all="ignore"):
        for first in range(0, out.size, _PIECE):
            a, b, *rest = (x[first : first + _PIECE] for x in terms)
            total = np.add(a, b, out=sums[: a.size], dtype=wide)
            for x in rest:
                np.add(total, x, out=total, dtype=wide)
            np.multiply(total, 1 / divisor, out=out[first : first + _PIECE], casting="unsafe")
