"""The fused ops over some axes of a tensor.

The rules of `kernels.py` hold, and the inputs may have any strides.

    checked_sum: integer x -> its sum; CheckedSum
        A sum that does not fit the output raises as a bad index does.
    summed: inputs -> a sum; Summed; the program's scalars
        The sum, or the mean, of the one result of `elementwise`, which has the sum's compute type.
    statistic: x -> one value for each line along the axes; Statistic
        "mean", "logsumexp", the Euclidean "norm", or "var" and its root "std", which divide the
        squared gaps from the mean by `number`. A norm or a "std" that fits its type is right, even
        if the squares do not fit.
    rescale: float x -> y, like x; Statistic
        "softmax", "log_softmax", or "normalize", which divides by the norm or by `number`,
        whichever is larger.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorlab.core.dtypes import DType
from tensorlab.core.layout import Shape
from tensorlab.core.program import Program


class CheckedSum(NamedTuple):
    label: str  # the error's message
    axes: Shape  # ascending
    keepdims: bool
    dtype: DType  # of the result


class Summed(NamedTuple):
    program: Program
    axes: Shape  # ascending
    keepdims: bool
    dtype: DType  # of the result
    averages: bool


class Statistic(NamedTuple):
    name: str
    axes: Shape  # ascending
    keepdims: bool
    dtype: DType  # of the result
    number: float = 0.0
