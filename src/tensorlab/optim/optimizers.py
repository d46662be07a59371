"""SGD, Adam and AdamW. One launch updates a group of parameters, and a step waits for nothing."""

from __future__ import annotations

import functools
import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from tensorlab.core import checks, dtypes
from tensorlab.core.errors import InvalidValueError
from tensorlab.core.interrupts import uninterrupted
from tensorlab.core.labels import Role, labelled, profiled_as
from tensorlab.engine.averaging import check_averaged
from tensorlab.engine.capturing import each_step, guard, keep_whole, uncaptured
from tensorlab.engine.formula import converted
from tensorlab.engine.sharded import owners
from tensorlab.engine.state import changed
from tensorlab.engine.state import state as modes
from tensorlab.engine.tensor import Tensor
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.arrays.writes import overlaps
from tensorlab.ops.optimizer import NO_LIMIT, adamw_scalars, optimizer_step
from tensorlab.optim.base import Optimizer, Params, shaped
from tensorlab.optim.custom import following_copies, step_squares
from tensorlab.optim.skips import Skips, set_apart
from tensorlab.runtime.contract.kernels import MOMENTS, StepScalars

_Group: TypeAlias = dict[str, Any]


class _Fused(Optimizer):
    """An optimizer whose rule is a kind of `optimizer_step`. Its state is "step" and moments."""

    _is_fused = True
    _moment_names: tuple[str, ...]

    @abstractmethod
    def _kind(self, group: _Group) -> str:
        """The kind of update, a key of MOMENTS."""

    @abstractmethod
    def _scalars(self, group: _Group, step: int) -> StepScalars:
        """The group's settings, checked, for its `step`-th update."""

    def _setting(self, group: _Group, name: str, **bounds: float) -> float:
        return checks.number(self._name, name, group[name], **bounds)

    def _check_settings(self, group: _Group) -> None:
        self._scalars(group, 1)

    @profiled_as(Role.CALLER)
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update in place every parameter that has a gradient, without waiting for the device.

        `closure` is called first, to compute the gradients, and its result is returned. Ctrl-C
        takes effect only when the update is complete.
        """
        loss = None
        if closure is not None:
            with changed(grad_enabled=True):
                loss = closure()
        uninterrupted(self._update)
        return loss

    @profiled_as(Role.OP, "optimizer_step")
    def _update(self) -> None:
        keep_whole()
        if owners:
            with following_copies(params := self._parameters(), self._updated(params)):
                self._update_groups()
        else:
            self._update_groups()

    def _update_groups(self) -> None:
        if not self._is_managed:
            check_averaged(self._name, self._parameters())
        if modes.capture is not None:
            for x in self._updated(self._parameters()):
                modes.capture.gradient(x, reads=True)
        is_scaled, total = self._takes_scaled_step(), None
        may_skip = is_scaled or self.max_grad_norm is not None or modes.step_squares is not None
        with uncaptured():  # state is made once, not by each replay
            batches = self._batches()
            for _, kind, params in batches:
                if kind == "adamw" and (may_skip or params[0] in self._skips):
                    set_apart(self._skips, params)
        guard(self._structure)
        # All that can run out of memory comes before the first change.
        gradients = [[_gradient(x) for x in params] for _, _, params in batches]
        if batches and may_skip:
            stepped = [x for _, _, params in batches for x in params]
            total = step_squares(stepped, [x for batch in gradients for x in batch])
        for (group, kind, params), given in zip(batches, gradients, strict=True):
            names = self._moment_names[: MOMENTS[kind]]
            states = [self.state[x] for x in params]
            tensors = [*params, *(state[name] for name in names for state in states)]
            if params[0]._layout.dtype in dtypes.HALVES:
                tensors += [self._remainders[x] for x in params]
            skips = self._skips.get(params[0])
            if modes.capture is not None:
                guard(functools.partial(self._in_step, params, states, skips))
            *scalars, step = each_step(functools.partial(self._advance, group, states))
            control = total
            if skips is not None:
                if control is None:  # clipping has been turned off
                    control = filled(
                        params[0].device, dtypes.compute_type(params[0].dtype), (2,), 0
                    )
                control = skips.control(control, step, StepScalars(*scalars))
            optimizer_step(kind, given, tensors, control, scalars)
        if is_scaled and total is not None and not self._is_managed:
            self._loss_scale.adapt(total[1])

    def _structure(self) -> list[Any]:
        return [*super()._structure(), *map(self._kind, self.param_groups)]

    def _in_step(
        self, params: list[Tensor], states: list[dict[str, Any]], skips: Skips | None
    ) -> bool:
        """Whether these are still the states and the skips of `params`, with one step count."""
        if skips is not None and skips.sharers != len(params):  # some have been set apart
            return False
        is_current = all(map(operator.is_, map(self.state.get, params), states))
        return is_current and len({state["step"] for state in states}) == 1

    def _batches(self) -> list[tuple[_Group, str, list[Tensor]]]:
        """The parameters to update, by group and step count, with their state made ready."""
        batches: list[tuple[_Group, str, list[Tensor]]] = []
        for group in self.param_groups:
            self._scalars(group, 1)  # a bad setting raises before anything has changed
            kind = self._kind(group)
            names = self._moment_names[: MOMENTS[kind]]
            alike: dict[Any, list[Tensor]] = {}
            for x in self._updated(group["params"]):
                if x._grad is not None:
                    state, stored = self.state[x], x._layout.dtype
                    backend, dtype = x._buffer.backend, dtypes.compute_type(stored)
                    for name in names:
                        moment = state.get(name)
                        if moment is None:
                            state[name] = filled(backend, dtype, x.shape, 0.0)
                        elif moment._buffer.backend is not backend or moment._layout.dtype != dtype:
                            state[name] = moment.to(backend).astype(dtype)  # after Module.to
                    if stored != dtype:
                        self._remainder(x)
                    key = state.setdefault("step", 0), self._skips.get(x), backend, stored
                    alike.setdefault(key, []).append(x)
            batches += [(group, kind, params) for params in alike.values()]
        return batches

    def _advance(self, group: _Group, states: list[dict[str, Any]]) -> tuple[float, ...]:
        """Count a step. The result is its `StepScalars`, and then its number."""
        step = states[0]["step"] + 1
        scalars = self._scalars(group, step)
        for state in states:
            state["step"] = step
        return *scalars._replace(max_norm=self.max_grad_norm or NO_LIMIT), float(step)

    def _restored(self, x: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        state = super()._restored(x, {k: saved[k] for k in saved.keys() - self._moment_names})
        state["step"] = checks.size(self._name, "step", int(saved["step"]))
        is_subclass = not type(self).__module__.startswith("tensorlab.")  # it may keep more
        moments = [name for name in self._moment_names if name in saved]
        if len(moments) not in (0, len(self._moment_names)) or (len(state) > 1 and not is_subclass):
            raise ValueError(f"expected the moments {self._moment_names}, got {list(saved)}")
        for name in moments:
            state[name] = shaped(name, saved[name], x, dtypes.compute_type(x.dtype))
        return state


def _gradient(x: Tensor) -> Tensor:
    gradient = x._grad
    assert gradient is not None
    is_shared = gradient._buffer is x._buffer and overlaps(gradient, x)
    return converted(gradient, gradient.dtype) if is_shared else gradient


@labelled
class SGD(_Fused):
    """Stochastic gradient descent, with optional momentum.

    `weight_decay` times the parameter is added to the gradient. `nesterov` selects Nesterov's
    momentum, and needs a `momentum` above 0. `Optimizer` describes `params` and `max_grad_norm`.

    >>> w = tl.nn.Parameter([1.0, 2.0])
    >>> optimizer = tl.optim.SGD([w], lr=0.25)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.tolist()
    [0.5, 1.0]
    """

    _moment_names = ("momentum_buffer",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        if nesterov:
            if not momentum:
                raise InvalidValueError("SGD: nesterov needs a momentum above 0")
            defaults["nesterov"] = True
        super().__init__(params, defaults, max_grad_norm=max_grad_norm)

    def _kind(self, group: _Group) -> str:
        if not group["momentum"]:
            return "sgd"
        return "nesterov" if group.get("nesterov") else "momentum"

    def _scalars(self, group: _Group, step: int) -> StepScalars:
        return StepScalars(
            lr=self._setting(group, "lr", minimum=0),
            l2=self._setting(group, "weight_decay", minimum=0),
            beta1=self._setting(group, "momentum", minimum=0),
        )


@labelled
class AdamW(_Fused):
    """Adam with decoupled weight decay, which multiplies a parameter by `1 - lr * weight_decay`.

    `betas` are the decay rates of the averages of the gradient and of its square, and `eps` is
    added to the root of the second. For 16-bit parameters those averages are kept in float32, and
    so is the part of each update that rounding would lose. `Optimizer` describes `params` and
    `max_grad_norm`.

    >>> layer = tl.nn.Linear(4, 1)
    >>> groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0.0}]
    >>> optimizer = tl.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
    >>> layer(tl.ones((2, 4))).mean().backward()
    >>> optimizer.step()
    >>> [group["weight_decay"] for group in optimizer.param_groups]
    [0.1, 0.0]
    """

    _moment_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, max_grad_norm=max_grad_norm)

    def _kind(self, group: _Group) -> str:
        return "adamw"

    def _scalars(self, group: _Group, step: int) -> StepScalars:
        return adamw_scalars(
            self._name, group["lr"], group["betas"], group["eps"], group["weight_decay"], step
        )


@labelled
class Adam(AdamW):
    """Adam, which adds `weight_decay` times the parameter to the gradient.

    The other options are those of `AdamW`.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            params, lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm
        )

    def _scalars(self, group: _Group, step: int) -> StepScalars:
        scalars = super()._scalars(group, step)
        return scalars._replace(keep=1.0, l2=self._setting(group, "weight_decay"))
