"""Runs a compiled graph: finds or builds the binary for this call's sizes, and calls it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accelshim._torch_private import capture as private
from accelshim.compiler.binding import Binding
from accelshim.compiler.capture.step import current
from accelshim.compiler.program import Origin, Program
from accelshim.errors import CompileError
from accelshim.report import Timing

_MOST_SIZES = 64  # binaries kept loaded for one graph; the others are on disk
_TIMED_CALLS = 3


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A graph at one set of sizes. `run` takes the graph's arguments. `fallbacks` are the ops that run on ATen."""

    run: Callable[[Sequence[Any]], Sequence[torch.Tensor]]
    timing: Timing
    fallbacks: Sequence[tuple[Origin, str]] = ()
    built: bool = False  # by this process, rather than found in the cache
    deferred: Callable[[], None] | None = None  # `Job.measure` of the build that this only stands in for


class Compiled:
    """A graph that is ready to run at any sizes that its guards allow. A delegate's has no `program`."""

    def __init__(
        self,
        binding: Binding,
        program: Program | None,
        fusions: dict[str, int],
        place: torch.device,
        load: Callable[[tuple[int, ...], str], Loaded],
    ) -> None:
        self.binding = binding
        self.program = program
        self.fusions = fusions
        self.place = place
        self._load = load
        self._loaded: dict[tuple[int, ...], Loaded] = {}
        self._lock = threading.RLock()
        self._updated: list[int] = []
        if program is not None:
            targets = {target.id for target, _ in program.updates}
            self._updated = [i for i, item in enumerate(program.inputs) if item.value.id in targets]

    def loaded(self, args: Sequence[Any], where: str) -> Loaded:
        """Raises CompileError if this call cannot be run compiled; nothing has happened then."""
        checked = current.unchanged
        if self._updated and (checked is None or self not in checked):
            self._refuse_overlap(args)
            if checked is not None:
                checked[self] = None
        return self.loaded_at(self.sizes(args), where)

    def loaded_at(self, sizes: tuple[int, ...], where: str) -> Loaded:
        if (loaded := self._loaded.get(sizes)) is None:
            with self._lock:
                if (loaded := self._loaded.get(sizes)) is None:
                    loaded = self._load(sizes, where)
                    if loaded.deferred is None:
                        self._loaded[sizes] = loaded
                    if len(self._loaded) > _MOST_SIZES:
                        del self._loaded[next(iter(self._loaded))]
        return loaded

    def sizes(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple([args[position] for position in self.binding.sizes.values()])

    def is_loaded(self, args: Sequence[Any]) -> bool:
        return self.sizes(args) in self._loaded

    def calls(self) -> dict[tuple[int, ...], int]:
        """How often it has run at each set of sizes."""
        with self._lock:
            return {sizes: loaded.timing.calls for sizes, loaded in self._loaded.items()}

    def run(self, loaded: Loaded, args: Sequence[Any]) -> list[Any]:
        """The graph's results."""
        timing = loaded.timing
        timing.calls += 1
        start = time.perf_counter()
        if private.any_autocast() or torch.is_grad_enabled():
            with _plain_ops():
                outputs = loaded.run(args)
        else:
            outputs = loaded.run(args)
        if timing.calls <= _TIMED_CALLS:
            timing.seconds = min(timing.seconds, time.perf_counter() - start)
        return self.binding.assemble(args, outputs)

    def _refuse_overlap(self, args: Sequence[Any]) -> None:
        """A program reads its inputs as they were before the call, which is wrong if it writes to one's alias."""
        memory = [tensor.untyped_storage().data_ptr() for tensor in self.binding.inputs(args)]
        written = {memory[i] for i in self._updated} - {0}
        if sum(map(written.__contains__, memory)) > len(written):
            raise CompileError("it writes to a tensor that shares memory with another one that it uses")


def _plain_ops() -> contextlib.ExitStack:
    """The casts of autocast are in the graph already, and a graph that needs gradients is never run."""
    stack = contextlib.ExitStack()
    stack.enter_context(private.DisableAutocast())
    stack.enter_context(torch.no_grad())
    return stack
