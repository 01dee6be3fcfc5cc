"""Torch's kernels for ops whose sizes are symbolic. Each is made for a call's sizes when it first runs there."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import torch

from accelshim.compiler.program import Op, Sym
from accelshim.compiler.program.expression import evaluate
from accelshim.compiler.program.ops import ELEMENTWISE
from accelshim.compiler.targets import torch_ops
from accelshim.compiler.targets.torch_ops import Kernel

_SIZELESS = ELEMENTWISE | {"matmul", "permute", "flip", "cat", "cumsum", "softmax", "rope"}  # their kernels hold none


class AtSizes(dict[Callable[["AtSizes"], Any], Any]):
    """One set of sizes. Looking up a function of it calls that function, the first time."""

    def __init__(self, scope: dict[str, int]) -> None:
        self._scope = scope
        self._numbers: dict[str, Any] = {}

    def __missing__(self, make: Callable[[AtSizes], Any]) -> Any:
        self[make] = made = make(self)
        return made

    def number(self, item: Any) -> Any:
        if not isinstance(item, Sym):
            return item
        if item.expr not in self._numbers:
            self._numbers[item.expr] = evaluate(item.expr, self._scope)
        return self._numbers[item.expr]


RUNNING: contextvars.ContextVar[AtSizes] = contextvars.ContextVar("sizes of the running program")


def has_symbols(item: Any) -> bool:
    return isinstance(item, Sym) or (isinstance(item, tuple) and any(map(has_symbols, item)))


class Kernels:
    """As `torch_ops.kernel`, for the ops of one program. Ops that differ only in their operands share a kernel."""

    def __init__(self) -> None:
        self._shared: dict[str, Kernel] = {}

    def __call__(self, op: Op, place: torch.device, in_place: bool = False) -> Kernel:
        types = tuple(value[1:] for value in (*op.operands, *op.results))
        if op.kind in _SIZELESS or not has_symbols((types, *op.attrs.values())):
            return torch_ops.kernel(op, place, in_place)
        if op.kind == "call":
            torch_ops.kernel(op, place)  # raises if its operator is not registered

        def make(at: AtSizes) -> Kernel:
            return torch_ops.kernel(op.with_sizes(at.number), place, in_place)

        key = repr((op.kind, types, op.attrs, place, in_place))
        return self._shared.setdefault(key, lambda *tensors: RUNNING.get()[make](*tensors))
