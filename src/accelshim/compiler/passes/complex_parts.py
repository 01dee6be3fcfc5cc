"""The repair for devices whose kernels take no complex numbers: each is computed as its real and imaginary parts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from accelshim._torch_private import aten as private
from accelshim.compiler.passes import match as m
from accelshim.compiler.passes.edit import Rewrite
from accelshim.compiler.passes.match import aten, val
from accelshim.devices.record import Device

# These do to each part what they do to the whole.
_LINEAR = {
    *m.RESHAPES,
    *(aten.expand.default, aten.permute.default, aten.transpose.int, aten.t.default, aten.flip.default),
    *(aten.slice.Tensor, aten.select.int, aten.index.Tensor, aten.index_select.default, aten.gather.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int, operator.getitem),
    *(aten.cat.default, aten.stack.default, aten.repeat.default, aten.slice_scatter.default, aten.neg.default),
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, aten.where.self),
}


def _quotient(a: Any, b: Any) -> tuple[Any, Any]:
    # Scaled first, so that the square of a large or small divisor stays in range.
    size = torch.maximum(b[0].abs(), b[1].abs())
    c, d = b[0] / size, b[1] / size
    norm = (c * c + d * d) * size
    return (a[0] * c + a[1] * d) / norm, (a[1] * c - a[0] * d) / norm


# From pairs of parts, or plain tensors where the op takes those, to the same.
_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    aten.sub.Tensor: lambda a, b: (a[0] - b[0], a[1] - b[1]),
    aten.mul.Tensor: lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]),
    aten.div.Tensor: _quotient,
    aten.matmul.default: lambda a, b: (a[0] @ b[0] - a[1] @ b[1], a[0] @ b[1] + a[1] @ b[0]),
    aten.exp.default: lambda a: (a[0].exp() * a[1].cos(), a[0].exp() * a[1].sin()),
    aten.abs.default: lambda a: torch.hypot(*a),
    aten.angle.default: lambda a: torch.atan2(a[1], a[0]),
    aten.view_as_real.default: lambda a: torch.stack(a, -1),
    private.CONJ: lambda a: (a[0], -a[1]),
}
_FROM_REALS: dict[Any, Callable[..., Any]] = {
    aten.complex.default: torch.broadcast_tensors,
    aten.polar.default: lambda size, angle: (size * angle.cos(), size * angle.sin()),
    aten.view_as_complex.default: lambda x: (x[..., 0], x[..., 1]),
}


def complex_as_real(graph: GraphModule, device: Device) -> int:
    """A complex input or output stays complex, but is only viewed. An op with no formula here is left as it is."""
    if device.complex:
        return 0
    parts = _Parts()
    fired = sum(map(parts.rewrite, list(graph.graph.nodes)))
    if fired:
        graph.graph.eliminate_dead_code()
    return fired


def _is_complex(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_complex, value))
    return isinstance(value, torch.Tensor) and value.is_complex()


class _Parts:
    def __init__(self) -> None:
        self.known: dict[Node, tuple[Node, Node]] = {}

    def rewrite(self, node: Any) -> bool:
        if not node.all_input_nodes or not any(_is_complex(val(n)) for n in (node, *node.all_input_nodes)):
            return False
        if node.target is aten.view_as_real.default and node.args[0] not in self.known:
            return False
        rewrite = Rewrite(node)
        result = self._compute(node, rewrite)
        if result is None:
            for operand in filter(self.known.__contains__, node.all_input_nodes):
                whole = rewrite.trace(lambda *pair: torch.view_as_complex(torch.stack(pair, -1)), *self.known[operand])
                node.replace_input_with(operand, rewrite.laid_out(whole, val(operand)))
        elif isinstance(result, Node):
            node.replace_all_uses_with(rewrite.laid_out(result, val(node)))
        else:
            self.known[node] = result[0], result[1]
        return result is not None

    def _compute(self, node: Any, rewrite: Rewrite) -> Any:
        if node.target in _FROM_REALS:
            return rewrite.trace(_FROM_REALS[node.target], *node.args)
        if node.target is m.TO_COPY and _is_complex(val(node)):
            options = {**node.kwargs, "dtype": val(node).dtype.to_real()}
            return [rewrite.call(m.TO_COPY, part, **options) for part in self._of(node.args[0], node, rewrite)]
        if node.kwargs.keys() - {"memory_format"}:
            return None
        if node.target in _FORMULAS:
            return rewrite.trace(_FORMULAS[node.target], *(self._of(item, node, rewrite) for item in node.args))
        if node.target not in _LINEAR or (node.target is operator.getitem and node.args[0] not in self.known):
            return None
        data = [n for n in node.all_input_nodes if m.is_float(n) or _is_complex(val(n))]
        pairs = {n: self._of(n, node, rewrite) for n in data}
        # A part is laid out otherwise than the whole, so what was a view may need a copy.
        target = aten.reshape.default if node.target in (aten.view.default, private.UNSAFE_VIEW) else node.target
        real, imag = ({n: pair[i] for n, pair in pairs.items()} for i in (0, 1))
        return [rewrite.call(target, *_swapped(node.args, part), **node.kwargs) for part in (real, imag)]

    def _of(self, item: Any, user: Node, rewrite: Rewrite) -> tuple[Any, Any]:
        """The parts of one of `user`'s operands, which may be real or a number."""
        if item in self.known:
            return self.known[item]
        if _is_complex(val(item)):
            return rewrite.trace(lambda x: torch.view_as_real(x.resolve_conj()).unbind(-1), item)
        dtype, place = val(user).dtype.to_real(), val(user).device
        if m.is_tensor(item):
            return rewrite.trace(lambda x: (x.to(dtype), torch.zeros_like(x, dtype=dtype)), item)
        numbers = (item, 0.0) if isinstance(item, Node) else (item.real, item.imag)
        real, imag = (rewrite.call(aten.scalar_tensor.default, n, dtype=dtype, device=place) for n in numbers)
        return real, imag


def _swapped(args: Any, replacements: dict[Node, Node]) -> Any:
    return map_arg(args, lambda node: replacements.get(node, node))
