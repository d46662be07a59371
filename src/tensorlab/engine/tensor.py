"""The Tensor class. Its methods check little themselves: each forwards to an op."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import numpy as np

from tensorlab.backends.registry import Device
from tensorlab.core import checks, dtypes, torch_hints
from tensorlab.core.dtypes import Array, DType, Scalar
from tensorlab.core.errors import (
    AutogradError,
    BackendMismatchError,
    DTypeError,
    InvalidValueError,
    ShapeError,
)
from tensorlab.core.expr import Expr
from tensorlab.core.labels import labelled
from tensorlab.core.layout import Axes, Layout, Shape, dense
from tensorlab.core.weak import remember
from tensorlab.engine.capturing import dependents
from tensorlab.engine.shortcuts import connect, shortcut
from tensorlab.engine.state import state
from tensorlab.engine.table import table
from tensorlab.runtime.backend import Backend
from tensorlab.runtime.interface import Runtime, common_backend, runtime_of
from tensorlab.runtime.memory import Buffer

if TYPE_CHECKING:
    from tensorlab.engine.autograd import Node
    from tensorlab.engine.hooks import Handle, Hooks
    from tensorlab.engine.sharded import Sharded

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_ops = vars(table)
_Method: TypeAlias = "Callable[[Tensor, Operand], Tensor]"


def _forward(name: str) -> _Method:
    def method(self: Tensor, other: Operand) -> Tensor:
        # Python 3.11 runs a method without leaving its loop, but not a call of an object.
        result: Tensor = _ops[name].__call__(self, other)
        return result

    return method


def _operators(name: str) -> tuple[_Method, _Method, _Method]:
    """The plain, reflected and in-place methods of a binary op."""

    def reflected(self: Tensor, other: Operand) -> Tensor:
        function: Callable[..., Tensor] = getattr(table, name)
        return function(other, self)

    def in_place(self: Tensor, other: Operand) -> Tensor:
        return table.update(name, self, other)

    return _forward(name), reflected, in_place


@labelled
class Tensor:
    """An n-dimensional array on one backend. Make one with `tl.tensor`, `tl.zeros` or the like.

    Operators, broadcasting and indexing follow NumPy, and gradients follow PyTorch. Ops are queued
    on the device, and reading a value waits for them. A method that shares its name with a function
    of `tl` takes the same options.

    >>> x = tl.tensor([[1, 2], [3, 4]])
    >>> (x * 10 + x.T)[0].tolist()
    [11, 23]
    """

    __slots__ = (
        "__weakref__", "_base", "_buffer", "_grad", "_hooks", "_layout", "_offset", "_source",
        "_tracked", "_views",
    )  # fmt: skip
    __array_ufunc__ = None  # NumPy's operators defer to ours rather than download the tensor

    _buffer: Buffer
    _layout: Layout
    _offset: int
    _tracked: bool  # requires_grad
    # The node that computed it, and which of its outputs it is. Read it with `autograd.edge_of`.
    _source: tuple[Node, int] | tuple[()] | None
    _grad: Tensor | None
    _hooks: Hooks | None  # of a leaf
    # A write that passes gradients has to find the views that were taken while they were recorded.
    _base: Tensor | None
    _views: list[weakref.ref[Tensor]] | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise DTypeError("Tensor is not called directly; use tl.tensor(data) or tl.zeros(shape)")

    @property
    def shape(self) -> Shape:
        """The size of each axis, as a tuple."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.size

    @property
    def nbytes(self) -> int:
        """The number of elements times the bytes of one element."""
        return self._layout.nbytes

    @property
    def dtype(self) -> DType:
        """The type of the elements, which is a NumPy dtype such as `tl.float32`."""
        return self._layout.dtype

    @property
    def device(self) -> Backend:
        """The `Backend` that holds the tensor."""
        return self._buffer.backend

    # Gradients.

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded for `backward`.

        Only floats can require a gradient. Turning it off on a computed tensor raises
        `AutogradError`: use `detach()` for that.
        """
        return self._tracked

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if bool(value) == self._tracked and state.capture is None:
            return
        if value and self.dtype not in dtypes.FLOATS:
            raise DTypeError(f"requires_grad: only floats have gradients, not {self.dtype.name}")
        if not value and self._source is not None:
            raise AutogradError("requires_grad: this tensor was computed; use detach()")
        if state.capture is not None:
            state.capture.attribute(self, "requires_grad", reads=True, writes=True)
        for dependent in dependents():
            dependent.before_toggle(self)
        self._tracked = bool(value)

    def requires_grad_(self, value: bool = True) -> Self:
        """Set `requires_grad` and return the tensor."""
        self.requires_grad = value
        return self

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has brought to this leaf, or None before any.

        Set it to None to start a new sum, or to a tensor of the same shape, dtype and device.
        """
        if self._hooks is not None and self._buffer.is_sharded:
            return cast("Sharded", self._buffer).gradient()
        if state.capture is not None:
            state.capture.gradient(self, reads=True)
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            check_like("grad", value, self)
            if value.dtype != self.dtype:
                raise DTypeError(f"grad: expected {self.dtype.name}, got {value.dtype.name}")
        if self._hooks is not None and self._buffer.is_sharded:
            cast("Sharded", self._buffer).set_gradient(value)
            if self._hooks.unsent is not None:
                self._hooks.unsent.grad = None
            return
        if state.capture is not None:
            state.capture.gradient(self, reads=False)
        self._grad = value

    def backward(self, gradient: Tensor | None = None, *, retain_graph: bool = False) -> None:
        """Add the gradient of this tensor to the `grad` of every leaf that it depends on.

        A leaf is a tensor that requires a gradient and was not computed from another such tensor.
        `gradient` is the gradient to start from, in this tensor's shape. It may be left out if this
        tensor holds a single value. The values that ops saved are freed on the way, so pass
        `retain_graph=True` if you will go through them again.

        >>> x = tl.tensor([1.0, 2.0], requires_grad=True)
        >>> (x * x).sum().backward()
        >>> x.grad.tolist()
        [2.0, 4.0]
        """
        table.backward(self, gradient, retain_graph)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Handle:
        """Have backward call `hook(gradient)` with this tensor's gradient.

        If the hook returns a tensor, that replaces the gradient. Call `remove()` on the returned
        handle to take the hook off. A compiled function that registers or runs a hook runs eagerly,
        with a warning.
        """
        return table.register_hook(self, hook)

    def retain_grad(self) -> None:
        """Have backward fill `grad` for this computed tensor, as it does for a leaf."""
        table.retain_grad(self)

    def _itself(self) -> Tensor:
        """The user's object, which `tl.compile` may have put a stand-in in place of."""
        return self

    def detach(self) -> Tensor:
        """A view that gradients do not flow through."""
        result = view(self._buffer, self._layout, self._offset)
        if self._source is not None or self._buffer.aliases:
            note_alias(result)
        return result

    # Reads. Each is one download.

    def numpy(self) -> Array:
        """A copy of the values as a NumPy array. It waits for the device.

        >>> tl.arange(3).numpy()
        array([0, 1, 2], dtype=int32)
        """
        array: Any = table.download(self)
        return array  # type: ignore[no-any-return]

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers. It waits for the device."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python number. It waits for the device.

        A tensor with any other number of elements raises `ShapeError`.
        """
        if self.size != 1:
            raise ShapeError(
                f"item: a tensor of shape {self.shape} is not one value; "
                "reduce it first, for example with sum(), any() or all()"
            )
        return self.numpy().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor reaches NumPy only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return table.numpy_function(function, args, kwargs)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return table.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return table.dlpack_device(self)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        """`tensorlab.array_api`, through which other libraries compute on tensors."""
        namespace = importlib.import_module("tensorlab.array_api")
        if api_version is not None:
            checks.choice("__array_namespace__", "api_version", api_version, _API_VERSIONS)
        return namespace

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"index: a {self.dtype.name} tensor {self.shape} is not one integer")
        return int(self)

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).any())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        array = self.numpy()
        shown = array.astype(np.float32) if self.dtype == dtypes.bfloat16 else array
        parts = [np.array2string(shown, separator=", ", prefix="tensor(")]
        parts += [f"shape={self.shape}"] if self.size == 0 else []
        parts += [f"dtype={self.dtype.name}", f"device={self.device.name}"]
        parts += ["requires_grad=True"] if self._tracked else []
        return f"tensor({', '.join(parts)})"

    # Copies and conversions.

    def to(self, device: Device) -> Tensor:
        """This tensor on `device`, which is a `Backend` or its name.

        The result is the tensor itself if it is there already, and otherwise a copy made through
        the host.

        >>> tl.ones(2).to("numpy").device.name
        'numpy'
        """
        return table.move(self, device)

    def to_device(self, device: Device, /, *, stream: None = None) -> Tensor:
        """The array API's name for `to`."""
        if stream is not None:
            raise InvalidValueError("to_device: a backend has one queue, so stream must be None")
        return table.move(self, device)

    def astype(self, dtype: Any) -> Tensor:
        """This tensor as `dtype`: itself if it has that type already."""
        return table.astype(self, dtype)

    def copy(self) -> Tensor:
        """A copy on the same device. Gradients flow through it."""
        return table.copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies made together share memory as their originals do, and a leaf keeps its `grad`."""
        duplicate: Self = importlib.import_module("tensorlab.ops.pickling").deep_copy(self, memo)
        duplicate.grad = deepcopy(self.grad, memo)
        return duplicate

    def __copy__(self) -> Self:
        duplicate = type(self).__new__(type(self))
        duplicate._become(self.detach().copy(), tracked=self._tracked)
        return duplicate

    def __reduce__(self) -> Any:
        return importlib.import_module("tensorlab.ops.pickling").reduced(self)

    def _become(self, data: Tensor, *, tracked: bool) -> None:
        """Turn this object into a leaf that shares `data`'s memory."""
        if getattr(self, "_buffer", data._buffer) is not data._buffer:
            if state.capture is not None:
                state.capture.give_up("it moves or converts a module")
            for dependent in dependents():
                dependent.before_move(self)
        self._buffer, self._layout, self._offset = data._buffer, data._layout, data._offset
        self._tracked, self._source, self._grad = tracked, None, None
        self._hooks, self._base, self._views = getattr(self, "_hooks", None), None, None
        if data._source is not None or data._buffer.aliases:
            note_alias(self)

    # Shapes and indexing.

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The elements in a new shape, given as a tuple or as separate sizes. See `tl.reshape`."""
        sizes: Any = shape[0] if len(shape) == 1 else shape
        return table.reshape(self, sizes)

    def flatten(self) -> Tensor:
        """The elements as a vector in row-major order. It is a view if the strides allow."""
        return table.reshape(self, (self.size,))

    def permute_dims(self, axes: Sequence[int]) -> Tensor:
        """A view whose axis `i` is this tensor's axis `axes[i]`."""
        return table.permute_dims(self, axes)

    def swapaxes(self, first: int, second: int) -> Tensor:
        """A view with two axes exchanged."""
        return table.swapaxes(self, first, second)

    def squeeze(self, axis: Axes = None) -> Tensor:
        """A view without the given axes of size 1, or without all such axes."""
        return table.squeeze(self, axis)

    @property
    def T(self) -> Tensor:  # noqa: N802
        """A view with the axes reversed."""
        return table.reversed_axes(self)

    @property
    def mT(self) -> Tensor:  # noqa: N802
        """A view with the last two axes swapped."""
        return table.swapaxes(self, -1, -2)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("len: a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        """Index as in NumPy. Integers, slices, None and `...` give a view, and arrays a copy."""
        return table.getitem(self, key)

    # Writes.

    def __setitem__(self, key: Any, value: Any) -> None:
        """Write `value`, broadcast and converted, to the elements that `self[key]` selects."""
        table.setitem(self, key, value)

    def copy_(self, source: Any) -> Self:
        """Overwrite the elements with `source`, broadcast and converted as NumPy would."""
        table.assign("copy_", self, source)
        return self

    def fill_(self, value: Scalar) -> Self:
        """Set every element to `value`."""
        table.assign("fill_", self, value)
        return self

    # Reductions.

    def sum(self, axis: Axes = None, *, keepdims: bool = False, dtype: Any = None) -> Tensor:
        """The sum over `axis`, or over all axes. See `tl.sum`."""
        return table.sum(self, axis, keepdims=keepdims, dtype=dtype)

    def prod(self, axis: Axes = None, *, keepdims: bool = False, dtype: Any = None) -> Tensor:
        """The product over `axis`, or over all axes. See `tl.prod`."""
        return table.prod(self, axis, keepdims=keepdims, dtype=dtype)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The average over `axis`, or over all axes. See `tl.mean`."""
        return table.mean(self, axis, keepdims=keepdims)

    def var(self, axis: Axes = None, *, keepdims: bool = False, correction: float = 0) -> Tensor:
        """The variance over `axis`, or over all axes. See `tl.var`."""
        return table.var(self, axis, keepdims=keepdims, correction=correction)

    def std(self, axis: Axes = None, *, keepdims: bool = False, correction: float = 0) -> Tensor:
        """The standard deviation over `axis`, or over all axes. See `tl.std`."""
        return table.std(self, axis, keepdims=keepdims, correction=correction)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The largest value over `axis`, or over all axes. See `tl.max`."""
        return table.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The smallest value over `axis`, or over all axes. See `tl.min`."""
        return table.min(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The position of the first largest value. See `tl.argmax`."""
        return table.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The position of the first smallest value. See `tl.argmin`."""
        return table.argmin(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether any element over `axis`, or over all axes, is not zero."""
        return table.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether every element over `axis`, or over all axes, is not zero."""
        return table.all(self, axis, keepdims=keepdims)

    def logsumexp(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """`log(sum(exp(x)))` over `axis`, or over all axes, computed without overflow."""
        return table.logsumexp(self, axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, *, dtype: Any = None) -> Tensor:
        """The running sum along `axis`, or over the flattened tensor. See `tl.cumsum`."""
        return table.cumsum(self, axis, dtype=dtype)

    # Elementwise functions and operators.

    def abs(self) -> Tensor:
        """The absolute value of each element."""
        return table.abs(self)

    def exp(self) -> Tensor:
        """The exponential of each element."""
        return table.exp(self)

    def log(self) -> Tensor:
        """The natural logarithm of each element."""
        return table.log(self)

    def sqrt(self) -> Tensor:
        """The square root of each element."""
        return table.sqrt(self)

    def tanh(self) -> Tensor:
        """The hyperbolic tangent of each element."""
        return table.tanh(self)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """The values, held between `min` and `max`. See `tl.clip`."""
        return table.clip(self, min, max)

    __abs__ = abs

    def __neg__(self) -> Tensor:
        return table.negative(self)

    def __pos__(self) -> Tensor:
        return table.copy(self)

    def __invert__(self) -> Tensor:
        return table.bitwise_invert(self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return table.matmul(self, other)

    def __imatmul__(self, other: Tensor) -> Tensor:
        return table.update_by_product(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return table.matmul(other, self)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else table.equal(self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else table.not_equal(self, other)

    __dir__ = torch_hints.without_hints
    __hash__ = object.__hash__  # by identity, so that parameters can be dict keys

    __lt__ = _forward("less")
    __le__ = _forward("less_equal")
    __gt__ = _forward("greater")
    __ge__ = _forward("greater_equal")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")


torch_hints.explain_attributes(Tensor, "x")
connect(Tensor)
Operand: TypeAlias = Tensor | Scalar
_new = object.__new__


@shortcut
def view(buffer: Buffer, layout: Layout, offset: int, /) -> Tensor:
    """A tensor over existing memory, outside any graph."""
    result = _new(Tensor)
    result._buffer = buffer
    result._layout = layout
    result._offset = offset
    result._tracked = False
    result._source = result._grad = result._hooks = result._base = result._views = None
    return result


def note_alias(x: Tensor) -> None:
    """Note that `x` shares computed memory without being a listed view, so that it stays put."""
    x._buffer.aliases = remember(x._buffer.aliases, x)


def seen_as(x: Tensor, layout: Layout, shift: int = 0) -> Tensor:
    """`x`'s memory under another layout, outside any graph."""
    return view(x._buffer, layout, x._offset + shift)


@shortcut
def allocate(runtime: Runtime, nbytes: int, /) -> Buffer:
    """`runtime.allocate`."""
    return runtime.allocate(nbytes)


def empty(backend: Backend, dtype: DType, shape: Shape) -> Tensor:
    """A new tensor whose elements the caller is about to write."""
    layout = dense(dtype, shape)
    return view(allocate(runtime_of(backend), layout.nbytes), layout, 0)


def check_tensor(op: str, name: str, value: Any) -> Tensor:
    """`value`, which must be a tensor: uploading it here would hide a transfer."""
    if not isinstance(value, Tensor):
        if isinstance(value, Expr):
            raise DTypeError(
                f"{op}: this cannot be used inside tl.elementwise; call it outside, and pass its "
                "result as an argument"
            )
        kind = type(value).__name__
        hint = "use its .tensor" if kind == "Matrix" else "upload data with tl.tensor(...)"
        raise DTypeError(f"{op}: {name} must be a Tensor, not {kind}; {hint}")
    return value


def check_float(op: str, name: str, value: Any) -> Tensor:
    """`value`, which must be a tensor of floats."""
    x = value if isinstance(value, Tensor) else check_tensor(op, name, value)
    if x._layout.dtype not in dtypes.FLOATS:
        raise DTypeError(f"{op}: {name} must hold floats, not {x.dtype.name}; use astype")
    return x


def check_like(op: str, value: Any, like: Tensor) -> Tensor:
    """`value`, which must be a tensor with the shape and the backend of `like`."""
    x = value if isinstance(value, Tensor) else check_tensor(op, "the value", value)
    if x._layout.shape != like._layout.shape:
        raise ShapeError(f"{op}: expected shape {like.shape}, got {x.shape}")
    same_backend(op, like, x)
    return x


def same_backend(op: str, first: Tensor, *others: Tensor | None) -> Backend:
    """The backend that runs an op on all the operands."""
    backend = first._buffer.backend
    for other in others:
        if other is not None and other._buffer.backend is not backend:
            if common := common_backend((backend, other.device)):
                backend = common
                continue
            a, b = repr(backend), repr(other.device)
            where = f"two instances of {a}" if a == b else f"{a} and {b}"
            raise BackendMismatchError(f"{op}: operands are on {where}; move one with .to(device)")
    return backend
