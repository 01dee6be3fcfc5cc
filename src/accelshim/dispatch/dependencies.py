"""Works out which state a guard's expression reads, so that a `Watch` can stand in for the guard."""

from __future__ import annotations

import ast
import builtins
import collections
import enum
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from accelshim._torch_private import capture as private
from accelshim._torch_private import modules as private_modules
from accelshim._torch_private.kernels import replaced
from accelshim.compiler.capture.callees import callees
from accelshim.compiler.capture.guards import GuardSet, evaluation_scope
from accelshim.compiler.capture.origins import is_mutable_class

_MISSING = object()
_DICT_METHODS = ("__getitem__", "__len__", "__iter__", "__contains__")
_IMMUTABLE = (
    *(type(None), type(...), int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout),
    *(types.CodeType, types.ModuleType, types.BuiltinFunctionType, types.MethodDescriptorType),
    types.WrapperDescriptorType,
)
Slot = tuple[Any, Any]  # a dict or a tuple, and the key under which it holds a tensor
LookUp = tuple[Any, Any, Any, Any]  # a function, an owner and a key, and what function(owner, key) gave


class _UnwatchableError(Exception):
    """The expression's value can change with no write to anything that is watched."""


class Dependencies:
    """Evaluates guard expressions step by step, and notes what each step depends on."""

    def __init__(self, guards: GuardSet, root: torch.nn.Module) -> None:
        self.root = root
        self.objects: dict[int, Any] = {}  # watched by their class and the version of their `__dict__`
        self.dicts: dict[int, Any] = {}  # watched by their version
        self.lookups: dict[Any, LookUp] = {}  # each must give the same object again
        self.namespaces: dict[int, Any] = {}  # a new version only means that the look-ups `by_key` must be repeated
        self.by_key: dict[Any, LookUp] = {}
        self._slots: dict[int, Slot] = {}
        self._classes: set[type] = set()
        self._paths = guards.paths
        self._scope = evaluation_scope(tuple(guards.held), root, (), {})

    def watches(self, expr: str) -> bool:
        """Whether the value of `expr` now stays the same for as long as a `Watch` says that nothing has changed."""
        try:
            self._deep(self._visit(_parse(expr)))
        except _UnwatchableError:
            return False
        return True

    def slot(self, expr: str) -> Slot | None:
        """Where the tensor that `expr` gives lies, if the way there is watched."""
        try:
            return self._slots.get(id(self._visit(_parse(expr))))
        except _UnwatchableError:
            return None

    def _visit(self, node: Any) -> Any:
        kind = type(node)
        if kind is ast.Name:
            if node.id in self._paths and node.id not in self._scope:
                self._scope[node.id] = _MISSING  # which stays if this raises
                self._scope[node.id] = self._visit(_parse(self._paths[node.id]))
            if (value := self._scope.get(node.id, vars(builtins).get(node.id, _MISSING))) is not _MISSING:
                return value
        elif kind is ast.Constant:
            return node.value
        elif kind is ast.Attribute:
            return self._attribute(self._visit(node.value), node.attr)
        elif kind is ast.Subscript:
            return self._item(self._visit(node.value), self._visit(node.slice))
        elif kind is ast.Compare and len(node.ops) == 1:
            return self._compare(type(node.ops[0]), self._visit(node.left), self._visit(node.comparators[0]))
        elif kind is ast.Call and not node.keywords:
            return self._call(getattr(node.func, "id", None) or ast.unparse(node.func), *map(self._visit, node.args))
        raise _UnwatchableError

    def _call(self, name: str, base: Any = _MISSING, *rest: Any) -> Any:
        """Returns the result only where another step can follow."""
        if isinstance(base, torch.Tensor):
            raise _UnwatchableError
        if name == "type":
            if is_mutable_class(type(base)) and not isinstance(base, type):
                self._object(base)
            return type(base)
        if name in ("getattr", "object.__getattribute__") and len(rest) == 1:
            return self._attribute(base, rest[0], getattr if name == "getattr" else object.__getattribute__)
        if name in ("dict.__getitem__", "list.__getitem__"):
            return self._item(base, *rest)
        if name in ("tuple", "list", "dict.keys"):
            if isinstance(base, collections.OrderedDict) and name != "dict.keys" and len(base) > 1:
                raise _UnwatchableError  # `move_to_end` leaves the version as it is
            self._shallow(base)
            return tuple(dict.keys(base) if name == "dict.keys" else base)
        if name == "len":
            self._shallow(base)
        elif name in ("describe", "repr", "str"):
            self._deep(base)
        elif name == "hasattr":
            self._has(base, *rest)
        elif name == "hook_kinds":
            for table in private_modules.FORWARD_HOOK_TABLES:
                self._shallow(self._attribute(base, table))
        elif name in ("members", "flags") and not isinstance(base, types.ModuleType):
            self._class(base) if isinstance(base, type) else self._object(base)
        elif name == "callees":
            for table, key in (found := callees(base, *rest)).entries:
                self._look_up(dict.get, table, key) if _is_namespace(table) else self._shallow(table)
            self.lookups |= {(id(of), key): (getattr, of, key, getattr(of, key)) for of, key in found.attributes}
        elif name == "replaced_kernels":
            self.lookups[name] = lambda *_: replaced(), None, None, replaced()
        elif name != "source_digest":
            raise _UnwatchableError
        return None

    def _compare(self, kind: type, left: Any, right: Any) -> None:
        if kind is ast.In and (isinstance(right, set | frozenset) or _is_namespace(right)):
            self._look_up(operator.contains, right, left)
        elif kind is ast.In and isinstance(right, dict | types.MappingProxyType):
            self._shallow(right)
        elif kind is not ast.Is:
            self._deep((left, right))

    def _attribute(self, base: Any, name: str, get: Callable[[Any, str], Any] = getattr) -> Any:
        if isinstance(base, torch.Tensor):
            raise _UnwatchableError
        if isinstance(base, types.MethodType):
            return get(base, name) if name in ("__func__", "__self__") else self._attribute(base.__func__, name)
        is_read_only = name in ("__closure__", "__globals__") and isinstance(base, types.FunctionType)
        is_read_only |= name == "__dict__" and isinstance(base, types.ModuleType)
        if is_read_only or isinstance(base, types.CodeType):
            return get(base, name)
        if isinstance(base, type):
            self._class(base)
        elif is_mutable_class(type(base)) and hasattr(base, "__dict__") and not isinstance(base, types.ModuleType):
            self._object(base)
        else:
            return self._look_up(get, base, name)
        value = get(base, name)
        if name in ("__dict__", "__mro__"):
            return value
        if get is not getattr or not _has_own(type(base), "__getattribute__"):
            member = _member(type(base), name)
            if not hasattr(type(member), "__set__"):
                own = _member(base, name) if isinstance(base, type) else vars(base).get(name, _MISSING)
                if own is value and isinstance(value, torch.Tensor) and not isinstance(base, type):
                    self._slots[id(value)] = vars(base), name
                if _binds_to(member if own is _MISSING else own, value):
                    return value
        return self._look_up(get, base, name)

    def _has(self, base: Any, name: str) -> None:
        cls = type(base)
        plain_module = _member(cls, "__getattr__") is _member(torch.nn.Module, "__getattr__")
        if plain_module and not hasattr(type(_member(cls, name)), "__set__"):
            for table in private_modules.TABLES[:3]:
                self._shallow(self._attribute(base, table))
        else:
            self._look_up(hasattr, base, name)

    def _item(self, base: Any, key: Any) -> Any:
        if isinstance(base, list) or _is_namespace(base):
            return self._look_up(operator.getitem, base, key)
        self._shallow(base)
        if isinstance(value := base[key], torch.Tensor):
            self._slots[id(value)] = base, key
        return value

    def _look_up(self, function: Callable[[Any, Any], Any], owner: Any, key: Any) -> Any:
        """Repeat this step at each check. That takes a strong reference to the owner and to the result."""
        namespace = vars(owner) if type(owner) is types.ModuleType and key in vars(owner) else owner
        lookups = self.lookups
        if _is_namespace(namespace):
            self.namespaces[id(namespace)], lookups = namespace, self.by_key
        if (known := lookups.get((function, id(owner), key))) is not None:
            return known[3]
        value = function(owner, key)
        if isinstance(owner, torch.nn.Module) or isinstance(value, torch.Tensor) or function(owner, key) is not value:
            raise _UnwatchableError
        lookups[function, id(owner), key] = function, owner, key, value
        return value

    def _object(self, value: Any) -> None:
        if id(value) not in self.objects:
            if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
                self._look_up(getattr, value, "__class__")
            else:
                self.objects[id(value)] = value
            self._class(type(value))

    def _class(self, cls: type) -> None:
        if cls not in self._classes and is_mutable_class(cls):
            self._classes.add(cls)
            self._look_up(getattr, cls, "__mro__")
            for base in filter(is_mutable_class, cls.__mro__):
                self._shallow(vars(base))

    def _shallow(self, container: Any) -> None:
        """Watch which keys and items it holds."""
        cls = type(container)
        if cls is types.MappingProxyType:
            self._shallow(*gc.get_referents(container))
        elif is_mutable_class(cls) and any(_has_own(cls, name) for name in _DICT_METHODS):
            raise _UnwatchableError
        elif isinstance(container, dict) and not _is_namespace(container):
            self.dicts[id(container)] = container
        elif isinstance(container, list):
            self._look_up(_length, container, None)
            for index in range(len(container)):
                self._item(container, index)
        elif not isinstance(container, tuple | frozenset):
            raise _UnwatchableError

    def _deep(self, value: Any) -> None:
        """Watch all that its fingerprint describes."""
        if isinstance(value, enum.Enum):
            self._deep(self._attribute(value, "_value_"))
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, tuple | list | frozenset | dict):
            self._shallow(value)
            for part in value.items() if isinstance(value, dict) else value:
                self._deep(part)
        elif not isinstance(value, (*_IMMUTABLE, private.OperatorBase, private.OpOverloadPacket)):
            raise _UnwatchableError


@functools.lru_cache(maxsize=8192)
def _parse(expr: str) -> ast.expr:
    return ast.parse(expr, mode="eval").body


def _is_namespace(value: Any) -> bool:
    """A Python module's globals, or `sys.modules`. Those are written to all the time, so they are watched by key."""
    return type(value) is dict and ("__builtins__" in value or "__spec__" in value or value is sys.modules)


def _member(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _MISSING)


def _has_own(cls: type, name: str) -> bool:
    """Whether this special method is written in Python."""
    return isinstance(_member(cls, name), types.FunctionType)


def _binds_to(stored: Any, value: Any) -> bool:
    """Whether looking up `stored` gives `value` with no code in between."""
    if isinstance(stored, staticmethod | classmethod):
        stored = stored.__func__
    return stored is value or (isinstance(value, types.MethodType) and value.__func__ is stored)


def _length(items: list[Any], _: None) -> int:
    return len(items)
