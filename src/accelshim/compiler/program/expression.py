"""Arithmetic on run-time sizes, kept as text so that it can be stored."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from accelshim._torch_private import capture as private
from accelshim.base.errors import CompileError

_FUNCTIONS: dict[str, Any] = {
    **{function.__name__: function for function in (abs, float, int, max, min, round)},
    **{function.__name__: function for function in (math.ceil, math.floor, math.sqrt, math.trunc)},
}
_NODES = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


@functools.lru_cache(maxsize=4096)
def parse(expr: str) -> CodeType:
    """Compile `expr`, which may hold numbers, names, operators and the few functions above, and nothing else."""
    tree = ast.parse(expr, mode="eval")
    for node in ast.walk(tree):
        if not isinstance(node, _NODES) or (isinstance(node, ast.Call) and ast.unparse(node.func) not in _FUNCTIONS):
            raise CompileError(f"the size expression {expr!r} is not plain arithmetic")
    return compile(tree, "<size>", "eval")


def evaluate(expr: str, scope: Mapping[str, Any]) -> Any:
    return eval(parse(expr), {"__builtins__": _FUNCTIONS}, scope)


def function(symbols: Sequence[str], exprs: Any) -> Callable[..., Any]:
    """One function of these symbols that evaluates an expression, or nested lists of them, which it gives as tuples."""

    def tree(item: Any) -> ast.expr:
        if isinstance(item, list | tuple):
            return ast.Tuple(list(map(tree, item)), ast.Load())
        parse(str(item))
        return ast.parse(str(item), mode="eval").body

    arguments = ast.arguments([], [ast.arg(name) for name in symbols], None, [], [], None, [])
    whole = ast.fix_missing_locations(ast.Expression(ast.Lambda(arguments, tree(exprs))))
    return eval(compile(whole, "<sizes>", "eval"), {"__builtins__": _FUNCTIONS})


def from_sympy(expr: Any) -> str:
    """The text of one of torch's symbolic expressions."""
    text = re.sub(r"\b(math\.|torch\._?sym_)", "", private.PythonPrinter().doprint(expr))
    parse(text)
    return text
