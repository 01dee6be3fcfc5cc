"""From a functional ATen graph to a program, by one rule for each overload.

To add an op, write a `@rule` in its family's file; `activations.py` has short ones. A rule gets every argument of the
schema by position, and may raise `Decline(reason)` to leave one call on ATen. Then add a row to tests/lowering/rows.py,
and the op's OpInfo name to tests/lowering/op_infos.txt: a test fails until both are there.

The tests compare `native`, `torch` and `stablehlo` with eager, on torch's own samples and on each row at odd sizes:
strided, with infinities and NaN, broadcast in bfloat16, and empty. CI takes a seeded share of the samples, and for
`stablehlo` of the rows. `TEST_ALL_SAMPLES=1 pytest tests/lowering` takes every row and every float32 sample.
"""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg

from accelshim._torch_private import aten as private
from accelshim.base.errors import CompileError
from accelshim.base.options import Options
from accelshim.compiler.aten import origin_of
from accelshim.compiler.aten.operators import BOUNDARIES, COLLECTIVES, all_overloads, bind, has_effect, live_nodes

# Importing a family registers its rules.
from accelshim.compiler.lowering import (  # noqa: F401
    activations,
    creation,
    elementwise,
    fused,
    indexing,
    linear,
    ordering,
    reductions,
    spatial,
    views,
)
from accelshim.compiler.lowering.calls import call
from accelshim.compiler.lowering.complex_numbers import Complex, join, lower_complex, real_view, split
from accelshim.compiler.lowering.registry import RULES, Context, Decline, LeaveToLibrary, rounded
from accelshim.compiler.passes.decisions import HALVES, decided_on
from accelshim.compiler.program import Output, Program, Sym, Value
from accelshim.compiler.program.expression import from_sympy
from accelshim.compiler.program.sizes import SYMBOLIC, dense_like, same
from accelshim.compiler.program.verify import verify
from accelshim.devices.record import Device

aten = torch.ops.aten
# The CPU's half-precision kernels for these round a scalar operand first, and a decision must see what eager's does.
_ROUND_SCALARS = (aten.add, aten.sub, aten.rsub, aten.pow, aten.remainder, aten.fmod)
_LIBRARY_KERNELS = {
    aten.linalg_solve_triangular.default: "torch has LAPACK's kernel for it",  # linear attention solves for each chunk
    aten._assert_scalar.default: "it only checks a number, and torch has the error to raise",
}


def lower(graph: GraphModule, device: Device, options: Options) -> Program:
    """The verified program. Tensor placeholders become its inputs and `SymInt` ones its symbols, both in order.

    A complex input or output is declared as its real view. An op that cannot be lowered becomes a `call`.
    """
    return _Lowering(graph, device, options).program()


