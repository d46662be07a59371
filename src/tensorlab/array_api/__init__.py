"""The array API standard, 2024.12, over `Tensor`: what `x.__array_namespace__()` returns.

Most names are the ops of `tl` themselves. The others add the standard's options and promotion.
"""

from math import e, inf, nan, pi

from tensorlab.array_api import linalg
from tensorlab.array_api._adapted import (
    argsort,
    clip,
    concat,
    cumulative_prod,
    cumulative_sum,
    expand_dims,
    imag,
    positive,
    prod,
    reshape,
    sort,
    stack,
    sum,
    unstack,
    where,
)
from tensorlab.array_api._creation import asarray, astype
from tensorlab.array_api._types import (
    __array_namespace_info__,
    can_cast,
    finfo,
    iinfo,
    isdtype,
    result_type,
)
from tensorlab.array_api.linalg import matmul, matrix_transpose, tensordot, vecdot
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
from tensorlab.engine.tensor import Operand as _Operand
from tensorlab.engine.tensor import Tensor as _Tensor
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
from tensorlab.ops.arrays.elementwise import FORMULAS as _FORMULAS
from tensorlab.ops.arrays.elementwise import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_invert,
    ceil,
    cos,
    cosh,
    divide,
    equal,
    exp,
    expm1,
    floor,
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
    negative,
    not_equal,
    reciprocal,
    round,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
    trunc,
)
from tensorlab.ops.arrays.float_bits import copysign, nextafter, signbit
from tensorlab.ops.arrays.gather import take, take_along_axis
from tensorlab.ops.arrays.joining import repeat, roll, tile, tril, triu
from tensorlab.ops.arrays.reductions import all, any, argmax, argmin, max, min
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
from tensorlab.ops.arrays.statistics import mean, std, var
from tensorlab.ops.arrays.views import broadcast_to, flip, moveaxis, permute_dims, squeeze
from tensorlab.ops.dlpack import from_dlpack

__array_api_version__ = "2024.12"

newaxis = None
empty, empty_like = zeros, zeros_like  # so that every run gives the same bits
real = conj = positive

add = _FORMULAS["add"]
bitwise_and = _FORMULAS["bitwise_and"]
bitwise_left_shift = _FORMULAS["bitwise_left_shift"]
bitwise_or = _FORMULAS["bitwise_or"]
bitwise_right_shift = _FORMULAS["bitwise_right_shift"]
bitwise_xor = _FORMULAS["bitwise_xor"]
floor_divide = _FORMULAS["floor_divide"]
maximum = _FORMULAS["maximum"]
minimum = _FORMULAS["minimum"]
multiply = _FORMULAS["multiply"]
remainder = _FORMULAS["remainder"]
subtract = _FORMULAS["subtract"]


def pow(a: _Operand, b: _Operand) -> _Tensor:
    """`a ** b`. Unlike `tl.pow` it takes no square root for 0.5, which differs at -0 and -inf."""
    return _FORMULAS["pow"](a, b)


# fmt: off
__all__ = [
    "__array_api_version__", "__array_namespace_info__", "abs", "acos", "acosh", "add", "all",
    "any", "arange", "argmax", "argmin", "argsort", "asarray", "asin", "asinh", "astype", "atan",
    "atan2", "atanh", "bfloat16", "bitwise_and", "bitwise_invert", "bitwise_left_shift",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_arrays", "broadcast_to",
    "can_cast", "ceil", "clip", "concat", "conj", "copysign", "cos", "cosh", "count_nonzero",
    "cumulative_prod", "cumulative_sum", "diff", "divide", "e", "empty", "empty_like", "equal",
    "exp", "expand_dims", "expm1", "eye", "finfo", "flip", "float16", "float32", "float64", "floor",
    "floor_divide", "from_dlpack", "full", "full_like", "greater", "greater_equal", "hypot",
    "iinfo", "imag", "inf", "int16", "int32", "int64", "int8", "isdtype", "isfinite", "isinf",
    "isnan", "less", "less_equal", "linalg", "linspace", "log", "log10", "log1p", "log2",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min", "minimum", "moveaxis",
    "multiply", "nan", "negative", "newaxis", "nextafter", "nonzero", "not_equal", "ones",
    "ones_like", "permute_dims", "pi", "positive", "pow", "prod", "real", "reciprocal", "remainder",
    "repeat", "reshape", "result_type", "roll", "round", "searchsorted", "sign", "signbit", "sin",
    "sinh", "sort", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum", "take",
    "take_along_axis", "tan", "tanh", "tensordot", "tile", "tril", "triu", "trunc", "uint32",
    "uint8", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack", "var",
    "vecdot", "where", "zeros", "zeros_like",
]
# fmt: on
