"""Einstein summation, as a chain of batched matrix products, the smallest first."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensorlab.core import dtypes
from tensorlab.core.errors import InvalidValueError, ShapeError
from tensorlab.core.labels import labelled
from tensorlab.core.layout import strided
from tensorlab.engine.formula import Formula
from tensorlab.engine.replays import replayed
from tensorlab.engine.state import state
from tensorlab.engine.tensor import Tensor, check_tensor, seen_as
from tensorlab.ops.arrays import reductions
from tensorlab.ops.arrays.summed import summed
from tensorlab.ops.arrays.views import broadcast_to, part, permute_dims, reshape
from tensorlab.ops.linalg.matmul import matmul

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[str]  # a letter for each axis; the axes of an ellipsis are numbered from the right


@replayed
@labelled
def einsum(subscripts: str, *operands: Tensor) -> Tensor:
    """Sum products of `operands` over the axes that `subscripts` labels, as NumPy does.

    Each letter names an axis, and `...` stands for any others. Letters that are missing after `->`
    are summed over. Without `->`, the result has the letters that occur once, in alphabetical
    order. The operands are multiplied in pairs, and the pair with the smallest result goes first.

    >>> tl.einsum("bij,bjk->bik", tl.ones((5, 2, 3)), tl.ones((5, 3, 4))).shape
    (5, 2, 4)
    """
    tensors = [check_tensor("einsum", "each operand", x) for x in operands]
    labels, output = _parse(subscripts, tensors)
    sizes: dict[str, int] = {}
    for x, names in zip(tensors, labels, strict=True):
        for name, n in zip(names, x.shape, strict=True):
            if n != 1 and sizes.get(name, 1) not in (1, n):
                raise ShapeError(f"einsum: axis {name!r} has sizes {sizes[name]} and {n}")
            sizes[name] = sizes.get(name, 1) if n == 1 else n
    terms = [_diagonal(x, names, sizes) for x, names in zip(tensors, labels, strict=True)]
    while len(terms) > 1:
        first, second, later = _next_pair(terms, output, sizes)
        terms[first] = _contract(terms[first], terms.pop(second), later, sizes)
    return _arranged(_summed(terms[0], output), output)


def _next_pair(
    terms: Sequence[_Term], output: Sequence[str], sizes: dict[str, int]
) -> tuple[int, int, set[str]]:
    """The two terms with the smallest product, and the labels that it has to keep."""
    uses = Counter(itertools.chain(output, *(term.labels for term in terms)))

    def outcome(first: int, second: int) -> tuple[int, int, int, int, set[str]]:
        own = Counter(terms[first].labels + terms[second].labels)
        kept = {name for name, count in own.items() if uses[name] > count}
        size, work = (math.prod(sizes[name] for name in names) for names in (kept, own))
        return size, work, first, second, kept

    return min(itertools.starmap(outcome, itertools.combinations(range(len(terms)), 2)))[2:]


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = str(subscripts).replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(_TERM.fullmatch(term) for term in (*terms, right)):
        raise InvalidValueError(f"einsum: cannot read {subscripts!r}; write it as 'ij,jk->ik'")
    if len(terms) != len(tensors):
        raise ShapeError(f"einsum: {subscripts!r} names {len(terms)} operands, got {len(tensors)}")
    labels, hidden = [], 0
    for term, x in zip(terms, tensors, strict=True):
        extra = x.ndim - len(term.replace(".", ""))
        if extra < 0 or (extra and "." not in term):
            raise ShapeError(f"einsum: {term!r} does not fit shape {x.shape}")
        labels.append(_labels(term, extra))
        hidden = max(hidden, extra)
    counts = Counter(left.replace(",", "").replace(".", ""))
    if not arrow:
        right = "..." + "".join(sorted(name for name, count in counts.items() if count == 1))
    letters = right.replace(".", "")
    if len(set(letters)) != len(letters) or not set(letters) <= set(counts):
        raise InvalidValueError(f"einsum: the output {right!r} must use input labels, once each")
    return labels, _labels(right, hidden)


def _labels(term: str, extra: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *(f"...{n}" for n in reversed(range(extra if dots else 0))), *after]


def _diagonal(x: Tensor, labels: list[str], sizes: dict[str, int]) -> _Term:
    """`x` at its full size, with one axis for each distinct label."""
    x = broadcast_to(x, [sizes[name] for name in labels])
    distinct = list(dict.fromkeys(labels))

    def select(t: Tensor) -> Tensor:
        pairs = list(zip(labels, t._layout.strides, strict=True))
        strides = tuple(sum(s for label, s in pairs if label == name) for name in distinct)
        return seen_as(t, strided(t.dtype, tuple(sizes[name] for name in distinct), strides))

    return _Term(x if distinct == labels else part("einsum", x, select), distinct)


def _summed(term: _Term, wanted: Collection[str]) -> _Term:
    axes = [axis for axis, name in enumerate(term.labels) if name not in wanted]
    tensor = reductions.sum(term.tensor, axes) if axes else term.tensor
    return _Term(tensor, [name for name in term.labels if name in wanted])


def _arranged(term: _Term, order: Sequence[str]) -> Tensor:
    return permute_dims(term.tensor, [term.labels.index(name) for name in order])


_TIMES = Formula(lambda a, b: a * b, "einsum")


def _are_plain_floats(a: Tensor, b: Tensor) -> bool:
    """Whether a product would neither check them for overflow nor round them for autocast."""
    return a.dtype in dtypes.FLOATS and b.dtype in dtypes.FLOATS and state.autocast is None


def _contract(a: _Term, b: _Term, later: set[str], sizes: dict[str, int]) -> _Term:
    a = _summed(a, later | set(b.labels))
    b = _summed(b, later | set(a.labels))
    batch = [name for name in a.labels if name in b.labels and name in later]
    inner = [name for name in a.labels if name in b.labels and name not in later]
    rows = [name for name in a.labels if name not in b.labels]
    cols = [name for name in b.labels if name not in a.labels]

    if batch and not rows and not cols and _are_plain_floats(a.tensor, b.tensor):  # dot products
        dtype = dtypes.promote(a.tensor.dtype, b.tensor.dtype)
        axes = tuple(map(a.labels.index, inner))
        return _Term(summed(_TIMES, dtype, a.tensor, _arranged(b, a.labels), axes=axes), batch)

    def grouped(term: _Term, *groups: list[str]) -> Tensor:
        arranged = _arranged(term, [name for group in groups for name in group])
        return reshape(arranged, [math.prod(sizes[name] for name in group) for group in groups])

    result = matmul(grouped(a, batch, rows, inner), grouped(b, batch, inner, cols))
    labels = [*batch, *rows, *cols]
    return _Term(reshape(result, [sizes[name] for name in labels]), labels)
