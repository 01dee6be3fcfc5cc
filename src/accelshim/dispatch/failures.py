"""A coarse picture of a module and a call, under which a failure to compile is remembered.

A failed trace leaves no guards. The key changes with what could make the next attempt succeed (classes, hooks,
flags, code), and not with what changes at every step (counters, the contents of tensors and lists).
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from accelshim._torch_private import modules as private
from accelshim.base.errors import CompileError
from accelshim.dispatch import torch_state


class Failures:
    """The kinds of call that one model's regions could not be compiled for, so that none is tried twice."""

    def __init__(self) -> None:
        self._reasons: dict[object, str] = {}

    def remember(self, module: torch.nn.Module, args: Any, kwargs: Any, reason: str) -> None:
        self._reasons[_key(module, args, kwargs)] = reason

    def check(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Raises CompileError if a call like this one has failed."""
        if self._reasons and (reason := self._reasons.get(_key(module, args, kwargs))) is not None:
            raise CompileError(reason)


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
    return tuple(map(_of_argument, value)) if isinstance(value, tuple) else _of_attribute(value)


def _code(function: Any) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or (type(function), getattr(type(function).__call__, "__code__", None))
