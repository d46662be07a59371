"""Tensors in files. Nothing here unpickles."""

from tensorlab.io.safetensors import load, save

__all__ = ["load", "save"]
