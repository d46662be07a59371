"""Reads from a function's code which outside state it can use, as paths like `self.layers[0].p`.

An instruction that is not known here ends a path. That makes more state count as used, never less.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple, cast

Scope = Literal["global", "local", "import", "unknown"]
#: What is done with the end of a path: it is called, given to `len`, or is the class of an
#: `isinstance`. "any" covers all else.
Purpose = Literal["call", "len", "isinstance", "any"]


class Item(NamedTuple):
    """A step of a path that is a subscript. The other steps are attribute names."""

    key: Any
    by_get: bool = False  # written `.get(key)`
    scope: Scope | None = None  # of `variable`
    variable: str = ""  # it holds the key, which the watcher fills in


class Use(NamedTuple):
    """A path from a variable, or with the scope "unknown" from a value that was computed."""

    scope: Scope
    name: str
    steps: tuple[str | Item, ...]
    line: int
    writes: bool = False  # the end of the path is assigned or deleted, and not read
    optional: bool = False  # the attribute may be absent
    opens: bool = False  # any attribute may be taken from the end of the path
    purpose: Purpose = "any"


class Usage(NamedTuple):
    uses: tuple[Use, ...]
    rebound: frozenset[str]  # local variables that may hold something else than on entry
    reflects: bool  # it can take attributes of any name from a value that is not a path
    texts: tuple[tuple[str | bytes, int], ...]  # its constant strings, each with its line


class _Op(NamedTuple):
    kind: str
    value: Any
    line: int
    is_target: bool  # so the value before it may have come from elsewhere
    growth: int  # of the stack
    start: tuple[Any, Any]  # the line and column of its expression


_KINDS = {
    "global": "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
    "set global": "STORE_GLOBAL DELETE_GLOBAL",
    "local": "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW",
    "cell": "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
    "set local": "STORE_FAST DELETE_FAST STORE_DEREF DELETE_DEREF",
    "attribute": "LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR IMPORT_FROM",
    "set attribute": "STORE_ATTR DELETE_ATTR",
    "constant": "LOAD_CONST LOAD_SMALL_INT",
    "subscript": "BINARY_SUBSCR",
    "call": "PRECALL CALL",
    "other call": "CALL_KW CALL_FUNCTION_EX",
    "tuple": "BUILD_TUPLE",
    "import": "IMPORT_NAME",
    "swap": "SWAP",
    "arithmetic": "BINARY_OP",
    "match": "MATCH_CLASS",
    "nothing": "EXTENDED_ARG NOP PUSH_NULL",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "vars"}
_REFLECTING = {"dir", "attrgetter", "methodcaller", "__getattribute__", "__setattr__"}
_LOADS = ("global", "local", "cell")


def _operations(code: CodeType) -> Iterator[_Op]:
    line, is_target, growth = code.co_firstlineno, False, 0
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        position = instruction.positions or dis.Positions()
        line, start = position.lineno or line, (position.lineno, position.col_offset)
        growth += dis.stack_effect(instruction.opcode, instruction.arg)
        is_target |= instruction.is_jump_target
        parts = [(_KIND_OF.get(name, "other"), value)]
        if name == "BINARY_OP" and instruction.argrepr == "[]":
            parts = [("subscript", None)]
        elif name.count("_FAST") == 2:  # two instructions in one
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            parts = [(_KIND_OF[f"{verb}_FAST"], v) for verb, v in zip(verbs, value, strict=True)]
        for kind, argument in parts:
            if kind != "nothing":
                share = growth if len(parts) == 1 else 1 if kind == "local" else -1
                yield _Op(kind, argument, line, is_target, share, start)
                is_target, growth, start = False, growth - share, (None, None)


def _starts(ops: Sequence[_Op], at: int, *kinds: str) -> bool:
    """Whether instructions of these kinds run one after another from `at`."""
    found = ops[at : at + len(kinds)]
    return tuple(op.kind for op in found) == kinds and not any(op.is_target for op in found)


def _is_constant_argument(ops: Sequence[_Op], at: int, position: int) -> bool:
    """Whether the constant at `at` is a call's argument at `position`, with at most a plain value
    after it. The count of arguments tells that call from one inside the argument."""
    for after in [(), *((kind,) for kind in ("constant", *_LOADS))]:
        if _starts(ops, at, "constant", *after, "call"):
            return bool(ops[at + 1 + len(after)].value == position + 1 + len(after))
    return False


def _steps(ops: Sequence[_Op], at: int) -> tuple[list[str | Item], int]:
    """The attributes and constant subscripts from `at` on, and where they end."""
    steps: list[str | Item] = []
    while True:
        if _starts(ops, at, "attribute"):
            if ops[at].value == "get" and _is_constant_argument(ops, at + 1, 0):
                return [*steps, Item(ops[at + 1].value, by_get=True)], at + 1
            steps.append(ops[at].value)
            at += 1
        elif _starts(ops, at, "constant", "subscript") and type(ops[at].value) in (int, str):
            steps.append(Item(ops[at].value))
            at += 2
        elif any(_starts(ops, at, kind, "subscript") for kind in _LOADS):
            scope: Scope = "global" if ops[at].kind == "global" else "local"
            steps.append(Item(None, scope=scope, variable=ops[at].value))
            at += 2
        else:
            return steps, at


def _purpose(ops: Sequence[_Op], first: int, end: int, calls: set[tuple[Any, Any]]) -> Purpose:
    """Of the path `ops[first:end]`. A call starts in the source where its function does."""
    if ops[first].start in calls:
        return "call"
    after = end
    while after < len(ops) and ops[after].kind in ("global", "attribute", "tuple"):
        after += 1  # the other classes of a tuple
    if not _starts(ops, after, "call") or ops[after].start not in calls:
        return "any"
    earlier = (ops[at] for at in reversed(range(first)))
    callee = next((op for op in earlier if op.start == ops[after].start), None)
    if callee is None or callee.kind != "global":
        return "any"
    if callee.value == "len" and after == end and ops[first - 1] is callee:
        return "len"
    return "isinstance" if callee.value == "isinstance" else "any"


def _named_attribute(ops: Sequence[_Op], callee: int) -> str | None:
    """The name in `getattr(path, "name")`."""
    if _is_first_argument(ops, callee):
        at = _steps(ops, callee + 2)[1]
        if _is_constant_argument(ops, at, 1) and isinstance(ops[at].value, str):
            return str(ops[at].value)
    return None


def _is_first_argument(ops: Sequence[_Op], callee: int) -> bool:
    """Whether the path after the function at `callee` is the whole of its first argument."""
    if not any(_starts(ops, callee + 1, kind) for kind in _LOADS):
        return False
    depth = 0
    for op in ops[_steps(ops, callee + 2)[1] :]:
        depth += op.growth
        if depth < 1:  # this instruction may have used the path
            return op.kind == "call" and None not in op.start and op.start == ops[callee].start
    return False


@functools.lru_cache(maxsize=4096)
def usage(code: CodeType) -> Usage:
    """What `code` can use, on any of its branches. Functions inside it have their own code."""
    ops, uses, at = list(_operations(code)), [], 0
    reflects = not _REFLECTING.isdisjoint(code.co_names)
    reflects |= any(op.kind == "attribute" and op.value in _BY_NAME for op in ops)
    optional = "AttributeError" in code.co_names or "Exception" in code.co_names
    opened = None  # where the path starts that a function like `vars` is given
    cells = code.co_cellvars + code.co_freevars
    calls = {op.start for op in ops if op.kind in ("call", "other call") and None not in op.start}
    while at < len(ops):
        kind, name, line, *_ = ops[at]
        opens, first, at = at == opened, at, at + 1
        if kind in (*_LOADS, "attribute"):
            steps, at = _steps(ops, at)
            writes = _starts(ops, at, "set attribute")
            if writes:
                steps.append(ops[at].value)
                at += 1
            keys = [step for step in steps if isinstance(step, Item) and step.scope]
            uses += [Use(cast(Scope, key.scope), key.variable, (), line) for key in keys]
            if kind == "attribute":
                uses.append(Use("unknown", "", (name, *steps), line, writes, optional or writes))
            elif steps or kind != "local" or name not in cells:  # else it builds a closure
                scope: Scope = "global" if kind == "global" else "local"
                use = Use(scope, name, tuple(steps), line, writes, optional or writes, opens)
                uses.append(use._replace(purpose=_purpose(ops, first, at, calls)))
            if kind == "global" and name in _BY_NAME:
                if name != "vars" and (attribute := _named_attribute(ops, first)) is not None:
                    uses.append(Use("unknown", "", (attribute,), line, optional=True))
                elif _is_first_argument(ops, first):
                    opened = at
                else:
                    reflects = True
        elif kind == "set attribute":
            is_update = ops[at - 2].kind == "swap" and ops[at - 3].kind == "arithmetic"  # a.n += 1
            uses.append(Use("unknown", "", (name,), line, writes=True, optional=not is_update))
        elif kind == "set global":
            uses.append(Use("global", name, (), line, writes=True))
        elif kind == "set local" and name in code.co_freevars:
            uses.append(Use("local", name, (), line, writes=True))
        elif kind == "import":  # after its level and its list of names
            level = ops[at - 3].value
            uses.append(Use("import", "." * level + name, (), line))
        elif kind == "match":
            reflects = True
    texts = [(x, op.line) for op in ops if op.kind == "constant" for x in _texts(op.value)]
    return Usage(tuple(uses), frozenset(_assigned(code)), reflects, tuple(texts))


def _texts(constant: Any) -> list[str | bytes]:
    if isinstance(constant, (tuple, frozenset)):
        return [text for item in constant for text in _texts(item)]
    return [constant] if isinstance(constant, (str, bytes)) else []


def _assigned(code: CodeType) -> set[str]:
    """The variables that `code` assigns, or a function inside it does with `nonlocal`."""
    names = {op.value for op in _operations(code) if op.kind == "set local"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names |= _assigned(inner).intersection(inner.co_freevars)
    return names
