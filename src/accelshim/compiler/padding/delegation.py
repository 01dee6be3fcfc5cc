"""Gives a program with fixed sizes to a delegate, which takes only FX graphs."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from accelshim._torch_private import aten as private
from accelshim.compiler import arithmetic
from accelshim.compiler.capture.binding import Binding
from accelshim.compiler.executor import Loaded
from accelshim.compiler.padding.tensors import zeros
from accelshim.compiler.passes import REPAIRS, pin_attention
from accelshim.compiler.passes.limits import check_limits
from accelshim.compiler.program import Program
from accelshim.compiler.targets.base import Context, Delegate
from accelshim.compiler.targets.torch_plan import Plan


@dataclasses.dataclass
class DelegateLoader:
    """Has a delegate compile a program for each set of sizes. `building(where)` is entered around each build."""

    target: Delegate
    context: Context
    binding: Binding
    program: Program
    building: Callable[[str], AbstractContextManager[None]]

    def load(self, sizes: tuple[int, ...], where: str, args: Sequence[Any] | None = None) -> Loaded:
        """The delegate compiles with one call's `args`, and without them with zeros."""
        binding, program = self.binding, self.program.specialize(sizes)
        with self.building(where):
            inputs = zeros(program, self.context.place) if args is None else binding.inputs(args)
            function = self.target.compile(as_graph(program, self.context), inputs, self.context)
        return Loaded(
            lambda args: binding.restore(function(*binding.inputs(args))), {"ours": arithmetic.of_program(program)}
        )

    def stand_in(self, sizes: tuple[int, ...]) -> Loaded | None:
        return None

    def tune(self, sizes: tuple[int, ...], where: str) -> None:
        pass


def as_graph(program: Program, context: Context) -> GraphModule:
    """The ATen graph of what the `torch` target would run. Raises CompileError if the device cannot run it."""
    from accelshim.compiler.aten import to_aten  # a warm start on another target does not need it

    with torch.inference_mode(False), torch.no_grad():
        plan = Plan(program, context.place)
        with private.FakeTensorMode(allow_non_fake_inputs=True):  # the plan's constants are real
            fakes = [
                torch.empty_strided(value.shape, strides, dtype=value.dtype, device="cpu" if host else context.place)
                for value, strides, host in program.inputs
            ]

        def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
            return plan.run(inputs)

        calling = Graph()
        results = calling.call_function(run, tuple(calling.placeholder(f"input{i}") for i in range(len(fakes))))
        calling.output([calling.call_function(operator.getitem, (results, i)) for i in range(len(program.outputs))])
        graph = to_aten(GraphModule({}, calling), fakes, context.options)
        for repair in REPAIRS:
            repair(graph, context.device)
        pin_attention(graph, context.device, context.options)
    graph.recompile()
    check_limits(graph, context.place, context.device, context.options, has_host=True)
    return graph
