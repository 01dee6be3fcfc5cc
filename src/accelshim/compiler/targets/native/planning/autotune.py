"""Chooses, by timing them, among our kernel's variants and torch's kernel for each op that is worth the trouble.

A choice is cached under its trial and holds for any number of threads, so later runs repeat bit for bit.
"""

from __future__ import annotations

import ctypes
import dataclasses
import json
import math
import mmap
import time
from collections.abc import Callable, Mapping

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Op, Program
from accelshim.compiler.targets.base import Executable
from accelshim.compiler.targets.native.cpu import computes_in, has_matrix_units
from accelshim.compiler.targets.native.declarations import SIZES
from accelshim.compiler.targets.native.ir.steps import NativeStep
from accelshim.compiler.targets.native.planning.planner import LIBRARY, make_plan
from accelshim.compiler.targets.native.planning.precision import Precision
from accelshim.compiler.targets.native.planning.trials import is_symbolic_op, trials
from accelshim.compiler.targets.native.platforms import return_free_memory
from accelshim.store.cache import Cache

# A challenger must take less than this share of the default's time. A trial does not show what the library's kernel
# costs the ops around it, which can no longer be fused.
_TO_BEAT = 0.94
_LIBRARY_TO_BEAT = 0.85
_HOPELESS = 1.3  # times the goal, in the first round; after it, whatever misses the goal is dropped
_ROUNDS = 7
_NEAR = 3  # doublings of the arithmetic, within which an earlier race counts

_known: dict[str, bytes] = {}  # keeps this process's choices stable even if the cache cannot be written


@dataclasses.dataclass(frozen=True)
class Tuner:
    """`prepare` builds and loads a program, given choices and a precision. `machine` names the kernels and CPU."""

    cache: Cache
    machine: str
    kernels: ctypes.CDLL
    prepare: Callable[[Program, Mapping[int, int], str], Executable]

    def choices(self, program: Program, precision: str) -> dict[int, int]:
        """For `make_plan`: by op number, a variant or LIBRARY. Only matrix units can beat our integers."""
        integers, found = Precision(program, precision).integers, {}
        best: dict[tuple[str, str], int] = {}
        for index, op, trial in trials(program):
            if index not in integers or has_matrix_units():
                key = trial.text, "int8" if index in integers else "full"
                best[key] = best[key] if key in best else self._choice(op, trial, key[1])
                # At sizes that vary, our kernel picks its variant by shape.
                found[index] = min(best[key], 0) if is_symbolic_op(program.ops[index]) else best[key]
        return found

    def _choice(self, op: Op, trial: Program, precision: str) -> int:
        def decide() -> bytes:
            with self.cache.lock("timing", self.machine):  # one race at a time, of all who share the cache
                return _known.get(key) or str(self._near_or_raced(op, trial, precision)).encode()

        key = f"{self.machine} {precision} {trial.text}"
        _known[key] = choice = self.cache.fetch("choice", key, decide)
        return int(choice)

    def _near_or_raced(self, op: Op, trial: Program, precision: str) -> int:
        """The same layer at a like size decides whose kernel it is. Ours picks its variant by shape, then."""
        fixed = op.operands[1].shape[-1:] if op.kind == "attention" else op.operands[1].shape
        layer = f"{self.machine} {precision} {op.kind} {op.results[0].dtype} {fixed} {sorted(op.attrs.items())}"
        raced, size = json.loads(self.cache.get("races", layer) or b"[]"), math.log2(arithmetic.of_op(op))
        distance, choice = min(((abs(size - other), choice) for other, choice in raced), default=(math.inf, 0))
        if distance <= _NEAR:
            return min(choice, 0)
        choice = self._race(trial, precision)
        self.cache.put("races", layer, json.dumps([*raced, [size, choice]]).encode())
        return choice

    def _race(self, trial: Program, precision: str) -> int:
        library = [LIBRARY] if computes_in(trial.inputs[0].value.dtype) else []
        choices = [*range(1 + self._variants(trial, precision)), *library]
        if len(choices) == 1:
            return 0
        entrants = {choice: self.prepare(trial, {len(trial.ops) - 1: choice}, precision) for choice in choices}
        return_free_memory()  # for a small model, the trial's buffers set the peak memory
        arguments = [_filled(item.value.dtype, *item.value.shape) for item in trial.inputs]
        for choice in (0, *library):  # the first calls set up scratch memory and the library's kernel
            entrants[choice].run(arguments)
        return winner(choices, lambda choice: self._seconds(entrants[choice], arguments))

    def _seconds(self, executable: Executable, arguments: list[torch.Tensor]) -> float:
        weight = arguments[1]  # a model's weights come from main memory
        self.kernels.as_evict(ctypes.c_void_p(weight.data_ptr()), ctypes.c_int64(weight.nbytes))
        start = time.perf_counter()
        executable.run(arguments)
        return time.perf_counter() - start

    def _variants(self, trial: Program, precision: str) -> int:
        for step in make_plan(trial, precision=precision).steps:
            if isinstance(step, NativeStep) and hasattr(self.kernels, name := f"as_{step.kernel}_variants"):
                words = [word if isinstance(word, int) else 0 for word in step.args.words]
                return int(self.kernels[name]((ctypes.c_int64 * SIZES[step.args.name])(*words)))
        return 0


def winner(choices: list[int], seconds: Callable[[int], float]) -> int:
    """Choice 0, unless another stays clearly ahead of it round after round: noise must not decide."""
    best = dict.fromkeys(choices, math.inf)
    for round_ in range(_ROUNDS):
        best = {choice: min(time_, seconds(choice)) for choice, time_ in best.items()}
        goals = {choice: best[0] * (_LIBRARY_TO_BEAT if choice == LIBRARY else _TO_BEAT) for choice in best if choice}
        slack = _HOPELESS if round_ == 0 else 1
        best = {choice: time_ for choice, time_ in best.items() if not choice or time_ < goals[choice] * slack}
        if len(best) == 1:
            break
    return min(best, key=lambda choice: best[choice] / goals.get(choice, best[0]))


def _filled(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """In mapped memory, which goes back to the system afterwards; malloc would keep it."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype).view(shape).fill_(0.01)
