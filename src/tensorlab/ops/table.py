"""The ops that the engine calls, as `engine.table.table`. Importing this fills that table."""

# ruff: noqa: F401 (each import is an entry of the table)

from tensorlab.engine.backward import backward
from tensorlab.engine.formula import converted, copy_into
from tensorlab.engine.hooks import register_hook, retain_grad
from tensorlab.engine.table import table
from tensorlab.ops.arrays.aliases import relink
from tensorlab.ops.arrays.creation import ones_like
from tensorlab.ops.arrays.elementwise import (
    abs,
    add,
    astype,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    clip,
    copy,
    divide,
    equal,
    exp,
    floor_divide,
    greater,
    greater_equal,
    less,
    less_equal,
    log,
    multiply,
    negative,
    not_equal,
    pow,
    remainder,
    sqrt,
    subtract,
    tanh,
)
from tensorlab.ops.arrays.indexing import getitem, setitem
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
    sum_to,
)
from tensorlab.ops.arrays.statistics import logsumexp, mean, std, var
from tensorlab.ops.arrays.views import permute_dims, reshape, reversed_axes, squeeze, swapaxes
from tensorlab.ops.arrays.writes import assign, update, update_by_product
from tensorlab.ops.dlpack import dlpack_device, to_dlpack
from tensorlab.ops.linalg.matmul import matmul
from tensorlab.ops.tracing import pullback
from tensorlab.ops.transfer import download, move, numpy_function

for _name, _entry in globals().copy().items():
    if callable(_entry):
        setattr(table, _name, _entry)
