"""Elementwise ops written as Python functions of `Expr`: traced once, with a derived gradient."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorlab.core import dtypes, expr
from tensorlab.core.derivatives import gradients
from tensorlab.core.dtypes import DType
from tensorlab.core.errors import DTypeError
from tensorlab.core.expr import Expr
from tensorlab.core.labels import Role, profiled_as
from tensorlab.core.layout import Layout, broadcast_shapes, dense
from tensorlab.core.program import Program, ordered, rewrite
from tensorlab.engine.autograd import record_all, tracking
from tensorlab.engine.dispatch import Operands
from tensorlab.engine.live_numbers import LiveNumber
from tensorlab.engine.memory_order import OrderKeeping
from tensorlab.engine.replays import new_elementwise, replay_or_call
from tensorlab.engine.tensor import Tensor, check_tensor, empty
from tensorlab.runtime.contract.kernels import Request
from tensorlab.runtime.work import Work, program_flops, streamed


def _infer(program: Program, *inputs: Layout) -> list[Layout]:
    shape = broadcast_shapes(program.name, [x.shape for x in inputs])
    return [dense(dtype, shape) for dtype in program.stored]


def _work(request: Request) -> Work:
    return streamed(request, program_flops(request.attrs) * request.outputs[0].size)


ELEMENTWISE = OrderKeeping("elementwise", _infer, pointwise_from=0, padded_from=0, work=_work)


class Int32(int):
    """A scalar argument that stays an int32, whatever the tensors' type."""


class UInt32(int):
    """A scalar argument that stays a uint32, whatever the tensors' type."""


class Backward(NamedTuple):
    """The gradients of a program's output for one choice of inputs that need them."""

    program: Program | None  # of the result's gradient and then the `saved` inputs
    saved: tuple[int, ...]
    sources: tuple[int | None, ...]  # per input: 0 for the gradient itself, or 1 + an output

    def run(self, gradient: Tensor, values: Operands, scalars: Sequence[Any]) -> Operands:
        program = self.program
        computed = ELEMENTWISE((gradient, *values), program, scalars) if program else ()
        results = (gradient, *computed)
        return [None if source is None else results[source] for source in self.sources]


def derived(
    forward: Program, output: int, needs: Sequence[bool], types: Sequence[DType]
) -> Backward:
    """The gradients that `needs` asks for, to be stored as `types`."""
    seed = expr.load(-1, forward.stored[output])
    found = gradients(forward.graph()[output], seed)
    computed = [i for i, need in enumerate(needs) if need and found.get(i) is not seed]
    outputs = [found[i] if i in found else seed * 0 for i in computed]
    saved = sorted({n.value for n in ordered(outputs) if n.op == "input" and n.value >= 0})
    positions = {old: new for new, old in enumerate([-1, *saved])}
    outputs = rewrite(
        outputs, lambda n: expr.load(positions[n.value], n.dtype) if n.op == "input" else n
    )
    stored = [types[i] for i in computed]
    program = Program(f"{forward.name}_backward", outputs, stored) if computed else None
    sources = tuple(
        (1 + computed.index(i) if i in computed else 0) if need else None
        for i, need in enumerate(needs)
    )
    return Backward(program, tuple(saved), sources)


