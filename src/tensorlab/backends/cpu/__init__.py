"""The tuned CPU backend."""

from tensorlab.backends.cpu.backend import CpuBackend, open_device

__all__ = ["CpuBackend", "open_device"]
