"""Kernels for hand-written training loops. The other ops are exported from `tensorlab` itself."""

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
    "rms_norm_backward",
    "rope_backward",
    "silu_backward",
]
