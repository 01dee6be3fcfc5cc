"""Guards: everything that traced code read, as Python expressions, each with a fingerprint of what it gave.

They are text, so they are stored with the program and checked in later processes without tracing. Exported packages
hold that text too, so every name in `helpers` must stay, with its meaning.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import hashlib
import math
import operator
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accelshim._torch_private import capture as private
from accelshim._torch_private import kernels
from accelshim._torch_private.modules import hook_kinds
from accelshim.compiler.capture.callees import callees
from accelshim.store.fingerprint import describe, describe_or_name

PATH = re.compile(r"\b_p\d+\b")
READ = re.compile(r"\b(?:truth|ints)\(")  # starts a path that reads the values in a tensor
WHOLE_TENSOR = ("layout({})", "{}.shape", "{}.stride()")  # the guards on a tensor whose sizes are fixed
_MOST_CACHED = 16384
_FLAGS = (bool, torch.dtype, type, types.BuiltinFunctionType, types.MethodDescriptorType)
_PATCHED_BY_DYNAMO = ("__init__", "__setstate__")  # on nn.Module, from the first `torch.compile` on


class Guard(NamedTuple):
    """`varies` is "size", "int" or "float" if a later trace could make it a variable; Dynamo calls it `source`."""

    expr: str
    expected: str
    varies: str = ""
    source: str = ""


class Change(NamedTuple):
    guard: Guard
    now: str


@dataclasses.dataclass(frozen=True)
class GuardSet:
    """Expressions may use `module`, `args`, `kwargs`, `modules` (sys.modules), `held`, and the paths before them.

    `held` keeps the objects that have no fingerprint. Guards that need it last only as long as the process.
    `unvouched` says why the guards may not cover all that was read. Such a trace is neither stored nor shared.
    """

    paths: dict[str, str]
    guards: Sequence[Guard]
    inputs: Sequence[str]
    held: Sequence[Any] = ()
    unvouched: str | None = None

    @property
    def reads_values(self) -> bool:
        """Whether the values in a tensor decide that they hold, so that checking them needs the real tensors."""
        return any(map(READ.match, self.paths.values()))

    def changes(self, module: torch.nn.Module, args: Any, kwargs: Any) -> list[Change]:
        """The guards that do not hold. This is slow, and is for explaining a miss."""
        scope = evaluation_scope(self.held, module, args, kwargs)

        def attempt(expr: str) -> Any:
            try:
                return eval(expr, scope)
            except Exception:
                return _GONE

        with warnings.catch_warnings(action="ignore"):  # the paths may lead to other things than they were made for
            for name, expr in self.paths.items():
                if (value := attempt(expr)) is not _GONE:
                    scope[name] = value
            found = [Change(guard, fingerprint(attempt(guard.expr))) for guard in self.guards]
        return [change for change in found if change.now != change.guard.expected]


def without_module_init(guards: Iterable[Guard]) -> list[Guard]:
    """Any use of `torch.compile` wraps `nn.Module.__init__`, and Dynamo traces the original in either case."""
    return [guard for guard in guards if not guard.expected.startswith("Module.__init__#")]


def evaluation_scope(held: Sequence[Any], module: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return {**helpers(), "held": held, "module": module, "args": args, "kwargs": kwargs}


_GONE = object()


def fingerprint(value: Any) -> str:
    return "gone" if value is _GONE else describe_or_name(value)


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a program assumes of a tensor, sizes and strides aside. A Parameter is as good as a tensor."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_neg() and not tensor.is_conj()
    return (
        (tensor.dtype, tensor.device)
        if plain
        else (type(tensor), getattr(tensor, "dtype", None), getattr(tensor, "device", None))
    )


def _distinct(*tensors: torch.Tensor) -> int:
    return len(set(map(id, tensors)))


def _scalar(number: float) -> torch.Tensor:
    """A float that varies, as a graph takes it."""
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _per_version(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cache a function of an object's `__dict__` by that dict's version, which no other dict or state shares."""
    results: dict[tuple[Any, ...], Any] = {}

    def cached(owner: Any, *rest: Any) -> Any:
        table = vars(owner)
        version = private.dict_version(gc.get_referents(table)[0] if isinstance(owner, type) else table)
        key = version, len(table), *rest  # from Python 3.12 on, `update` of an empty dict leaves the version as it is
        if (result := results.get(key)) is None:
            if len(results) > _MOST_CACHED:
                results.clear()
            result = results[key] = function(owner, *rest)
        return result

    return cached


@_per_version
def _members(owner: Any, names: str | None = None) -> dict[str, Any]:
    """The special methods that `owner` itself defines, and which of `names` (or of all), with each function's code."""
    wanted = None if names is None else set(names.split())
    found: dict[str, Any] = {}
    for name, member in vars(owner).items():
        if type(member) is types.FunctionType:
            if wanted is None or name in wanted or name[:2] == "__":
                found[name] = member.__code__
        elif (wanted is None or name in wanted) and not is_dunder(name):
            found[name] = type(member).__name__ if isinstance(owner, type) else ""
    for name in _PATCHED_BY_DYNAMO if owner is torch.nn.Module else ():
        del found[name]
    return dict(sorted(found.items()))


@_per_version
def _flags(owner: Any) -> dict[str, Any]:
    """The public attributes that choose among behaviours, read or not.

    Numbers, text and containers are guarded where they are read. Equal blocks differ in those, as in `layer_idx`.
    """
    found = {}
    for name, value in vars(owner).items():
        if name[:1] != "_" and name != "training":
            if isinstance(value, _FLAGS) and not isinstance(getattr(value, "__self__", None), torch.Tensor):
                found[name] = value if type(value) is bool else fingerprint(value)
            elif isinstance(value, types.FunctionType | enum.Enum):
                found[name] = fingerprint(value)
    return dict(sorted(found.items()))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@functools.lru_cache(maxsize=1024)
def _source_digest(module: types.ModuleType) -> str:
    """Of the module's file when it was first asked for: editing the file does not change a module that is loaded."""
    try:
        return _digest(Path(getattr(module, "__file__", None) or "").read_bytes())
    except OSError:
        return "no file"


def _contents(tensor: torch.Tensor) -> tuple[Any, ...]:
    data = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tensor.device, tensor.shape, _digest(data)


def _environment() -> str:
    return _digest(repr(sorted(os.environ.items())).encode())


@functools.cache
def helpers() -> dict[str, Any]:
    ours: dict[str, Any] = {"layout": layout, "distinct": _distinct, "describe": describe, "scalar": _scalar}
    ours |= {"hook_kinds": hook_kinds, "members": _members, "flags": _flags, "contents": _contents}
    ours |= {"source_digest": _source_digest, "environment": _environment}
    ours |= {"callees": lambda *root: callees(*root).digest, "replaced_kernels": kernels.replaced}
    ours |= {"truth": bool, "ints": torch.Tensor.tolist, "operator": operator, "torch": torch}
    return {**private.shape_helpers, **private.guard_helpers(), "modules": sys.modules, "math": math, **ours}