class _Trace:
    """A function traced for one set of argument types."""

    def __init__(
        self, formula: Formula, kinds: Sequence[Any], stored: Sequence[DType] | None
    ) -> None:
        self.inputs = [kind for kind in kinds if isinstance(kind, np.dtype)]
        common = functools.reduce(dtypes.promote, self.inputs or stored or (), dtypes.bool_)
        free = [k for k in kinds if isinstance(k, type) and not issubclass(k, (Int32, UInt32))]
        common = functools.reduce(dtypes.promote_scalar, free, common)

        args: list[Expr] = []
        scalar_types: list[DType] = []
        for kind in kinds:
            if isinstance(kind, np.dtype):
                loaded = expr.load(len(args) - len(scalar_types), kind)
                is_unsigned = kind == dtypes.uint8 and common == dtypes.uint32  # it loads as int32
                args.append(expr.cast(loaded, common) if is_unsigned else loaded)
            else:
                scalar_types.append(_scalar_type(kind, common))
                args.append(expr.scalar(len(scalar_types) - 1, scalar_types[-1]))
        result = formula.function(*args)
        several = isinstance(result, tuple) and stored is not None
        outputs = [expr.unify(value)[0] for value in (result if several else [result])]
        stored = stored or [_result_type(outputs[0].dtype, common)]
        self.program = Program(formula.__name__, outputs, stored)
        self.differentiable = len(stored) == 1 and stored[0] in dtypes.FLOATS
        # A Python integer must fit the integer result, or else the type that it is compared in.
        narrow = common == stored[0]
        self.limits = [
            (position, common if narrow and dtype == dtypes.compute_type(common) else dtype)
            for position, dtype in enumerate(scalar_types)
            if dtype in dtypes.INTEGERS
        ]
        self._backward: dict[tuple[bool, ...], Backward] = {}

    def record(self, outputs: Sequence[Tensor], inputs: list[Tensor], scalars: list[Any]) -> None:
        needs = tuple([x._tracked for x in inputs])
        if needs not in self._backward:
            self._backward[needs] = derived(self.program, 0, needs, self.inputs)
        backward = self._backward[needs]

        def rule(needs: Any, gradient: Tensor, *values: Tensor) -> Operands:
            return backward.run(gradient, values, scalars)

        record_all(self.program.name, outputs, inputs, rule, [inputs[i] for i in backward.saved])


def _scalar_type(kind: type, common: DType) -> DType:
    if issubclass(kind, (Int32, UInt32)):
        return dtypes.int32 if issubclass(kind, Int32) else dtypes.uint32
    return dtypes.compute_type(common)


def _result_type(computed: DType, common: DType) -> DType:
    """The operands' common type, if the result was computed in it; else the computed type."""
    return common if dtypes.compute_type(common) == computed else computed


