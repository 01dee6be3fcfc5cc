"""What a library's function calls, for code that is part of a program although Dynamo never looked inside it.

Such code is `F.silu` and its like, which become one node of the graph, and the `forward` of a quantized layer, for
which a stand-in is traced. Their bytecode names what they call. Following those names finds what a user could replace.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import operator
import sys
import types
from typing import Any

import torch

from accelshim.compiler.capture.origins import home, is_mutable_class, is_pinned, is_trusted
from accelshim.store.fingerprint import describe_or_name

# These compute nothing. They hand a call to a tensor subclass, or answer whether it is being traced.
_MACHINERY = tuple(
    f"torch.{name}."
    for name in ("overrides", "_dynamo", "_inductor", "compiler", "jit", "fx", "ops", "_ops", "_subclasses", "utils")
)
_OPERATORS = [name for name in vars(operator) if name.startswith("__") and callable(vars(operator)[name])]
_OPERATORS += [f"__r{name[2:]}" for name in _OPERATORS]
_DECORATORS = ("contextlib", "typing_extensions", "warnings", "_py_warnings")
_MOST_KEPT = 1024
_kept: dict[tuple[int, str], Callees] = {}


class Callees:
    """All that is reached from a function, or from the members `names` of a class or a Python module."""

    def __init__(self, root: Any, names: str) -> None:
        self.replacement: str | None = None  # the name of one that belongs to no library that we trust
        self.entries: list[tuple[Any, Any]] = []  # each table that was read, and the key
        self.attributes: list[tuple[Any, str]] = []  # the same for what no dict holds, such as a function's code
        self._root = root
        self._seen: set[int] = set()
        self._found: set[str] = set()
        self._steps: list[tuple[Any, Any, Any]] = []  # a function, its argument, and what that gave
        if isinstance(root, type | types.ModuleType):
            for name in names.split():
                self._visit(name, self._member(root, name))
        else:
            self._visit("", root)
        if root is torch.nn.Parameter:  # any code may use an operator of tensors without naming it
            for name in _OPERATORS:
                self._note(name, self._member(root, name))
        self.digest = hashlib.sha256(repr(sorted(self._found)).encode()).hexdigest()[:16]
        self._columns = [*zip(*self._steps, strict=True)] or [(), (), ()]

    def is_current(self) -> bool:
        functions, arguments, results = self._columns
        return all(map(operator.is_, map(operator.call, functions, arguments), results))

    def _get(self, table: Any, key: Any) -> Any:
        self.entries.append((table, key))
        self._steps.append((table.get, key, value := table.get(key)))
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        self.attributes.append((owner, name))
        self._steps.append((operator.attrgetter(name), owner, value := getattr(owner, name)))
        return value

    def _member(self, owner: Any, name: str) -> Any:
        """It runs no `__getattr__`, which may import a module."""
        for base in owner.__mro__ if isinstance(owner, type) else [owner]:
            is_fixed = isinstance(base, type) and not is_mutable_class(base)
            if (value := vars(base).get(name) if is_fixed else self._get(vars(base), name)) is not None:
                return value
        return None

    def _note(self, name: str, value: Any) -> bool:
        """Add it to the digest. Returns whether what it calls matters too."""
        if value is None or isinstance(value, types.ModuleType):  # which may or may not be imported yet
            return False
        if callable(value) or type(value) in (int, float, str):
            self._found.add(f"{name} {describe_or_name(value)}")
        if _is_foreign(value):
            self.replacement = self.replacement or name or "it"
        return not isinstance(value, types.FunctionType) or is_followed(value)

    def _visit(self, name: str, value: Any) -> None:
        if not self._note(name, value) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, staticmethod | classmethod | types.MethodType):
            self._visit(name, value.__func__)
        elif isinstance(value, property):
            self._visit(name, value.fget)
        elif isinstance(value, functools.partial | functools.partialmethod):
            self._visit(name, value.func)
        elif hasattr(type(value), "cache_info"):
            self._visit(name, value.__wrapped__)
        elif type(value) is dict and isinstance(self._root, type) and self._root in value:  # a table for each class
            self._visit(name, self._get(value, self._root))
        elif type(value) is dict and all(map(callable, value.values())):  # a table of functions
            for key in list(value):
                self._visit(name, self._get(value, key))

    def _function(self, function: types.FunctionType) -> None:
        code = self._attribute(function, "__code__")
        self._found.add(describe_or_name((code, self._attribute(function, "__defaults__"))))
        for name in (defaults := self._attribute(function, "__kwdefaults__")) or ():
            self._found.add(f"{name} {describe_or_name(self._get(defaults, name))}")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType() and callable(cell.cell_contents):
                self._visit(name, self._attribute(cell, "cell_contents"))
        chains, methods = _names_in(code)
        for first, *rest in chains:
            name, owner, value = first, None, self._get(function.__globals__, first)
            for part in rest:
                if isinstance(value, type | types.ModuleType) and not _is_machinery(value):
                    name, owner, value = f"{name}.{part}", value, self._member(value, part)
            if _is_another_librarys_own(owner, value):
                self._found.add(f"{name} {describe_or_name(value)}")
            else:
                self._visit(name, value)
        for name in methods:
            self._visit(f"Tensor.{name}", self._member(torch.Tensor, name))


def callees(root: Any, names: str = "") -> Callees:
    if (found := _kept.get(key := (id(root), names))) is None or not found.is_current():
        if len(_kept) > _MOST_KEPT:
            _kept.clear()
        found = _kept[key] = Callees(root, names)
    return found


def is_followed(function: Any) -> bool:
    """Whether it is a trusted library's Python function that may compute something."""
    is_function = isinstance(function, types.FunctionType)
    return is_function and is_trusted(function) and not _is_machinery(function)


