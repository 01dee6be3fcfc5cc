"""The `stablehlo` target: StableHLO text, built by XLA and run from torch. It is the route of Neuron and TPU."""

from __future__ import annotations

import importlib
import importlib.metadata
import io
import os
import zipfile
from collections.abc import Sequence

import torch

from accelshim.compiler.program import Op, Program
from accelshim.compiler.targets.base import Context, Executable, Target
from accelshim.compiler.targets.native.cpu import cpu_signature
from accelshim.compiler.targets.stablehlo.pieces import pieces
from accelshim.compiler.targets.torch_ops import kernel
from accelshim.compiler.targets.torch_plan import fresh


class StableHloTarget(Target):
    """The binary is a zip archive with an XLA executable for each stretch of the program between its calls."""

    name = "stablehlo"

    def unavailable(self, context: Context) -> str | None:
        try:
            importlib.import_module(f"{__name__}.runtime")
        except (ImportError, RuntimeError) as error:
            return f"it needs jax ({error}). Install it with: pip install 'accelshim[xla]'"
        return None

    def fingerprint(self, context: Context) -> str:
        versions = [importlib.metadata.version(package) for package in ("jax", "jaxlib")]
        return repr((versions, cpu_signature(), os.environ.get("XLA_FLAGS", "")))

    def build(self, program: Program, context: Context) -> bytes:
        from accelshim.compiler.targets.stablehlo import runtime, text

        binary = io.BytesIO()
        with zipfile.ZipFile(binary, "w") as archive:
            for number, piece in enumerate(pieces(program)):
                if isinstance(piece, Program):
                    module = text.module(piece, context.device)
                    context.dump(f"stablehlo{number or ''}.mlir", module)
                    archive.writestr(zipfile.ZipInfo(str(number)), runtime.build(module))
        return binary.getvalue()

    def load(self, binary: bytes, program: Program, context: Context) -> Executable:
        from accelshim.compiler.targets.stablehlo import runtime

        steps = []
        with zipfile.ZipFile(io.BytesIO(binary)) as archive:
            for number, piece in enumerate(pieces(program)):
                if isinstance(piece, Op):
                    steps.append((kernel(piece, context.place), piece.operands, piece.results))
                else:
                    function = runtime.Loaded(archive.read(str(number)), piece, context.device, context.place)
                    reads, writes = tuple(x.value for x in piece.inputs), tuple(x.value for x in piece.outputs)
                    steps.append((function, reads, writes))
        kept = {output.value.id for output in program.outputs} | {v.id for pair in program.updates for v in pair}
        last = {value.id: number for number, (_, reads, _) in enumerate(steps) for value in reads}
        # What XLA gives is fresh memory. Anything else, and anything that is returned twice, is copied.
        owned = {result.id for op in program.ops if op.kind != "call" for result in op.results}
        first = {output.value.id: number for number, output in reversed(list(enumerate(program.outputs)))}

        @torch.no_grad()
        def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            tensors = {item.value.id: tensor for item, tensor in zip(program.inputs, inputs, strict=True)}
            for number, (function, reads, writes) in enumerate(steps):
                tensors.update(zip([x.id for x in writes], function(*[tensors[x.id] for x in reads]), strict=True))
                for dead in {x.id for x in reads if last[x.id] == number} - kept:
                    del tensors[dead]
            outputs = [
                fresh(tensors[value.id], strides, context.place, value.id not in owned or first[value.id] != number)
                for number, (value, strides) in enumerate(program.outputs)
            ]
            news = [tensors[x.id] if x.id in owned else tensors[x.id].clone() for _, x in program.updates]
            for (target, _), new in zip(program.updates, news, strict=True):
                tensors[target.id].copy_(new)
            return outputs

        return Executable(run)
