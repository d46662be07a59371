"""Tensor, op dispatch and autograd."""
