"""Finds the Python state that a call uses, by looking at each function as the call enters it.

That is before the function can change anything, so the guards have the values from before the call.
Entries come from `sys.setprofile`, which leaves `sys.settrace` to debuggers and coverage tools.

Code is the engine's, which reports what it uses; or is on the list in `pure`; or is Python that is
followed here. Anything else is an obstacle.
"""

from __future__ import annotations

import abc
import contextvars
import enum
import gc
import importlib.util
import inspect
import operator
import re
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

from tensorlab.compiler.arguments import is_keyed
from tensorlab.compiler.capture import Capture
from tensorlab.compiler.guards import bytecode, native, objects, pure
from tensorlab.compiler.guards.bytecode import Item, Use
from tensorlab.compiler.guards.checks import MISSING, Guard, Guards
from tensorlab.compiler.guards.finder import GuardFinder
from tensorlab.compiler.guards.objects import UNKNOWN, behind_proxy
from tensorlab.core.frames import Author, author_of, is_users, package_of
from tensorlab.engine import trees
from tensorlab.engine.state import state
from tensorlab.engine.tensor import Tensor
from tensorlab.optim.base import Optimizer
from tensorlab.runtime.backend import Backend

_UNSEEN = "a profiler or a debugger's prompt hides what it does"
#: Our packages whose work is not made of launches, with what a call into each one does.
_ON_HOST = {"io": "reads or writes a file", "profiling": "starts a profile or a budget"}
_COPYING = ("__reduce_ex__", "__reduce__", "__getstate__")  # `copy` reads all attributes by these
_FORMATTING, _FIELD = ("format", "format_map"), re.compile(r"{[^{}:]*\.")  # as in "{0.lr}"


