"""tensorlab: portable tensors, with every allocation, transfer, launch and wait counted.

The public interface is what `__all__` lists, here and in `nn`, `optim`, `models`, `ops` and
`testing`. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tensorlab import models, nn, ops, optim
from tensorlab.backends.base import Backend
from tensorlab.backends.registry import (
    BackendInfo,
    BackendType,
    create_backend,
    get_backend,
    list_backends,
    set_default_backend,
    use_backend,
)
from tensorlab.core.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8, uint32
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
from tensorlab.engine.tensor import Tensor
from tensorlab.matrix import (
    AttentionGradients,
    LayerNormGradients,
    Matrix,
    OptimizerUpdateConfig,
    OptimizerUpdateKind,
)
from tensorlab.ops import indexing as _indexing  # noqa: F401 (fills Tensor's op table)
from tensorlab.ops.activations import gelu, relu, sigmoid, silu
from tensorlab.ops.attention import attention
from tensorlab.ops.creation import (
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
from tensorlab.ops.dlpack import from_dlpack
from tensorlab.ops.einsum import einsum
from tensorlab.ops.elementwise import (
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
from tensorlab.ops.gather import embedding, one_hot, scatter_add, take, take_along_axis
from tensorlab.ops.joining import concat, pad, repeat, roll, split, stack, tile, tril, triu, unstack
from tensorlab.ops.matmul import linear, matmul
from tensorlab.ops.norms import layer_norm, rms_norm
from tensorlab.ops.random import dropout, manual_seed, rand, rand_like, randint, randn, randn_like
from tensorlab.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumsum,
    logsumexp,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from tensorlab.ops.rope import rope
from tensorlab.ops.softmax import cross_entropy, log_softmax, softmax
from tensorlab.ops.sorting import argsort, sort, topk
from tensorlab.ops.transfer import tensor
from tensorlab.ops.views import (
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    swapaxes,
)

if TYPE_CHECKING:
    from tensorlab import testing

__version__ = "0.1.0"

# Loaded on first use, to keep `import tensorlab` short.
_LAZY = {
    "testing": "tensorlab.testing",
    "distributed": "tensorlab.distributed",
    **dict.fromkeys(("profile", "budget", "compare"), "tensorlab.profiling"),
    **dict.fromkeys(
        ("compile", "autocast", "checkpoint", "linear_cross_entropy", "CompiledFunction"),
        "tensorlab.compiler",
    ),
    **dict.fromkeys(("save", "load"), "tensorlab.io"),
    **dict.fromkeys(("save_checkpoint", "load_checkpoint"), "tensorlab.io.checkpoint"),
    **dict.fromkeys(("quantize", "QuantizedWeight"), "tensorlab.ops.quantize"),
    "from_pretrained": "tensorlab.models.pretrained",
    "moba_attention": "tensorlab.ops.moba",
    "Function": "tensorlab.ops.custom_function",
    "gpu_kernel": "tensorlab.ops.custom_kernel",
    "plugin": "tensorlab.plugin",
    "register_backend": "tensorlab.backends.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tensorlab' has no attribute {name!r}")
    module = importlib.import_module(_LAZY[name])
    return module if module.__name__ == f"tensorlab.{name}" else getattr(module, name)


# fmt: off
__all__ = [
    "AttentionGradients", "AutogradError", "Backend", "BackendFallbackWarning", "BackendInfo",
    "BackendMismatchError", "BackendType", "BackendUnavailableError", "BudgetExceededError",
    "DTypeError", "DeviceError", "FormatError", "InvalidIndexError", "InvalidValueError",
    "LayerNormGradients", "Matrix", "OptimizerUpdateConfig", "OptimizerUpdateKind",
    "OutOfMemoryError", "RuntimeStats", "ShapeError", "Tensor", "TensorlabError",
    "UnsupportedError", "abs", "acos", "acosh", "add", "all", "any", "arange", "argmax", "argmin",
    "argsort", "asin", "asinh", "astype", "atan", "atan2", "atanh", "attention", "bfloat16",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "bool", "broadcast_to", "ceil", "clip", "concat", "copy", "cos", "cosh",
    "create_backend", "cross_entropy", "cumsum", "divide", "dropout", "einsum", "elementwise",
    "embedding", "equal", "erf", "exp", "exp2", "expand_dims", "expm1", "eye", "flip", "float16",
    "float32", "float64", "floor", "floor_divide", "from_dlpack", "full", "full_like", "gelu",
    "get_backend", "greater", "greater_equal", "int32", "int64", "is_grad_enabled", "isfinite",
    "isinf", "isnan", "layer_norm", "less", "less_equal", "linear", "linspace", "list_backends",
    "log", "log10", "log1p", "log2", "log_softmax", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "logsumexp", "manual_seed", "matmul", "max", "maximum", "mean",
    "min", "minimum", "models", "moveaxis", "multiply", "negative", "nn", "no_grad", "not_equal",
    "one_hot", "ones", "ones_like", "ops", "optim", "pad", "permute_dims", "pow", "prod", "rand",
    "rand_like", "randint", "randn", "randn_like", "reciprocal", "relu", "remainder", "repeat",
    "reshape", "rms_norm", "roll", "rope", "round", "rsqrt", "scatter_add", "set_default_backend",
    "sigmoid", "sign", "silu", "sin", "sinh", "softmax", "sort", "split", "sqrt", "square",
    "squeeze", "stack", "std", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan",
    "tanh", "tensor", "testing", "tile", "topk", "tril", "triu", "trunc", "uint32", "uint8",
    "unstack", "use_backend", "var", "where", "zeros", "zeros_like",
]
# fmt: on
