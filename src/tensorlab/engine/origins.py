"""Finds who asked for the work in hand: the user's line, the public op and the module path.

All of it is read from the stack when it is wanted, so ops and modules pay nothing for it.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from tensorlab.backends.observers import attached
from tensorlab.engine.state import state


class Origin(NamedTuple):
    """`module` is a name as in `named_modules()`; it is empty at the root and outside modules."""

    filename: str
    lineno: int
    op: str
    module: str


# What a frame is to us.
_USER = 0
_SILENT = 1  # a helper, or a library that the user's call went through
_OP = 2  # the outermost of these below a caller names the op
_FORMULA = 3  # an op whose name is that of its `self`
_CALLER = 4  # our own code that calls ops as a user would, such as a command
_MODULE = 5  # a caller whose `self` may be a module
_BACKWARD = 6  # runs the gradient rule of `state.node`

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_LIBRARIES = (os.path.dirname(np.__file__) + os.sep, "<frozen ")
_OP_FILES = ("ops/", "matrix/", "optim/", "io/", "distributed/", "engine/tensor.py", "nn/module.py")
# The operators are left out: each calls the op that has the better name.
_SPECIAL = {
    **{f"__{name}__": name for name in ("bool", "int", "float", "format", "repr", "dlpack")},
    **{f"__{name}__": name for name in ("getitem", "setitem", "deepcopy")},
    "__array__": "asarray",
}
_UNNAMED = ("method", "reflected", "in_place", "update", "wrapper")
_MAX_CACHED = 16384

# By id, since hashing a code object is slow. The entry keeps the object, and so its id.
_kinds: dict[int, tuple[int, str, CodeType]] = {}
_names: dict[tuple[int, int], tuple[str, weakref.ref[Any], weakref.ref[Any]]] = {}


class _Boundary(threading.local):
    frame: FrameType | None = None


_boundary = _Boundary()


def current_origin() -> Origin:
    """Who asked for what this thread is doing. Backward work belongs to its forward op."""
    known: Origin | None = state.origin
    if known is not None:
        return known
    replayed: Origin | None = attached.replayed
    if replayed is None:
        return _walk()
    if replayed.filename and replayed.module:
        return replayed
    here = _walk()
    line = replayed if replayed.filename else here
    return Origin(line.filename, line.lineno, replayed.op, replayed.module or here.module)


class recording:  # noqa: N801 (it is used like a function)
    """Inside the block, origins are fit to keep for replay, and recorded nodes get one.

    What lies outside the function that holds the block is left blank. Each replay fills that in,
    since it may be called from another line.
    """

    def __enter__(self) -> None:
        self._outer = _boundary.frame, state.find_origin
        _boundary.frame, state.find_origin = sys._getframe(1), current_origin

    def __exit__(self, *exception: Any) -> None:
        _boundary.frame, state.find_origin = self._outer
        del self._outer


def completed(origin: Origin) -> Origin:
    """`origin` with the user's present line, if `recording` left that blank."""
    if origin.filename:
        return origin
    outer, _boundary.frame = _boundary.frame, None
    try:
        here = _walk(forward=True)
    finally:
        _boundary.frame = outer
    return Origin(
        here.filename or "<unknown>", here.lineno, origin.op, origin.module or here.module
    )


def is_users(frame: FrameType) -> bool:
    """Whether `frame` is neither tensorlab's, NumPy's nor the standard library's."""
    return _kind(frame.f_code)[0] == _USER


