"""Writes the part of Dynamo's graph that leads to a tensor as a Python expression. Import this only to trace."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

_MOST_OPS = 24
_FACTORIES = {"arange", "ones", "zeros", "full", "tensor", "scalar_tensor"}
_CASTS = {"to", "type", "type_as", "cpu", "cuda", "bool", "int", "long", "float", "double", "half", "bfloat16"}
# Cheap, with no side effect and no random numbers: methods of a tensor, and functions of `torch` and `operator`.
_PLAIN = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "invert", "isnan", "isinf", "isfinite", "isin"),
    *("logical_and", "logical_or", "logical_not", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_not"),
    *("add", "sub", "mul", "div", "truediv", "floordiv", "floor_divide", "mod", "remainder", "neg", "abs"),
    *("floor", "ceil", "round", "clamp", "clip", "minimum", "maximum", "where", "masked_fill", "diff"),
    *("all", "any", "_is_all_true", "sum", "prod", "mean", "cumsum", "count_nonzero"),
    *("min", "max", "amin", "amax", "argmin", "argmax"),
    *("getitem", "select", "narrow", "index_select", "gather", "unbind", "cat", "stack", "pad", "flip", "roll"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "repeat", "transpose", "permute", "t"),
    *("clone", "contiguous", "detach", "ones_like", "zeros_like", "new_ones", "new_zeros"),
    *_FACTORIES,
}
_HOMES = {
    "operator": operator,
    "torch": torch,
    "torch._C._nn": torch._C._nn,
    "torch.nn.functional": torch.nn.functional,
}
SCOPE = {"operator": operator, "torch": torch, "math": math}  # the names that an expression uses


class NoSliceError(Exception):
    """The value does not follow from the graph's inputs by a few plain ops."""


class Slice:
    """`template` gives the value of `node`, with `{n}` for `sources[n]`, whose value in this call is `values[n]`.

    It is computed where the inputs are. Raises NoSliceError, also if a tensor on the way `was_written`.
    """

    def __init__(self, node: Node | torch.SymInt | int, was_written: Callable[[torch.Tensor], bool]) -> None:
        self.sources: list[Any] = []
        self.values: list[Any] = []
        self._was_written = was_written
        self._moves = False
        self._ops = 0
        self.template = self._text(node)
        devices = {value.device for value in self.values if isinstance(value, torch.Tensor)}
        if len(devices) > 1:
            self._moves, self._ops = True, 0
            self.template = self._text(node)
        self.template = self.template.replace("{device}", repr(str(next(iter(devices), "cpu"))))

    def evaluate(self) -> Any:
        text = self.template.format(*(f"values[{i}]" for i in range(len(self.values))))
        try:
            return eval(text, {**SCOPE, "values": self.values})
        except Exception as error:
            raise NoSliceError from error

    def _text(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._node(value)
        if isinstance(value, tuple):
            return f"({''.join(f'{self._text(part)}, ' for part in value)})"
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        if isinstance(value, torch.SymInt):
            return self._size(value)
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or value is ... or type(value) in (bool, int, float, torch.dtype):
            return repr(value)
        if type(value) is str and value.isidentifier():
            return repr(value)
        raise NoSliceError

    def _node(self, node: Node) -> str:
        fake = node.meta.get("example_value")
        parts = fake if isinstance(fake, tuple | list) else [fake]
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        if not tensors and fake is not None:  # a size needs none of the ops that made its tensor
            return self._text(fake)
        if not tensors or any(type(each).__name__ != "FakeTensor" or self._was_written(each) for each in tensors):
            raise NoSliceError
        if node.op == "placeholder":
            if (argument := node.meta.get("grapharg")) is None or argument.pass_arg_as_tensor:
                raise NoSliceError
            return self._input(argument.source, argument.example)
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise NoSliceError
        return self._call(node, tensors[0])

    def _call(self, node: Node, fake: torch.Tensor) -> str:
        is_method = node.op == "call_method"
        name = str(node.target) if is_method else getattr(node.target, "__name__", "")
        device = repr(str(fake.device)) if self._moves else "{device}"
        if is_method and name in _CASTS:
            before, text = node.args[0].meta["example_value"], self._text(node.args[0])  # type: ignore[union-attr]
            if self._moves:
                return f"{text}.to({device}, {fake.dtype})"
            return text if before.dtype == fake.dtype else f"{text}.to({fake.dtype})"
        if name not in _PLAIN:
            raise NoSliceError
        arguments = [*map(self._text, node.args)]
        arguments += [f"{key}={self._text(value)}" for key, value in node.kwargs.items() if key != "device"]
        if name in _FACTORIES or node.kwargs.get("device") is not None:
            arguments.append(f"device={device}")
        if is_method:
            return f"{arguments[0]}.{name}({', '.join(arguments[1:])})"
        for path, home in _HOMES.items():
            if getattr(home, name, None) is node.target:
                return f"{path}.{name}({', '.join(arguments)})"
        raise NoSliceError

    def _size(self, size: torch.SymInt) -> str:
        shapes, names = size.node.shape_env, {}
        hints = getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val  # its name in earlier releases
        for symbol in sorted(size.node.expr.free_symbols, key=str):
            sources = [source for source in shapes.var_to_sources.get(symbol, ()) if not source.is_ephemeral()]
            if not sources or not symbol.is_integer or symbol not in hints:
                raise NoSliceError
            text = self._input(sources[0], int(hints[symbol]))
            names[symbol] = sympy.Symbol(text, **symbol.assumptions0)
        return f"({PythonPrinter().doprint(size.node.expr.xreplace(names))})"

    def _input(self, source: Any, value: Any) -> str:
        if source not in self.sources:
            self.sources.append(source)
            self.values.append(value)
        return f"{{{self.sources.index(source)}}}"
