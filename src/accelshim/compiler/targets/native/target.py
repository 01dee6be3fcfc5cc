"""The native target from end to end: plan, encode, load."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from accelshim.base.errors import CompileError, UnavailableError
from accelshim.compiler.program import Program
from accelshim.compiler.targets.base import AnySize, AnySizeTarget, Context, Executable, NeedsSizesError
from accelshim.compiler.targets.native import cpu, platforms
from accelshim.compiler.targets.native.building.binary import Binary, encode
from accelshim.compiler.targets.native.ir import loops
from accelshim.compiler.targets.native.ir.steps import Plan
from accelshim.compiler.targets.native.ops.torch_matmul import Route
from accelshim.compiler.targets.native.planning import autotune
from accelshim.compiler.targets.native.planning.planner import make_plan, make_plans
from accelshim.compiler.targets.native.planning.symbols import resolve
from accelshim.compiler.targets.native.running import libraries, runtime


class NativeTarget(AnySizeTarget):
    """Our own C kernels, on the CPU. docs/compiler/native.md explains it."""

    name = "native"
    switches = (
        "native_loop_fusion",
        "native_epilogues",
        "native_siblings",
        "native_conv_input",
        "native_in_place",
        "native_autotune",
    )

    def unavailable(self, context: Context) -> str | None:
        if context.place.type != "cpu":
            return f"It runs on the CPU only, and the model is on {context.place}."
        try:
            libraries.open_kernels()
        except (CompileError, UnavailableError) as error:
            return str(error)
        return None

    def remark(self) -> str | None:
        return platforms.fewer_threads()

    def lacks_int8(self) -> str | None:
        return None if cpu.integer_dot() else "this CPU has neither AVX2 nor Arm's dot product"

    def fingerprint(self, context: Context) -> str:
        return cpu.cpu_signature()

    def build(self, program: Program, context: Context) -> bytes:
        program, conditions = resolve(program)
        try:
            torch_faster = self._torch_faster(program, context)
            plans = make_plans(program, context.options.disable, torch_faster, context.precision)
        except NeedsSizesError as error:  # stored as a binary is, so that a warm start does not try again
            empty = self._encode([], (), context)
            return Binary(empty.header | {"needs_sizes": str(error)}).to_bytes()
        context.dump("plan.txt", "\n".join(map(str, plans)))
        context.dump("loops.txt", loops.listing(plans))
        return self._encode(plans, conditions, context).to_bytes()

    def load_any_size(self, binary: bytes, program: Program, context: Context) -> AnySize:
        decoded = Binary.from_bytes(binary)
        if reason := decoded.header.get("needs_sizes"):
            raise NeedsSizesError(reason)
        runnable = {each.name: each for each in cpu.instruction_sets()}
        if (name := decoded.header["instruction_set"]) not in runnable:
            raise CompileError(f"The binary was planned for the {name} kernels, which do not run here.")
        return runtime.load(decoded, program, runnable[name])

    def measure(self, program: Program, context: Context) -> None:
        if autotune.is_wanted(context.options.disable):
            self._torch_faster(resolve(program)[0], context)

    def machine(self, context: Context) -> Collection[str]:
        return {name for each in cpu.instruction_sets() for name in (each.name, *cpu.dots(each))}

    def needs(self, binary: bytes, context: Context) -> Collection[str]:
        header = Binary.from_bytes(binary).header
        return [header["instruction_set"], *header["instructions"]]

    def _encode(self, plans: Sequence[Plan], conditions: Sequence[str], context: Context) -> Binary:
        return encode(plans, conditions, cpu.instruction_set().name)

    def _torch_faster(self, program: Program, context: Context) -> Mapping[int, Route]:
        def prepare(trial: Program, on_torch: Mapping[int, Route], precision: str) -> Executable:
            binary = self._encode([make_plan(trial, (), on_torch, precision)], (), context)
            return self.load(binary.to_bytes(), trial, context)

        if not autotune.is_wanted(context.options.disable):
            return {}
        kernels, key = libraries.open_kernels(), self.fingerprint(context)
        return autotune.Tuner(context.cache, key, kernels, prepare).torch_faster(program, context.precision)
