"""Optimizers and learning-rate schedules."""

from tensorlab.optim.optimizers import SGD, AdamW, Optimizer
from tensorlab.optim.schedules import WarmupCosine

__all__ = ["SGD", "AdamW", "Optimizer", "WarmupCosine"]
