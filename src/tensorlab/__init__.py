"""tensorlab: portable tensors, with every allocation, transfer, launch and wait counted.

The public interface is what `__all__` lists, here and in the modules among those names.
Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING

from tensorlab import nn, ops, optim
from tensorlab.backends.registry import (
    BackendInfo,
    BackendType,
    create_backend,
    get_backend,
    list_backends,
    register_backend,
    set_default_backend,
    use_backend,
)
from tensorlab.core import torch_hints as _torch_hints
from tensorlab.core.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint32,
)
from tensorlab.core.dtypes import bool_ as bool
from tensorlab.core.errors import (
    AutogradError,
    BackendFallbackWarning,
    BackendMismatchError,
    BackendUnavailableError,
    BudgetExceededError,
    DeviceError,
    DTypeError,
    FormatError,
    InvalidIndexError,
    InvalidValueError,
    OutOfMemoryError,
    ShapeError,
    TensorlabError,
    UnsupportedError,
)
from tensorlab.core.stats import RuntimeStats
from tensorlab.engine.autograd import is_grad_enabled, no_grad
from tensorlab.engine.backward import grad
from tensorlab.engine.tensor import Tensor
from tensorlab.matrix import (
    AttentionGradients,
    LayerNormGradients,
    Matrix,
    OptimizerUpdateConfig,
    OptimizerUpdateKind,
)
from tensorlab.ops import table as _table  # noqa: F401 (fills Tensor's op table)
from tensorlab.ops.arrays.creation import (
    arange,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from tensorlab.ops.arrays.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    astype,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    copy,
    cos,
    cosh,
    divide,
    elementwise,
    equal,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from tensorlab.ops.arrays.gather import embedding, one_hot, scatter_add, take, take_along_axis
from tensorlab.ops.arrays.joining import (
    concat,
    pad,
    repeat,
    roll,
    split,
    stack,
    tile,
    tril,
    triu,
    unstack,
)
from tensorlab.ops.arrays.normalizing import nan_to_num, normalize
from tensorlab.ops.arrays.random import (
    dropout,
    get_rng_state,
    manual_seed,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    set_rng_state,
)
from tensorlab.ops.arrays.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumsum,
    max,
    min,
    prod,
    sum,
)
from tensorlab.ops.arrays.sampling import multinomial, randperm
from tensorlab.ops.arrays.sorting import argsort, sort, topk
from tensorlab.ops.arrays.statistics import logsumexp, mean, std, var
from tensorlab.ops.arrays.views import (
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    swapaxes,
)
from tensorlab.ops.attention.dot_product import attention
from tensorlab.ops.attention.moba import moba_attention
from tensorlab.ops.attention.rope import rope
from tensorlab.ops.custom_function import Function
from tensorlab.ops.dlpack import from_dlpack
from tensorlab.ops.layers.activations import (
    elu,
    gelu,
    leaky_relu,
    log_sigmoid,
    relu,
    sigmoid,
    silu,
    softplus,
)
from tensorlab.ops.layers.channel_norms import group_norm
from tensorlab.ops.layers.chunked_loss import linear_cross_entropy
from tensorlab.ops.layers.convolution import conv1d, conv2d, conv_transpose2d
from tensorlab.ops.layers.losses import (
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
)
from tensorlab.ops.layers.norms import layer_norm, rms_norm
from tensorlab.ops.layers.pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from tensorlab.ops.layers.resizing import adaptive_avg_pool2d, interpolate
from tensorlab.ops.layers.softmax import cross_entropy, log_softmax, softmax
from tensorlab.ops.linalg.einsum import einsum
from tensorlab.ops.linalg.matmul import linear, matmul
from tensorlab.ops.quantize import QuantizedWeight, quantize
from tensorlab.ops.transfer import tensor
from tensorlab.runtime.backend import Backend

if TYPE_CHECKING:
    from tensorlab import array_api, distributed, models, plugin, profiling, testing
    from tensorlab.array_api import linalg
    from tensorlab.compiler import CompiledFunction, compile
    from tensorlab.io import load, save
    from tensorlab.io.checkpoint import load_checkpoint, save_checkpoint
    from tensorlab.models.loading.pretrained import from_pretrained
    from tensorlab.ops.arrays.float_bits import copysign, nextafter, signbit
    from tensorlab.ops.arrays.running_products import cumprod
    from tensorlab.ops.arrays.searching import (
        count_nonzero,
        nonzero,
        searchsorted,
        unique_all,
        unique_counts,
        unique_inverse,
        unique_values,
    )
    from tensorlab.ops.arrays.sequences import broadcast_arrays, diff, meshgrid
    from tensorlab.ops.autocast import autocast
    from tensorlab.ops.custom_kernel import gpu_kernel
    from tensorlab.ops.linalg.grouped import grouped_linear
    from tensorlab.ops.linalg.vectors import tensordot, vecdot
    from tensorlab.profiling import budget, compare, find_nan, profile
    from tensorlab.recompute.regions import checkpoint

__version__ = "0.2.0"

# Loaded on first use, to keep `import tensorlab` short.
_LAZY = {
    "array_api": ("linalg",),
    "compiler": ("CompiledFunction", "compile"),
    "distributed": (),
    "io": ("load", "save"),
    "io.checkpoint": ("load_checkpoint", "save_checkpoint"),
    "models": (),
    "models.loading.pretrained": ("from_pretrained",),
    "ops.autocast": ("autocast",),
    "ops.custom_kernel": ("gpu_kernel",),
    "ops.arrays.float_bits": ("copysign", "nextafter", "signbit"),
    "ops.linalg.grouped": ("grouped_linear",),
    "ops.linalg.vectors": ("tensordot", "vecdot"),
    "ops.arrays.running_products": ("cumprod",),
    "ops.arrays.searching": (
        *("count_nonzero", "nonzero", "searchsorted"),
        *("unique_all", "unique_counts", "unique_inverse", "unique_values"),
    ),
    "ops.arrays.sequences": ("broadcast_arrays", "diff", "meshgrid"),
    "plugin": (),
    "profiling": ("budget", "compare", "find_nan", "profile"),
    "recompute.regions": ("checkpoint",),
    "testing": (),
}

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name: str) -> object:
        for path, names in _LAZY.items():
            if name == path or name in names:
                module = importlib.import_module(f"tensorlab.{path}")
                return globals().setdefault(name, module if name == path else getattr(module, name))
        raise AttributeError(_torch_hints.missing("tl", name))


def __dir__() -> list[str]:
    return list(__all__)


# fmt: off
__all__ = [
    "AttentionGradients", "AutogradError", "Backend", "BackendFallbackWarning", "BackendInfo",
    "BackendMismatchError", "BackendType", "BackendUnavailableError", "BudgetExceededError",
    "CompiledFunction", "DTypeError", "DeviceError", "FormatError", "Function", "InvalidIndexError",
    "InvalidValueError", "LayerNormGradients", "Matrix", "OptimizerUpdateConfig",
    "OptimizerUpdateKind", "OutOfMemoryError", "QuantizedWeight", "RuntimeStats", "ShapeError",
    "Tensor", "TensorlabError", "UnsupportedError", "abs", "acos", "acosh", "adaptive_avg_pool2d",
    "add", "all", "any", "arange", "argmax", "argmin", "argsort", "array_api", "asin", "asinh",
    "astype", "atan", "atan2", "atanh", "attention", "autocast", "avg_pool1d", "avg_pool2d",
    "bfloat16", "binary_cross_entropy_with_logits", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool",
    "broadcast_arrays", "broadcast_to", "budget", "ceil", "checkpoint", "clip", "compare",
    "compile", "concat", "conv1d", "conv2d", "conv_transpose2d", "copy", "copysign", "cos", "cosh",
    "count_nonzero", "create_backend", "cross_entropy", "cumprod", "cumsum", "diff", "distributed",
    "divide", "dropout", "einsum", "elementwise", "elu", "embedding", "equal", "erf", "exp", "exp2",
    "expand_dims", "expm1", "eye", "find_nan", "flip", "float16", "float32", "float64", "floor",
    "floor_divide", "from_dlpack", "from_pretrained", "full", "full_like", "gelu", "get_backend",
    "get_rng_state", "gpu_kernel", "grad", "greater", "greater_equal", "group_norm",
    "grouped_linear", "huber_loss", "hypot", "int16", "int32", "int64", "int8", "interpolate",
    "is_grad_enabled", "isfinite", "isinf", "isnan", "kl_div", "l1_loss", "layer_norm",
    "leaky_relu", "less", "less_equal", "linalg", "linear", "linear_cross_entropy", "linspace",
    "list_backends", "load", "load_checkpoint", "log", "log10", "log1p", "log2", "log_sigmoid",
    "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "manual_seed", "matmul", "max", "max_pool1d", "max_pool2d", "maximum", "mean",
    "meshgrid", "min", "minimum", "moba_attention", "models", "moveaxis", "mse_loss", "multinomial",
    "multiply", "nan_to_num", "negative", "nextafter", "nn", "no_grad", "nonzero", "normalize",
    "not_equal", "one_hot", "ones", "ones_like", "ops", "optim", "pad", "permute_dims", "plugin",
    "pow", "prod", "profile", "profiling", "quantize", "rand", "rand_like", "randint", "randn",
    "randn_like", "randperm", "reciprocal", "register_backend", "relu", "remainder", "repeat",
    "reshape", "rms_norm", "roll", "rope", "round", "rsqrt", "save", "save_checkpoint",
    "scatter_add", "searchsorted", "set_default_backend", "set_rng_state", "sigmoid", "sign",
    "signbit", "silu", "sin", "sinh", "softmax", "softplus", "sort", "split", "sqrt", "square",
    "squeeze", "stack", "std", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan",
    "tanh", "tensor", "tensordot", "testing", "tile", "topk", "tril", "triu", "trunc", "uint32",
    "uint8", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack",
    "use_backend", "var", "vecdot", "where", "zeros", "zeros_like",
]
# fmt: on
