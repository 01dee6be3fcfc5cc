"""Calls that Dynamo would trace into something other than what Python does. Import this only to trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.source import DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import misc, user_defined
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._guards import ChainedSource

from accelshim._torch_private.misses import wrapping

_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


@contextlib.contextmanager
def as_in_python(is_pinned: Callable[[Any], bool]) -> Iterator[None]:
    """Python's generator stops the trace before it draws, and a cached function is asked for what it has cached.

    Dynamo would trace the function inside the cache, which we trust only if `is_pinned`. Hold Dynamo's lock.
    """

    def call_cached(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        cache, given = variable.wrapper_obj, [*variable.self_args(), *args, *kwargs.values()]
        remembers = hasattr(cache, "cache_info") and variable.source is not None and not is_pinned(cache)
        if remembers and all(part.is_python_constant() and _is_literal(part.as_python_constant()) for part in given):
            values = [part.as_python_constant() for part in given]
            source = _CallSource(variable.source, tuple(values), tuple(kwargs), repr(values))
            with contextlib.suppress(Exception):  # a call that raises caches nothing, so tracing it is right
                return VariableTracker.build(tx, source.call(cache), source)
        return original(variable, tx, args, kwargs)

    with (
        wrapping((WrapperUserFunctionVariable, "call_function", call_cached)),
        wrapping(
            (InliningInstructionTranslator, "get_globals_source_and_value", functools.partial(_own_globals, is_pinned))
        ),
        mock.patch.object(misc, "call_random_fn", _refuse_random),
        mock.patch.object(user_defined, "call_random_fn", _refuse_random),
    ):
        yield


def _own_globals(is_pinned: Callable[[Any], bool], tx: Any, original: Callable[..., Any], name: str) -> Any:
    """Dynamo reads globals from the module of the function's `__name__`, even one that was imported again since."""
    scope = tx.f_globals
    module = sys.modules.get(scope.get("__name__"))
    if module is not None and (vars(module) is scope or is_pinned(module)):
        return original(tx, name)
    source = GlobalSource(tx.output.install_global_by_id("___unnamed_scope", scope))
    return scope, VariableTracker.build(tx, scope, source).realize(), DictGetItemSource(source, name)


def _refuse_random(*args: Any) -> None:
    raise NotImplementedError("it draws from Python's random number generator")


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in _LITERALS


@dataclasses.dataclass(frozen=True)
class _CallSource(ChainedSource):
    """The result of calling `base`. The last of `values` are passed as `keywords`."""

    values: tuple[Any, ...]
    keywords: tuple[str, ...]
    text: str  # tells 1 from 1.0

    def call(self, function: Callable[..., Any]) -> Any:
        count = len(self.values) - len(self.keywords)
        return function(*self.values[:count], **dict(zip(self.keywords, self.values[count:], strict=True)))

    def reconstruct(self, codegen: Any) -> None:
        call = types.MethodType(_CallSource.call, self)
        codegen.add_push_null(lambda: codegen.append_output(codegen.create_load_const_unchecked(call)))
        codegen(self.base)
        codegen.call_function(1, False)

    @property
    def _name_template(self) -> str:
        prefixes = [""] * (len(self.values) - len(self.keywords)) + [f"{keyword}=" for keyword in self.keywords]
        arguments = ", ".join(f"{prefix}{value!r}" for prefix, value in zip(prefixes, self.values, strict=True))
        return "{0}(" + arguments.replace("{", "{{").replace("}", "}}") + ")"
