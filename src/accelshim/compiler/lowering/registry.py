"""What a lowering rule is."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Node

from accelshim.compiler.program import Value
from accelshim.compiler.program.builder import Builder
from accelshim.compiler.program.ops import VIEWS
from accelshim.compiler.program.sizes import SYMBOLIC
from accelshim.devices.record import Device

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}

# By the name of the sympy class.
_ARITHMETIC = {"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum", "Pow": "pow", "FloatPow": "pow"}
_ARITHMETIC |= {"FloatTrueDiv": "div", "IntTrueDiv": "div", "FloorDiv": "floor_divide", "PythonMod": "remainder"}
_FUNCTIONS = {"Abs": "abs"} | {f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")}
# Each element of the result is an operand's or a given number, up to its sign. That excludes reductions by _SUMS.
_SELECTIONS = VIEWS | {"constant", "cat", "pad", "update_slice", "index", "index_put", "upsample_nearest", "reduce"}
_SELECTIONS |= {"where", "neg", "abs", "relu", "maximum", "minimum"}
_SUMS = ("sum", "prod")


class Decline(Exception):
    """Raised by a rule, with the reason, to leave one op on ATen."""


class LeaveToLibrary(Decline):
    """The same, where torch's kernel is as good as ours would be. That is no fallback."""


def rule(*overloads: Any, table: dict[Any, Callable[..., Any]] = RULES) -> Callable[[Rule], Rule]:
    """Register `function(context, *arguments)` as the lowering of these overloads. Another library's go by name.

    It gets every argument of the schema by position, with a `Value` for each tensor and an int or `SymInt` for each
    size. It returns a value, or a list of them, of eager's shape; the cast to eager's dtype is added for it.
    """

    def register(function: Rule) -> Rule:
        for overload in overloads:
            if table.setdefault(overload, function) is not function:
                raise ValueError(f"{overload} has two rules")
        return function

    return register


class Context(Builder):
    """A builder that knows the node being lowered, and the `dtype` and `shape` of its first result in eager."""

    node: Node
    dtype: torch.dtype
    shape: tuple[Any, ...]

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.items: dict[Any, Value] = {}  # the 0-d value behind each symbol that `.item()` gave
        self._rounded: dict[int, bool] = {}

    def operand(self, item: Any, dtype: torch.dtype) -> Value:
        """A value or a number as a value of `dtype`. A number read from a tensor stays a run-time value."""
        if self.varies(item):
            exact = torch.float64 if isinstance(item, torch.SymFloat) else torch.int64
            try:
                item = self._evaluate(item.node.expr, exact)
            except Decline:
                item = item.node.pytype(item)  # guards on its value
        return self.cast(item, dtype) if isinstance(item, Value) else self.constant(item, dtype)

    def stored(self, item: Any, dtype: torch.dtype) -> Value:
        """As `operand`, but a number is first rounded to `dtype`, as it is when it is stored or compared."""
        return self.operand(item if isinstance(item, (Value, *SYMBOLIC)) else rounded(item, dtype), dtype)

    def round_off(self, x: Value) -> Value:
        """`x` with no more precision than its dtype holds, even on a target that keeps it in float32."""
        return x if self._is_rounded(x) else self.emit("cast", (x,), x.dtype, x.shape)

    def _is_rounded(self, x: Value) -> bool:
        op = self._producers.get(x.id)
        if op is None or op.kind in ("cast", "call") or not x.dtype.is_floating_point or x.dtype.itemsize != 2:
            return True
        if op.kind == "literal":
            return all(map(functools.partial(_holds, x.dtype), op.attrs["values"]))
        if x.id not in self._rounded:
            selects = op.kind in _SELECTIONS and not op.attrs.get("accumulate") and op.attrs.get("how") not in _SUMS
            exact = selects and _holds(x.dtype, op.attrs.get("value", 0))
            self._rounded[x.id] = exact and all(map(self._is_rounded, op.operands))
        return self._rounded[x.id]

    def varies(self, item: Any) -> bool:
        return isinstance(item, SYMBOLIC) and not self.items.keys().isdisjoint(item.node.expr.free_symbols)

    def operands(self, *items: Any) -> list[Value]:
        """The operands of arithmetic, in the result's dtype; in float32 if a run-time scalar would be rounded."""
        dtype = self.dtype
        if dtype in (torch.float16, torch.bfloat16) and any(
            self.varies(x) or (isinstance(x, Value) and x.dtype.is_floating_point and x.dtype != dtype) for x in items
        ):
            dtype = torch.float32
        return [self.operand(item, dtype) for item in items]

    def floats(self, *items: Any) -> list[Value]:
        """The operands of a formula of several steps: in the result's dtype, or float32 if that is narrower."""
        dtype = torch.promote_types(self.dtype, torch.float32) if self.dtype.is_floating_point else self.dtype
        return [self.operand(item, dtype) for item in items]

    def example(self, position: int) -> Any:
        """The fake tensor, or the number, that eager has for a positional argument."""
        item = self.node.args[position]
        return item.meta["val"] if isinstance(item, Node) else item

    def _evaluate(self, expr: Any, dtype: torch.dtype) -> Value:
        if expr in self.items:
            return self.cast(self.items[expr], dtype)
        if self.items.keys().isdisjoint(expr.free_symbols):
            return self.constant(float(expr) if expr.is_number else self._symbolic(expr), dtype)
        name, parts = type(expr).__name__, [self._evaluate(part, dtype) for part in expr.args]
        if name == "ToFloat":
            return parts[0]
        if name in _FUNCTIONS:
            return self.unary(_FUNCTIONS[name], *parts)
        if name not in _ARITHMETIC:
            raise Decline(name)
        return functools.reduce(functools.partial(self.binary, _ARITHMETIC[name]), parts)

    def _symbolic(self, expr: Any) -> Any:
        for argument in self.node.graph.nodes:
            number = argument.meta.get("val")
            if isinstance(number, SYMBOLIC) and number.node.expr == expr:
                return number
        raise Decline(str(expr))


def _holds(dtype: torch.dtype, number: Any) -> bool:
    return isinstance(number, int | float) and rounded(number, dtype) == number


def rounded(number: Any, dtype: torch.dtype) -> Any:
    """`number` as a tensor of `dtype` would hold it."""
    if dtype.is_floating_point:
        if dtype.itemsize >= 4 or number == 0 or not math.isfinite(number):
            return number
        info = torch.finfo(dtype)
        spacing = info.eps * max(2.0 ** (math.frexp(number)[1] - 1), info.tiny)
        result = math.copysign(round(number / spacing) * spacing, number)
        return result if abs(result) <= info.max else math.copysign(math.inf, number)
    if dtype == torch.bool:
        return bool(number)
    limits = torch.iinfo(dtype)
    return (int(number) - limits.min) % (1 << limits.bits) + limits.min