def _walk(forward: bool = False) -> Origin:
    frame: FrameType | None = sys._getframe(1)
    boundary, kinds = _boundary.frame, _kinds
    filename, lineno, op = "", 0, "other"
    formula = None
    modules: list[Any] = []  # innermost first
    naming = inside = True
    while frame is not None:
        if frame is boundary:
            if not modules:
                break
            naming = inside = False  # go on, for the start of the module path
        kind, name, _ = kinds.get(id(frame.f_code)) or _classify(frame.f_code)
        if kind == _SILENT:
            pass
        elif kind == _USER:
            naming = False
            if inside and not filename:
                filename, lineno = frame.f_code.co_filename, frame.f_lineno
        elif kind == _OP:
            if naming:
                op, formula = name, None
        elif kind == _FORMULA:
            if naming:
                formula = frame
        elif kind == _BACKWARD:
            node = state.node
            if node is not None and not forward and inside:
                source = node.origin or _walk(forward=True)._replace(op=node.name)
                if not filename:  # else this is the user's own backward function
                    filename, lineno = source.filename, source.lineno
                return Origin(filename, lineno, f"{source.op}_backward", source.module)
        else:
            naming = False
            if kind == _MODULE:
                module = _self_of(frame)
                if hasattr(module, "named_modules") and not (modules and modules[-1] is module):
                    modules.append(module)
        frame = frame.f_back
    if formula is not None:
        called = _self_of(formula)
        op = getattr(called, "__name__", None) or called.name
    return Origin(filename, lineno, op, _path(modules) if len(modules) > 1 else "")


def _self_of(frame: FrameType) -> Any:
    variables = frame.f_locals
    value = variables.get("self")
    # Before Python 3.13 this is a snapshot, which would keep tensors alive. A debugger writes it
    # back to the frame, so there it has to stay.
    if isinstance(variables, dict) and sys.gettrace() is None and sys.getprofile() is None:
        variables.clear()
    return value


def _path(modules: list[Any]) -> str:
    """The name of the first module, below the last. Each one was called by the next."""
    chain = modules[::-1]
    paths = [""]
    for depth, module in enumerate(chain[1:], 1):
        for above in reversed(range(depth)):  # a module may call one that it does not own
            name = _name_in(chain[above], module)
            if name:
                break
        else:
            above, name = depth - 1, type(module).__name__
        paths.append(f"{paths[above]}.{name}" if paths[above] else name)
    return paths[-1]


def _name_in(parent: Any, child: Any) -> str:
    known = _names.get((id(parent), id(child)))
    if known is not None and known[1]() is parent and known[2]() is child:
        return known[0]
    name = next((name for name, module in parent.named_modules() if module is child), "")
    if len(_names) >= _MAX_CACHED:
        _names.clear()
    _names[id(parent), id(child)] = name, weakref.ref(parent), weakref.ref(child)
    return name


def _classify(code: CodeType) -> tuple[int, str, CodeType]:
    if len(_kinds) >= _MAX_CACHED:
        _kinds.clear()
    found = _kinds[id(code)] = (*_kind(code), code)
    return found


def _kind(code: CodeType) -> tuple[int, str]:
    path, name = code.co_filename, code.co_name
    if not path.startswith(_PACKAGE):
        standard = path.startswith(_STANDARD) and "-packages" not in path[len(_STANDARD) :]
        return (_SILENT if standard or path.startswith(_LIBRARIES) else _USER), ""
    path = path[len(_PACKAGE) :].replace(os.sep, "/")
    owner = code.co_qualname.removesuffix(name).rstrip(".")
    if path.startswith("engine/") and path != "engine/tensor.py":
        if owner == "Formula" and name in ("__call__", "typed", "into"):
            return _FORMULA, ""
        if code.co_qualname == "Op.__call__":
            return _FORMULA, ""
        if code.co_qualname == "_Pass._step":
            return _BACKWARD, ""
    if path.startswith("compiler/"):
        return _OP, "compile"
    if code.co_qualname == "Backend.synchronize":
        return _OP, name
    if code.co_qualname == "GpuKernel.__call__":
        return _FORMULA, ""
    if path.startswith(("nn/", "models/")):
        if name == "__init__":
            return _OP, f"{owner}.{name}"
        if code.co_qualname == "Module.__call__":
            return _MODULE, ""
        if code.co_varnames[:1] == ("self",) and (name == "forward" or path != "nn/module.py"):
            return _MODULE, ""
    if path.startswith(("cli/", "benchmark/", "testing/")):
        return _CALLER, ""
    if not path.startswith(_OP_FILES) or name in _UNNAMED:
        return _SILENT, ""
    if path.startswith("optim/") and name == "step":
        return _OP, "optimizer_step"
    if name == "__init__" and not owner.startswith("_"):
        return _OP, owner
    name = _SPECIAL.get(name, name)
    return (_SILENT, "") if name.startswith(("_", "<")) else (_OP, name)
