"""Differences and grids, made of other ops and their gradients."""

from __future__ import annotations

from tensorlab.core import checks, dtypes
from tensorlab.core.errors import ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import as_axis, broadcast_shapes
from tensorlab.engine.replays import replayed
from tensorlab.engine.tensor import Tensor, check_tensor, same_backend
from tensorlab.ops.arrays.joining import concat
from tensorlab.ops.arrays.views import broadcast_to, reshape


@replayed
@labelled
def diff(
    x: Tensor,
    axis: int = -1,
    *,
    n: int = 1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The differences `x[i + 1] - x[i]` along `axis`, taken `n` times over.

    `prepend` and `append` are joined to `x` first. For bool, the result says where neighbours
    differ.
    """
    axis = as_axis("diff", axis, check_tensor("diff", "x", x).ndim)
    count = checks.size("diff", "n", n)
    if count == 0:  # as in NumPy, nothing is joined
        return x.copy()
    if prepend is not None or append is not None:
        x = concat([part for part in (prepend, x, append) if part is not None], axis)
    before = (slice(None),) * axis
    for _ in range(min(count, max(x.shape[axis], 1))):
        later, earlier = x[*before, 1:], x[*before, :-1]
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x


@labelled
def broadcast_arrays(*tensors: Tensor) -> list[Tensor]:
    """Read-only views of the tensors in their common shape."""
    op = "broadcast_arrays"
    shape = broadcast_shapes(op, [check_tensor(op, "each argument", x).shape for x in tensors])
    return [broadcast_to(x, shape) for x in tensors]


@labelled
def meshgrid(*vectors: Tensor, indexing: str = "xy") -> list[Tensor]:
    """Coordinate grids: each vector, repeated along the axes of all the others.

    For vectors of lengths `M` and `N`, each grid is `[N, M]` with `indexing="xy"`, as in NumPy.
    With `"ij"`, which is PyTorch's default, it is `[M, N]`.
    """
    op, axes = "meshgrid", list(range(len(vectors)))
    if checks.choice(op, "indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[1::-1]
    for x in vectors:
        same_backend(op, check_tensor(op, "each argument", x), vectors[0])
        if x.ndim != 1:
            raise ShapeError(f"{op}: each argument must have one axis, got shape {x.shape}")
    lines = [
        reshape(x, [x.size if axis == own else 1 for axis in range(len(axes))])
        for x, own in zip(vectors, axes, strict=True)
    ]
    return [x.copy() for x in broadcast_arrays(*lines)]
