"""What backward does with the gradients of a distributed model."""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tensorlab.core.errors import AutogradError
from tensorlab.core.text import printable
from tensorlab.distributed.buckets import BUCKET_BYTES, Buckets
from tensorlab.distributed.collectives import REDUCE_SCATTER, InFlight
from tensorlab.distributed.replicas import Replica
from tensorlab.distributed.sharding import Sharding
from tensorlab.distributed.world import World
from tensorlab.engine.averaging import note_attached
from tensorlab.engine.capturing import Mode, each_step
from tensorlab.engine.dispatch import owns_buffer
from tensorlab.engine.formula import converted, copy_into
from tensorlab.engine.hooks import Hooks
from tensorlab.engine.sharded import Share, release_gathered, share_of
from tensorlab.engine.state import state
from tensorlab.engine.table import table
from tensorlab.engine.tensor import Tensor, empty
from tensorlab.nn.channel_norms import _BatchNorm
from tensorlab.nn.module import Module

if TYPE_CHECKING:
    from tensorlab.distributed.group import Group


class Averager:
    """Attaches itself to a model's parameters, and makes an `_Exchange` for each backward pass."""

    has_unsent = Mode(False)

    def __init__(self, group: Group, model: Module, bucket_bytes: int) -> None:
        self.group, self.bucket_bytes, self._model = group, bucket_bytes, weakref.ref(model)
        parameters: list[Tensor] = list(model.parameters())
        self.parameters = [weakref.ref(x) for x in parameters]
        self.numbers = {id(x): number for number, x in enumerate(parameters)}
        self.norms = [weakref.ref(x) for x in model.modules() if isinstance(x, _BatchNorm)]
        for x in parameters:
            if x._hooks is None:
                x._hooks = Hooks()
            x._hooks.averager = self
        note_attached(self)
        self._watch: Callable[[], None] | None = None
        if isinstance(world := group._world, World):
            world.models += 1
            own = {world.models: Replica(model)}
            self._watch = lambda: world.training.update(own)

    def begin(self) -> _Exchange:
        if self._watch is not None and self.group._is_syncing:
            each_step(self._watch)
        return _Exchange(self)

    @contextlib.contextmanager
    def loading(self, targets: list[Tensor]) -> Iterator[None]:
        world = self.group._world
        if not isinstance(world, World) or state.capture is not None:
            yield
            return
        before = _checksum(targets)
        yield
        world.note_load(before ^ _checksum(targets))

    def note_optimizer_load(self) -> None:
        if isinstance(world := self.group._world, World):
            world.has_loaded_optimizer = True

    def check_outsiders(self, leaves: set[Tensor]) -> None:
        model = self._model()
        for name, x in () if model is None else model.named_parameters():
            if x in leaves:
                raise AutogradError(
                    f"backward: {printable(name)} was added to the model after group.distribute, "
                    "so each rank would train its own; call group.distribute(model) again"
                )


def _checksum(tensors: list[Tensor]) -> int:
    """Of the values that this rank holds."""
    total = 0
    for x in tensors:
        total ^= zlib.crc32(share_of(x).detach().numpy().tobytes())
    return total


class _Exchange:
    def __init__(self, averager: Averager) -> None:
        self._averager, self._group = averager, averager.group
        self._is_syncing = averager.group._is_syncing
        self._buckets = Buckets(averager.group, averager.bucket_bytes)
        self._means: dict[Tensor, Tensor] = {}  # each includes the leaf's earlier `grad`
        self._parts: dict[Tensor, Tensor] = {}  # for shares, to be added to theirs
        self._block: object = None
        self._wholes: list[tuple[int, Share, Tensor]] = []  # of that block
        self._in_flight: InFlight | None = None

    def takes(self, leaf: Tensor) -> bool:
        return self._is_syncing or leaf._buffer.is_sharded

    def add(self, leaf: Tensor, gradient: Tensor) -> None:
        number, share = self._averager.numbers[id(leaf)], share_of(leaf)
        if not isinstance(share, Share):
            if leaf.grad is not None:
                table.update("add", gradient, leaf.grad)
            self._means[leaf] = gradient
            self._buckets.add(number, gradient)
            return
        unsent = _unsent(leaf)
        if unsent.grad is not None:
            table.update("add", gradient, unsent.grad)
        unsent.grad = None if self._is_syncing else gradient
        if self._is_syncing:
            self._send_whole(number, share, gradient)

    def _send_whole(self, number: int, share: Share, gradient: Tensor) -> None:
        assert isinstance(share.owner, Sharding)
        if (block := share.owner.block_of(share)) != self._block:
            self._scatter()
            self._block = block
        rows = share.shape[0] * self._group.size
        if rows != len(gradient):
            padded = empty(share.device, share.dtype, (rows, *share.shape[1:]))
            copy_into(padded[: len(gradient)], gradient)
            copy_into(padded[len(gradient) :], 0)
            gradient = padded
        self._wholes.append((number, share, gradient))
        if sum(x.nbytes for _, _, x in self._wholes) >= 4 * BUCKET_BYTES:
            self._scatter()

    def _scatter(self) -> None:
        """Send off the whole gradients that are here. Those sent before are freed first."""
        if self._in_flight is not None:
            self._in_flight.wait()
            self._in_flight = None
        if self._wholes:
            numbers, shares, wholes = zip(*self._wholes, strict=True)
            parts = [empty(x.device, x.dtype, x.shape) for x in shares]
            self._in_flight = self._group._start(
                REDUCE_SCATTER, wholes, parts, mean=True, numbers=numbers
            )
            self._parts.update(zip(shares, parts, strict=True))
            self._wholes = []

    def finish(self) -> None:
        release_gathered()
        self._averager.has_unsent = not self._is_syncing
        if not self._is_syncing:
            return
        # An earlier pass under `no_sync` may have reached parameters that this one has not.
        for number, ref in enumerate(self._averager.parameters):
            x = ref()
            if x is None or x in self._means or not x._tracked:
                continue
            if isinstance(share := share_of(x), Share):
                if (gradient := _unsent(x).grad) is not None:
                    self._send_whole(number, share, gradient)
                    _unsent(x).grad = None
            elif (gradient := x.grad) is not None:
                self._means[x] = gradient if owns_buffer(gradient) else converted(gradient, x.dtype)
                self._buckets.add(number, self._means[x])
        self._scatter()
        self._add_running_statistics()
        self._buckets.finish()
        self._scatter()
        for x, mean in self._means.items():
            if x._grad is None:
                x._grad = mean
            elif x._grad is not mean:
                copy_into(x._grad, mean)
        for share, part in self._parts.items():
            if share.grad is None:
                share.grad = part
            else:
                table.update("add", share.grad, part)

    def _add_running_statistics(self) -> None:
        """Without their mean, each rank would evaluate another model, and rank 0 save its own."""
        for ref in self._averager.norms:
            if (norm := ref()) is not None and norm.training:
                for x in (norm.running_mean, norm.running_var):
                    if x is not None:
                        self._buckets.add(-1, x)


def _unsent(sharded: Tensor) -> Tensor:
    assert sharded._hooks is not None and sharded._hooks.unsent is not None
    return sharded._hooks.unsent
