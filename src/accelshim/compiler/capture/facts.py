"""Facts: everything that traced code read, as Python expressions, each with a fingerprint of what it gave.

They are text, so they are stored with the program and checked in later processes without Dynamo. `Probe` turns them
into one generated function that evaluates them all; a call costs that function and one comparison of two tuples.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from accelshim._torch_private import capture as private
from accelshim._torch_private.modules import hook_kinds
from accelshim.compiler.fingerprint import OpaqueError, describe

PATH = re.compile(r"\b_p\d+\b")
WHOLE_TENSOR = ("layout({})", "{}.shape", "{}.stride()")  # the facts about a tensor whose sizes are fixed
_ARGUMENTS = ("args", "kwargs")


class Fact(NamedTuple):
    """`varies` is "size", "int" or "float" if a later trace could make it a variable; Dynamo calls it `source`."""

    expr: str
    expected: str
    varies: str = ""
    source: str = ""


class Change(NamedTuple):
    fact: Fact
    now: str


@dataclasses.dataclass(frozen=True)
class Facts:
    """Expressions may use `module`, `args`, `kwargs`, `modules` (sys.modules), `held`, and the paths before them.

    `held` keeps the objects that have no fingerprint. Facts that need it last only as long as the process.
    """

    paths: dict[str, str]
    facts: Sequence[Fact]
    inputs: Sequence[str]
    held: Sequence[Any] = ()

    def spelled_out(self, expr: str) -> str:
        """`expr` as a person would write it."""
        while PATH.search(expr):
            expr = PATH.sub(lambda match: self.paths[match[0]], expr)
        expr = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", expr)
        expr = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", expr)
        return re.sub(r"modules\['([\w.]+)'\]", r"\1", expr)

    def changes(self, module: torch.nn.Module, args: Any, kwargs: Any) -> list[Change]:
        """The facts that do not hold. This is slow, and is for explaining a miss."""
        scope = evaluation_scope(self.held, module, args, kwargs)

        def attempt(expr: str) -> Any:
            try:
                return eval(expr, scope)
            except Exception:
                return _GONE

        for name, expr in self.paths.items():
            if (value := attempt(expr)) is not _GONE:
                scope[name] = value
        found = (Change(fact, _fingerprint(attempt(fact.expr))) for fact in self.facts)
        return [change for change in found if change.now != change.fact.expected]

    def explain(self, changes: Sequence[Change]) -> str:
        """The first of `changes` in words. One that still has a value says more than the ones that it removed."""
        fact, now = min(changes, key=lambda change: change.now == "gone")
        was, now = (text.partition(" < ")[0][:80] for text in (fact.expected, now))
        more = f" (and {len(changes) - 1} more changes)" if len(changes) > 1 else ""
        return f"{self.spelled_out(fact.expr)} was {was} and is {now}{more}"


class Probe:
    """Checks some of a trace's facts, and fetches some of its graph's arguments."""

    def __init__(self, facts: Facts, checked: Sequence[Fact], fetched: Sequence[str]) -> None:
        expected = {fact.expr: fact.expected for fact in checked}
        tensors = [path for path in facts.paths if all(form.format(path) in expected for form in WHOLE_TENSOR)]
        self._expected_of_tensors = [[expected.pop(form.format(path)) for form in WHOLE_TENSOR] for path in tensors]
        self._expected = list(expected.values())
        # The last values and tensors whose fingerprints were the expected ones. Comparing with them is far quicker.
        self._accepted: tuple[Any, ...] | None = None
        self._like_accepted: Callable[..., bool] = lambda *tensors: not tensors
        lines = [f"{name} = {facts.paths[name]}" for name in _needed(facts.paths, [*expected, *tensors, *fetched])]
        tuples = (f"({''.join(f'({expr}), ' for expr in exprs)})" for exprs in (expected, tensors))
        lines.append(f"return {', '.join(tuples)}, [{', '.join(fetched)}]")
        scope = {**_helpers(), "held": facts.held}
        exec("def probe(module, args, kwargs):\n " + "\n ".join(lines), scope)
        self._evaluate = scope.pop("probe")

    def __call__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> list[Any] | None:
        """The fetched values, or None if a fact does not hold."""
        accepted = self._accepted
        try:
            values, tensors, fetched = self._evaluate(module, args, kwargs)
            if not self._like_accepted(*tensors) and not self._accept(tensors):
                return None
            if values == accepted:
                return fetched
        except Exception:  # whatever the traced code read is no longer there to read
            return None
        for i, value in enumerate(values):
            if (accepted is None or value is not accepted[i]) and _fingerprint(value) != self._expected[i]:
                return None
        self._accepted = values
        return fetched

    def _accept(self, tensors: Sequence[torch.Tensor]) -> bool:
        for tensor, expected in zip(tensors, self._expected_of_tensors, strict=True):
            if list(map(describe, (_layout(tensor), tensor.shape, tensor.stride()))) != expected:
                return False
        self._like_accepted = private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return True


class Guard:
    """The facts of one trace, in two probes: about a call's arguments, and about the module and the globals."""

    def __init__(self, facts: Facts) -> None:
        per_call = set(_ARGUMENTS)
        names = re.compile(rf"{PATH.pattern}|(?<![\w.'])(?:kw)?args\b")
        for name, expr in facts.paths.items():
            if not per_call.isdisjoint(names.findall(expr)):
                per_call.add(name)

        def split(items: Iterable[Any], expr: Any) -> tuple[list[Any], list[Any]]:
            halves: tuple[list[Any], list[Any]] = ([], [])
            for item in items:
                halves[per_call.isdisjoint(names.findall(expr(item)))].append(item)
            return halves

        checked = split(facts.facts, lambda fact: fact.expr)
        positions = split(range(len(facts.inputs)), facts.inputs.__getitem__)
        fetched = [[facts.inputs[i] for i in half] for half in positions]
        self.arguments, self.state = (Probe(facts, *half) for half in zip(checked, fetched, strict=True))
        joined = positions[0] + positions[1]
        self._order = sorted(range(len(joined)), key=joined.__getitem__)

    def inputs(self, of_arguments: list[Any], of_state: list[Any]) -> list[Any]:
        """The graph's arguments, from what the two probes fetched."""
        return list(map((of_arguments + of_state).__getitem__, self._order))


def evaluation_scope(held: Sequence[Any], module: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return {**_helpers(), "held": held, "module": module, "args": args, "kwargs": kwargs}


_GONE = object()


def _fingerprint(value: Any) -> str:
    try:
        return "gone" if value is _GONE else describe(value)
    except OpaqueError as error:
        return f"a {error}"


def _needed(paths: dict[str, str], exprs: Iterable[str]) -> list[str]:
    needed = set(PATH.findall(" ".join(exprs)))
    for name in reversed(paths):
        if name in needed:
            needed.update(PATH.findall(paths[name]))
    return [name for name in paths if name in needed]


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a program assumes of a tensor, sizes and strides aside. A Parameter is as good as a tensor."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_neg() and not tensor.is_conj()
    return (tensor.dtype, tensor.device) if plain else (type(tensor),)


def _distinct(*tensors: torch.Tensor) -> int:
    return len(set(map(id, tensors)))


def _scalar(number: float) -> torch.Tensor:
    """A float that varies, as a graph takes it."""
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


@functools.cache
def _helpers() -> dict[str, Any]:
    ours: dict[str, Any] = {"layout": _layout, "distinct": _distinct, "describe": describe, "scalar": _scalar}
    ours["hook_kinds"] = hook_kinds
    return {**private.shape_helpers, **private.guard_helpers(), "modules": sys.modules, "math": math, **ours}
