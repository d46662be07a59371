"""Learning-rate schedules."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tensorlab.core import checks
from tensorlab.core.errors import DTypeError, FormatError
from tensorlab.engine.capturing import each_step
from tensorlab.optim.optimizers import Optimizer


class WarmupCosine:
    """A linear warm-up to each group's rate, then half a cosine down to `min_lr`.

    Call `step()` after each optimizer step. Update t, counted from 0, uses (t + 1) / warmup_steps
    of the rate while t < warmup_steps; from `total_steps` on it uses `min_lr`.
    """

    def __init__(
        self, optimizer: Optimizer, *, warmup_steps: int, total_steps: int, min_lr: float = 0.0
    ) -> None:
        op = "WarmupCosine"
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"{op}: expected an optimizer, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.warmup_steps = checks.size(op, "warmup_steps", warmup_steps)
        self.total_steps = checks.size(
            op, "total_steps", total_steps, minimum=max(self.warmup_steps, 1)
        )
        self.min_lr = checks.number(op, "min_lr", min_lr, minimum=0)
        # The position is kept in the groups, so the optimizer's state_dict carries the schedule.
        self._move(0)

    def _rate(self, peak: float, step: int) -> float:
        if step < self.warmup_steps:
            return peak * (step + 1) / self.warmup_steps
        if step >= self.total_steps:
            return self.min_lr
        done = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.min_lr + (peak - self.min_lr) * (1 + math.cos(math.pi * done)) / 2

    def _position(self) -> int:
        return int(self.optimizer.param_groups[0].get("schedule_step", 0))

    def _move(self, steps: int) -> None:
        position = self._position() + steps
        for group in self.optimizer.param_groups:
            group["schedule_step"] = position
            group.setdefault("initial_lr", group["lr"])
            group["lr"] = self._rate(group["initial_lr"], position)

    def step(self) -> None:
        """Set the rate of the next update."""
        for group in self.optimizer.param_groups:
            group.note_move()
        each_step(lambda: self._move(1))

    def get_last_lr(self) -> list[float]:
        """The rate that each group will use next."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._position()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "step" not in state:
            raise FormatError("WarmupCosine.load_state_dict: the state has no 'step'")
        self._move(checks.size("WarmupCosine", "step", state["step"]) - self._position())
