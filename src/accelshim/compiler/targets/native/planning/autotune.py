"""On a CPU with matrix units, which only torch's kernels use, times torch's against ours for each heavy op.

The winner is cached under its trial and holds for any number of threads, so later runs repeat bit for bit.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import json
import math
import mmap
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Op, Program
from accelshim.compiler.program.polynomial import is_symbolic
from accelshim.compiler.targets.base import Executable
from accelshim.compiler.targets.native.cpu import computes_in, has_integer_matrix_units, has_matrix_units
from accelshim.compiler.targets.native.ops.matmul import Integers
from accelshim.compiler.targets.native.ops.torch_matmul import Route
from accelshim.compiler.targets.native.planning.precision import Precision
from accelshim.compiler.targets.native.planning.trials import trials
from accelshim.compiler.targets.native.platforms import return_free_memory
from accelshim.store.cache import Cache

# Torch must take less than this share of our time. A trial does not show what its kernel costs the ops around it,
# which can no longer be fused.
_TO_BEAT = 0.85
_HOPELESS = 1.3  # times the goal, in the first round; after it, a miss of the goal ends the race
_ROUNDS = 7
_NEAR = 3  # doublings of the arithmetic, within which an earlier race counts

_known: dict[str, bytes] = {}  # keeps this process's winners stable even if the cache cannot be written


def is_wanted(disabled: Collection[str]) -> bool:
    return has_matrix_units() and "native_autotune" not in disabled


def _routes(op: Op, integers: Integers | None) -> tuple[Route, ...]:
    """Those that are worth a race. `integers` is how we would multiply."""
    routes = []
    if integers in (None, Integers.ROTATED) and computes_in(op.results[0].dtype):  # floats would round exact sums
        routes.append(Route.FLOATS)
    is_sliced = integers in (Integers.ROTATED, Integers.EXACT) and not is_symbolic(*op.operands[1].shape)
    if is_sliced and has_integer_matrix_units():
        routes.append(Route.INTEGERS)
    return tuple(routes)


class _Race(NamedTuple):
    trial: str
    precision: str
    routes: tuple[Route, ...]


@dataclasses.dataclass(frozen=True)
class Tuner:
    """`prepare` builds a program, given the ops left to torch and a precision. `machine` names the kernels and CPU."""

    cache: Cache
    machine: str
    kernels: ctypes.CDLL
    prepare: Callable[[Program, Mapping[int, Route], str], Executable]

    def torch_faster(self, program: Program, precision: str) -> dict[int, Route]:
        """By op number, the route on which torch's kernel wins."""
        integers = Precision(program, precision).integers
        won: dict[_Race, str | None] = {}
        found = {}
        for index, op, trial in trials(program, integers):
            if routes := _routes(program.ops[index], integers.get(index)):
                race = _Race(trial.text, "int8" if index in integers else "full", routes)
                if race not in won:
                    won[race] = self._cached(op, trial, race)
                if winner := won[race]:
                    found[index] = Route(winner)
        return found

    def _cached(self, op: Op, trial: Program, race: _Race) -> str | None:
        def decide() -> bytes:
            with self.cache.lock("timing", self.machine):  # one race at a time, of all who share the cache
                return _known.get(key) or json.dumps(self._near_or_raced(op, trial, race)).encode()

        key = f"{self.machine} {race.precision} {race.routes} {race.trial}"
        _known[key] = won = self.cache.fetch("choice", key, decide)
        winner: str | None = json.loads(won)
        return winner

    def _near_or_raced(self, op: Op, trial: Program, race: _Race) -> str | None:
        """The same layer at a like size decides."""
        fixed = op.operands[1].shape[-1:] if op.kind == "attention" else op.operands[1].shape
        steps = [(each.kind, each.operands[0].dtype, sorted(each.attrs.items())) for each in (*trial.ops[:-1], op)]
        layer = f"{self.machine} {race.precision} {race.routes} {fixed} {steps}"
        raced, size = json.loads(self.cache.get("races", layer) or b"[]"), math.log2(arithmetic.of_op(op))
        other, winner = min(raced, key=lambda earlier: abs(size - earlier[0]), default=(math.inf, None))
        if abs(size - other) > _NEAR:
            winner = route.value if (route := self._race(trial, race.precision, race.routes)) else None
            self.cache.put("races", layer, json.dumps([*raced, [size, winner]]).encode())
        return winner

    def _race(self, trial: Program, precision: str, routes: Sequence[Route]) -> Route | None:
        """Each route must beat the best before it, of which ours is the first."""
        entrants = [self.prepare(trial, {}, precision)]
        entrants += (self.prepare(trial, {len(trial.ops) - 1: route}, precision) for route in routes)
        return_free_memory()  # for a small model, the trial's buffers set the peak memory
        arguments = [_filled(item.value.dtype, *item.value.shape) for item in trial.inputs]
        arguments[0].random_(8, generator=torch.Generator())  # our matmul would compute equal rows only once
        for entrant in entrants:  # the first calls set up scratch memory and torch's kernel
            entrant.run(arguments)
        best, *clocks = (functools.partial(self._seconds, entrant, arguments) for entrant in entrants)
        winner = None
        for route, clock in zip(routes, clocks, strict=True):
            if torch_wins(best, clock):
                best, winner = clock, route
        return winner

    def _seconds(self, executable: Executable, arguments: list[torch.Tensor]) -> float:
        weight = arguments[1]  # a model's weights come from main memory
        self.kernels.as_evict(ctypes.c_void_p(weight.data_ptr()), ctypes.c_int64(weight.nbytes))
        start = time.perf_counter()
        executable.run(arguments)
        return time.perf_counter() - start


def torch_wins(time_ours: Callable[[], float], time_theirs: Callable[[], float]) -> bool:
    """Only if it stays clearly ahead round after round: noise must not decide."""
    ours = theirs = math.inf
    for round_ in range(_ROUNDS):
        ours, theirs = min(ours, time_ours()), min(theirs, time_theirs())
        if theirs >= ours * _TO_BEAT * (_HOPELESS if round_ == 0 else 1):
            return False
    return True


def _filled(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """In mapped memory, which goes back to the system afterwards; malloc would keep it."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype).view(shape).fill_(0.01)
