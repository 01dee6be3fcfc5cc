"""Recognises GELU where a model writes it out."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from accelshim.compiler.passes import match as m
from accelshim.compiler.passes.edit import Rewrite
from accelshim.compiler.passes.match import aten
from accelshim.devices.record import Device

# From the powers of two variables, x and t, to the coefficient of that term.
Polynomial = dict[tuple[int, int], float]

# Models order GELU's factors in many ways, so it is recognised by its polynomials: x/2 + x*t/2, where t is
# tanh or erf of the one here.
_ROOT = math.sqrt(2 / math.pi)
_GELU_INSIDE: dict[Any, tuple[str, Polynomial]] = {
    aten.tanh.default: ("tanh", {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}),
    aten.erf.default: ("none", {(1, 0): math.sqrt(0.5)}),
}
_GELU_OUTSIDE: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_DEPTH = 6


def gelu(graph: GraphModule, device: Device) -> int:
    """GELU's tanh and erf formulas."""
    return sum(map(_fuse_gelu, m.nodes(graph, *_GELU_INSIDE)))


def _fuse_gelu(curve: Any) -> bool:
    approximate, inside = _GELU_INSIDE[curve.target]
    for x in _ancestors(curve.args[0], _DEPTH):
        if not (m.is_float(x) and _close(_polynomial(curve.args[0], x, None, _DEPTH), inside)):
            continue
        last = curve
        for _ in range(_DEPTH):
            if (last := m.sole_user(last)) is None:
                break
            if m.same_type(last, x) and _close(_polynomial(last, x, curve, _DEPTH), _GELU_OUTSIDE):
                rewrite = Rewrite(last)
                rewrite.finish(rewrite.call(aten.gelu.default, x, approximate=approximate))
                return True
    return False


def _ancestors(node: Any, depth: int) -> Iterator[Node]:
    yield node
    if depth and m.is_op(node, *m.ADD, *m.MUL, *m.DIV, aten.pow.Tensor_Scalar):
        for operand in node.all_input_nodes:
            yield from _ancestors(operand, depth - 1)


def _polynomial(node: Any, x: Node, t: Node | None, depth: int) -> Polynomial | None:
    if node is x or node is t:
        return {(1, 0) if node is x else (0, 1): 1.0}
    if (constant := m.number(node)) is not None:
        return {(0, 0): constant}
    if m.is_op(node, aten.pow.Tensor_Scalar) and node.args[1] in (2, 3):
        parts = [node.args[0]] * int(node.args[1])
    elif (quotient := m.with_number(node, m.DIV)) and quotient[1]:
        parts = [quotient[0], 1 / quotient[1]]
    elif m.operands(node, m.ADD) or m.operands(node, m.MUL):
        parts = node.args
    else:
        return None
    terms = []
    for part in parts:
        if not depth or (polynomial := _polynomial(part, x, t, depth - 1)) is None:
            return None
        terms.append(polynomial.items())
    result: Polynomial = collections.defaultdict(float)
    if m.is_op(node, *m.ADD):
        for powers, coefficient in itertools.chain(*terms):
            result[powers] += coefficient
    else:
        for factors in itertools.product(*terms):
            powers = sum(p[0] for p, _ in factors), sum(p[1] for p, _ in factors)
            result[powers] += math.prod(coefficient for _, coefficient in factors)
    return result


def _close(found: Polynomial | None, wanted: Polynomial) -> bool:
    """Equal to float32's precision, since models write these constants with seven digits or more."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=2e-7) for powers in wanted)
