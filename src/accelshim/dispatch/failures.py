"""Remembers the calls that could not be compiled, so that none is traced twice and a known one costs almost nothing.

A failed trace leaves no guards, so it is remembered under a coarse key. The key changes with what could make the next
attempt succeed (classes, hooks, flags, code), and not with what changes at every step (counters, tensors' contents).
A trace that stopped at a long loop is remembered with its condition too, since a shorter input does compile.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Sized
from typing import Any

import torch

from accelshim._torch_private import modules as private
from accelshim.base.errors import CompileError, LoopError
from accelshim.compiler.capture.guards import helpers
from accelshim.dispatch import torch_state

_GAPS = (0, 0, 64, 512)  # the calls skipped after each search
_LONGEST_SECONDS = 5.0
_MOST_KINDS = 16


_Condition = Callable[[torch.nn.Module, Any, Any], bool]  # of a module and its arguments


class KnownFailureError(CompileError):
    """A call like this one has failed before."""


class Failures:
    """The kinds of call that one model's regions could not be compiled for, so that none is tried twice."""

    def __init__(self) -> None:
        self._reasons: dict[object, str] = {}
        self._loops: dict[object, tuple[tuple[str, _Condition], ...]] = {}
        self.changes = 0  # how often a region has failed anew, or has stopped failing

    def remember(self, module: torch.nn.Module, args: Any, kwargs: Any, reason: str) -> None:
        self._reasons[_key(module, args, kwargs)] = reason
        self.changes += 1

    def remember_loop(self, module: torch.nn.Module, args: Any, kwargs: Any, error: LoopError) -> None:
        """`check` then raises for this call, unless the condition reads a global."""
        key = _key(module, args, kwargs)
        self._loops[key] = (*self._loops.get(key, ()), (str(error), _condition(error.condition)))
        self.changes += 1

    def check(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Raises KnownFailureError if a call like this one has failed."""
        if not self._reasons and not self._loops:
            return
        if (reason := self._reasons.get(key := _key(module, args, kwargs))) is not None:
            raise KnownFailureError(reason)
        for reason, condition in self._loops.get(key, ()):
            if condition(module, args, kwargs):
                raise KnownFailureError(reason)


def _condition(expr: str) -> _Condition:
    function = eval(f"lambda L: {expr}", dict(helpers()))

    def holds(module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        try:
            return bool(function({"module": module, "args": args, "kwargs": kwargs}))
        except Exception:  # what it reads is not there
            return False

    return holds


def _key(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...]:
    weight = next(module.parameters(), None)
    settings = torch_state.settings("cpu" if weight is None else weight.device.type).values()
    return tuple(map(_of_module, module.modules())), _of_argument(args), _of_argument(kwargs), *settings


def _of_module(module: torch.nn.Module) -> object:
    attributes = tuple((name, _of_attribute(value)) for name, value in vars(module).items() if name[0] != "_")
    weights = tuple((type(weight), weight.dtype, weight.device) for weight in module.parameters(recurse=False))
    return (
        type(module),
        _code(type(module).forward),
        tuple(map(_of_attribute, private.hooks(module))),
        attributes,
        weights,
    )


def _of_attribute(value: Any) -> object:
    if isinstance(value, bool | str):
        return value
    if not callable(value):
        return type(value)
    state = getattr(getattr(value, "__self__", value), "__dict__", {})  # of a processor, or of a hook's owner
    return _code(value), tuple(name for name, flag in state.items() if flag is True)


def _of_argument(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.ndim
    if isinstance(value, dict):
        return tuple((key, _of_argument(part)) for key, part in value.items() if isinstance(key, str))
    if isinstance(value, list):  # its length may change at every step
        return frozenset(_of_argument(part) for part in value if isinstance(part, dict | list))
    return tuple(map(_of_argument, value)) if isinstance(value, tuple) else _of_attribute(value)


def _code(function: Any) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or (type(function), getattr(type(function).__call__, "__code__", None))


class Streak:
    """A run of calls of one region, or of one model, that all ran eager.

    Most of them skip the search for a trace, which walks the module tree and costs as much as a small model's call.
    It is made at once when a submodule or a hook is removed, a processor or a wrapped `forward` is replaced, gradients
    or a mode are switched, or the call has new kinds of argument. Any other change is found by searches at widening
    gaps, at most `_GAPS[-1]` calls or `_LONGEST_SECONDS` apart. A late search costs only speed: eager is always right.
    """

    def __init__(self) -> None:
        self.calls = 0
        self._gaps = iter(_GAPS)
        self._skips = 0
        self._until = 0.0
        self._failed: set[tuple[Any, ...]] = set()
        self._tables: list[Sized] = []
        self._owners: list[dict[str, Any]] = []  # with `_names`, the attributes that hold something callable
        self._names: list[str] = []
        self._watched: list[weakref.ref[Any]] = []
        self._freed: list[Any] = []

    @property
    def has_skipped(self) -> bool:
        return bool(self._failed)

    def skips(self, args: Any, kwargs: Any) -> bool:
        """Whether this call is taken to fail, with no search."""
        self._skips -= 1
        self.calls += 1
        if self._skips < 0 or self._freed:
            return False
        return self._glance(args, kwargs) in self._failed and time.monotonic() < self._until

    def failed(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Record that the search was made, and failed."""
        self._until = time.monotonic() + _LONGEST_SECONDS
        if self._skips <= 0:
            self._skips = next(self._gaps, _GAPS[-1])
        if self._skips:
            _, *parts = module.modules()  # `module` itself may be a wrapper that lasts for one call
            self._tables = [table for part in parts for table in private.structure(part) if table]
            held = [(vars(part), name) for part in (module, *parts) for name in _callables(part)]
            self._owners, self._names, self._freed = [owner for owner, _ in held], [name for _, name in held], []
            self._watched = [weakref.ref(part, self._freed.append) for part in parts]
            if len(self._failed) > _MOST_KINDS:
                self._failed = set()
            self._failed.add(self._glance(args, kwargs))

    def _glance(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        structure = sum(map(len, self._tables)) + sum(map(id, map(dict.get, self._owners, self._names)))
        return structure, torch.is_grad_enabled(), private.observers(), *map(type, args), *map(type, kwargs.values())


def _callables(module: torch.nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if name[0] != "_" and callable(value)]
