"""The list of pure functions: the only code that a replay may skip without having followed it.

Such a function gives the same result for the same arguments, and changes nothing but them. What
it is given is guarded, so a change to an argument is noticed like any other.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import numpy as np

from tensorlab.compiler.guards import native

#: Modules, classes and functions. A name stands for all that is in it, and for its `_name` in C.
PURE = frozenset(
    {
        *("builtins", "abc", "types", "typing", "enum", "dataclasses", "contextlib", "weakref"),
        *("operator", "functools", "itertools", "copy", "copyreg", "numbers", "reprlib"),
        *("collections", "collections_abc", "array", "heapq", "bisect", "struct", "weakrefset"),
        *("math", "cmath", "fractions", "statistics", "re", "sre", "json"),
        *("numpy", "ml_dtypes", "contextvars.ContextVar", "thread._local", "sys.intern"),
        *("string.formatter_parser", "string.formatter_field_name_split"),
    }
)
#: The members of those that are not pure, by their own names.
EXCEPT = frozenset(
    {
        *("print", "input", "breakpoint", "globals", "__import__", "__subclasses__"),
        *("cache_info", "cache_clear", "getweakrefs", "getweakrefcount", "_abc_register"),
        *("fromfile", "tofile", "dump", "seed"),
        *("datetime64", "DateTime64DType", "busdaycalendar"),  # these parse dates: see `dates`
        *("busday_count", "busday_offset", "is_busday", "datetime_as_string"),
        *("get_bit_generator", "set_bit_generator", "_get_extobj_dict"),
    }
)
#: What the listed modules and our layers also use, in ways that do not show in their results.
_PLUMBING = ("thread.get_ident", "thread.RLock", "thread.lock", "sys._getframe", "sys.exc_info")
_LOCKS = ("thread.RLock", "thread.lock", "thread.allocate_lock")  # to make one, not to take it

RANDOMNESS = "draws random numbers on the host; use tl.rand, or pass them in as a tensor"


@functools.lru_cache(maxsize=4096)
def is_listed(name: str) -> bool:
    """Whether the module, class or function with this dotted name is on the list."""
    parts = name.removeprefix("_").split(".")
    is_inside = any(".".join(parts[: n + 1]) in PURE for n in range(len(parts)))
    return is_inside and parts[-1] not in EXCEPT


def effect_of(function: Any, *, is_trusted: bool = False) -> str | None:
    """Why a replay cannot skip a call of this class or C function; None if it can.

    `is_trusted` says that the caller is on the list, or is one of our layers.
    """
    if issubclass(type(function), type):
        names = [_class_name(base) for base in function.__mro__ if native.is_native(base)]
    else:
        names = [_function_name(function)]
    for name in (name.removeprefix("_") for name in names):
        if not (is_listed(name) or name in _LOCKS or (is_trusted and name.startswith(_PLUMBING))):
            return _described(name)
    return None


def _described(name: str) -> str:
    if name.startswith("random.") or name.endswith(("urandom", "getrandom")):
        return RANDOMNESS
    if name.startswith("time.") or name.endswith((".now", ".utcnow", ".today")):
        return "uses the clock"
    if name.startswith("io."):
        return f"does input or output ({name})"
    return f"calls {name.removeprefix('builtins.')}, which is not known to be pure"


def _class_name(kind: type) -> str:
    # An extension's class that names no module counts among the built-ins, but is made at run time.
    if kind.__module__ == "builtins" and kind.__flags__ & native.HEAP_TYPE:
        return kind.__qualname__
    return f"{kind.__module__}.{kind.__qualname__}"


def _function_name(function: Any) -> str:
    name = getattr(function, "__name__", None)
    if not isinstance(name, str):
        return f"a {type(function).__name__}"
    if type(function) is np.ufunc:  # other libraries make them too, and so does `frompyfunc`
        return f"numpy.{name}" if vars(np).get(name) is function else name
    owner = getattr(function, "__self__", None)
    if type(owner) is types.ModuleType:
        return f"{owner.__name__}.{name}"
    if hasattr(function, "__objclass__"):
        return f"{_class_name(function.__objclass__)}.{name}"
    if owner is not None:
        bases = (*(owner.__mro__ if issubclass(type(owner), type) else ()), *type(owner).__mro__)
        for base in filter(native.is_native, bases):
            if name in vars(base):
                return f"{_class_name(base)}.{name}"
    if getattr(function, "__qualname__", "") in ("str.maketrans", "bytes.maketrans"):
        return f"builtins.{name}"  # static methods, which show no owner
    module = getattr(function, "__module__", None)
    return name if module in (None, "builtins") else f"{module}.{name}"
