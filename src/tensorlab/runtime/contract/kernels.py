"""What a backend is asked to run: the primitives, the fused ops, and their operands.

A backend supplies every op in `PRIMITIVES`. Any other op here has a decomposition into those, so
a backend may supply a fused kernel for it, and may decline the shapes that it cannot take.

These hold for every request:

- No operand is empty. An optional one (`?`) is None in its place.
- Operands have any strides, zero and negative ones included, unless marked dense.
- An output overlaps an input only as the very same elements, and only for `elementwise`, a member
  of `elementwise_each` and the extras of `gemm`.
- Outputs hold garbage on entry unless marked as updated.
- Halves are summed in float32, and the same request on the same data gives the same bits.
- A bad index raises `bad_index(...)`, at once or from the next `wait`, and touches no memory
  outside the operands.

Primitives, as `name: inputs -> outputs; attrs; launch scalars`:

    elementwise: inputs -> outputs; Program; the program's scalars
        The outputs have one shape, which the inputs broadcast to. See `core.expr`.
    reduce: x [A, R, C] -> dense [A, C]; "sum", "prod", "max" or "min"
        In the compute type of the output, without drift for long R. NaN propagates.
    arg_reduce: x [A, R, C] -> dense int32 [A, C]; "max" or "min"
        The lowest index wins a tie, and NaN beats any number.
    scan: x [A, R, C] -> dense [A, R, C]
        The running sum along R, in the compute type of the output.
    sort: dense x [A, R] -> dense int32 [A, R]; descending: bool
        The order of a stable sort of each row. NaN counts as the largest value.
    matmul: a [..., M, K], b [..., K, N] -> dense [..., M, N]
        See `Product`. a and b share a dtype; the output has it or its compute type.
    gather: x [A, N, C], int32 indices [A, M, C] -> dense [A, M, C]; Indexing
        out[a, m, c] = x[a, indices[a, m, c], c]. Whole rows have index stride 0 along C.
    scatter, scatter_add: int32 indices, values [A, M, C] -> updated [A, N, C]; Indexing
        The reverse of gather. scatter: one dtype, and of equal indices the last wins.
        scatter_add: the output has a compute type, which the values are converted to.

Fused ops. Operands are dense unless said otherwise, and a row is their last axis. Float operands
may mix float32, float16, bfloat16 and float64, so a kernel checks each one's dtype:

    gemm: strided a, b, panels?, strided extras... -> outputs; Gemm; the epilogue's scalars
    top: x [A, R] of any dtype -> int32 [A, K]; descending: bool
        The first K columns of `sort`. Sampling masks most of a row with -inf and asks for all of
        it, so a kernel does well not to sort those.
    nonzero: bool x -> an int32 [N] for each axis, where N is the number of true elements
        Their coordinates, in row-major order.
    searchsorted: strided ascending x [N], strided values -> int32, like values; "left" or "right"
        How many of x are less than each value, or at most that. NaN counts as the largest value.
    checked_scan: as `scan`, of integers; Indexing
        A sum that does not fit the output raises as a bad index does.
    scan_product: strided x [A, R, C] of a compute type -> the running product along R
    scan_affine: strided x [A, R, C], factors [A, R - 1, C] of one float type -> y, like x
        y[:, 0] = x[:, 0], and y[:, r] = y[:, r - 1] * factors[:, r - 1] + x[:, r].
    gather_int64, scatter_int64, scatter_add_int64: as the primitives, with int64 indices
    softmax: x -> y; log: bool
    softmax_backward: y, dy -> dx; log: bool
    norm: x, weight?, bias? -> y; centered: bool; eps
        Layer norm if centered, else RMS norm.
    norm_backward: x, weight?, dy -> dx, dweight?, dbias?; NormBackward; eps
    cross_entropy: logits [N, V], dense int32 targets [N] -> losses [N], counted [N]; ignored: int
        Both outputs are 0 where the target is `ignored`; elsewhere `counted` is 1.
    cross_entropy_backward: logits, targets, strided dlosses [N] -> dlogits; ignored: int
    attention: q, k, v, spans?, keep?, bias?, chosen? -> out, lse; Attention; scale
    attention_backward: the same inputs, out, lse, dout -> dq, dk, dv, dscores?; Attention; scale
    dropout_attention, dropout_attention_backward: the same two, with a last input, seeds, and
        the scalars boost and threshold after the scale. They have no `chosen`.
    sum_squares: dense tensors... -> the sum of all their squares, shape ()
    sum_squares_pair: dense tensors... -> [2], that sum and the one of their `LARGE` elements alone,
        each times `shrink(dtype)`. The second stands in for the first where that overflows.
    sum_squares_each: n dense tensors of one dtype -> [n], the sum of the squares of each
    elementwise_each: each member's inputs -> each member's outputs; Program; its scalars
        `elementwise` for several `members`, none of which touches another's outputs. A member's
        operands are dense vectors of one length, except that an input may have the shape () in all
        members. Each operand has one dtype in all members.
    optimizer_step: total_squares?, n gradients -> updated n parameters, n first moments unless
        "sgd", n second moments if "adamw"; kind: str; StepScalars. All are dense.
    mixed_step: as optimizer_step, with one or both of two additions. Further updated outputs are n
        float32 remainders of 16-bit parameters. total_squares is [2], as from sum_squares_pair, or
        [4], and then also holds the unbias1 and unbias2 to use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorlab.core.dtypes import DType, Scalar
from tensorlab.core.errors import DTypeError, InvalidIndexError, ShapeError
from tensorlab.core.layout import Layout, Shape, broadcast
from tensorlab.core.program import Program
from tensorlab.runtime.memory import Buffer

if TYPE_CHECKING:
    from tensorlab.runtime.work import Pass

PRIMITIVES = frozenset(
    {"elementwise", "reduce", "arg_reduce", "scan", "sort", "matmul"}
    | {"gather", "scatter", "scatter_add"}
)


class Request(NamedTuple):
    """An op on operands of known layouts. The kernel planned for it is cached and reused.

    `op` is the op's name. `inputs` and `outputs` have a `Layout` for each operand, or None for an
    absent one. `attrs` holds the op's settings, which `tensorlab.runtime.contract` describes.
    """

    op: str
    inputs: tuple[Any, ...]  # Layout, or None for an absent operand
    outputs: tuple[Any, ...]
    attrs: Any


@dataclass(frozen=True, slots=True)
class Kernel:
    """A request made ready to run.

    `run(launch)` queues one execution, which writes into the launch's output buffers. Profiles show
    it under `name`. A kernel never allocates: it asks for `scratch` bytes instead.
    """

    name: str
    run: Callable[[Launch], None]
    scratch: int = 0  # bytes of working memory, passed as one more buffer after the outputs
    launches: int = 1  # device kernels that one run queues
    vendor_gemms: int = 0  # how many of those a vendor library runs
    #: What it was planned for, which gives its work. The engine fills this in.
    request: Request | None = field(default=None, kw_only=True, compare=False)
    #: The work of each device kernel, if the backend knows more than the request tells.
    passes: tuple[Pass, ...] = field(default=(), kw_only=True, compare=False)
    #: Pairs of operands, by position, for which sharing a buffer makes the kernel slower.
    apart: tuple[tuple[int, int], ...] = field(default=(), kw_only=True, compare=False)
    #: What one run exchanges with other ranks, if it is a collective. The engine fills this in.
    collective_bytes: int = field(default=0, kw_only=True, compare=False)


class Launch:
    """One execution of a kernel.

    `buffers` and `offsets` list the inputs, then the outputs, then any scratch memory. A buffer's
    `block` came from `allocate_block`, and an offset counts elements. `scalars` are the numbers
    that may change without a new kernel, such as a learning rate.
    """

    __slots__ = ("buffers", "kernel", "offsets", "scalars")

    def __init__(
        self,
        kernel: Kernel,
        buffers: Sequence[Buffer | None],
        offsets: Sequence[int],
        scalars: Sequence[Scalar] = (),
    ) -> None:
        self.kernel = kernel
        self.buffers = buffers
        self.offsets = offsets
        self.scalars = scalars


def members(
    program: Program, inputs: Sequence[Any], outputs: Sequence[Any]
) -> list[tuple[Sequence[Any], Sequence[Any]]]:
    """The inputs and the outputs of each member of an `elementwise_each`."""
    writes = len(program.stored)
    count = len(outputs) // writes
    reads = len(inputs) // count
    return [
        (inputs[n * reads : (n + 1) * reads], outputs[n * writes : (n + 1) * writes])
        for n in range(count)
    ]


class Indexing(NamedTuple):
    """The attrs of `gather`, `scatter` and `scatter_add`."""

    label: str  # the user's op, for the error message
    wrap: bool  # whether -N..-1 count from the end, rather than being out of range


class Fault(str):
    """A label that is the whole message: its gather only checks a condition on the device."""


class _FaultError(ShapeError, InvalidIndexError):
    """What the same check raises on the host, and what a device's error flag raises."""


