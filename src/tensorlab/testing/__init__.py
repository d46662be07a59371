"""Checks for tensors, gradients and whole backends."""

from tensorlab.testing.closeness import assert_close
from tensorlab.testing.conformance import assert_conforms
from tensorlab.testing.gradients import gradcheck

__all__ = ["assert_close", "assert_conforms", "gradcheck"]
