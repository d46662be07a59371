"""Puts a guard on each piece of older Python state that a call's code can read.

A path such as `self.config.p` is followed exactly. If the code does anything else with an object
(passes it on, keeps it in a variable, loops over it), the object *escapes*: it may turn up
anywhere. Every item of an escaped container counts as read. So does an attribute of an escaped
object, if the code takes that name from a value of unknown origin. Objects that the call makes
itself need no guards.

Python announces only some calls of C code. So a class or a C function that is not on the list of
pure ones is an obstacle as soon as it escapes.
"""

from __future__ import annotations

import collections
import gc
import operator
import reprlib
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorlab.compiler.guards import contents, dates, native, objects, pure
from tensorlab.compiler.guards.bytecode import Item, Purpose, Use
from tensorlab.compiler.guards.checks import MISSING, Guard, class_of, dict_of
from tensorlab.compiler.guards.objects import UNKNOWN
from tensorlab.core.frames import Author, author_of
from tensorlab.engine.capturing import Mode
from tensorlab.engine.tensor import Tensor
from tensorlab.optim.settings import Group, State

_ARRAY_FACTS = ("shape", "dtype", "ndim", "size", "nbytes", "itemsize")
_TENSOR_FACTS = ("dtype", "device", "requires_grad")
_INTERNAL = ("__", "_abc_")  # names that Python keeps for itself
_CELL = operator.attrgetter("cell_contents")


class _Wanted(NamedTuple):
    """How code takes an attribute from values of unknown origin."""

    optional: bool
    purpose: Purpose
    place: str