class Overflow(Fault):
    """A fault that says that an integer result does not fit its type."""


class _OverflowError(DTypeError, InvalidIndexError, OverflowError):
    """As `_FaultError`, for an `Overflow`. Code written for the array API expects the builtin."""


def bad_index(label: str, size: int, value: int | None = None) -> InvalidIndexError:
    """The error that a kernel raises for an index outside an axis of `size`.

    `label` is the request's `attrs.label`. Give the index as `value` if the device reports it.

    >>> print(tl.plugin.bad_index("take", 4, 7))
    take: index 7 is out of range for an axis of size 4
    """
    if isinstance(label, Fault):
        return (_OverflowError if isinstance(label, Overflow) else _FaultError)(label)
    which = "an index" if value is None else f"index {value}"
    return InvalidIndexError(f"{label}: {which} is out of range for an axis of size {size}")


class Gemm(NamedTuple):
    """A float matmul whose result goes through an elementwise program before it is stored.

    a and b are rounded to `operands` first. Input 0 of `epilogue` is the product in its compute
    type; inputs 1... are the extras, which broadcast to the dense outputs. The epilogue does not
    use `index`. `panels`, if given, is a dense copy of a 2-D b as [ceil(N / W), K, W], with zeros
    past N, where W is the backend's `panel_width`. The rows of an output in one of the backend's
    `product_types` may be padded.
    """

    operands: DType
    epilogue: Program


