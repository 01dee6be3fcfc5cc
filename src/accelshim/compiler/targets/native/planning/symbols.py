"""Readies a program with symbolic sizes for planning.

Two sizes may be equal and not look it: `s0` and `2*(s0 // 2)`, or the symbols of two programs that were joined. The ops
say which must be equal. Each such equation is solved for one atom, which is then replaced everywhere, so that the
planner can see what divides what. The equations, and whatever else `verify` could not decide, are checked at run time.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from accelshim.compiler.program import Program, Sym
from accelshim.compiler.program.polynomial import (
    atom,
    content,
    divides,
    is_symbolic,
    parse,
    substitute,
    terms_of,
    with_polynomials,
)
from accelshim.compiler.program.verify import undecided

_Rules = dict[str, Any]  # by atom, what it equals. No rule's atom is in another's value


def resolve(program: Program) -> tuple[Program, list[str]]:
    """The program with polynomials for sizes, and the conditions under which it is valid and no size or stride is 0."""
    if not program.symbols:
        return program, []
    parsed = _with_sizes(program, lambda sym: parse(sym.expr))
    values = [item.value for item in parsed.inputs] + [result for op in parsed.ops for result in op.results]
    dims = _symbolic(size for value in values for size in value.shape)
    layouts = [item.strides for item in parsed.inputs] + [item.strides for item in parsed.outputs]
    strides = _symbolic(stride for layout in layouts for stride in layout)
    zero, not_negative = undecided(parsed)
    rules = _solve([*_needless_maxima(strides), *zero], dims)
    solved = functools.cache(lambda size: substitute(size, rules))
    conditions = [f"{size} > 0" for size in map(solved, (*dims, *strides)) if is_symbolic(size) or size <= 0]
    conditions += (f"{name} == {size}" for name, size in rules.items())
    conditions += (f"{solved(size)} == 0" for size in zero if solved(size) != 0)
    conditions += (f"{solved(size)} >= 0" for size in not_negative if solved(size) != 0)
    return _with_sizes(program, lambda sym: solved(parse(sym.expr))) if rules else parsed, [*dict.fromkeys(conditions)]


def _with_sizes(program: Program, size: Callable[[Sym], Any]) -> Program:
    return program.with_sizes(size, lambda op: with_polynomials(op, size))


def _symbolic(sizes: Iterator[Any]) -> list[Any]:
    return [size for size in dict.fromkeys(sizes) if is_symbolic(size)]


def _atoms(*sizes: Any) -> list[str]:
    return [name for size in sizes for atoms, _ in terms_of(size) for name in atoms]


def _needless_maxima(strides: Collection[Any]) -> Iterator[Any]:
    """In a stride, torch writes `max(1, size)` for a size that it cannot show to be positive."""
    for name in dict.fromkeys(_atoms(*strides)):
        match ast.parse(name, mode="eval").body:
            case ast.Call(func=ast.Name(id="max"), args=[ast.Constant(value=1), size] | [size, ast.Constant(value=1)]):
                yield atom(name) - parse(ast.unparse(size))


def _remainders(size: Any) -> Iterator[Any]:
    """What is left by each division in `size`."""
    for name in dict.fromkeys(_atoms(size)):
        match ast.parse(name, mode="eval").body:
            case ast.BinOp(left=dividend, op=ast.FloorDiv(), right=divisor):
                yield parse(ast.unparse(dividend)) - atom(name) * parse(ast.unparse(divisor))


def _solve(zero: list[Any], dims: list[Any]) -> _Rules:
    """Rules under which as many as possible of these sizes come out as 0."""
    rules: _Rules = {}
    for size in zero:
        rules = _with_rule(rules, size, dims)
    for size in zero:  # h*w == 4*(h // 2)*(w // 2), as in cutting an image into patches, says that both are even
        exact = _with_rule(rules, size, dims)
        for remainder in _remainders(substitute(size, exact)):
            exact = _with_rule(exact, remainder, dims)
        rules = exact if substitute(size, exact) == 0 else rules
    return rules


def _with_rule(rules: _Rules, zero: Any, dims: list[Any]) -> _Rules:
    if not is_symbolic(zero := substitute(zero, rules)):
        return rules
    for dim in _symbolic(substitute(dim, rules) for dim in dims):
        while divides(factor := dim // content(dim), zero):
            zero //= factor
    zero //= content(zero)
    signs = [count > 0 for atoms, count in terms_of(zero) if atoms]
    alone = [
        (signs.count(count > 0) == 1, len(atoms[0]), atoms[0], count)
        for atoms, count in terms_of(zero)
        if len(atoms) == abs(count) == _atoms(zero).count(atoms[0] if atoms else "") == 1
    ]
    if not alone:
        return rules
    *_, name, sign = max(alone)  # a sum rather than a difference, and the simpler atom stays
    rule = {name: atom(name) - zero * sign}
    return {other: substitute(size, rule) for other, size in rules.items()} | rule
