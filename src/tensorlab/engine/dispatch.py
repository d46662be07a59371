"""Declares the ops that backends run, and turns a call into a Launch.

An Op knows nothing of autograd. The public function around it checks the arguments and records
the gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tensorlab.core.dtypes import DType, Scalar
from tensorlab.core.errors import UnsupportedError
from tensorlab.core.labels import Role, profiled_as
from tensorlab.core.layout import Layout
from tensorlab.core.program import Program
from tensorlab.engine.shortcuts import shortcut
from tensorlab.engine.state import changed, state
from tensorlab.engine.table import table
from tensorlab.engine.tensor import Tensor, same_backend, view
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.contract.kernels import Kernel, Launch, Request
from tensorlab.runtime.interface import runtime_of
from tensorlab.runtime.memory import Buffer
from tensorlab.runtime.work import OpRequest, Work

Operands: TypeAlias = Sequence[Tensor | None]

_MAX_PLANS = 8192

#: The types that this process has computed with. Backward looks for float16 only if it is here.
used_dtypes: set[DType] = set()


class Call(NamedTuple):
    """What a decomposition is given. `out` is set if the caller chose where results go."""

    inputs: Sequence[Any]
    attrs: Any
    scalars: Sequence[Any]
    out: Sequence[Any] | None


class Plan(NamedTuple):
    """The cached outcome of checking a call and choosing its kernel."""

    outputs: tuple[Layout | None, ...]
    kernel: Kernel | None  # None: decompose, unless there is nothing to compute
    idle: bool  # every output is empty, or there is nothing to update it with


class Op:
    """An op of `runtime.contract`.

    `infer(attrs, *input layouts)` checks them and gives the dense output layouts. `decompose`
    computes the outputs from other ops, in any layout and float type; a primitive has none.
    `work(request)` counts the least arithmetic and memory traffic that any kernel for it needs.

    The other options say what the compiler and the checker may do with it:
    - `updates`: it reads its outputs too, and is always given `out`.
    - `checks_indices`: it may raise for a bad index, so it runs even if nothing reads its outputs.
    - `pointwise_from`: the inputs from this position on are read only where the output is written,
      so an output may take the memory of one.
    - `padded_from`: the operands from this position on may have padding after each row.
    - `panels`: the position of an optional input whose order suits only one `panel_width`.
    """

    #: Whether other ranks take part. It then always runs, and stays out of a device's graphs.
    is_collective = False

    def __init__(
        self,
        name: str,
        infer: Callable[..., Sequence[Layout | None]] | None = None,
        decompose: Callable[[Call], Operands] | None = None,
        *,
        work: Callable[[Request], Work],
        updates: bool = False,
        checks_indices: bool = False,
        pointwise_from: int | None = None,
        padded_from: int | None = None,
        panels: int | None = None,
    ) -> None:
        self.name = name
        self.infer = infer
        self.decompose = decompose
        self.work = work
        self.updates = updates
        self.checks_indices = checks_indices
        self.pointwise_from = pointwise_from
        self.padded_from = padded_from
        self.panels = panels

    @profiled_as(Role.FORMULA)
    def __call__(
        self,
        inputs: Operands,
        attrs: Any = None,
        scalars: Sequence[Scalar] = (),
        out: Operands | None = None,
    ) -> tuple[Tensor, ...]:
        """Queue the op. An output that `infer` leaves out is None in the result."""
        results = rerun(self, inputs, attrs, scalars, out)
        if results is not None:
            return results
        interceptor = state.interceptor
        if interceptor is not None:
            return interceptor(self, inputs, attrs, scalars, out)
        return self.run(inputs, attrs, scalars, out)

    def run(
        self, inputs: Operands, attrs: Any, scalars: Sequence[Scalar], out: Operands | None
    ) -> tuple[Tensor, ...]:
        # One pass over the operands, and one cache look-up. `rerun` builds the same key.
        key: list[Any] = [self, attrs, len(inputs)]
        buffers: list[Buffer | None] = []
        offsets = []
        first = None
        for x in inputs if out is None else (*inputs, *out):
            if x is None:
                key.append(None)
                buffers.append(None)
                offsets.append(0)
                continue
            buffer = x._buffer
            if first is None:
                first, runtime = x, buffer.runtime
            elif buffer.runtime is not runtime:
                runtime = runtime_of(same_backend(self.label(attrs), first, x))
                first = x if buffer.runtime is runtime else first
            if buffer.deferred is not None:
                buffer = buffer.ready()
            key.append(x._layout)
            buffers.append(buffer)
            offsets.append(x._offset)

        plan: Plan | None = runtime.plans.get(tuple(key))
        if plan is None:
            given = None if out is None else key[3 + len(inputs) :]
            plan = self.planned(runtime.backend, key[3 : 3 + len(inputs)], attrs, given)
        layouts, kernel, idle = plan
        # Marked here, not at the launch, so that every backend counts the same waits.
        runtime.issued.work = True
        if kernel is None and not idle:
            return self._decomposed(Call(inputs, attrs, scalars, out), layouts)
        if state.find_origin is not None and state.origin is None:
            # One walk of the stack serves the allocations and the launch.
            state.origin = state.find_origin()
            try:
                return self.run(inputs, attrs, scalars, out)
            finally:
                state.origin = None

        results: list[Any] = []
        if out is None:
            for layout in layouts:
                if layout is None:
                    results.append(None)
                    buffers.append(None)
                else:
                    buffer = runtime.allocate(layout.nbytes)
                    results.append(view(buffer, layout, 0))
                    buffers.append(buffer)
                offsets.append(0)
        else:
            for x in out:
                results.append(x)
                if x is not None:
                    x._buffer.version += 1
        if kernel is not None:
            if kernel.scratch:
                buffers.append(runtime.allocate(kernel.scratch))
                offsets.append(0)
            runtime.submit(Launch(kernel, buffers, offsets, scalars))
        return tuple(results)

    def planned(
        self,
        backend: Backend,
        inputs: Sequence[Layout | None],
        attrs: Any,
        outputs: Sequence[Layout | None] | None,
    ) -> Plan:
        """`plan`, through the backend's cache."""
        key = (self, attrs, len(inputs), *inputs, *(outputs or ()))
        plans = runtime_of(backend).plans
        plan: Plan | None = plans.get(key)
        if plan is None:
            plan = self.plan(backend, inputs, attrs, outputs)
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plans[key] = plan
        return plan

    def plan(
        self,
        backend: Backend,
        inputs: Sequence[Layout | None],
        attrs: Any,
        outputs: Sequence[Layout | None] | None,
    ) -> Plan:
        """Check the operands and ask the backend for a kernel."""
        if outputs is None:
            assert self.infer is not None
            outputs = self.infer(attrs, *inputs)
        operands = [layout for layout in (*inputs, *outputs) if layout is not None]
        used_dtypes.update(layout.dtype for layout in operands)
        for layout in operands:
            runtime_of(backend).check_dtype(self.label(attrs), layout.dtype)
        for step in attrs.steps if isinstance(attrs, Program) else ():
            if step.dtype.itemsize == 8:  # uint32 + int32 is int64, whatever is stored in the end
                runtime_of(backend).check_dtype(self.label(attrs), step.dtype)
        nothing_to_add = self.updates and not any(layout and layout.size for layout in inputs)
        if nothing_to_add or not any(layout and layout.size for layout in outputs):
            return Plan(tuple(outputs), None, idle=True)
        kernel = None
        if all(layout.size for layout in operands):
            request = OpRequest(self.name, tuple(inputs), tuple(outputs), attrs)
            request.count_work = self.work
            kernel = runtime_of(backend).plan(request)
            if kernel is not None and kernel.request is not request:
                kernel = replace(kernel, request=request)
        if kernel is None and self.decompose is None:
            raise UnsupportedError(
                f"{self.label(attrs)}: {backend.name} has no {self.name} kernel for {operands}"
            )
        return Plan(tuple(outputs), kernel, idle=False)

    def label(self, attrs: Any) -> str:
        """The name that a user knows this call by."""
        return str(getattr(attrs, "name", None) or getattr(attrs, "label", self.name))

    def _decomposed(self, call: Call, layouts: Sequence[Layout | None]) -> tuple[Tensor, ...]:
        assert self.decompose is not None
        with changed(grad_enabled=False, autocast=None):
            results: list[Any] = list(self.decompose(call))
            # What follows must not depend on whether the backend had a fused kernel.
            for position, (result, layout) in enumerate(zip(results, layouts, strict=True)):
                if layout is None:
                    results[position] = None
                elif call.out is not None:
                    if result is not call.out[position]:
                        table.copy_into(call.out[position], result)
                    results[position] = call.out[position]
                elif result.dtype != layout.dtype or not _is_fresh(result, call.inputs):
                    results[position] = table.converted(result, layout.dtype)
        return tuple(results)


@shortcut
def rerun(
    op: Op, inputs: Operands, attrs: Any, scalars: Sequence[Scalar], out: Operands | None, /
) -> tuple[Tensor, ...] | None:
    """Call `op`, if that is the usual case. None if it is not, and nothing has been done."""
    return None


def _is_fresh(x: Tensor, inputs: Operands) -> bool:
    return owns_buffer(x) and all(y is None or y._buffer is not x._buffer for y in inputs)


def owns_buffer(x: Tensor) -> bool:
    """Whether `x` is dense and covers its whole buffer."""
    return x._layout.contiguous and x._layout.nbytes == x._buffer.nbytes


@contextmanager
def part_of_transfer(backend: Backend) -> Iterator[None]:
    """Ops inside only arrange data for a transfer, so they do not make the next wait count."""
    issued = runtime_of(backend).issued.work
    try:
        yield
    finally:
        runtime_of(backend).issued.work = issued
