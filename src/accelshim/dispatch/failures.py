"""The one record of the calls that could not be compiled, so that none is traced twice.

A failed trace leaves no guards, so it is remembered under a coarse key. The key changes with what could make the next
attempt succeed (classes, hooks, flags, code), and not with what changes at every step (counters, tensors' contents).
"""

from __future__ import annotations

import functools
import time
import types
from typing import Any

import torch

from accelshim._torch_private import modules as private
from accelshim.base.errors import CompileError
from accelshim.base.reasons import Reason
from accelshim.compiler.capture.guards import helpers
from accelshim.dispatch import torch_state
from accelshim.dispatch.stamp import Stamp

_GAPS = (0, 0, 64, 512)  # the calls skipped after each search
_LONGEST_SECONDS = 5.0
_MOST_KEYS = 1024


class Failures:
    """Those of one model. Equal blocks have equal keys, so one of them fails for all."""

    def __init__(self) -> None:
        self._reasons: dict[object, dict[str, Reason]] = {}  # by key, and then by condition

    def remember(self, module: torch.nn.Module, args: Any, kwargs: Any, reason: Reason) -> None:
        key, others = _key(module, args, kwargs), self._reasons if len(self._reasons) < _MOST_KEYS else {}
        self._reasons = others | {key: others.get(key, {}) | {reason.condition: reason}}

    def forget(self) -> None:
        self._reasons = {}

    def check(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """If a call like this one has failed, raises CompileError with the very same reason."""
        if self._reasons:
            for reason in self._reasons.get(_key(module, args, kwargs), {}).values():
                if _holds(reason.condition, {"module": module, "args": args, "kwargs": kwargs}):
                    raise CompileError(reason)


def _holds(condition: str, call: dict[str, Any]) -> bool:
    try:
        return bool(eval(condition, {**helpers(), "L": call}))
    except Exception:  # what it reads is not there
        return False


def _key(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...]:
    weight = next(module.parameters(), None)
    settings = torch_state.settings("cpu" if weight is None else weight.device.type).values()
    return tuple(map(_of_module, module.modules())), _of_argument(args), _of_argument(kwargs), *settings


def _of_module(module: torch.nn.Module) -> object:
    named = ((name, value) for name, value in vars(module).items() if name[0] != "_" or value is True)
    attributes = tuple((name, _of_attribute(value)) for name, value in named)
    weights = tuple((type(weight), weight.dtype, weight.device) for weight in module.parameters(recurse=False))
    hooks = tuple(map(_of_attribute, private.hooks(module)))
    return type(module), _code(type(module).forward), hooks, attributes, weights


def _of_attribute(value: Any) -> object:
    if isinstance(value, bool | str):
        return value
    if not callable(value):
        return type(value)
    state = getattr(getattr(value, "__self__", value), "__dict__", {})  # of a processor, or of a hook's owner
    cells = (cell for cell in getattr(value, "__closure__", None) or () if cell != types.CellType())
    bound = (*value.args, *value.keywords.values()) if isinstance(value, functools.partial) else ()
    switches = tuple(each for each in (*bound, *(cell.cell_contents for cell in cells)) if type(each) is bool)
    return _code(value), switches, tuple(name for name, flag in state.items() if flag is True)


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
    """Lets a run of eager calls skip the search for a trace, which costs as much as a small model's call.

    The search is made at once after a write to the module or to a part of it, when gradients or a mode are switched,
    and for new kinds of argument. Any other change is found by searches at widening gaps, at most `_GAPS[-1]` calls or
    `_LONGEST_SECONDS` apart. A late search costs only speed: eager is always right.
    """

    def __init__(self) -> None:
        self._gaps = iter(_GAPS)
        self._skips = 0
        self._until = 0.0
        self._kinds: set[tuple[Any, ...]] = set()  # of the calls that failed
        self.stamp = Stamp()  # of the module when it last failed
        self._ignored: set[tuple[int, str]] = set()  # dicts whose change did not help, such as one with a counter

    @property
    def has_skipped(self) -> bool:
        return bool(self._kinds)

    def skips(self, args: Any, kwargs: Any) -> bool:
        """Whether this call is taken to fail, with no search."""
        self._skips -= 1
        if self._skips < 0 or _kind(args, kwargs) not in self._kinds:
            return False
        return self.stamp.holds() and time.monotonic() < self._until

    def failed(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Record that the search was made, and failed."""
        self._until = time.monotonic() + _LONGEST_SECONDS
        if self._skips <= 0:
            self._skips = next(self._gaps, _GAPS[-1])
        if self._skips:
            self._kinds.add(_kind(args, kwargs))
        self._ignored.update((id(part), name) for part, name in self.stamp.written())
        dicts = ((part, name) for part in module.modules() for name in private.STRUCTURE if getattr(part, name))
        self.stamp = Stamp((part, name) for part, name in dicts if (id(part), name) not in self._ignored)


def _kind(args: Any, kwargs: Any) -> tuple[Any, ...]:
    return torch.is_grad_enabled(), private.observers(), *map(type, args), *map(type, kwargs.values())
