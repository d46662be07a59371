"""Ready-made models."""

from tensorlab.models.gpt import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]
