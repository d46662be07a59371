"""The fused ops whose new pixels are weighted sums of old ones. The gradient is the adjoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tensorlab.core.layout import Layout, dense
from tensorlab.engine.autograd import record
from tensorlab.engine.dispatch import Call, Op, Operands
from tensorlab.engine.tensor import Tensor
from tensorlab.ops import tracing
from tensorlab.ops.arrays.creation import filled
from tensorlab.ops.layers.images import as_image, in_either_order, packed, seen_as_pixels
from tensorlab.runtime.contract.images import Resampling
from tensorlab.runtime.work import per_element


def _infer(how: Resampling, x: Layout) -> tuple[Layout]:
    return (dense(x.dtype, (x.shape[0], *(how.old if how.transposed else how.new), x.shape[3])),)


class Resampler(Op):
    """`by_steps(pixels, how)` computes the op from others, which record its gradient."""

    def __init__(self, name: str, by_steps: Callable[[Tensor, Resampling], Tensor]) -> None:
        super().__init__(name, _infer, self._decompose, work=per_element(4, of=1))
        self._by_steps = by_steps
        tracing.RULES[name] = self._traced

    def _decompose(self, call: Call) -> Operands:
        (x,), how = call.inputs, call.attrs
        if not how.transposed:
            return (self._by_steps(packed(x), how),)
        zeros = filled(x.device, x.dtype, (len(x), *how.old, x.shape[3]), 0)
        return tracing.pullback(self.name, lambda t: [self._by_steps(t, how)], [zeros], [True], [x])

    def _adjoint(self, dy: Tensor, how: Resampling) -> Tensor:
        return self((in_either_order(dy),), how._replace(transposed=not how.transposed))[0]

    def _traced(self, call: Call, needs: Any, gradients: Any) -> Iterator[tuple[int, Tensor]]:
        yield 0, self._adjoint(gradients[0], call.attrs)

    def apply(self, op: str, x: Tensor, axes: int, how: Resampling) -> Tensor:
        """A user's image, resampled. Without a kernel, the steps' own gradients are the faster."""
        pixels = in_either_order(seen_as_pixels(x, axes))
        if self.planned(x.device, (pixels._layout,), how, None).kernel is None:
            return as_image(self._by_steps(packed(pixels), how), x, axes)
        (y,) = self((pixels,), how)
        return as_image(record(op, y, (pixels,), lambda _, dy: (self._adjoint(dy, how),)), x, axes)