def must_be_traced(function: Any) -> bool:
    """Whether Dynamo must look inside a Python function that it would otherwise only run, once."""
    return not is_trusted(_undecorated(function)) or (
        is_followed(function) and callees(function).replacement is not None
    )


def _undecorated(function: Any) -> Any:
    """What a library's decorators wrap, such as `no_grad` or `contextmanager`. That decides whose code it is."""
    while inspect.isfunction(function) and "__wrapped__" in vars(function):
        if not (is_trusted(function) or home(function) in _DECORATORS):
            break
        function = vars(function)["__wrapped__"]
    return function


def _is_machinery(value: Any) -> bool:
    return f"{home(value)}.".startswith((*_MACHINERY, "accelshim."))


def _is_another_librarys_own(owner: Any, value: Any) -> bool:
    """As `packaging.version.parse` is: the function replaces nothing, since it is found in its own package."""
    if not isinstance(value, types.FunctionType) or owner is None or is_trusted(value):
        return False
    return is_pinned(value) and home(value).partition(".")[0] == home(owner).partition(".")[0]


def _is_foreign(value: Any) -> bool:
    """Whether calling it may run code that comes from neither Python nor a trusted library."""
    if isinstance(value, type):
        return not is_pinned(value)
    if not callable(value) or is_trusted(value := _undecorated(value)):
        return False
    if isinstance(value, types.FunctionType):
        return home(value).partition(".")[0] not in sys.stdlib_module_names
    return inspect.isfunction(inspect.getattr_static(type(value), "__call__")) and home(value) != "typing"


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[list[str]], list[str]]:
    """Each global with the attributes that follow it, as in `torch._C._nn.silu`; and what may be a tensor's method."""
    chains: list[list[str]] = []
    methods: list[str] = []
    in_chain = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            chains.append([instruction.argval])
            in_chain = True
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            (chains[-1] if in_chain else methods).append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            in_chain = False
    for inner in (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        chains, methods = chains + inner[0], methods + inner[1]
    methods = [name for name in dict.fromkeys(methods) if hasattr(torch.Tensor, name)]
    return [*map(list, dict.fromkeys(map(tuple, chains)))], methods
