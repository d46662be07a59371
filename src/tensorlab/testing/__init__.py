"""Checks for tensors, gradients and whole backends."""
