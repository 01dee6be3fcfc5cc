"""Guards: everything that traced code read, as Python expressions, each with a fingerprint of what it gave.

They are text, so they are stored with the program and checked in later processes without tracing. Exported packages
hold that text too, so every name in `helpers` must stay, with its meaning.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from accelshim._torch_private import capture as private
from accelshim._torch_private.modules import hook_kinds
from accelshim.store.fingerprint import OpaqueError, describe

PATH = re.compile(r"\b_p\d+\b")
WHOLE_TENSOR = ("layout({})", "{}.shape", "{}.stride()")  # the guards on a tensor whose sizes are fixed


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
    """

    paths: dict[str, str]
    guards: Sequence[Guard]
    inputs: Sequence[str]
    held: Sequence[Any] = ()

    def changes(self, module: torch.nn.Module, args: Any, kwargs: Any) -> list[Change]:
        """The guards that do not hold. This is slow, and is for explaining a miss."""
        scope = evaluation_scope(self.held, module, args, kwargs)

        def attempt(expr: str) -> Any:
            try:
                return eval(expr, scope)
            except Exception:
                return _GONE

        for name, expr in self.paths.items():
            if (value := attempt(expr)) is not _GONE:
                scope[name] = value
        found = (Change(guard, fingerprint(attempt(guard.expr))) for guard in self.guards)
        return [change for change in found if change.now != change.guard.expected]


def evaluation_scope(held: Sequence[Any], module: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return {**helpers(), "held": held, "module": module, "args": args, "kwargs": kwargs}


_GONE = object()


def fingerprint(value: Any) -> str:
    try:
        return "gone" if value is _GONE else describe(value)
    except OpaqueError as error:
        return f"a {error}"


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a program assumes of a tensor, sizes and strides aside. A Parameter is as good as a tensor."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_neg() and not tensor.is_conj()
    return (tensor.dtype, tensor.device) if plain else (type(tensor),)


def _distinct(*tensors: torch.Tensor) -> int:
    return len(set(map(id, tensors)))


def _scalar(number: float) -> torch.Tensor:
    """A float that varies, as a graph takes it."""
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


@functools.cache
def helpers() -> dict[str, Any]:
    ours: dict[str, Any] = {"layout": layout, "distinct": _distinct, "describe": describe, "scalar": _scalar}
    ours["hook_kinds"] = hook_kinds
    return {**private.shape_helpers, **private.guard_helpers(), "modules": sys.modules, "math": math, **ours}