class Watcher:
    """Watches one call. Afterwards `obstacle` says why no guards can stand for it, if so."""

    def __init__(self, capture: Capture) -> None:
        self.obstacle: str | None = None
        self.draws_on_host = False
        self._capture = capture
        self._finder = GuardFinder()
        capture.on_members = self._finder.guard_members
        self._has_events = False
        self._generator = native.global_generator_state()
        self._seen: set[tuple[int, int]] = set()  # code with its globals
        self._kept: list[Any] = []  # so that those addresses stay their own

    def know_arguments(self, function: Any, named: dict[str, Any]) -> None:
        """Start from the function and its arguments. Their containers are part of the key."""
        finder = self._finder
        finder.place = "an argument"
        name = "self" if hasattr(type(function), "named_modules") else "the function"
        finder.escape(finder.know(function, name))
        for name, value in named.items():
            self._know_argument(value, name, is_nested=False)

    def _know_argument(self, node: Any, name: str, *, is_nested: bool) -> None:
        finder = self._finder
        if (found := trees.branches(node)) is not None:
            finder.escape(finder.know(type(node), name))
            for item in found[1]:
                self._know_argument(item, f"an item of {name}", is_nested=True)
        elif not is_keyed(node):
            node = finder.know(node, name)
            if is_nested or not _is_only_attributes(type(node)):
                finder.escape(node)
        else:
            finder.note_dates(node)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function`, and guard what each function that it enters can read."""
        collects = gc.isenabled()
        try:
            gc.disable()  # the finalizers of older garbage would pass for a part of the call
            return self._call_with_hook(function, args, kwargs)
        finally:
            if collects:
                gc.enable()

    def _call_with_hook(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer: Any = sys.getprofile()
        if not (outer is None or callable(outer) or hasattr(outer, "enable")):
            self.obstacle = _UNSEEN  # it could not be put back
            return function(*args, **kwargs)
        hook = self._hook()
        try:
            sys.setprofile(hook)
            _nothing()
            return function(*args, **kwargs)
        finally:
            if sys.getprofile() is not hook or not self._has_events:
                self.obstacle = _UNSEEN
            if outer is None or callable(outer):
                sys.setprofile(outer)
            else:
                sys.setprofile(None)
                outer.enable()  # cProfile, before Python 3.12

    def finish(self, result: Any) -> Guards:
        """The call's guards. The watcher then holds none of the program's objects."""
        finder = self._finder
        del self._finder, self._kept
        self._capture.on_members = None
        finder.guard_data()
        changed = [guard for guard in finder.guards.values() if not guard.holds()]
        for guard in changed:
            if guard.read is native.generator_state:
                self._note_effect(pure.RANDOMNESS, guard.place)
        if self._generator not in (None, native.global_generator_state()):
            self._note_effect(pure.RANDOMNESS, finder.place)
        if changed := [guard for guard in changed if guard.read is not native.generator_state]:
            self.draws_on_host = False  # it may have filled a cache, once
            self.obstacle = self.obstacle or f"it changes `{changed[0].name}` ({changed[0].place})"
        self.obstacle = self.obstacle or finder.obstacle
        for leaf in trees.leaves(result):
            if not (finder.knows(leaf) or _can_be_shared(leaf)):
                name = type(leaf).__name__
                self.obstacle = (
                    self.obstacle or f"it returns a new {name}, which a replay cannot make"
                )
        needed = [] if self.obstacle else list(filter(self._is_needed, finder.guards.values()))
        return Guards(needed, finder.owners)

    def _is_needed(self, guard: Guard) -> bool:
        """A recording hears of it when a tensor that it computes with is moved or converted."""
        if guard.read is objects.cache_misses:  # other code may add to the cache
            return False
        if guard.read is not getattr or guard.args[1] not in ("dtype", "device"):
            return True
        x = behind_proxy(guard.args[0])
        return not (issubclass(type(x), Tensor) and x._buffer in self._capture.slots)

    def _note_effect(self, effect: str, place: str) -> None:
        if self.obstacle is None:
            self.obstacle, self.draws_on_host = (
                f"it {effect} ({place})",
                effect is pure.RANDOMNESS,
            )

    def _hook(self) -> Callable[[FrameType, str, Any], None]:
        skipped: FrameType | None = None  # nothing counts until this frame returns

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal skipped
            if skipped is not None:
                if frame is skipped and event == "return":
                    skipped = None
            elif event in ("call", "c_call"):
                self._has_events = True
                author = author_of(frame.f_code.co_filename)
                try:
                    if event == "c_call":
                        if author is not Author.ENGINE:
                            self._call_c(argument, frame, author)
                    elif author is Author.DEVICE:
                        skipped = frame
                        self._enter_device(frame)
                    elif author is Author.ENGINE:
                        self._enter_engine(frame)
                    elif self._program_frame(frame) and not self._enter(frame, author):
                        skipped = frame
                except Exception as error:  # from an odd object, and no fault of the program
                    problem = f"uses an object that cannot be inspected: {error!r}"
                    self._note_effect(problem, _place(frame, frame.f_lineno))

        return hook

    def _call_c(self, function: Any, frame: FrameType, author: Author) -> None:
        if (caller := self._program_frame(frame)) is None:
            return
        is_trusted = author is Author.LAYER or _is_listed(frame, author)
        if effect := pure.effect_of(function, is_trusted=is_trusted):
            self._note_effect(effect, _place(caller, caller.f_lineno))
        elif function.__name__ in _COPYING:
            self._finder.guard_attributes(function.__self__)
        elif function.__name__ in _FORMATTING and _FIELD.search(str(function.__self__)):
            self._finder.guard_all_names()

    def _enter_device(self, frame: FrameType) -> None:
        """A backend's counters are state that no guard covers."""
        name, caller = frame.f_code.co_name, frame.f_back
        is_asked = name in vars(Backend) and not name.startswith("_")
        if is_asked and caller and is_users(caller) and self._program_frame(caller):
            self._note_effect(f"calls a backend's {name}", _place(caller, caller.f_lineno))

    def _enter_engine(self, frame: FrameType) -> None:
        """The engine reports the state that it uses, but for files, and for optimizers' members."""
        code = frame.f_code
        package = package_of(code.co_filename)
        if package in _ON_HOST:
            if caller := self._program_frame(frame.f_back):
                self._note_effect(_ON_HOST[package], _place(caller, caller.f_lineno))
        elif package == "optim" and code.co_name in ("__init__", "step", "zero_grad"):
            optimizer, caller = frame.f_locals.get("self"), self._program_frame(frame.f_back)
            if caller is None or not isinstance(optimizer, Optimizer):
                return
            self._finder.place = _place(caller, caller.f_lineno)
            if self._finder.knows(optimizer):
                self._finder.guard_optimizer(optimizer)
            else:  # a replay would go on from this one's moments
                self._note_effect("makes an optimizer", self._finder.place)

    def _program_frame(self, frame: FrameType | None) -> FrameType | None:
        """The frame of the program that `frame` works for; None if it works for the engine."""
        found = frame
        while found is not None:
            author = author_of(found.f_code.co_filename)
            if author is not Author.LIBRARY:
                is_program = author in (Author.USER, Author.LAYER)
                return found if is_program and state.capture is self._capture else None
            found = found.f_back
        return None

    def _enter(self, frame: FrameType, author: Author) -> bool:
        """Guard all that the frame's code can use. False if it is no part of the program."""
        code, finder, variables = frame.f_code, self._finder, frame.f_locals
        first = variables.get(code.co_varnames[0]) if code.co_argcount else None
        if code.co_varnames[:1] == ("self",) and issubclass(type(first), Backend):  # a plug-in
            return False
        uses, rebound, reflects, texts = bytecode.usage(code)
        is_new = (id(code), id(frame.f_globals)) not in self._seen
        if is_new:
            self._seen.add((id(code), id(frame.f_globals)))
            self._kept.append((code, frame.f_globals))
        caller = self._program_frame(frame) or frame  # a library reads for its caller
        finder.place = _place(caller, caller.f_lineno)
        finder.entered(code, behind_proxy(first) if code.co_argcount else UNKNOWN)
        is_listed = _is_listed(frame, author)
        if author is Author.LIBRARY and frame.f_globals.get("__package__") == "importlib":
            self._note_effect("looks up a module by its name", finder.place)
        if code is abc.ABCMeta.__instancecheck__.__code__ and objects.is_users_class(first):
            finder.read("the classes that ABCs have registered", operator.call, abc.get_cache_token)
        for use in uses:
            if use.writes and isinstance(last := (use.name, *use.steps)[-1], str):
                finder.note_assignment(last)
        if "__class__" in code.co_freevars:  # for super()
            finder.escape(finder.know(variables.get("__class__"), "super()"))
            finder.escape(first)
        for use in uses:
            if use.opens and (is_listed or use.name in rebound):
                use, reflects = use._replace(opens=False), True
            if use.purpose in ("len", "isinstance") and not _is_builtin(use.purpose, frame):
                use = use._replace(purpose="any")
            if has_variable_key := any(isinstance(x, Item) and x.scope for x in use.steps):
                use = use._replace(steps=tuple(_filled(x, frame, rebound) for x in use.steps))
            if caller is frame:
                finder.place = _place(frame, use.line)
            if use.scope == "local":
                self._follow_local(use, variables.get(use.name, MISSING), frame, rebound)
            elif use.scope == "unknown":
                finder.guard_names(use)
            elif is_listed:
                self._follow_context(use, frame)
            elif is_new or has_variable_key:
                (self._follow_global if use.scope == "global" else self._follow_import)(use, frame)
        if reflects and not is_listed and author is not Author.LAYER:
            finder.guard_all_names()
        elif reflects:
            for value in list(variables.values()):
                finder.guard_attributes(value)
        for text, line in texts if is_new and not is_listed and author is not Author.LAYER else ():
            if caller is frame:
                finder.place = _place(frame, line)
            finder.note_dates(text)
        return True

    def _follow_local(
        self, use: Use, value: Any, frame: FrameType, rebound: frozenset[str]
    ) -> None:
        code, finder = frame.f_code, self._finder
        # A closure that the call has made shares its variables with code that may assign them.
        is_shared = use.name in code.co_freevars and not finder.variable(use.name, value)
        value = behind_proxy(value)
        if is_shared or use.name in rebound or value is MISSING:
            finder.guard_names(use)
        if finder.knows(value):
            finder.follow(value, use)
        elif not issubclass(type(value), Tensor):
            if not (use.writes and len(use.steps) == 1):  # else it fills in an object that it made
                finder.follow(UNKNOWN, use)
            if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
                items = value.values() if type(value) is dict else value
                for item in items if type(value) in (tuple, dict) else ():
                    finder.escape(item)

    def _follow_global(self, use: Use, frame: FrameType) -> None:
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # eval, or the body of a class
            self._finder.guard_names(use)
        value = self._finder.entry(use.name, frame.f_globals, use.name)
        if value is MISSING:
            value = self._finder.entry(use.name, frame.f_builtins, use.name)
        self._finder.follow(value, use)

    def _follow_context(self, use: Use, frame: FrameType) -> None:
        """Of a listed module's globals only context variables count, such as NumPy's settings."""
        value = frame.f_globals.get(use.name)
        if type(value) is contextvars.ContextVar:
            self._finder.escape(self._finder.know(value, use.name))

    def _follow_import(self, use: Use, frame: FrameType) -> None:
        package = frame.f_globals.get("__package__")
        if package or not use.name.startswith("."):
            name = importlib.util.resolve_name(use.name, package)
            for module in (name, name.partition(".")[0]):
                self._finder.escape(self._finder.entry(module, sys.modules, module))


def _is_listed(frame: FrameType, author: Author) -> bool:
    """Whether the frame runs a pure module. Other libraries are followed as the user's code is."""
    return author is Author.LIBRARY and pure.is_listed(str(frame.f_globals.get("__name__")))


def _is_builtin(name: str, frame: FrameType) -> bool:
    found: Any = frame.f_globals.get(name, frame.f_builtins.get(name))
    return native.is_announced(found) and found.__name__ == name


def _filled(step: str | Item, frame: FrameType, rebound: frozenset[str]) -> str | Item:
    """`step`, with the key that its variable holds now, unless the function assigns that."""
    if isinstance(step, str) or not step.scope or step.variable in rebound:
        return step
    is_global = step.scope == "global"
    if is_global and not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # it may be a local, in eval
        return step
    return step._replace(key=(frame.f_globals if is_global else frame.f_locals).get(step.variable))


def _is_only_attributes(kind: type) -> bool:
    return kind is SimpleNamespace or not any(map(native.is_native, kind.__mro__[:-1]))


def _can_be_shared(leaf: Any) -> bool:
    """Whether every call may return this very object, or gets its own from `Results`."""
    kind = type(leaf)
    is_fixed = issubclass(kind, (type, enum.Enum, frozenset, slice)) or native.is_constant(kind)
    return is_fixed or issubclass(kind, Tensor) or native.reports_itself(kind)


def _nothing() -> None:
    """A call that the hook must see."""


def _place(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_filename}:{line}"
