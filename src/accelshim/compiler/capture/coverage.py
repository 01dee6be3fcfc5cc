"""Guards on everything that a trace touched, whether or not Dynamo set one.

Dynamo guards what it reads through a source (a path from the arguments or from a Python module), with gaps, and trusts
all the rest: the members of an object that the forward makes, a method's closure, a class's attributes.
Here each touched object is given a path, and guards along it. One that has no path is held, so it can be checked only
in this process, and makes the trace `unvouched`. `untraced.py` guards the code that Dynamo does not look inside.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from accelshim._torch_private import capture as private
from accelshim._torch_private import modules as private_modules
from accelshim.base.errors import CompileError
from accelshim.compiler.capture import untraced
from accelshim.compiler.capture.guard_collector import GuardCollector, has_fingerprint
from accelshim.compiler.capture.guards import is_dunder
from accelshim.compiler.capture.origins import home, is_mutable_class, is_pinned
from accelshim.store.fingerprint import OpaqueError

_PARTS: dict[Any, tuple[str, ...]] = {  # wrappers, and the attributes that hold what they wrap
    staticmethod | classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial | functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
}
_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__hash__"}  # of a class
_BUILT_IN = types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType
_SETTINGS = (torch.is_grad_enabled, torch.get_default_dtype)  # queries that `dispatch/torch_state.py` answers


class Coverage:
    """Adds its guards to `guards`. `touched` is the record of `_torch_private.touched`."""

    def __init__(self, guards: GuardCollector, touched: Any, graph: torch.fx.GraphModule) -> None:
        self.guards, self.touched, self.graph = guards, touched, graph
        self.unvouched: str | None = None  # the reason
        self.names = {name for code in touched.codes for name in _names_in(code)}  # that traced code could look up
        self.strings = {value for value, _ in touched.values if type(value) is str}  # and those that it could compute
        self.paths: dict[int, str] = {}  # by id, the objects that are covered
        self.bases: set[type] = set()
        self.sourced: dict[int, tuple[Any, str]] = {}
        self.sourceless: dict[int, Any] = {}
        self.modules: set[str] = set()  # the Python modules that define what was touched

    def add_guards(self) -> None:
        """Raises CompileError if something that the trace rests on cannot be checked."""
        untraced.guard_functions(self.guards, self.touched)
        untraced.guard_library_globals(self.guards, self.touched)
        untraced.guard_tensor_methods(self.guards, self.touched, self.graph)
        if name := untraced.guard_operators(self.guards, self.graph):
            self.unvouched = f"the code of the operator {name} cannot be checked"
        located = list(self._locate())
        for value, path in located:
            self._sourced(value, path)
        for path in list(self.guards.classes.values()):
            self._cover(path)
        for value in list(self.sourceless.values()):
            self._unreached(value)
        self._virtual_bases()
        self._queries()
        self._libraries_and_files()

    def _locate(self) -> Iterator[tuple[Any, str]]:
        """Each touched value that its source really leads to, with its path. The others go to `sourceless`."""
        asks_for_gradients = "requires_grad" in self._users_names
        for value, source in {(id(value), source): (value, source) for value, source in self.touched.values}.values():
            if isinstance(value, torch.Tensor) and source is not None:
                continue
            if source is None or private.skips_guards(source) or self.guards.is_fixed(source.name):
                self.sourceless[id(value)] = value
            elif not _is_plain(value) or self._may_lack_guard(source, asks_for_gradients):
                path, found = self._follow(source)
                if isinstance(found, types.MethodType) and found.__func__ is value:
                    path, found = self.guards.name(f"{path}.__func__"), value
                if found is value or (isinstance(value, types.MethodType | _BUILT_IN) and found == value):
                    self.sourced[id(value)] = value, path
                    yield value, path
                else:
                    self.sourceless[id(value)] = value

    def _follow(self, source: Any) -> tuple[str, Any]:
        try:
            return (path := self.guards.path(source)), self.guards.evaluate(path)
        except (CompileError, NotImplementedError):
            return "", self

    def _may_lack_guard(self, source: Any, asks_for_gradients: bool) -> bool:
        """For a constant. The parts of a tensor or of code, and a dict's keys, are guarded with their whole."""
        if source.name.endswith(".requires_grad"):
            return asks_for_gradients
        if source.is_dict_key() or source.name in self.guards.guarded or source.name in self.guards.variables:
            return False
        while isinstance(source, private.ChainedSource):
            if isinstance(self._follow(source := source.base)[1], torch.Tensor | types.CodeType):
                return False
        return True

    def _sourced(self, value: Any, path: str) -> None:
        """What is read from it has sources too, so only its own kind and code are needed."""
        if isinstance(value, types.MethodType):
            self._cover(f"{path}.__func__")
        elif _is_plain(value) or isinstance(value, type | types.FunctionType | types.ModuleType | enum.Enum):
            self._cover(path)
        elif isinstance(value, _BUILT_IN | private.OperatorBase | private.OpOverloadPacket):
            self._leaf(path, value)
        elif is_mutable_class(type(value)):
            self.guards.add_type(path)
            if hasattr(value, "__dict__") and (isinstance(value, torch.nn.Module) or not is_pinned(value)):
                self.guards.add(f"flags({path})")
            if id(value) in self.sourceless and not isinstance(value, torch.nn.Module):
                self._cover(path)

    def _cover(self, expr: str) -> None:
        """Guard the value of `expr`, and what the trace could have read from it with no source."""
        try:
            self._cover_by_kind(path := self.guards.name(expr), self.guards.evaluate(path))
        except (OpaqueError, RecursionError) as error:
            raise CompileError(f"a part of what it reads cannot be checked later ({error!r})") from error

    def _cover_by_kind(self, path: str, value: Any) -> None:
        if not _is_plain(value) and self._is_guarded_by_dynamo(value):
            self.guards.add(f"{path} is {self.sourced[id(value)][1]}")
        elif _is_data(value):
            self.guards.add_value(path)
        elif (first := self.paths.setdefault(id(value), path)) != path:
            self.guards.add(f"{path} is {first}")
        elif isinstance(value, type):
            self._class(path, value)
        elif isinstance(value, types.FunctionType):
            self._function(path, value)
        elif isinstance(value, types.ModuleType):
            self._module(path, value)
        elif isinstance(value, torch.Tensor):
            self.guards.add(f"contents({path})" if id(value) in self.sourceless else f"type({path})")
        elif parts := next((parts for kind, parts in _PARTS.items() if isinstance(value, kind)), ()):
            self.guards.add(f"type({path})")
            for part in parts:
                self._cover(f"{path}.{part}")
        else:
            self._object(path, value)

    def _is_guarded_by_dynamo(self, value: Any) -> bool:
        """A container or an object that the trace reached through sources alone."""
        special = isinstance(value, type | types.FunctionType | types.ModuleType | enum.Enum) or callable(value)
        return id(value) in self.sourced and id(value) not in self.sourceless and not special

    def _class(self, path: str, cls: type) -> None:
        self.guards.add(path)
        for depth, base in enumerate(cls.__mro__):
            pinned = is_pinned(base)
            if not is_mutable_class(base) or (base in self.bases and pinned):
                continue
            self.bases.add(base)
            self.modules.add(home(base))
            owner = self.guards.name(f"{path}.__mro__[{depth}]") if depth else path
            self.guards.add(f"members({owner}, {self._names()})" if pinned else f"members({owner})")
            for name, member in list(vars(base).items()):
                if self._may_be_read(name, member, pinned):
                    self._cover(f"{self.guards.name(f'{owner}.__dict__')}[{name!r}]")
        if not is_pinned(type(cls)):
            self._cover(f"type({path})")

    def _may_be_read(self, name: str, member: Any, pinned: bool) -> bool:
        """Whether a member needs more than `members` says of it: its name and, for a function, its code."""
        if isinstance(function := _unwrapped(member), types.FunctionType):
            touched = id(function) in self.sourceless or function is not member
            entered = function.__code__ in self.touched.codes or id(function) in self.sourceless
            return touched and entered
        if name in _BOOKKEEPING or (type(member) in (int, float) and name in self.guards.variable_names):
            return False
        if isinstance(member, enum.Enum) or name == "_member_map_":  # which Dynamo looks up by value, by itself
            return not pinned
        named = name in self.names or name in self.strings
        return named if _is_plain(member) else id(member) in self.sourceless or (named and not pinned)

    def _function(self, path: str, function: types.FunctionType) -> None:
        if function is torch.nn.Module.__init__:  # see `without_module_init`
            return
        self.guards.add(f"{path}.__code__")
        self.modules.add(home(function))
        pinned, code = is_pinned(function), function.__code__
        if not pinned and id(function) in self.sourced:  # Dynamo guards neither `hasattr` of it nor its name
            self._attributes(path, function, deep=False)
            if "__name__" in self.names:
                self._cover(f"{path}.__name__")
        if not (unseen := id(function) in self.sourceless) and (pinned or code not in self.touched.codes):
            return
        self._cover(f"{path}.__defaults__")
        self._cover(f"{path}.__kwdefaults__")
        for index, cell in enumerate(function.__closure__ or () if unseen else ()):
            if cell != types.CellType():  # which is empty
                self._cover(f"{path}.__closure__[{index}].cell_contents")
        if not pinned:
            self._attributes(path, function, deep=unseen)
            self._globals(path, function)

    def _globals(self, path: str, function: types.FunctionType) -> None:
        """Dynamo guards the globals that it reads, but not that they are this function's."""
        scope, names = self.guards.name(f"{path}.__globals__"), sorted(set(_global_names(function.__code__)))
        if getattr(sys.modules.get(home(function)), "__dict__", None) is function.__globals__:
            self.guards.add(f"{scope} is modules[{home(function)!r}].__dict__")
        elif any(function.__globals__ is held for held in self.guards.held):
            self.guards.add(f"{scope} is {self.guards.keep(function.__globals__)}")
        for name in names:
            if name not in function.__globals__ and name in vars(builtins):
                self.guards.add(f"{name!r} in {scope}")
                self._cover(f"modules['builtins'].{name}")

    def _module(self, path: str, module: types.ModuleType) -> None:
        self.guards.add(path)
        self.modules.add(module.__name__)
        if not is_pinned(module) and id(module) in self.sourceless:
            self._attributes(path, module)

    def _object(self, path: str, value: Any) -> None:
        guards = self.guards
        guards.add_type(path)
        if is_mutable_class(type(value)):
            self._cover(f"type({path})")
        if isinstance(value, dict | types.MappingProxyType):
            guards.add_keys(path)
            for index, key in enumerate(value):
                name = repr(key) if type(key) in (str, int) else guards.name(f"list({path})[{index}]")
                self._cover(f"{path}[{name}]")
        elif isinstance(value, tuple | list):
            guards.add(f"len({path})")
            for index in range(len(value)):
                self._cover(f"{path}[{index}]")
        read = id(value) in self.sourceless
        if hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            if read or not (is_pinned(value) or isinstance(value, torch.nn.Module)):
                self._attributes(path, value)
            if isinstance(value, enum.Enum) or (has_fingerprint(value) and not isinstance(value, dict | tuple | list)):
                self._leaf(path, value)
        elif isinstance(value, set | frozenset) or has_fingerprint(value):
            self._leaf(path, value)
        elif read and not isinstance(value, dict | tuple | list | types.MappingProxyType) and not _is_slot(value):
            guards.hold(path)

    def _attributes(self, path: str, value: Any, deep: bool = True) -> None:
        names = self.names | self.strings
        slots = [name for base in type(value).__mro__ for name, member in vars(base).items() if _is_slot(member)]
        present = list(getattr(value, "__dict__", ()))
        if isinstance(value, torch.nn.Module):
            present += [name for table in private_modules.TABLES[:3] for name in getattr(value, table)]
        if hasattr(value, "__dict__"):
            self.guards.add(f"members({path}, {self._names()})")
        whole = dataclasses.is_dataclass(value) or isinstance(value, enum.Enum)  # which `==` and `repr` read whole
        for name in [*present, *slots] if deep else ():
            if (name in names or whole) and not is_dunder(name) and name.isidentifier() and hasattr(value, name):
                self._cover(f"{path}.{name}")

    def _leaf(self, path: str, value: Any) -> None:
        if isinstance(value, set | frozenset):
            self.guards.add_value(path)
        elif has_fingerprint(value) and not isinstance(value, dict | tuple | list):
            self.guards.add(path)

    def _unreached(self, value: Any) -> None:
        """A function or a class of the user's that no path leads to can be checked only in this process."""
        value = value.__func__ if isinstance(value, types.MethodType) else value
        value = value if isinstance(value, type | types.FunctionType | types.ModuleType) else type(value)
        if is_pinned(value) or id(value) in self.paths or value in self.bases:
            return
        if home(value).startswith("namedtuple_"):  # the code that `collections.namedtuple` generates
            return
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            self._cover(f"modules[{value.__name__!r}]")
        else:
            self.unvouched = f"there is no path by which to check {getattr(value, '__qualname__', value.__name__)}"
            self._cover(self.guards.keep(value))

    def _virtual_bases(self) -> None:
        """`ABC.register` changes what `isinstance` says, and no class."""
        touched = {id(value): value for value, _ in self.touched.values if isinstance(value, abc.ABCMeta)}
        own = [cls for cls in self.guards.classes.keys() | self.bases if id(cls) in self.paths and not is_pinned(cls)]
        if {"isinstance", "issubclass"} & self._users_names:
            for key in touched.keys() & self.paths.keys():
                for path in sorted(self.paths[id(cls)] for cls in own):
                    with contextlib.suppress(CompileError):  # as a Protocol may refuse the question
                        self.guards.add(f"issubclass({path}, {self.paths[key]})")

    def _queries(self) -> None:
        """The environment and torch's switches, whose answers Dynamo takes as constants, are asked again."""
        for name in sorted(self.touched.environment, key=str):
            self.guards.add("environment()" if name is None else f"modules['os'].environ.get({name!r})")
        for function, source, args in self.touched.queries:
            path, found = self._follow(source) if source else ("", None)
            if found is function and function not in _SETTINGS and is_pinned(function):
                self.guards.add(f"{path}({', '.join(map(self.guards.constant, args))})")

    def _libraries_and_files(self) -> None:
        modules = {name: sys.modules[name] for name in {*self.modules, *self.guards.imports.values()} & {*sys.modules}}
        for package in sorted({name.partition(".")[0] for name in modules} - {"accelshim"}):
            if isinstance(getattr(sys.modules.get(package), "__version__", None), str):
                self.guards.add(f"str(modules[{package!r}].__version__)")
        for name, module in sorted(modules.items()):
            if not is_pinned(module):
                self.guards.add(f"source_digest(modules[{name!r}])")

    def _names(self) -> str:
        return self.guards.name(repr(" ".join(sorted(self.names))))

    @functools.cached_property
    def _users_names(self) -> set[str]:
        """The names in the user's functions, and in the functions, lambdas and comprehensions inside those."""
        codes = {value.__code__ for value, _ in self.touched.values if _is_users_function(value)}
        return {name for code in codes for name in _global_names(code)}


def _is_plain(value: Any) -> bool:
    """Immutable, and with nothing behind it."""
    if type(value) in (tuple, torch.Size):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def _is_data(value: Any) -> bool:
    """Plain values in built-in containers, for which one guard will do."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.items() if type(value) is dict else value))
    return _is_plain(value)


def _is_users_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not is_pinned(value)


def _is_slot(member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)


def _unwrapped(member: Any) -> Any:
    parts = next((parts for kind, parts in _PARTS.items() if isinstance(member, kind)), ())
    return _unwrapped(getattr(member, parts[0])) if parts else member


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (constant for constant in code.co_consts if type(constant) is str and constant.isidentifier())


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
