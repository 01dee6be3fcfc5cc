"""Checking a trace's guards at each call: one generated function evaluates them all, and one comparison follows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from accelshim._torch_private import capture as private
from accelshim.compiler.capture.guards import PATH, WHOLE_TENSOR, Guard, GuardSet, fingerprint, helpers, layout
from accelshim.store.fingerprint import describe

_ARGUMENTS = ("args", "kwargs")


class GuardFunction:
    """Checks some of a trace's guards, and fetches some of its graph's arguments."""

    def __init__(self, guards: GuardSet, checked: Sequence[Guard], fetched: Sequence[str]) -> None:
        expected = {guard.expr: guard.expected for guard in checked}
        tensors = [path for path in guards.paths if all(form.format(path) in expected for form in WHOLE_TENSOR)]
        self._expected_of_tensors = [[expected.pop(form.format(path)) for form in WHOLE_TENSOR] for path in tensors]
        self._expected = list(expected.values())
        # The last values and tensors whose fingerprints were the expected ones. Comparing with them is far quicker.
        self._accepted: tuple[Any, ...] | None = None
        self._like_accepted: Callable[..., bool] = lambda *tensors: not tensors
        lines = [f"{name} = {guards.paths[name]}" for name in _needed(guards.paths, [*expected, *tensors, *fetched])]
        tuples = (f"({''.join(f'({expr}), ' for expr in exprs)})" for exprs in (expected, tensors))
        lines.append(f"return {', '.join(tuples)}, [{', '.join(fetched)}]")
        scope = {**helpers(), "held": guards.held}
        exec("def evaluate(module, args, kwargs):\n " + "\n ".join(lines), scope)
        self._evaluate = scope.pop("evaluate")

    def __call__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> list[Any] | None:
        """The fetched values, or None if a guard does not hold."""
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
            if (accepted is None or value is not accepted[i]) and fingerprint(value) != self._expected[i]:
                return None
        self._accepted = values
        return fetched

    def _accept(self, tensors: Sequence[torch.Tensor]) -> bool:
        for tensor, expected in zip(tensors, self._expected_of_tensors, strict=True):
            if list(map(describe, (layout(tensor), tensor.shape, tensor.stride()))) != expected:
                return False
        self._like_accepted = private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return True


class GuardChecker:
    """The guards of one trace, in two functions: on a call's arguments, and on the module and the globals."""

    def __init__(self, guards: GuardSet) -> None:
        per_call = set(_ARGUMENTS)
        names = re.compile(rf"{PATH.pattern}|(?<![\w.'])(?:kw)?args\b")
        for name, expr in guards.paths.items():
            if not per_call.isdisjoint(names.findall(expr)):
                per_call.add(name)

        def split(items: Iterable[Any], expr: Any) -> tuple[list[Any], list[Any]]:
            halves: tuple[list[Any], list[Any]] = ([], [])
            for item in items:
                halves[per_call.isdisjoint(names.findall(expr(item)))].append(item)
            return halves

        checked = split(guards.guards, lambda guard: guard.expr)
        positions = split(range(len(guards.inputs)), guards.inputs.__getitem__)
        fetched = [[guards.inputs[i] for i in half] for half in positions]
        self.arguments, self.model = (GuardFunction(guards, *half) for half in zip(checked, fetched, strict=True))
        joined = positions[0] + positions[1]
        self._order = sorted(range(len(joined)), key=joined.__getitem__)

    def inputs(self, of_arguments: list[Any], of_model: list[Any]) -> list[Any]:
        """The graph's arguments, from what the two functions fetched."""
        return list(map((of_arguments + of_model).__getitem__, self._order))


def _needed(paths: dict[str, str], exprs: Iterable[str]) -> list[str]:
    needed = set(PATH.findall(" ".join(exprs)))
    for name in reversed(paths):
        if name in needed:
            needed.update(PATH.findall(paths[name]))
    return [name for name in paths if name in needed]
