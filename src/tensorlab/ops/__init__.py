"""Kernels for hand-written training loops. The other ops are exported from `tensorlab` itself."""

from tensorlab.ops.quantize import nf4_dequantize
from tensorlab.ops.training_kernels import (
    adamw_step,
    gemm_backward_a,
    gemm_backward_b,
    rms_norm_backward,
    rope_backward,
    silu_backward,
)

__all__ = [
    "adamw_step",
    "gemm_backward_a",
    "gemm_backward_b",
    "nf4_dequantize",
    "rms_norm_backward",
    "rope_backward",
    "silu_backward",
]