class Formula:
    """An elementwise op. It takes tensors, which broadcast, and Python numbers."""

    __name__: str

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        functools.update_wrapper(self, function)
        self.__name__ = name or str(getattr(function, "__name__", "elementwise")).strip("_")
        self.function = function
        self._traces: dict[tuple[Any, ...], _Trace] = {}
        self._direct: Callable[..., Tensor] = self._called  # one object, for a cache to find

    def __repr__(self) -> str:
        return f"<elementwise function {self.__name__}>"

    def __reduce__(self) -> Any:
        """By name, as a function is, if it has taken the place of its function."""
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self.function, self.__name__)

    @profiled_as(Role.FORMULA)
    def __call__(self, *args: Any) -> Tensor:
        result: Tensor = replay_or_call(new_elementwise, self._direct, args, None)
        return result

    def _called(self, *args: Any) -> Tensor:
        return self.typed(None, *self._adjusted(args))

    def _adjusted(self, args: tuple[Any, ...]) -> Sequence[Any]:
        """A user's arguments as the function takes them. Only numbers may change."""
        return args

    @profiled_as(Role.FORMULA)
    def typed(self, dtype: DType | None, *args: Any) -> Tensor:
        """The op with its result stored as `dtype`, if that is given."""
        trace, inputs, scalars = self._bind(None if dtype is None else (dtype,), args)
        if trace is None:  # called from a function that is being traced
            return self.function(*args)  # type: ignore[no-any-return]
        outputs = ELEMENTWISE(inputs, trace.program, scalars)
        if trace.differentiable and tracking(inputs):
            trace.record(outputs, inputs, scalars)
        return outputs[0]

    @profiled_as(Role.FORMULA)
    def record(self, out: Tensor, *args: Any) -> None:
        """Record the gradient of `out`, which `into` is going to fill from the same arguments."""
        trace, inputs, scalars = self._bind((out._layout.dtype,), args)
        assert trace is not None
        trace.record((out,), inputs, scalars)

    @profiled_as(Role.FORMULA)
    def into(self, out: Sequence[Tensor], *args: Any) -> None:
        """Store the results in `out`, outside any graph. The caller rules out overlaps."""
        trace, inputs, scalars = self._bind(tuple([x._layout.dtype for x in out]), args)
        assert trace is not None
        ELEMENTWISE(inputs, trace.program, scalars, out)

    def bound(self, dtype: DType, *args: Any) -> tuple[Program, list[Tensor], list[Any]]:
        """The program, inputs and scalars that `typed` would run."""
        trace, inputs, scalars = self._bind((dtype,), args)
        assert trace is not None
        return trace.program, inputs, scalars

    def result_type(self, *args: Any) -> DType:
        """The dtype that calling the op would give."""
        trace = self._bind(None, args)[0]
        assert trace is not None
        return trace.program.stored[0]

    def _bind(
        self, stored: tuple[DType, ...] | None, args: Sequence[Any]
    ) -> tuple[_Trace | None, list[Tensor], list[Any]]:
        inputs, scalars = [], []
        kinds: list[Any] = [stored]
        for arg in args:
            if isinstance(arg, Tensor):
                inputs.append(arg)
                kinds.append(arg._layout.dtype)
                continue
            if not isinstance(arg, (float, int)):
                if isinstance(arg, Expr):
                    return None, [], []
                is_live = isinstance(arg, LiveNumber)
                arg = arg.launch_scalar() if is_live else as_scalar(self.__name__, arg)
            scalars.append(arg)
            kinds.append(type(arg))
        trace = self._traces.get(tuple(kinds))
        if trace is None:
            if not inputs and stored is None:
                raise DTypeError(f"{self.__name__}: at least one argument must be a Tensor")
            trace = self._traced(tuple(kinds))
        for position, dtype in trace.limits:
            dtypes.check_fits(self.__name__, scalars[position], dtype)
        return trace, inputs, scalars

    def _traced(self, key: tuple[Any, ...]) -> _Trace:
        """`key` has the stored types, and then the type of each argument."""
        if key not in self._traces:
            self._traces[key] = _Trace(self, key[1:], key[0])
        return self._traces[key]


_NUMBERS = (int, float, numbers.Real, np.bool_, dtypes.bfloat16.type)  # the quick ones first


def is_scalar(value: Any) -> bool:
    """Whether `value` is a Python or NumPy number."""
    return isinstance(value, _NUMBERS)


def as_scalar(op: str, value: Any) -> Any:
    """A number as a Python one; anything else is refused."""
    if type(value) in (int, float):
        return value
    if isinstance(value, Tensor):
        raise DTypeError(f"{op}: expected a number, not a Tensor; use .item()")
    if not is_scalar(value):
        check_tensor(op, "an operand that is not a number", value)
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, (int, float)) else float(value)


_IDENTITY = Formula(lambda x: x, "copy")


def copy_into(out: Tensor, source: Tensor | dtypes.Scalar) -> Tensor:
    """Write `source`, broadcast and converted, to `out`. The caller rules out overlaps."""
    _IDENTITY.into((out,), source)
    return out


def converted(x: Tensor, dtype: DType) -> Tensor:
    """A dense copy of `x` as `dtype`, outside any graph."""
    return copy_into(empty(x._buffer.backend, dtype, x._layout.shape), x)


def contiguous(x: Tensor) -> Tensor:
    """`x` if it is dense, else a dense copy outside any graph."""
    return x if x._layout.contiguous else converted(x, x._layout.dtype)


def laid_out(x: Tensor) -> Tensor:
    """`contiguous` inside the graph, so that the result can be both an op's input and saved."""
    return x if x._layout.contiguous else x.copy()


def as_type(x: Tensor, dtype: DType) -> Tensor:
    """`x` if it has `dtype`, else a copy that does, outside any graph."""
    return x if x._layout.dtype == dtype else converted(x, dtype)
