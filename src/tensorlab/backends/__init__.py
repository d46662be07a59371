"""Devices. They know buffers and kernels, and nothing of Tensor, autograd or ops."""
