"""Runs a compiled graph: finds or builds the binary that serves this call's sizes, and calls it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from accelshim._torch_private import capture as private
from accelshim.base.ledger import Flops
from accelshim.compiler.build_queue import BuildQueue
from accelshim.compiler.capture.binding import Binding
from accelshim.compiler.program import Origin, Program

_MOST_SIZES = 64  # sets of sizes that are kept ready for one graph


@dataclasses.dataclass(eq=False)
class Loaded:
    """A graph at one set of sizes. `run` takes the graph's arguments. `fallbacks` are the ops that run on ATen.

    With `any_size`, its binary serves the graph's other sizes too.
    """

    run: Callable[[Sequence[Any]], Sequence[torch.Tensor]]
    flops: Flops
    fallbacks: Sequence[tuple[Origin, str]] = ()
    last_call: int = 0  # its number among the graph's calls
    any_size: bool = False

    def located_fallbacks(self, where: str) -> list[tuple[str, str]]:
        """The `fallbacks` of the region `where`, each with its module path and source line."""
        return [
            (".".join(filter(None, (where, origin.module))), f"{text} ({origin.line})" if origin.line else text)
            for origin, text in self.fallbacks
        ]


@dataclasses.dataclass(eq=False)
class Delegated(Loaded):
    """A delegate's `function`, for all sizes. `digest` is that of the graph that it was made from."""

    function: Any = None
    digest: str = ""

    @classmethod
    def of(cls, function: Callable[..., Any], flops: Flops, digest: str) -> Delegated:
        return cls(lambda args: function(*args), flops, function=function, digest=digest)


class Loader(Protocol):
    """Makes one graph runnable at one set of sizes. `where` names the region in messages."""

    def load(self, sizes: tuple[int, ...], where: str) -> Loaded: ...

    def stand_in(self, sizes: tuple[int, ...]) -> Loaded | None:
        """Something that runs at once, if `load` would have to build first."""

    def tune(self, sizes: tuple[int, ...], where: str) -> None: ...


class Compiled:
    """A graph that is ready to run at any sizes that its guards allow.

    A delegate's has no `program`, and a `Delegated` in place of a loader.
    """

    def __init__(
        self,
        binding: Binding,
        program: Program | None,
        fusions: dict[str, int],
        place: torch.device,
        loader: Loader | Loaded,
    ) -> None:
        self.binding = binding
        self.program = program
        self.fusions = fusions
        self.place = place
        self.loader = loader
        self._loaded: dict[tuple[int, ...], Loaded] = {}
        self._calls = 0
        self._any_size = isinstance(loader, Loaded)
        self._lock = threading.RLock()
        self.updated: list[int] = []  # the inputs that it writes to
        if program is not None:
            targets = {target.id for target, _ in program.updates}
            self.updated = [i for i, item in enumerate(program.inputs) if item.value.id in targets]

    def loaded(self, args: Sequence[Any], where: str, queue: BuildQueue | None = None) -> Loaded:
        """Raises CompileError if this call cannot be run compiled; nothing has happened then.

        With a `queue`, a build that is needed goes there, and what is returned only stands in for it.
        """
        sizes = self.sizes(args)
        if (loaded := self._loaded.get(sizes)) is not None:
            return loaded
        if isinstance(loader := self.loader, Loaded):
            return self._loaded.setdefault((), loader)
        if queue is not None and (stand_in := loader.stand_in(sizes)) is not None:
            queue.put((self, sizes), lambda: loader.tune(sizes, where), lambda: self._load(loader, sizes, where).flops)
            return stand_in
        return self._load(loader, sizes, where)

    def _load(self, loader: Loader, sizes: tuple[int, ...], where: str) -> Loaded:
        with self._lock:
            if (loaded := self._loaded.get(sizes)) is None:
                loaded = self._loaded[sizes] = loader.load(sizes, where)
                self._any_size |= loaded.any_size
                if len(self._loaded) > _MOST_SIZES:
                    del self._loaded[next(iter(self._loaded))]
        return loaded

    @property
    def digest(self) -> str:
        """Equal for two graphs that compute the same."""
        if isinstance(self.loader, Delegated):
            return self.loader.digest
        assert self.program is not None
        return self.program.digest

    def sizes(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple([args[position] for position in self.binding.sizes.values()])

    def is_loaded(self, args: Sequence[Any]) -> bool:
        return self._any_size or self.sizes(args) in self._loaded

    def calls(self) -> dict[tuple[int, ...], int]:
        """For each set of sizes that is kept ready, the number of the last call at it."""
        with self._lock:
            return {sizes: loaded.last_call for sizes, loaded in self._loaded.items()}

    def run(self, loaded: Loaded, args: Sequence[Any]) -> list[Any]:
        """The graph's results."""
        self._calls = loaded.last_call = self._calls + 1
        if private.any_autocast() or torch.is_grad_enabled():
            with _plain_ops():
                outputs = loaded.run(args)
        else:
            outputs = loaded.run(args)
        return self.binding.assemble(args, outputs)


def _plain_ops() -> contextlib.ExitStack:
    """The casts of autocast are in the graph already, and a graph that needs gradients is never run."""
    stack = contextlib.ExitStack()
    stack.enter_context(private.DisableAutocast())
    stack.enter_context(torch.no_grad())
    return stack
