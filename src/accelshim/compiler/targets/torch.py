"""The `torch` target: runs a program on torch's own kernels, on any device, with no toolchain."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Program, expression
from accelshim.compiler.targets.base import AnySize, AnySizeTarget, Arithmetic, Context, Executable
from accelshim.compiler.targets.torch_plan import Plan
from accelshim.compiler.targets.torch_sizes import AtSizes


class TorchTarget(AnySizeTarget):
    name = "torch"

    def fingerprint(self, context: Context) -> str:
        return ""

    def build(self, program: Program, context: Context) -> bytes:
        return b""  # the program is all there is

    def load_any_size(self, binary: bytes, program: Program, context: Context) -> AnySize:
        with torch.inference_mode(False), torch.no_grad():
            plan = Plan(program, context.place)
        kind = context.place.type
        may_autocast = torch.amp.is_autocast_available(kind)
        flops = expression.function(program.symbols, arithmetic.formula(op for op in program.ops if op.kind != "call"))

        def run(at: AtSizes, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            casting = may_autocast and torch.is_autocast_enabled(kind)  # its casts are in the program already
            with torch.no_grad(), torch.autocast(kind, enabled=False) if casting else contextlib.nullcontext():
                return plan.run(inputs, at)

        def executable(sizes: tuple[int, ...]) -> Executable:
            at = AtSizes(dict(zip(program.symbols, sizes, strict=True)))
            return Executable(functools.partial(run, at), arithmetic=Arithmetic(torch_only=flops(*sizes)))

        return executable
