"""Matrix: a 2-D float32 face over Tensor, with strict shapes."""

from tensorlab.matrix.matrix import AttentionGradients, LayerNormGradients, Matrix
from tensorlab.matrix.update_config import OptimizerUpdateConfig, OptimizerUpdateKind

__all__ = [
    "AttentionGradients",
    "LayerNormGradients",
    "Matrix",
    "OptimizerUpdateConfig",
    "OptimizerUpdateKind",
]
