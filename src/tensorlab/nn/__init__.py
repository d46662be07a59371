"""Layers and containers."""

from tensorlab.nn.blocks import DiTBlock, MoBABlock
from tensorlab.nn.layers import (
    GELU,
    Dropout,
    Embedding,
    Identity,
    LayerNorm,
    Linear,
    MultiHeadAttention,
    ReLU,
    RMSNorm,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from tensorlab.nn.lora import add_lora, merge_lora
from tensorlab.nn.module import Module, ModuleList, Parameter, Sequential

__all__ = [
    "GELU",
    "DiTBlock",
    "Dropout",
    "Embedding",
    "Identity",
    "LayerNorm",
    "Linear",
    "MoBABlock",
    "Module",
    "ModuleList",
    "MultiHeadAttention",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "add_lora",
    "merge_lora",
]
