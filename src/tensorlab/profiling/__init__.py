"""Profiles, budgets and the comparison of two devices."""

from tensorlab.profiling.advice import Advice
from tensorlab.profiling.budgets import budget
from tensorlab.profiling.checker import Divergence
from tensorlab.profiling.comparison import Comparison, compare
from tensorlab.profiling.profiles import Profile, profile

__all__ = ["Advice", "Comparison", "Divergence", "Profile", "budget", "compare", "profile"]
