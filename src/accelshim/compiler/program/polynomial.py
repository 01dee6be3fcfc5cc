"""Sizes that are known only at run time, in a form that can be compared and divided.

A size is a polynomial with integer coefficients. Its variables, the *atoms*, are the program's symbols, and whatever is
no polynomial in those, such as `(s0 // 2)`. An atom is known by its text. A constant is always a plain int.

`==` compares the terms, so False may only mean that it is not known. There is no `<`.
"""

from __future__ import annotations

import ast
import collections
import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from accelshim.compiler.program import expression
from accelshim.compiler.program.ir import Op

Monomial = tuple[str, ...]  # a product of atoms, sorted
Terms = tuple[tuple[Monomial, int], ...]

_TYPICAL_ATOM = 1 << 20
_NOT_SIZES = ("value", "values", "scale", "eps")  # attributes that may be floats or bools
_remembered = functools.lru_cache(maxsize=1 << 13)  # the layers of a model repeat the same few sums


class Polynomial:
    """It stands wherever a size is declared as an int. Its `repr` is a Python expression."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        products = ("*".join([str(count)] * (count != 1 or not atoms) + list(atoms)) for atoms, count in terms)
        self.text = " + ".join(products).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return type(other) is Polynomial and self.text == other.text

    def __add__(self, other: Any) -> Any:
        return _add(self, other)

    def __mul__(self, other: Any) -> Any:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self


def is_symbolic(*sizes: Any) -> bool:
    return Polynomial in map(type, sizes)


def atom(text: str) -> Any:
    """`text` must need no parentheses as a factor."""
    return Polynomial((((text,), 1),))


def terms_of(size: Any) -> Terms:
    """The highest degree first."""
    return size.terms if type(size) is Polynomial else (((), operator.index(size)),) if size else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Any:
    total: dict[Monomial, int] = collections.defaultdict(int)
    for atoms, count in terms:
        total[atoms] += count
    kept = sorted((term for term in total.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    return Polynomial(tuple(kept)) if kept and kept[0][0] else total[()]


@_remembered
def _add(a: Any, b: Any) -> Any:
    return from_terms(terms_of(a) + terms_of(b))


@_remembered
def _multiply(a: Any, b: Any) -> Any:
    return from_terms((tuple(sorted(x + y)), m * n) for x, m in terms_of(a) for y, n in terms_of(b))


@_remembered
def quotient(a: Any, b: Any) -> Any:
    """`a / b` if that is a polynomial, and else None."""
    (divisor, by), result = terms_of(b)[0], 0
    while a:
        atoms, count = terms_of(a)[0]
        left = collections.Counter(atoms)
        left.subtract(divisor)
        if count % by or min(left.values(), default=0) < 0:
            return None
        term = from_terms([(tuple(sorted(left.elements())), count // by)])
        result, a = result + term, a - term * b
    return result


def divides(b: Any, a: Any) -> bool:
    """Whether `a` is known to be a multiple of `b`."""
    return a % b == 0 if type(a) is type(b) is int else quotient(a, b) is not None


def content(size: Any) -> int:
    """The greatest number that divides all its coefficients."""
    return math.gcd(*(count for _, count in terms_of(size)))


@_remembered
def _floor_divide(a: Any, b: Any) -> Any:
    if (exact := quotient(a, b)) is not None:
        return exact
    if is_symbolic(b) or b < 0:
        return atom(f"(({a}) // ({b}))")
    whole = from_terms((atoms, count // b) for atoms, count in terms_of(a))
    if not is_symbolic(rest := a - whole * b):
        return whole
    common = math.gcd(b, *(count for atoms, count in rest.terms if atoms))
    return whole + atom(f"(({from_terms((atoms, count // common) for atoms, count in rest.terms)}) // {b // common})")


def smaller(*sizes: Any) -> Any:
    return _extreme(min, sizes)


def larger(*sizes: Any) -> Any:
    return _extreme(max, sizes)


def _extreme(choose: Any, sizes: tuple[Any, ...]) -> Any:
    if not is_symbolic(*sizes):
        return choose(sizes)
    texts = sorted(set(map(repr, sizes)))
    return atom(f"{choose.__name__}({', '.join(texts)})") if len(texts) > 1 else sizes[0]


def typical(size: Any) -> int:
    """A number in place of a size or a stride that is not negative, for a choice that is right for any value.

    Every atom counts as large. So a product is greater than its factors, and dense strides keep their order.
    """
    if type(size) is not Polynomial:
        return size
    return sum(abs(count) * _TYPICAL_ATOM ** len(atoms) for atoms, count in size.terms)


def substitute(size: Any, rules: Mapping[str, Any]) -> Any:
    """`size` with these atoms replaced. The inside of an atom stays as it is."""
    return sum(count * math.prod(rules.get(x, atom(x)) for x in atoms) for atoms, count in terms_of(size))


_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod}


@_remembered
def parse(text: str) -> Any:
    """The size that an expression in a program's symbols gives."""
    expression.parse(text)
    tree = ast.parse(text, mode="eval").body
    return atom(f"int({ast.unparse(tree)})") if (size := _integer(tree)) is None else size


def _integer(node: ast.expr) -> Any:
    """None if it may be no integer."""
    match node:
        case ast.Constant(value=int(number)):
            return int(number)
        case ast.Name(id=name):
            return atom(name)
        case ast.UnaryOp(op=ast.USub()) if (x := _integer(node.operand)) is not None:
            return -x
        case ast.BinOp() if None not in (pair := (_integer(node.left), _integer(node.right))):
            if isinstance(node.op, ast.Pow) and not is_symbolic(pair[1]) and pair[1] >= 0:
                return math.prod([pair[0]] * pair[1])
            return _OPERATORS[type(node.op)](*pair) if type(node.op) in _OPERATORS else None
        case ast.Call(func=ast.Name(id="min" | "max" as name)) if None not in (sizes := [*map(_integer, node.args)]):
            return smaller(*sizes) if name == "min" else larger(*sizes)
        case ast.Call(func=ast.Name(id="int" | "floor" | "ceil" | "trunc" | "round"), args=[argument]):
            return atom(ast.unparse(node)) if (x := _integer(argument)) is None else x
    return None


def with_polynomials(op: Op, size: Any = lambda sym: parse(sym.expr)) -> Op:
    """`op` with `size(sym)` for each `Sym` that is a size. Those that are values to compute with stay."""
    return op.with_sizes(size, keep=op.attrs if op.kind == "call" else _NOT_SIZES)