THIN = 8  # rows or columns, up to which a product is bound by reading its other operand


def padded_length(length: int) -> int:
    """The pitch for rows of halves: whole 16 bytes, and whole cache lines if that costs little."""
    step = 64 if length >= 1024 and length % 8 else 8
    return -(-length // step) * step


class Product(NamedTuple):
    """The sizes of a matmul or gemm. It has at most two batch axes, which a and b broadcast to."""

    batch: tuple[int, int]
    m: int
    n: int
    k: int
    a_strides: Shape  # along both batch axes, m and k
    b_strides: Shape  # along both batch axes, k and n

    @staticmethod
    def of(request: Request) -> Product:
        a: Layout = request.inputs[0]
        b: Layout = request.inputs[1]
        outer, inner, m, n = (1, 1, *request.outputs[0].shape)[-4:]
        k = a.shape[-1]
        a, b = broadcast(a, (outer, inner, m, k)), broadcast(b, (outer, inner, k, n))
        return Product((outer, inner), m, n, k, a.strides, b.strides)


class NormBackward(NamedTuple):
    centered: bool
    dweight: DType | None  # the gradient's dtype, or None if it is not wanted
    dbias: DType | None


class Attention(NamedTuple):
    """softmax(scale * q k^T + bias) v over the keys that each query sees.

    q, dq: [B, Tq, H, D] and k, v, dk, dv: [B, Tk, Hkv, D], of one dtype, with stride 1 along D.
    Query head h uses key head h // (H // Hkv). out, dout: dense, like q. lse: dense [B, H, Tq] in
    the compute type, the log of each softmax's denominator. Query i sees key j if all of these
    that are given hold:

    - j <= i + `diagonal`
    - spans[b, i, 0] <= j < spans[b, i, 1]. spans is int32 [B, Tq, 2], within 0..Tk, and neither
      bound falls as i rises. An end at or before its start is an empty span.
    - keep[b, h, i, j], which is bool [B, H, Tq, Tk]
    - j // `chunk` is i // `chunk` or is in chosen[b, i, h, :]. chosen is dense int32
      [B, Tq, H, top_k] and holds distinct earlier chunks, or -1. It comes with `diagonal` 0 and
      with no other mask or bias.

    bias is [B, H, Tq, Tk] in the compute type, as is dscores, its dense gradient. A query that
    sees no key, or only scores of -inf, has out 0, lse +inf and no gradient. A key or value that
    no query sees has no effect on any result, even if it is NaN.

    Dropout multiplies a weight of the softmax by `boost` if x >= `threshold`, and by 0 otherwise.
    seeds is dense uint32 [B, H, Tq, 2], and in uint32, with the constants of MurmurHash3:

        x = seeds[b, h, i, 0] + j * seeds[b, h, i, 1]
        x = (x ^ x >> 16) * 0x85EBCA6B
        x = (x ^ x >> 13) * 0xC2B2AE35
    """

    diagonal: int | None
    chunk: int = 0


DROPOUT_FLOPS = 10  # for each score of `Attention`: its three lines, a comparison and a choice
MOMENTS = {"sgd": 0, "momentum": 1, "nesterov": 1, "adamw": 2}  # how many each kind of step keeps
LARGE = 2.0**32  # elements up to this are too small to count in a sum of squares that overflows


def shrink(dtype: DType) -> float:
    """What a vector of this compute type is multiplied by, to square its norm if that is finite."""
    return 2.0**-512 if dtype.itemsize == 8 else 2.0**-64


class StepScalars(NamedTuple):
    """The launch scalars of `optimizer_step`, worked out on the host in double precision.

    With total_squares given, nothing changes unless the norm that it stands for is finite, and g is
    scaled by max_norm / norm if that is below 1. Then

        g += l2 * p
        sgd:       d = g
        momentum:  d = m = beta1 * m + g
        adamw:     m = beta1 * m + rest1 * g;  v = beta2 * v + rest2 * g * g
                   d = m * unbias1 / (sqrt(v * unbias2) + eps)
        p = p * keep - lr * d

    With a remainder r, p starts as p + r if that rounds to p, and r ends as what rounding p loses.
    """

    lr: float
    keep: float = 1.0
    l2: float = 0.0
    beta1: float = 0.0
    rest1: float = 0.0
    beta2: float = 0.0
    rest2: float = 0.0
    eps: float = 0.0
    unbias1: float = 1.0
    unbias2: float = 1.0
    max_norm: float = 0.0
