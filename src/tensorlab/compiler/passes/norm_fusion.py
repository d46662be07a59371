"""Merges into a norm the passes next to it, where the backend has a kernel for the whole.

Forward, these are the sum that makes its input and the rounding of its result. Backward, they are
the sum with the residual's gradient, the rounding of that, and a bias's gradient.

In decoding a norm is too small for a launch, so it joins the products that read it instead. So
does the sum with the residual after a product, or the write of the products to a KV cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorlab.compiler.steps import Ref, Role, Slot, Step
from tensorlab.core.dtypes import HALVES, float32
from tensorlab.core.layout import dense
from tensorlab.engine.dispatch import Op
from tensorlab.ops.attention.decoding import CACHE_WRITE, PROJECTIONS
from tensorlab.ops.attention.fused_projections import CACHED_PROJECTIONS, FUSED_PROJECTIONS
from tensorlab.ops.layers.fused_norms import ADD_NORM, ADD_NORM_BACKWARD
from tensorlab.ops.layers.norms import NORM, NORM_BACKWARD
from tensorlab.ops.quantization.kernels import QUANTIZED_LINEAR
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.contract.decoding import FusedProjections, Projections
from tensorlab.runtime.contract.norm_fusion import AddNorm, AddNormBackward


def with_norms_fused(backend: Backend, steps: Sequence[Step]) -> list[Step]:
    merger = _Merger(backend, steps)
    for position, step in enumerate(merger.steps):
        if step is None or merger.products(position):
            continue
        if step.op is NORM_BACKWARD:
            merger.backward(position)
        elif step.op is NORM or _is_mixed_sum(step) or merger.is_quantized_sum(step):
            merger.forward(position)
    return [step for step in merger.steps if step is not None]


def _is_same(a: Ref | None, b: Ref) -> bool:
    """Whether both are the same dense elements."""
    return (
        a is not None
        and (a.slot, a.offset, a.layout.dtype) == (b.slot, b.offset, b.layout.dtype)
        and a.layout.size == b.layout.size
        and a.layout.contiguous
        and b.layout.contiguous
    )


def _computes(step: Step, *ops: str) -> bool:
    """Whether `step` is a program of just these nodes, on dense operands of one size."""
    if step.op is None or step.op.name != "elementwise" or len(step.outputs) > 1:
        return False
    layouts = [ref.layout for ref in step.operands()]
    return (
        tuple(node.op for node in step.attrs.steps) == ops
        and len(step.inputs) == ops.count("input")
        and all(x.contiguous and x.size == layouts[0].size for x in layouts)
        and all(x.dtype == float32 or x.dtype in HALVES for x in layouts)
    )


def _is_sum(step: Step) -> bool:
    return _computes(step, "input", "input", "add")


def _is_mixed_sum(step: Step) -> bool:
    """Of a half and a float32. Any other sum costs less in the product that makes its term."""
    if not _is_sum(step):
        return False
    sizes = [ref.layout.dtype.itemsize for ref in step.operands()]
    return sizes in ([2, 4, 4], [4, 2, 4])


def _is_product(step: Step) -> bool:
    return step.op is PROJECTIONS or step.op is QUANTIZED_LINEAR


def _is_rounding(step: Step) -> bool:
    sizes = [ref.layout.dtype.itemsize for ref in step.operands()]
    return sizes == [4, 2] and _computes(step, "input")


class _Merger:
    """A merged step takes the place of its first part, so the others move up to that."""

    def __init__(self, backend: Backend, steps: Sequence[Step]) -> None:
        self._backend = backend
        self.steps: list[Any] = list(steps)  # None where a step has moved away
        self._readers: defaultdict[Slot, set[int]] = defaultdict(set)
        self._writers: defaultdict[Slot, set[int]] = defaultdict(set)
        for position in range(len(steps)):
            self._index(position, set.add)

    def is_quantized_sum(self, step: Step) -> bool:
        """Whether it adds the result of a quantized product, which has no epilogue to do that."""
        if not _is_sum(step) or len({ref.layout.dtype for ref in step.operands()}) > 1:
            return False
        makers = (self.steps[at] for ref in step.reads() for at in self._writers[ref.slot])
        return any(maker.op is QUANTIZED_LINEAR for maker in makers)

    def products(self, first: int) -> bool:
        """Merges products with their norm and with what follows. Says whether it did."""
        parts, step = [first], self.steps[first]
        x, parameters, centered, scalars = step.inputs[:1], [None, None], None, ()
        if step.op is NORM:
            (y,), parameters, centered, scalars = (
                step.outputs,
                step.inputs[1:],
                step.attrs,
                step.scalars,
            )

            def multiplies(other: Step) -> bool:
                if not (_is_product(other) and _is_same(other.inputs[0], y)):
                    return False
                is_alone = sum(ref.slot is y.slot for ref in other.reads()) == 1
                return is_alone and next(other.reads()).layout.shape[1] == y.layout.shape[-1]

            if not self._is_private(y) or x[0].layout.dtype != y.layout.dtype:
                return False
            step = self._take(parts, y, multiplies)
        if step is None or not _is_product(step):
            return False
        is_one = step.op is QUANTIZED_LINEAR
        attrs = FusedProjections(
            Projections((step.attrs,), False) if is_one else step.attrs, centered
        )
        op, outputs, after = FUSED_PROJECTIONS, list(step.outputs), [None]
        made = outputs[0]

        def adds_to_it(other: Step) -> bool:
            dtypes = {ref.layout.dtype for ref in other.operands()}
            is_once = sum(ref.slot is made.slot for ref in other.reads()) == 1
            return _is_sum(other) and is_once and len(dtypes) == 1

        def writes_them(other: Step) -> bool:
            return other.op is CACHE_WRITE and all(map(_is_same, other.inputs, outputs))

        if is_one and self._is_private(made) and (added := self._take(parts, made, adds_to_it)):
            addend = next(ref for ref in added.reads() if ref.slot is not made.slot)
            after, outputs = ([_shaped(ref, made.layout.shape)] for ref in (addend, *added.outputs))
        elif len(outputs) == 3 and (write := self._take(parts, made, writes_them)):
            op, attrs = CACHED_PROJECTIONS, attrs._replace(indexing=write.attrs)
            after, outputs = [None, *write.inputs[3:]], [*outputs, *write.outputs]
        rows = _shaped(x[0], step.inputs[0].layout.shape)
        inputs = [rows, *step.inputs[1:], *parameters, *after]
        return self._merge(parts, replace(step, scalars=scalars), op, attrs, inputs, outputs)

    def forward(self, first: int) -> None:
        parts, step = [first], self.steps[first]
        x, addend, total = step.inputs[0], None, None
        if step.op is not NORM:
            x, addend = sorted(step.inputs, key=lambda ref: -ref.layout.dtype.itemsize)
            total = made = step.outputs[0]
            step = self._take(parts, made, lambda s: s.op is NORM and _is_same(s.inputs[0], made))
            if step is None:
                return
        y = step.outputs[0]
        if self._is_private(y) and (rounding := self._take(parts, y, _is_rounding)):
            y = rounding.outputs[0]
        attrs = AddNorm(step.attrs, y.layout.dtype)
        shape = step.inputs[0].layout.shape
        x, addend, y, total = (_shaped(ref, shape) for ref in (x, addend, y, total))
        self._merge(parts, step, ADD_NORM, attrs, [x, addend, *step.inputs[1:]], [y, total])

    def backward(self, first: int) -> None:
        parts, step = [first], self.steps[first]
        (dx, dweight, dbias), addend = step.outputs, None
        shape, own = dx.layout.shape, dx

        def adds_to_it(other: Step) -> bool:
            if not _is_sum(other) or sum(ref.slot is own.slot for ref in other.reads()) != 1:
                return False
            out = next(other.writes())
            return out.layout.dtype == own.layout.dtype and (
                _is_same(out, own) or self._is_private(own)
            )

        def sums_rows(other: Step) -> bool:
            lines = (1, own.layout.size // shape[-1], shape[-1])
            is_sum = other.op is not None and other.op.name == "reduce" and other.attrs == "sum"
            return is_sum and next(other.reads()).layout.shape == lines

        if added := self._take(parts, dx, adds_to_it):
            addend = next(ref for ref in added.reads() if ref.slot is not own.slot)
            dx = added.outputs[0]
        rounding = self._take(parts, dx, _is_rounding)
        rounded = rounding and rounding.outputs[0]
        summing = self._take(parts, rounded or dx, sums_rows)
        sums = _shaped(summing and summing.outputs[0], shape[-1:])
        outputs = [_shaped(dx, shape), _shaped(rounded, shape), dweight, dbias, sums]
        attrs = AddNormBackward(step.attrs.centered, *(x and x.layout.dtype for x in outputs[1:]))
        inputs = [*step.inputs, _shaped(addend, shape)]
        self._merge(parts, step, ADD_NORM_BACKWARD, attrs, inputs, outputs)

    def _is_private(self, ref: Ref) -> bool:
        """Whether one step writes it, one reads it, and nothing else sees it."""
        once = len(self._readers[ref.slot]) == len(self._writers[ref.slot]) == 1
        return once and ref.slot.role is Role.TEMPORARY

    def _take(self, parts: list[int], ref: Ref, suits: Callable[[Step], bool]) -> Any:
        """The first later step that reads `ref`, suits, and can move up. It joins `parts`."""
        for position in sorted(x for x in self._readers[ref.slot] if x > parts[-1]):
            step = self.steps[position]
            if not (any(_is_same(x, ref) for x in step.inputs) and suits(step)):
                continue
            blockers = [self._writers[x.slot] for x in step.operands()]
            blockers += [self._readers[x.slot] for x in step.writes()]
            if step.has_effect():  # checks keep their order
                between = range(parts[0], position)
                blockers.append(
                    {x for x in between if self.steps[x] and self.steps[x].has_effect()}
                )
            if not any(parts[0] < x < position and x not in parts for xs in blockers for x in xs):
                parts.append(position)
                return step
        return None

    def _merge(
        self,
        parts: list[int],
        main: Step,
        op: Op,
        attrs: Any,
        inputs: Sequence[Ref | None],
        outputs: Sequence[Ref | None],
    ) -> bool:
        written = [ref.slot for ref in outputs if ref]
        # A sum may be stored over its addend. All else must lie apart.
        is_in_place = op is ADD_NORM_BACKWARD and inputs[3] == outputs[0]
        read = {ref.slot for ref in (inputs[:3] if is_in_place else inputs) if ref}
        if len(parts) == 1 or len(set(written) - read) < len(written):
            return False
        layouts = ([ref and ref.layout for ref in refs] for refs in (inputs, outputs))
        kernel = op.planned(self._backend, next(layouts), attrs, next(layouts)).kernel
        if kernel is not None:
            for position in parts:
                self._index(position, set.discard)
                self.steps[position] = None
            self.steps[parts[0]] = Step(
                op, attrs, inputs, outputs, main.scalars, kernel, main.origin
            )
            self._index(parts[0], set.add)
        return kernel is not None

    def _index(self, position: int, change: Callable[[set[int], int], None]) -> None:
        for ref in self.steps[position].reads():
            change(self._readers[ref.slot], position)
        for ref in self.steps[position].writes():
            change(self._writers[ref.slot], position)


def _shaped(ref: Ref | None, shape: tuple[int, ...]) -> Any:
    return ref and ref._replace(layout=dense(ref.layout.dtype, shape))
