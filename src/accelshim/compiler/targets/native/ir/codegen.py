"""Writes the C function for an expression. No name, size or constant of the model reaches the source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from accelshim.compiler.program.ops import COMPARISONS
from accelshim.compiler.targets.native.ir.expressions import ROW_OPS, Expression, Kind, Term, dtype_of, kind_of, nodes
from accelshim.compiler.targets.native.ir.steps import Body
from accelshim.compiler.targets.native.ir.views import View

_VECTORS = {Kind.FLOAT: "as_floats", Kind.DOUBLE: "as_doubles", Kind.INTEGER: "as_integers"}
_SCALARS = {Kind.FLOAT: "float", Kind.DOUBLE: "double", Kind.INTEGER: "int64_t"}
_NARROW = {torch.int32: "int32_t", torch.int16: "int16_t", torch.int8: "int8_t", torch.uint8: "uint8_t"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_STEPPED = COMPARISONS | {"floor", "ceil", "round", "trunc", "floor_divide", "remainder", "fmod", "sign"}

# These serve vectors and single numbers alike.
_ARITHMETIC = {
    "neg": "-{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "square": "{0} * {0}",
    "cube": "{0} * {0} * {0}",
    "reciprocal": "1 / {0}",
    "affine": "{0} * {1} + {2}",
    "rope": "{0} * {1} + {2} * {3}",
}
_ON_FLOAT_VECTORS = {
    **_ARITHMETIC,
    **{op: f"as_{op}({{0}})" for op in ("abs", "exp", "tanh", "erf", "sigmoid", "relu", "silu", "gelu", "gelu_tanh")},
    **{op: f"as_truth({{0}} {relation} {{1}})" for op, relation in _RELATIONS.items()},
    "maximum": "as_maximum({0}, {1})",
    "minimum": "as_minimum({0}, {1})",
    "where": "as_select({0} != 0, {1}, {2})",
    "bitwise_not": "1 - {0}",
    "bitwise_and": "{0} * {1}",
    "bitwise_or": "as_greater({0}, {1})",
    "bitwise_xor": "as_truth({0} != {1})",
}
# Where the last bit matters, libm's slower and more exact versions are used instead.
_UNLESS_EXACT = {op: f"as_{op}({{0}})" for op in ("log", "log1p", "sin", "cos")}
_FLOAT_CASTS = {
    torch.bfloat16: "as_round_bf16({0})",
    torch.float16: "as_round_f16({0})",
    torch.bool: "as_truth({0} != 0)",
}
_ON_NUMBERS = {
    **_ARITHMETIC,
    **{op: f"{{0}} {relation} {{1}}" for op, relation in _RELATIONS.items()},
    "sign": "({0} > 0) - ({0} < 0)",
    "relu": "{0} < 0 ? 0 : {0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "where": "{0} != 0 ? {1} : {2}",
    "cast": "{0}",
}
# {f} is the suffix of C's functions for floats.
_ON_REALS = {
    **_ON_NUMBERS,
    **{
        op: f"__builtin_{op}{{f}}({{0}})"
        for op in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "trunc")
    },
    "abs": "__builtin_fabs{f}({0})",
    "round": "__builtin_nearbyint{f}({0})",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "sigmoid": "1 / (1 + __builtin_exp(-{0}))",
    "silu": "{0} / (1 + __builtin_exp(-{0}))",
    "gelu": "0.5 * {0} * (1 + __builtin_erf({0} * 0.7071067811865476))",
    "gelu_tanh": "0.5 * {0} * (1 + __builtin_tanh(0.7978845608028654 * ({0} + 0.044715 * {0} * {0} * {0})))",
    "pow": "__builtin_pow{f}({0}, {1})",
    "fmod": "__builtin_fmod{f}({0}, {1})",
    "remainder": "as_remainder{f}({0}, {1})",
    "floor_divide": "as_floor_divide{f}({0}, {1})",
}
_ON_INTEGERS = {
    **_ON_NUMBERS,
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), "{0}"),
    **{op: f"as_integer_{op}({{0}}, {{1}}, tile->status)" for op in ("floor_divide", "remainder", "fmod")},
    "abs": "{0} < 0 ? -{0} : {0}",
    "pow": "as_integer_pow({0}, {1})",
    "bitwise_not": "~{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
}


def files(functions: Mapping[str, Body]) -> dict[str, str]:
    """The C files of these functions, by name. All the loops are in loops.c."""
    found = {f"{name}.c": f"#define AS_NAME {name}\n{body.source}" for name, body in functions.items() if body.is_file}
    loops = [f"void {name}(const as_tile *tile) {body.source}" for name, body in functions.items() if not body.is_file]
    return {"loops.c": "\n".join(['#include "loops/body.h"\n', *loops]), **found}


def function(expression: Expression, operands: Sequence[View], uniform: Sequence[bool]) -> tuple[str, int]:
    """An `as_body` without its header, and how many scratch rows it needs. A `uniform` operand is one number a row."""
    writer = _Writer({inner for node in nodes(expression) if _is_stepped(node) for inner in nodes(node)})
    for number, (view, same) in enumerate(zip(operands, uniform, strict=True), 1):
        writer.operand(view, number, same)
    writer.lines.append(f"{_pointer(kind_of(expression.dtype), 0)};")
    writer.row_ops(expression)
    writer.sweep(expression, "row0")
    rows = "".join(f"        {line}\n" for line in writer.lines)
    return f"{{\n    for (int64_t r = 0, n = tile->padded; r < tile->rows; r++) {{\n{rows}    }}\n}}\n", writer.scratch


def _is_stepped(node: Expression) -> bool:
    return node.op in _STEPPED or (node.op == "cast" and not node.dtype.is_floating_point)


def _pointer(kind: Kind, number: int) -> str:
    return f"{_SCALARS[kind]} *row{number} = (void *)(tile->data[{number}] + r * tile->steps[{number}])"


def _assignment(node: Expression, name: str, arguments: list[str], exact: bool) -> str:
    """Whole float vectors where there is an instruction or a function for them; anything else a lane at a time."""
    kind, source = kind_of(node.dtype), kind_of(dtype_of(node.operands[-1]))
    declaration = f"{_VECTORS[kind]} {name}"
    if kind is source is Kind.FLOAT and node.op in _UNLESS_EXACT and not exact:
        return f"{declaration} = {_UNLESS_EXACT[node.op].format(*arguments)};"
    if kind is source is Kind.FLOAT and (node.op == "cast" or node.op in _ON_FLOAT_VECTORS):
        template = _FLOAT_CASTS.get(node.dtype, "{0}") if node.op == "cast" else _ON_FLOAT_VECTORS[node.op]
        if node.dtype is torch.bool and node.op in ("add", "sub"):
            template = f"as_truth({template} != 0)"
        return f"{declaration} = {template.format(*arguments)};"
    template = (_ON_INTEGERS if source is Kind.INTEGER else _ON_REALS)[node.op]
    value = template.format(*(f"{argument}[l]" for argument in arguments), f="f" if source is Kind.FLOAT else "")
    if node.dtype in _NARROW:
        value = f"({_NARROW[node.dtype]})(int64_t)({value})"
    elif node.op == "cast" and node.dtype is torch.bool:
        value += " != 0"
    return f"{declaration}; AS_FOR_LANES {name}[l] = {value};"


class _Writer:
    """Writes the statements for one row: a sweep for each row op's argument, and a last one for the result."""

    def __init__(self, exact: set[Expression]) -> None:
        self.exact = exact  # the nodes whose last bit may decide a comparison or an index
        self.lines: list[str] = []
        self.scratch = 0
        self.rows: dict[Term, str] = {}  # what can be read from memory
        self.numbers: dict[Term, str] = {}  # what is the same along the row

    def operand(self, view: View, number: int, uniform: bool) -> None:
        kind = kind_of(view.buffer.dtype)
        self.lines.append(f"const {_pointer(kind, number)};")
        if uniform:
            self.lines.append(f"{_VECTORS[kind]} same{number} = *row{number} - ({_VECTORS[kind]}){{0}};")
            self.numbers[view] = f"same{number}"
        else:
            self.rows[view] = f"row{number}"

    def row_ops(self, expression: Expression) -> None:
        for node in nodes(expression):
            if node.op in ROW_OPS and node not in self.rows:
                x, eps = node.operands
                if x not in self.rows:
                    self.sweep(x, self._scratch_row())
                self.rows[node] = out = self._scratch_row()
                self.lines.append(
                    f"tile->row_ops->{node.op}({out}, {self.rows[x]}, tile->columns, {self.numbers[eps]}[0]);"
                )

    def sweep(self, term: Term, row: str) -> None:
        body: list[str] = []
        names = dict(self.numbers)

        def name_of(term: Term) -> str:
            if term not in names:
                if isinstance(term, Expression) and term not in self.rows:
                    arguments = [name_of(operand) for operand in term.operands]
                    name = names[term] = f"t{len(body)}"
                    exact = term in self.exact
                    rounding = f" AS_ROUND_NOW({name});" if exact and term.op in ("mul", "square", "cube") else ""
                    body.append(_assignment(term, name, arguments, exact) + rounding)
                else:
                    name = names[term] = f"t{len(body)}"
                    vector = _VECTORS[kind_of(dtype_of(term))]
                    body.append(f"{vector} {name} = *(const {vector} *)({self.rows[term]} + j);")
            return names[term]

        result = name_of(term)
        body.append(f"*({_VECTORS[kind_of(dtype_of(term))]} *)({row} + j) = {result};")
        self.lines += ["for (int64_t j = 0; j < n; j += AS_LANES) {", *(f"    {line}" for line in body), "}"]
        self.rows[term] = row

    def _scratch_row(self) -> str:
        self.lines.append(f"float *scratch{self.scratch} = tile->scratch + {self.scratch} * n;")
        self.scratch += 1
        return f"scratch{self.scratch - 1}"
