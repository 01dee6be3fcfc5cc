"""`boundary`: a function that compiled code calls as it is, and that the compiler does not look into."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import re
import threading
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accelshim.base.errors import AccelError, OptionError, unknown_choice

NAMESPACE = "accelshim_boundary"

_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
_LOCK = threading.Lock()
_TAKEN: set[str] = set()


def boundary(
    *, like: str | Sequence[str] | Callable[..., Any] = (), mutates: str | Sequence[str] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function so that compiled code calls it as it is, and the code around it compiles.

    Args:
        like: What it returns. The name of an argument, for one tensor of that shape and dtype; a list of names, for a
            tuple; or a function of the same arguments that returns empty tensors. Leave it out if it returns None.
        mutates: The names of the tensor arguments that it writes to.

    An argument is a tensor unless its annotation or its default says otherwise. Outside compiled code the function is
    simply called, so gradients flow through it.
    """
    mutated = _names(mutates, "mutates")
    likes = () if callable(like) else _names(like, "like")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        label = getattr(function, "__name__", type(function).__name__)
        signature = _typed_signature(function, label)
        for name in (*likes, *mutated):
            if name not in signature.parameters:
                raise unknown_choice(f"argument of {label}:", name, signature.parameters)
        if not (callable(like) or likes or mutated):
            raise OptionError(f"The boundary {label} needs like= to say what it returns, or mutates=.")
        count = len(typing.get_args(signature.return_annotation)) or 1 if callable(like) else len(likes)

        def declared(*args: Any, **kwargs: Any) -> list[Tensor]:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            if callable(like):
                return _tensors(like(*given.args, **given.kwargs), count, f"like= of the boundary {label}")
            return [torch.empty_like(given.arguments[name]) for name in likes]

        def run(*args: Any, **kwargs: Any) -> list[Tensor]:
            results = _tensors(function(*args, **kwargs), count, f"The boundary {label}")
            return _as_declared(results, declared(*args, **kwargs), [*args, *kwargs.values()], label)

        schema = _schema(signature, mutated, count, label)
        op = _define(label, schema, _source(like) if callable(like) else repr(likes), run, declared)
        in_tuple = count == 1 and not (callable(like) or isinstance(like, str))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            return (op(*args, **kwargs),) if in_tuple else op(*args, **kwargs)

        return call

    return decorate


def _names(given: Any, keyword: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise OptionError(f"boundary({keyword}={given!r}) is not valid: pass the name of an argument, or several.")
    return tuple(names)


def _typed_signature(function: Callable[..., Any], label: str) -> inspect.Signature:
    try:
        signature = inspect.signature(function, eval_str=True)
    except (NameError, TypeError, ValueError) as error:
        raise OptionError(f"Cannot read the signature of the boundary {label}: {error}.") from error
    if "self" in signature.parameters:
        raise OptionError(f"The boundary {label} is a method. Make it a function, and pass it the tensors it needs.")

    def typed(parameter: inspect.Parameter) -> inspect.Parameter:
        if parameter.annotation is not parameter.empty:
            return parameter
        if parameter.default is parameter.empty:
            return parameter.replace(annotation=Tensor)
        return parameter.replace(annotation=Tensor | None if parameter.default is None else type(parameter.default))

    return signature.replace(parameters=[*map(typed, signature.parameters.values())])


def _schema(signature: inspect.Signature, mutated: Sequence[str], count: int, label: str) -> str:
    def prototype() -> None: ...

    returns = None if count == 0 else Tensor if count == 1 else tuple[(Tensor,) * count]  # type: ignore[misc]
    prototype.__signature__ = signature.replace(return_annotation=returns)  # type: ignore[attr-defined]
    try:
        return torch.library.infer_schema(prototype, mutates_args=mutated)
    except ValueError as error:
        problem = re.split(r"\. (?:The valid types|Got func)", str(error).removeprefix("infer_schema(func): "))[0]
        raise OptionError(
            f"{label} cannot be a boundary: {problem}. Its arguments must be named, and be tensors, numbers, strings, "
            "dtypes, or lists or optionals of those."
        ) from error


def _source(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return repr(function)


def _define(label: str, schema: str, like: str, run: Callable[..., Any], declared: Callable[..., Any]) -> Any:
    """Register the op under a name that a later process gives it too, unless what it declares has changed.

    A stored program holds only that name, and so runs whatever the function's body is by then.
    """
    digest = hashlib.sha256(f"{schema}\n{like}".encode()).hexdigest()[:8]
    stem = f"{re.sub(r'[^A-Za-z0-9_]', '_', label).strip('_') or 'op'}_{digest}"
    with _LOCK:
        name = next(name for n in itertools.count() if (name := f"{stem}_{n}" if n else stem) not in _TAKEN)
        _TAKEN.add(name)

    def packed(function: Callable[..., list[Tensor]]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            results = function(*args, **kwargs)
            return results[0] if len(results) == 1 else tuple(results) or None

        return call

    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, packed(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", packed(declared), lib=_LIBRARY)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _tensors(result: Any, count: int, who: str) -> list[Tensor]:
    results = [] if result is None else [*result] if isinstance(result, list | tuple) else [result]
    if len(results) != count or not all(isinstance(item, Tensor) for item in results):
        got = ", ".join(type(item).__name__ for item in results) or "None"
        raise AccelError(
            f"{who} returned {got}, where {count} tensor(s) were declared. Name an argument for each in like=; if "
            "that is a function, annotate the boundary as returning tuple[Tensor, Tensor, ...]."
        )
    return results


def _as_declared(results: list[Tensor], declared: list[Tensor], arguments: list[Any], label: str) -> list[Tensor]:
    """Compiled code trusts the declaration, and takes each result for memory of its own. Copies only to make it so."""
    flat = [item for argument in arguments for item in (argument if isinstance(argument, list) else [argument])]
    seen = [item.untyped_storage() for item in flat if isinstance(item, Tensor)]
    for i, (result, empty) in enumerate(zip(results, declared, strict=True)):
        if (result.shape, result.dtype, result.device) != (empty.shape, empty.dtype, empty.device):
            raise AccelError(
                f"The boundary {label} returned {result.dtype} {list(result.shape)} on {result.device}, but like= "
                f"declares {empty.dtype} {list(empty.shape)} on {empty.device}. Change one of them."
            )
        moved = any(n > 1 and a != b for n, a, b in zip(result.shape, result.stride(), empty.stride(), strict=True))
        if moved or any(result.untyped_storage() is storage for storage in seen):
            results[i] = empty.copy_(result)
        seen.append(results[i].untyped_storage())
    return results