class GuardFinder:
    """Collects guards while a call runs. New guards name `place` as the line that read them."""

    def __init__(self) -> None:
        self.place = ""
        self.guards: dict[Any, Guard] = {}
        self.owners: list[Any] = []  # objects whose `__dict__` the guards hold
        self.obstacle: str | None = None
        self._known: dict[int, tuple[Any, str]] = {}  # each object with its name
        self._dates = dates.Dates()
        self._escaped: dict[int, Any] = {}
        self._waiting: collections.deque[Any] = collections.deque()
        self._with_attributes: list[Any] = []  # of the escaped objects
        self._wanted_names: dict[str, _Wanted] = {}
        self._reflects = False
        self._assigned: set[str] = set()  # the names of variables and attributes that code sets
        self._indexed: dict[str, list[Any]] = {}  # containers, by the variable that held the key
        self._optimizers: dict[int, tuple[Any, str]] = {}  # each with the place of its step
        self._searched: set[int] = set()  # modules whose members were listed
        self._data: dict[Any, list[tuple[dict[str, Any], str]]] = {}  # their other attributes
        self._classes: dict[type, set[str]] = {}  # each with the names that it defines or inherits
        self._functions: dict[int, list[types.FunctionType]] = {}  # by their code
        self._cells: dict[str, dict[int, types.CellType]] = {}  # by their variable

    # What the running code reports.

    def knows(self, value: Any) -> bool:
        """Whether `value` is known to be from before the call."""
        return id(value) in self._known

    def know(self, value: Any, name: str) -> Any:
        """Note that `value` is from before the call. Gives the object behind a weak proxy."""
        value = objects.behind_proxy(value)
        if id(value) not in self._known:
            self.note_dates(value)
            if type(value) not in native.ATOMS:
                self._known[id(value)] = value, name
                self._note_code(value)
        return value

    def note_dates(self, value: Any) -> None:
        """The call reads `value`, which may be a date of NumPy's or the name of its dtype."""
        if self._dates.are_used(value):
            self.give_up(dates.EFFECT)

    def read(self, name: str, read: Callable[..., Any], *args: Any) -> Any:
        """Guard `read(*args)` and give its value, unless the call has put another one there."""
        key = (read, id(args[0]), *[x if type(x) in native.ATOMS else (id(x),) for x in args[1:2]])
        guard = self.guards.get(key)
        if guard is None:
            if len(self.guards) >= contents.MOST_GUARDS:
                self.give_up(f"reads more values than can be checked, among them `{name}`")
                return UNKNOWN
            guard = self.guards[key] = Guard(read, args, name, self.place)
        elif guard.current() is not guard.value:
            return UNKNOWN
        return self.know(guard.value, name)

    def entry(self, name: str, holder: dict[Any, Any], key: Any) -> Any:
        """Guard `holder[key]`, or its absence, and give its value."""
        return self.read(name, dict.get, holder, key, MISSING)

    def variable(self, name: str, value: Any) -> bool:
        """Guard the closure variables called `name` that now hold `value`; False if none does."""
        cells = self._cells.get(name, {}).values()
        found = [cell for cell in cells if Guard(_CELL, (cell,), "", "").value is value]
        for cell in found:
            self.read(name, _CELL, cell)
        return bool(found)

    def entered(self, code: types.CodeType, first: Any) -> None:
        """Guard the methods and functions that have this code, and their defaults.

        The caller's code may not name them: `a + b` does not mention `__add__`. `first` is the
        first argument, or UNKNOWN.
        """
        for kind, names in list(self._classes.items()):
            is_receiver = first is UNKNOWN or kind is first or kind is type(first)
            if is_receiver and code.co_name in names and objects.is_method(kind, code.co_name):
                self._class_attribute(kind, code.co_name)
        for function in self._functions.pop(id(code), ()):
            parts = ["__code__"] if objects.is_users(function) else []
            parts += [key for key in ("__defaults__", "__kwdefaults__") if getattr(function, key)]
            for name in parts:
                path = f"{code.co_name}.{name}"
                found = self.read(path, getattr, function, name, MISSING)
                if type(found) is not dict:
                    self.escape(found)
                    continue
                for key in list(found):  # a default that is added cannot matter to this call
                    self.escape(self.entry(f"{path}[{key!r}]", found, key))

    def follow(self, value: Any, use: Use) -> None:
        """Guard the path of `use` from `value`."""
        purpose = use.purpose
        for number, step in enumerate(use.steps):
            if type(value) in native.ATOMS and value is not UNKNOWN:
                return
            if not self.knows(value):
                self.guard_names(use, number)
                break
            if isinstance(step, str):
                is_called = purpose == "call" and number == len(use.steps) - 1
                found = self._attribute(value, step, is_called=is_called)
            else:
                found = self._item(value, step)
            if not issubclass(type(value), Tensor) and self._is_indirect(type(value)):
                self.escape(value)
                self.guard_names(use, number)
            value = found
        else:
            if not use.writes and self.knows(value):
                self._use(value, purpose)
        if use.opens and self.knows(value) and not self._is_indirect(type(value)):
            self.guard_attributes(value)
        elif use.opens and (value is UNKNOWN or type(value) not in native.ATOMS):
            self.guard_all_names()

    def _use(self, value: Any, purpose: Purpose) -> None:
        kind, name = type(value), self.name_of(value)
        if purpose == "len" and kind in native.SIZED:
            self.read(f"len({name})", len, value)
        elif purpose == "call" and native.is_announced(value):  # so it counts only if it runs
            contents.escape_receiver(self, value, name)
        elif not (purpose == "isinstance" and issubclass(kind, type) and pure.effect_of(value)):
            self.escape(value)

    def _note_index(self, variable: str, container: Any) -> bool:
        """Whether `variable` keeps its value, so that only that item of `container` is read."""
        self._indexed.setdefault(variable, []).append(container)
        return variable not in self._assigned

    def note_assignment(self, name: str) -> None:
        """Code may assign a variable of this name, which may then index any item."""
        self._assigned.add(name)
        for container in self._indexed.pop(name, ()):
            self.escape(container)

    def guard_names(self, use: Use, first: int = 0) -> None:
        """Guard the path's attributes, from step `first` on, in every object that ever escapes."""
        for number, step in enumerate(use.steps[first:], first + 1):
            name = step if isinstance(step, str) else "get" if step.by_get else None
            if name is None:
                continue
            is_called = use.purpose == "call" and number == len(use.steps) and name is step
            wanted = _Wanted(use.optional, "call" if is_called else "any", self.place)
            if old := self._wanted_names.get(name):
                purpose: Purpose = "call" if old.purpose == wanted.purpose == "call" else "any"
                wanted = _Wanted(old.optional or wanted.optional, purpose, self.place)
                if wanted[:2] == old[:2]:
                    continue
            self._wanted_names[name] = wanted
            if name == "base":
                self.note_assignment(".base")
            for value in self._with_attributes.copy():
                self._guard_wanted(value, [name])

    def guard_all_names(self) -> None:
        """Guard all attributes of every escaped object, now and as more escape."""
        if not self._reflects:
            self._reflects = True
            for value in self._with_attributes.copy():
                self.guard_attributes(value)

    def guard_attributes(self, value: Any) -> None:
        """Guard all attributes of `value`."""
        kind = type(value)
        if not self.knows(value) or native.reports_itself(kind):
            return
        own, name = objects.dict_of(value), self.name_of(value)
        if own is not None:
            self.read(f"the attributes of {name}", len, own)
        is_code = issubclass(kind, (types.ModuleType, types.FunctionType))
        if is_code and not objects.is_followed(value):
            names = []
        else:
            inherited = self._names_in(value if issubclass(kind, type) else kind)
            names = [
                key for key in (*(own or ()), *inherited) if not str(key).startswith(_INTERNAL)
            ]
        for key in names:
            self.escape(self._attribute(value, key))

    def guard_members(self, module: Any, names: list[str], finds: Callable[[Any], bool]) -> None:
        """Guard the attributes in which a search found members, and that the rest have none."""
        if self.knows(module) and id(module) not in self._searched:
            self._searched.add(id(module))
            name, own = self.name_of(module), vars(module)
            self.guard_class(module, name)
            self.read(f"the attributes of {name}", len, own)
            for key in names:
                self.escape(self.entry(f"{name}.{key}", own, key))
            self._data.setdefault(finds, []).extend((own, key) for key in own.keys() - names)

    def guard_optimizer(self, optimizer: Any) -> None:
        """Guard which parameters an optimizer has. It reports its settings and counts itself."""
        groups = self.entry(
            f"{self.name_of(optimizer)}.param_groups", vars(optimizer), "param_groups"
        )
        self.escape(groups)
        self._optimizers[id(optimizer)] = optimizer, self.place

    def guard_data(self) -> None:
        """Once the call is over, guard the optimizers' moments, which it may have made.

        Also put one guard on all that the searches for members passed over.
        """
        for optimizer, place in self._optimizers.values():
            self.place = place
            for own in optimizer.state.values():
                for key, value in own.items() if type(own) is dict else ():
                    if isinstance(value, Tensor):
                        self.entry(f"{self.name_of(optimizer)}.state[...][{key!r}]", own, key)
        for finds, places in self._data.items():
            if places:
                args = (finds, *zip(*places, strict=True))
                self.guards[finds] = Guard(objects.search, args, "a module's members", self.place)

    def escape(self, value: Any) -> None:
        """Guard `value` for code that may use it in any way."""
        if self.knows(value) and id(value) not in self._escaped:
            self._escaped[id(value)] = value
            self._waiting.append(value)
            if len(self._waiting) == 1:  # a loop, since data may be nested too deep for recursion
                while self._waiting:
                    self._guard_escaped(self._waiting[0])
                    self._waiting.popleft()

    # For a snapshot, where no code runs.

    def guard_stored(self, value: Any, method: str) -> None:
        """Guard an object's class, one method, and its attributes with the containers in them."""
        name, own = type(value).__name__, vars(value)
        self.guard_class(value, name)
        self._class_attribute(type(value), method)
        self.read(f"the attributes of {name}", len, own)
        for key in own:
            item = self.entry(f"{name}.{key}", own, key)
            if isinstance(item, (list, tuple, dict, Tensor)) or callable(item):
                self.escape(item)

    def escaped(self) -> list[Any]:
        """The objects that have escaped so far."""
        return list(self._escaped.values())

    # Single steps.

    def name_of(self, value: Any) -> str:
        name = self._known[id(value)][1]
        return name if len(name) < 120 else f"{name[:40]}...{name[-60:]}"

    def give_up(self, reason: str) -> None:
        self.obstacle = self.obstacle or f"it {reason} ({self.place})"

    def _is_indirect(self, kind: type) -> bool:
        """Whether an attribute of such an object may be another than the one that it stores."""
        return native.reports_itself(kind) or "__getattribute__" in self._names_in(kind)

    def _note_code(self, value: Any) -> None:
        """Learn the closures of the functions in `value`, since a frame does not show its own."""
        kind = type(value)
        if kind is types.FunctionType:
            code = value.__code__
            if author_of(code.co_filename) in (Author.ENGINE, Author.DEVICE):
                self.escape(self.know(vars(value).get("__wrapped__"), value.__name__))
                return
            self._functions.setdefault(id(code), []).append(value)
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                self._cells.setdefault(name, {})[id(cell)] = cell
        elif kind in objects.METHODS:
            for part in gc.get_referents(value):
                if callable(part):
                    self.know(part, self.name_of(value))

    def _names_in(self, kind: type) -> set[str]:
        if kind not in self._classes:
            names = self._classes[kind] = set()
            self.know(kind, kind.__name__)
            if not native.is_native(kind) and objects.is_users_class(kind):
                self.read(f"the bases of {kind.__name__}", getattr, kind, "__mro__", MISSING)
            for base in objects.python_classes(kind):
                names.update(vars(base))
                for name, member in list(vars(base).items()):
                    if type(member) in objects.METHODS:
                        self.know(member, f"{base.__name__}.{name}")
        return self._classes[kind]

    def _class_attribute(self, kind: type, name: str) -> Any:
        """Each class of `kind` is guarded, since `super()` goes on where a lookup stops."""
        self._names_in(kind)
        found = []
        for base in kind.__mro__:
            if native.is_native(base):
                found.append(vars(base).get(name, MISSING))
            else:
                (members,) = gc.get_referents(vars(base))  # the dict behind the read-only view
                found.append(self.entry(f"{base.__name__}.{name}", members, name))
        return next((member for member in found if member is not MISSING), MISSING)

    def _attribute(self, value: Any, name: str, *, is_called: bool = False) -> Any:
        kind, owner = type(value), self.name_of(value)
        path = f"{owner}.{name}"
        facts = _TENSOR_FACTS if issubclass(kind, Tensor) else _ARRAY_FACTS
        if name in facts and issubclass(kind, (Tensor, np.ndarray)):
            self.owners.append(value)
            return self.read(path, getattr, objects.weakly(value), name, MISSING)
        if native.reports_itself(kind):
            self.escape(value)
            return UNKNOWN
        if name == "__dict__" and issubclass(kind, type):
            self.guard_attributes(value)
            return UNKNOWN
        if issubclass(kind, type) and (member := self._class_attribute(value, name)) is not MISSING:
            return self._bound(member, value, is_called)
        self.guard_class(value, owner)
        own = objects.dict_of(value)
        if name == "__dict__" and own is not None:
            return self.know(own, path)
        if name == "__class__":
            return self.know(kind, kind.__name__)
        member = self._class_attribute(kind, name)
        if type(member) is Mode:
            return UNKNOWN
        is_slot = type(member) is types.MemberDescriptorType or (
            type(member) is types.GetSetDescriptorType
            and (issubclass(kind, (type, types.FunctionType)) or name == "base")
        )
        if is_slot or (issubclass(kind, threading.local) and not hasattr(type(member), "__get__")):
            return self.read(path, getattr, value, name, MISSING)
        if own is not None and not hasattr(type(member), "__set__"):
            if kind is types.ModuleType and name not in own and not objects.is_users(value):
                getattr(value, name, None)  # a part of a library that is imported on first use
            if (found := self.entry(path, own, name)) is not MISSING:
                return found
        if member is MISSING:  # `__getattr__` may answer
            if "__getattr__" in self._names_in(kind):
                self.escape(self._class_attribute(kind, "__getattr__"))
                self.escape(value)
            return UNKNOWN
        return self._bound(member, value, is_called)

    def guard_class(self, value: Any, name: str) -> None:
        """Guard the class of an object and its `__dict__`, since either can be replaced."""
        kind, key = type(value), (type, id(value))
        is_fixed = native.is_native(kind) or (issubclass(kind, tuple) and not kind.__dictoffset__)
        if is_fixed or key in self.guards:
            return
        self.owners.append(value)
        read, target = (class_of, weakref.ref(value)) if kind.__weakrefoffset__ else (type, value)
        self.guards[key] = Guard(read, (target,), f"{name}.__class__", self.place)
        has_own_dict = kind.__dictoffset__ and not issubclass(kind, (type, threading.local))
        if has_own_dict:
            is_weak = read is class_of and "__getattribute__" not in self._names_in(kind)
            how: Any = (
                (dict_of, (target,))
                if is_weak
                else (getattr, (objects.weakly(value), "__dict__", MISSING))
            )
            self.guards[vars, id(value)] = Guard(how[0], how[1], f"{name}.__dict__", self.place)

    def _bound(self, member: Any, receiver: Any, is_called: bool) -> Any:
        """What looking up a class's `member` gives. A method shows its `self` on entry."""
        kind = type(member)
        if kind is types.FunctionType or not hasattr(kind, "__get__"):
            return member
        if kind is staticmethod:
            return self.know(member.__func__, getattr(member, "__name__", "a static method"))
        if is_called and native.is_announced(member):
            if not issubclass(type(receiver), type) or not pure.effect_of(receiver):
                self.escape(receiver)
            return UNKNOWN
        function = member.fget if kind is property else kind is classmethod and member.__func__
        if type(function) is not types.FunctionType:
            self.escape_all([member, receiver], "a descriptor")
        return UNKNOWN

    def _item(self, value: Any, step: Item) -> Any:
        kind, key = type(value), step.key
        if step.scope and not (type(key) in (int, str) and self._note_index(step.variable, value)):
            self.escape(value)
            return UNKNOWN
        path = f"{self.name_of(value)}[{reprlib.repr(key)}]"
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            found = self.entry(path, value, key)
            if found is not MISSING or kind is not collections.defaultdict:
                return found
        elif kind is tuple and type(key) is int and -len(value) <= key < len(value):
            return self.know(value[key], path)  # its items cannot change
        elif kind is list and type(key) is int and not step.by_get:
            return self.read(path, operator.getitem, value, key)
        elif kind is np.ndarray and type(key) is int and not value.dtype.hasobject:
            if value.ndim and value.nbytes <= contents.MOST_BYTES * len(value):
                self.read(path, objects.part_state, value, key)
                self._indexed.setdefault(".base", []).append(value)
                if "base" not in self._wanted_names:  # by which a row leads to the whole
                    return UNKNOWN
        elif step.by_get:
            self.escape(self._attribute(value, "get"))
        self.escape(value)
        return UNKNOWN

    # Escaped objects.

    def _guard_wanted(self, value: Any, names: Sequence[str]) -> None:
        kind, own, place = type(value), objects.dict_of(value) or (), self.place
        if native.reports_itself(kind):  # a tensor, whose other facts change only with its memory
            if "requires_grad" in self._wanted_names:
                self._attribute(value, "requires_grad")
            return
        inherited = self._names_in(value if issubclass(kind, type) else kind)
        for name in names:
            optional, purpose, self.place = self._wanted_names[name]
            if optional or name in own or name in inherited or "__getattr__" in inherited:
                found = self._attribute(value, name, is_called=purpose == "call")
                if self.knows(found):
                    self._use(found, purpose)
        self.place = place

    def _guard_escaped(self, value: Any) -> None:
        kind, name = type(value), self.name_of(value)
        if callable(value) and not issubclass(kind, type):  # a decorator's result
            self.escape_all([(objects.dict_of(value) or {}).get("__wrapped__")], name)
        if native.reports_itself(kind):
            if issubclass(kind, Tensor):
                self._with_attributes.append(value)
                self._guard_wanted(value, [])
            return
        if kind is types.FunctionType and not objects.is_followed(value):
            return
        contents.guard_contents(self, value, name)
        if (not native.is_native(kind) and kind not in (Group, State)) or kind in native.PLAIN:
            self.guard_class(value, name)
            self._with_attributes.append(value)
            self._guard_wanted(value, list(self._wanted_names))
            if self._reflects or issubclass(kind, types.SimpleNamespace):  # as `==` and `repr` do
                self.guard_attributes(value)

    def escape_all(self, values: Iterable[Any], name: str) -> None:
        for value in values:
            self.escape(self.know(value, name))
