"""The native target from end to end: plan, generate, build, load."""

from __future__ import annotations

import contextlib

from accelshim.compiler.program import Program
from accelshim.compiler.targets.base import Context, Executable, Target
from accelshim.compiler.targets.native import codegen, libraries, runtime
from accelshim.compiler.targets.native.binary import Binary, encode, loop_functions
from accelshim.compiler.targets.native.planner import make_plan
from accelshim.compiler.targets.native.toolchain import find_toolchain
from accelshim.errors import UnavailableError


class NativeTarget(Target):
    """Generated C and our own kernels, on the CPU. docs/native.md explains it."""

    name = "native"
    switches = ("native_loop_fusion", "native_epilogues", "native_siblings", "native_conv_input", "native_in_place")

    def unavailable(self, context: Context) -> str | None:
        if context.place.type != "cpu":
            return f"It runs on the CPU only, and the model is on {context.place}."
        try:
            find_toolchain(context.cache)
        except UnavailableError as error:
            return str(error)
        return None

    def prepare(self, context: Context) -> None:
        with contextlib.suppress(UnavailableError):
            libraries.start_kernels(context.cache)

    def fingerprint(self, context: Context) -> str:
        return libraries.kernels_key(find_toolchain(context.cache))

    def build(self, program: Program, context: Context) -> bytes:
        plan = make_plan(program, context.options.disable)
        functions = loop_functions(plan)
        context.dump("plan.txt", str(plan))
        context.dump("loops.c", codegen.translation_unit(functions))
        loops = libraries.fetch_loops(context.cache, functions)
        key = self.fingerprint(context)
        libraries.fetch_kernels(context.cache, key)
        return encode(plan, key, loops).to_bytes()

    def load(self, binary: bytes, program: Program, context: Context) -> Executable:
        decoded = Binary.from_bytes(binary)
        kernels = libraries.open_library(libraries.fetch_kernels(context.cache, decoded.header["kernels"]))
        return runtime.load(decoded, program, kernels)
