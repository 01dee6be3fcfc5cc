"""The `torch` target: runs a program on torch's own kernels, on any device, with no toolchain."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Program
from accelshim.compiler.targets.base import Arithmetic, Context, Executable, Target
from accelshim.compiler.targets.torch_plan import Plan


class TorchTarget(Target):
    name = "torch"

    def fingerprint(self, context: Context) -> str:
        return ""

    def build(self, program: Program, context: Context) -> bytes:
        return b""  # the program is all there is

    def load(self, binary: bytes, program: Program, context: Context) -> Executable:
        with torch.inference_mode(False), torch.no_grad():
            plan = Plan(program, context.place)
        kind = context.place.type
        may_autocast = torch.amp.is_autocast_available(kind)

        def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            casting = may_autocast and torch.is_autocast_enabled(kind)  # its casts are in the program already
            with torch.no_grad(), torch.autocast(kind, enabled=False) if casting else contextlib.nullcontext():
                return plan.run(inputs)

        return Executable(run, arithmetic=Arithmetic(torch_only=arithmetic.of_built(program)))
