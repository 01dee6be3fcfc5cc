"""Intercepting a module's calls without changing the module.

`nn.Module.__call__` prefers the instance's `_compiled_call_impl`, and leaves that attribute out of copies and pickles.
So the class, `forward`, the hooks and the state dict all stay as they were, and a copy is a plain module.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from accelshim._torch_private import modules as private
from accelshim.base.thread_state import PerThread

T = TypeVar("T")
# Called as handler(proceed, module, args, kwargs); proceed(*args, **kwargs) makes the call that was intercepted.
Handler = Callable[[Callable[..., Any], torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]

BYPASS = PerThread(False)  # no handler runs


class _Interceptor:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = weakref.ref(module)
        self.previous = private.call_override(module)
        self.handlers: tuple[Handler, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        assert module is not None
        proceed = self.previous or private.plain_call(module)
        if torch.compiler.is_dynamo_compiling() or BYPASS.get() or not (handlers := self.handlers):
            return proceed(*args, **kwargs)
        for handler in handlers[:-1]:
            proceed = functools.partial(_handle, handler, proceed, module)
        return handlers[-1](proceed, module, args, kwargs)

    def __bool__(self) -> bool:
        """torch asks whether the attribute is None. PEFT takes a true one for a model that torch.compile has frozen."""
        return self.previous is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for the classes that copy their `__dict__` themselves, as parametrized modules do


def _handle(handler: Handler, proceed: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return handler(proceed, module, args, kwargs)


def intercept(module: torch.nn.Module, handler: Handler, *, innermost: bool = False) -> Callable[[], None]:
    """Send the module's calls through `handler`, outside its hooks. The undo holds neither of them strongly."""
    interceptor = private.call_override(module)
    if not isinstance(interceptor, _Interceptor):
        interceptor = _Interceptor(module)
        private.set_call_override(module, interceptor)
    others = interceptor.handlers
    interceptor.handlers = (handler, *others) if innermost else (*others, handler)
    return functools.partial(_remove, weakref.ref(interceptor), id(handler))


def _remove(ref: weakref.ref[_Interceptor], handler_id: int) -> None:
    if (interceptor := ref()) is None:
        return
    interceptor.handlers = tuple(handler for handler in interceptor.handlers if id(handler) != handler_id)
    module = interceptor.module()
    if not interceptor.handlers and module is not None and private.call_override(module) is interceptor:
        private.set_call_override(module, interceptor.previous)


def handler_of(module: torch.nn.Module, kind: type[T]) -> T | None:
    """The module's handler of that class, if it has one."""
    handlers = getattr(private.call_override(module), "handlers", ())
    return next((handler for handler in handlers if isinstance(handler, kind)), None)


def compiled_by_user(module: torch.nn.Module) -> bool:
    """Whether the module has been through `torch.compile` or `Module.compile`."""
    override = private.call_override(module)
    previous = override.previous if isinstance(override, _Interceptor) else override
    return previous is not None or private.is_compile_wrapper(module)