class _Lowering:
    def __init__(self, graph: GraphModule, device: Device, options: Options) -> None:
        self._graph = graph
        self._b = Context(device)
        self._left = all_overloads(options.leave_on_aten, "leave_on_aten")
        self._decided = decided_on(graph.graph)
        self._values: dict[Node, Any] = {}
        self._inputs: dict[Node, Value] = {}
        self._updates: dict[Node, tuple[Value, Value]] = {}
        self._sizes: list[torch.SymInt] = []

    def program(self) -> Program:
        b, live = self._b, live_nodes(self._graph.graph)
        *nodes, end = self._graph.graph.nodes
        for node in nodes:
            if node in live:
                b.node, b.origin = node, origin_of(node)
                try:
                    self._values[node] = self._placeholder(node) if node.op == "placeholder" else self._node(node)
                except GuardOnDataDependentSymNode as error:
                    raise CompileError(f"{node.target}{b.origin.at} depends on the data.") from error
                if node in self._decided and isinstance(value := self._values[node], Value):
                    self._values[node] = b.round_off(value)
        outputs = [self._output(node) for node in end.args[0]]
        names = [f"s{number}" for number in range(len(self._sizes))]
        program = b.finish(outputs, self._updates.values(), names, _Naming(self._sizes, names))
        verify(program)
        return program

    def _placeholder(self, node: Node) -> Any:
        fake = node.meta["val"]
        if isinstance(fake, torch.SymInt):
            self._sizes.append(fake)
        if not isinstance(fake, torch.Tensor):
            return fake
        host = fake.device.type == "cpu" != self._b.device.name
        value = self._inputs[node] = self._b.input(*real_view(fake), host)
        return split(self._b, value) if fake.is_complex() else value

    def _output(self, node: Any) -> Output:
        if not isinstance(node, Node) or not isinstance(node.meta["val"], torch.Tensor):
            raise CompileError(f"The graph returns {node}, which is not a tensor.")
        _, shape, strides = real_view(node.meta["val"])
        return Output(join(self._b, self._values[node]), dense_like(shape, strides))

    def _node(self, node: Node) -> Any:
        b, op, fake = self._b, node.target, node.meta.get("val")
        if node.op == "get_attr":
            return creation.literal(b, operator.attrgetter(str(op))(self._graph))
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        if op is operator.getitem:
            return args[0][args[1]]
        if op is aten._local_scalar_dense.default and isinstance(fake, SYMBOLIC) and fake.node.expr.is_symbol:
            b.items[fake.node.expr] = b.reshape(args[0], ())
        if isinstance(fake, (*SYMBOLIC, int, float)):
            return fake  # its expression says all there is to know
        if op is aten.copy_.default and node.args[0] in self._inputs:
            target: Any = node.args[0]
            self._updates[target] = (self._inputs[target], join(b, args[1]))
            return args[1]
        if op is private.auto_functionalized:
            op, args = args[0], ()
        if not isinstance(op, private.OpOverload):
            raise CompileError(f"{op}{b.origin.at} is not an operator that can be compiled.")
        if op.namespace == BOUNDARIES:
            return call(b, op, args, kwargs, "boundary", "it is a declared boundary")
        if op.namespace == COLLECTIVES:  # the call itself waits, so that a target may copy its result
            waits = op.overloadpacket.__name__ == "wait_tensor"
            return args[0] if waits else call(b, op, args, kwargs, "library", "it talks to other processes")
        if op in self._left:
            return call(b, op, args, kwargs, "library", "it is listed in leave_on_aten")
        if op in _LIBRARY_KERNELS:
            return call(b, op, args, kwargs, "library", _LIBRARY_KERNELS[op])
        if op is aten.cummax.default and not args[0].dtype.is_floating_point:  # finds where packed sequences start
            return call(b, op, args, kwargs, "library", "it scans a few positions, which torch does as fast")
        packet = op.overloadpacket
        if packet in _ROUND_SCALARS and (node in self._decided or packet in (aten.remainder, aten.fmod)):
            args = [_as_on_cpu(x, fake) for x in args]
        try:
            return self._by_rule(op, bind(op, args, kwargs), fake)
        except Decline as reason:
            return call(
                b, op, args, kwargs, "library" if isinstance(reason, LeaveToLibrary) else "fallback", str(reason)
            )

    def _by_rule(self, op: Any, args: list[Any], fake: Any) -> Any:
        b = self._b
        fakes = list(fake) if isinstance(fake, tuple | list) else [fake]
        if fakes and isinstance(fakes[0], torch.Tensor):
            b.dtype, b.shape = fakes[0].dtype, tuple(fakes[0].shape)
        involved = [*fakes, *(source.meta.get("val") for source in b.node.all_input_nodes)]
        if any(isinstance(x, torch.Tensor) and x.is_complex() for x in involved):
            result = lower_complex(b, op, args)
        elif (lowering := RULES.get(op) or RULES.get(str(op))) is None:
            raise Decline("it has no lowering")
        elif not has_effect(op) and all(any(same(size, 0) for size in x.shape) for x in fakes):
            result = [b.full(x.shape, 0, x.dtype) for x in fakes]  # so no rule need think of an empty result
        else:
            result = lowering(b, *args)
        results = result if isinstance(result, list) else [result]
        results = [
            x if isinstance(x, Complex) else b.cast(x, like.dtype) for x, like in zip(results, fakes, strict=True)
        ]
        return results if isinstance(fake, tuple | list) else results[0]


def _as_on_cpu(operand: Any, result: Any) -> Any:
    rounds = isinstance(operand, int | float) and result.device.type == "cpu" and result.dtype in HALVES
    return rounded(operand, result.dtype) if rounds else operand


class _Naming:
    """Turns torch's symbolic numbers into `Sym`s over names that depend only on the order of the placeholders."""

    def __init__(self, sizes: list[torch.SymInt], names: list[str]) -> None:
        self._texts: dict[Any, Sym] = {}
        self._symbols: dict[Any, Any] = {}
        for size, name in zip(sizes, names, strict=True):
            if (symbol := size.node.expr).is_symbol:
                self._symbols.setdefault(symbol, sympy.Symbol(name, **symbol.assumptions0))

    def __call__(self, number: Any) -> Any:
        expr = number.node.expr
        if not expr.free_symbols:
            return number.node.pytype(expr)
        if not expr.free_symbols <= self._symbols.keys():
            try:
                return number.node.pytype(number)  # a run-time number where a fixed one is needed: guard on it
            except GuardOnDataDependentSymNode as error:
                raise CompileError(f"A size or setting, {expr}, depends on the data.") from error
        if expr not in self._texts:
            self._texts[expr] = Sym(from_sympy(expr.xreplace(self._symbols)))
        return self._texts[expr]
