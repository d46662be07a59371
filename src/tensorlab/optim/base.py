"""`Optimizer`: the parameter groups and the state, which every optimizer keeps in the same way."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorlab.core import checks, dtypes
from tensorlab.core.errors import AutogradError, DTypeError, FormatError, InvalidValueError
from tensorlab.core.interrupts import uninterrupted
from tensorlab.core.labels import labelled
from tensorlab.engine import loss_scale, trees
from tensorlab.engine.averaging import averagers_of
from tensorlab.engine.capturing import guard, uncaptured
from tensorlab.engine.sharded import Share, Unread, owners, share_of
from tensorlab.engine.tensor import Tensor, check_float
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.arrays.writes import check_writable
from tensorlab.ops.transfer import tensor
from tensorlab.optim import skips
from tensorlab.optim.custom import managed
from tensorlab.optim.settings import Group, State

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]]

_REMAINDER = "weight_remainder"


@labelled
class Optimizer(ABC):
    """The base class of the optimizers, which holds their parameter groups and their state.

    `params` is an iterable of tensors, such as `model.parameters()`, or of groups. A group is a
    dict with "params" and any settings that differ from `defaults`, such as "lr". The groups are
    kept in `param_groups`, where their settings may be changed between steps. `state[parameter]`
    is a dict, empty at first, for the tensors and JSON values that the optimizer keeps.

    With `max_grad_norm`, each step first scales the gradients down to that global norm, on the
    device. If the norm is not finite, the step changes no parameter and no tensor in `state`.
    Such a step is also skipped without `max_grad_norm` if the gradients came through float16.

    A subclass defines `step`, as in PyTorch. Inside it, 16-bit parameters and their gradients are
    float32. What rounding takes from a parameter afterwards is kept, and is added at the next step.

    >>> class SignSGD(tl.optim.Optimizer):
    ...     def __init__(self, params, lr):
    ...         super().__init__(params, {"lr": lr})
    ...
    ...     @tl.no_grad()
    ...     def step(self):
    ...         for group in self.param_groups:
    ...             for p in group["params"]:
    ...                 p -= group["lr"] * tl.sign(p.grad)
    >>> w = tl.nn.Parameter([1.0, -2.0])
    >>> (w * w).sum().backward()
    >>> SignSGD([w], lr=0.5).step()
    >>> w.tolist()
    [0.5, -1.5]
    """

    _is_fused = False  # whether tensorlab's kernel makes the update, and so clips the gradients
    _has_own_step = False  # whether a subclass defines `step`, which is then given whole tensors
    _is_managed = False  # whether a subclass's `step` is running

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The step may come from a mixin, so it is looked for in all the bases.
        owner = next(base for base in cls.__mro__ if "step" in vars(base))
        is_wrapped = owner is not cls and issubclass(owner, Optimizer)
        if not is_wrapped and not owner.__module__.startswith("tensorlab.optim."):
            cls.step = managed(cls.step)  # type: ignore[method-assign]
            cls._has_own_step = True

    def __init__(
        self, params: Params, defaults: Mapping[str, Any], *, max_grad_norm: float | None = None
    ) -> None:
        self._name = type(self).__name__
        if max_grad_norm is not None:
            max_grad_norm = checks.number(self._name, "max_grad_norm", max_grad_norm, above=0)
        if not isinstance(defaults, Mapping):
            raise DTypeError(f"{self._name}: defaults must be a dict, such as {{'lr': 0.1}}")
        self.max_grad_norm = max_grad_norm
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = self._new_state()
        # Apart from `state`, which a subclass expects to find empty at its first step.
        self._remainders: dict[Tensor, Tensor] = {}
        self._skips: dict[Tensor, skips.Skips] = {}
        self._loss_scale = loss_scale.LossScale()
        self._is_managed = False
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise DTypeError(f"{self._name}: params must be a list, such as model.parameters()")
        items: list[Any] = list(params)
        if not items:
            raise InvalidValueError(f"{self._name}: there are no parameters to train")
        for group in items if isinstance(items[0], dict) else [{"params": items}]:
            self.add_param_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Those that 0.1's pickles lack.
        absent = {"_remainders": {}, "_skips": {}, "_loss_scale": loss_scale.LossScale()}
        vars(self).update(absent | state)
        self.state = self._new_state() | self.state
        self._loss_scale.claim(self._parameters())

    def _new_state(self) -> defaultdict[Any, Any]:
        # The fused step tells a capture of its counts itself, and plain dicts are faster.
        return defaultdict(dict if self._is_fused else State)

    @abstractmethod
    def step(self) -> Any:
        """Update the parameters in place from their gradients. A subclass defines this."""

    def _check_settings(self, group: dict[str, Any]) -> None:  # noqa: B027 (any will do here)
        """Raise for a setting that is out of range."""

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Train more parameters. `group` has "params", and any settings of its own.

        A parameter that the optimizer already has stays in its earlier group. A tensor that was
        computed from others, and so is not a leaf, raises `AutogradError`.
        """
        if not isinstance(group, Mapping) or "params" not in group:
            raise InvalidValueError(f"{self._name}: a parameter group needs 'params'")
        given = group["params"]
        listed = [given] if isinstance(given, Tensor) else given
        params = list(dict.fromkeys(check_float(self._name, "a parameter", x) for x in listed))
        for x in params:
            if x._source is not None:
                raise AutogradError(
                    f"{self._name}: a parameter must be a leaf, not a computed tensor"
                )
            check_writable(self._name, x.detach())
        known = set(self._parameters())
        added = {**self.defaults, **group, "params": [x for x in params if x not in known]}
        self._check_settings(added)
        self.param_groups.append(Group(added))
        self._loss_scale.claim(params)

    def _parameters(self) -> list[Tensor]:
        return [x for group in self.param_groups for x in group["params"]]

    def _updated(self, params: list[Tensor]) -> list[Tensor]:
        """What this rank updates, and keeps state for, in place of `params`.

        The fused rules treat each element alone, so they need only a sharded parameter's share.
        """
        if not owners or self._has_own_step:
            return params
        return [x if x._hooks is None or x._hooks.share is None else x._hooks.share for x in params]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every parameter's gradient to None, or to zeros if `set_to_none` is false."""
        guard(self._structure)
        for x in self._parameters():
            if set_to_none:
                x.grad = None
                continue
            if x._hooks is not None and x._hooks.unsent is not None:
                x._hooks.unsent.grad = None
            if (gradient := share_of(x).grad) is not None:
                gradient.fill_(0)

    def _structure(self) -> list[Any]:
        """What decides the launches of a step, apart from the gradients."""
        groups = [(id(group), len(group["params"])) for group in self.param_groups]
        return [self.max_grad_norm is None, id(self._remainders), *groups]

    def _is_scaled(self) -> bool:
        return self._loss_scale.applies(x for group in self.param_groups for x in group["params"])

    def _takes_scaled_step(self) -> bool:
        """Whether this step has to look for an overflow, and then adapt the loss scale."""
        guard(self._is_scaled)
        is_scaled = self._is_scaled()
        if is_scaled:
            self._loss_scale.claim(self._parameters())  # another optimizer may have them too
        return is_scaled

    def _remainder(self, x: Tensor) -> Tensor:
        """What the 16-bit parameter `x` lacks of the value that it would have in float32."""
        found = self._remainders.get(x)
        if found is None or found.device is not x.device:  # after Module.to
            with uncaptured():
                made = filled(x.device, dtypes.float32, x.shape, 0.0) if found is None else found
                found = self._remainders[x] = made.to(x.device)
        return found

    def state_dict(self) -> dict[str, Any]:
        """The settings under "param_groups", and the state of each parameter under "state".

        Parameters are numbered in the order in which they were given. The state of a 16-bit one
        also has its "weight_remainder". After float16 gradients there is a "loss_scale". Adam's
        "step" includes the steps that were skipped, which "skips" counts. Tensors are not copied,
        so later steps change them.
        """
        numbers = {x: number for number, x in enumerate(self._updated(self._parameters()))}
        state = {numbers[x]: dict(own) for x, own in self.state.items() if x in numbers and own}
        for x, remainder in self._remainders.items():
            if x in numbers and x.dtype in dtypes.HALVES:
                state.setdefault(numbers[x], {})[_REMAINDER] = remainder
        for x in numbers:
            if type(x) is Share and numbers[x] in state:
                state[numbers[x]] = trees.mapped(functools.partial(_spread, x), state[numbers[x]])
        shared = {key: value for key, value in self.state.items() if isinstance(key, str)}
        groups = [
            {**group, "params": [numbers[x] for x in self._updated(group["params"])]}
            for group in self.param_groups
        ]
        optional = {
            "shared_state": shared,
            "loss_scale": dict(self._loss_scale.values),
            "skips": skips.described(self._skips, numbers),
        }
        return {"state": state, "param_groups": groups} | {k: v for k, v in optional.items() if v}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`, whose tensors may also be NumPy arrays.

        If it does not fit this optimizer's groups and parameters, `FormatError` is raised and
        nothing changes.
        """
        uninterrupted(self._loader(state))
        for averager in averagers_of(self._parameters()):
            averager.note_optimizer_load()

    def _loader(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Check and copy `saved`, and give a function that puts it in place."""
        params = dict(enumerate(self._updated(self._parameters())))
        state = self._new_state()
        remainders, scale = {}, {}
        try:
            groups = [
                {**_copied(group, params[0]), "params": own["params"]}
                for own, group in zip(self.param_groups, saved["param_groups"], strict=True)
                if len(group["params"]) == len(own["params"])
            ]
            if len(groups) != len(self.param_groups):
                raise ValueError("a group has another number of parameters")
            for group in groups:
                self._check_settings(group)
            for number, entries in saved["state"].items():
                x, own = params[int(number)], dict(entries)
                if type(x) is Share:
                    own = trees.mapped(functools.partial(_part, x), own)
                if _REMAINDER in own:
                    remainders[x] = shaped(_REMAINDER, own.pop(_REMAINDER), x, dtypes.float32)
                state[x].update(self._restored(x, own) if own else {})
            state.update(_copied(saved.get("shared_state", {}), params[0]))
            skipped = skips.restored(saved.get("skips", ()), params)
            for name in loss_scale.INITIAL if "loss_scale" in saved else ():
                value = tensor(saved["loss_scale"][name], dtype="float32", device=params[0].device)
                scale[name] = value.reshape(())
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise FormatError(
                f"{self._name}.load_state_dict: this is not the state of this optimizer "
                f"({type(error).__name__}: {error})"
            ) from error

        def load() -> None:
            for own, group in zip(self.param_groups, groups, strict=True):
                own.update(group)
            self.state, self._remainders, self._loss_scale.values = state, remainders, scale
            self._skips = skipped
            self._loss_scale.claim(self._parameters())

        return load

    def _restored(self, x: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        """The state of parameter `x`, as a copy of `saved`."""
        restored: dict[str, Any] = _copied(saved, x)
        return restored


def _spread(share: Share, leaf: Any) -> Any:
    """A share's state as the whole tensor that one process would have."""
    return share.spread(leaf) if isinstance(leaf, Tensor) and leaf.shape == share.shape else leaf


def _part(share: Share, leaf: Any) -> Any:
    shape = getattr(leaf, "shape", None)
    if shape == share.shape:
        raise ValueError(f"it has a tensor of {shape} for a parameter of {share.whole_shape}")
    return share.part_of(leaf) if shape == share.whole_shape else leaf


def _copied(tree: Any, like: Tensor) -> Any:
    """A copy of nested lists and dicts, whose tensors and arrays go to the device of `like`."""
    return trees.mapped(functools.partial(_copied_leaf, like), tree)


def _copied_leaf(like: Tensor, leaf: Any) -> Any:
    leaf = leaf.read() if isinstance(leaf, Unread) else leaf
    if not isinstance(leaf, (Tensor, np.ndarray)):
        return leaf
    return tensor(leaf, dtype=leaf.dtype, device=like.device)


def shaped(name: str, value: Any, x: Tensor, dtype: dtypes.DType) -> Tensor:
    """A copy of `value` as `dtype`, which must have one element for each of parameter `x`."""
    result = tensor(value, dtype=dtype, device=x.device)
    if result.shape != x.shape:
        raise ValueError(f"{name} is {result.shape} for a parameter of {x.shape}")
    return result
