"""The whole flow: Dynamo's graph, ATen, passes, a verified program, a cached binary, something to call."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from accelshim.compiler import arithmetic, progress, targets
from accelshim.compiler.binding import Binding, bind, example_values
from accelshim.compiler.cache import Cache
from accelshim.compiler.dump import dumper, graph_text
from accelshim.compiler.executor import Compiled, Loaded
from accelshim.compiler.fingerprint import own_source
from accelshim.compiler.passes import PASS_NAMES, run_passes
from accelshim.compiler.program import Origin, Program, cost
from accelshim.compiler.targets.base import Context, Delegate, Executable, Target
from accelshim.devices import get_device
from accelshim.errors import AccelError, CompileError, StrictError, unknown_choice
from accelshim.options import Options
from accelshim.report import Ledger, Timing


class Compiler:
    """Compiles graphs under one set of options, for whichever device they are on, and keeps the record."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.options = options
        self.ledger = ledger
        self.cache = Cache(options.cache_dir)
        self.forbidden = False  # after a warm-up, a server may rule out tracing and building
        self._targets: dict[torch.device, tuple[Target | Delegate, Context]] = {}

    def compile(self, graph: GraphModule, inputs: Sequence[Any], where: str) -> Compiled:
        """Raises CompileError. Binaries are built later, for the sizes of each call."""
        from accelshim.compiler.aten import on_fakes, to_aten  # a warm start needs neither of these
        from accelshim.compiler.lowering import lower

        fakes = example_values(graph)
        place = place_of(fakes)
        target, context = self.target(place)
        context = dataclasses.replace(context, dump=dumper(self.options, where))
        dump_graph = lambda name, graph: self.options.dump_dir and context.dump(name, graph_text(graph))  # noqa: E731
        with _as_compile_error():
            dump_graph("dynamo.py", graph)
            binding = bind(graph, place)
            graph = to_aten(graph, fakes, self.options)
            dump_graph("aten.py", graph)
            fuse = isinstance(target, Target) or target.fuses
            with on_fakes(fakes):
                fusions = run_passes(graph, context.device, self.options, fuse=fuse, dump=context.dump)
            if isinstance(target, Delegate):
                timing = Timing(arithmetic.of_graph(graph))
                function = target.compile(graph, inputs, context)
                self.ledger.add("builds")
                self.ledger.tally(self.ledger.fusions, fusions)
                loaded = Loaded(lambda args: function(*args), timing)
                return Compiled(binding, None, fusions, place, lambda sizes, where: loaded)
            program = lower(graph, context.device, self.options)
            context.dump("program.txt", program.text)
        return self.adopt(binding, program, fusions, context)

    def adopt(self, binding: Binding, program: Program, fusions: dict[str, int], context: Context) -> Compiled:
        """The runnable form of a program that was just lowered, or that was stored."""
        self.ledger.tally(self.ledger.fusions, fusions)
        load = functools.partial(self._load, binding, program, context)
        return Compiled(binding, program, fusions, context.place, load)

    def check(self, place: torch.device) -> str | None:
        """Refuse options that cannot work there. Returns the target's name, or None if compiling is off."""
        if self.options.compile:
            return self.target(place)[0].name
        if self.options.target != "auto":
            targets.find(self.options.target)
        return None

    def target(self, place: torch.device) -> tuple[Target | Delegate, Context]:
        """Raises if the options name a target or a switch that cannot be had."""
        if place not in self._targets:
            context = Context(get_device(place), place, self.options, self.cache)
            target, passed_over = targets.choose(context)
            for name in self.options.disable:
                if name not in (known := (*PASS_NAMES, *target.switches, "warm_start")):
                    raise unknown_choice("name in disable=", name, known)
            if passed_over:
                self.ledger.note("target", passed_over)
            self._targets[place] = target, context
        self.ledger.target = self._targets[place][0].name
        return self._targets[place]

    @contextlib.contextmanager
    def working(self, text: str) -> Iterator[None]:
        """Around a trace or a build: show it, and charge its time."""
        if self.forbidden:
            raise ForbiddenError("this call was not warmed up, and compiling is forbidden")
        with progress.showing(), self.charged():
            progress.step(text)
            yield

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.ledger.add("compile_seconds", time.perf_counter() - start)

    def _load(self, binding: Binding, program: Program, context: Context, sizes: tuple[int, ...], where: str) -> Loaded:
        target, _ = self.target(context.place)
        assert isinstance(target, Target)
        with self.charged():
            program = program.specialize(sizes)
        try:
            executable, built = self._executable(target, program, context, where)
        except ForbiddenError:
            raise
        except CompileError as error:
            reason = f"the {target.name} target failed, so the program runs on ATen: {error}"
            fallback: Any = targets.find("torch")
            executable, built = self._executable(fallback, program, context, where)
            executable = dataclasses.replace(executable, fallbacks=[(Origin(), reason)])
            if not self.options.strict:
                targets.warn_once(f"accelshim: the {target.name} target failed to build; see accel_report for why.")
        calls = [op for op in program.ops if op.kind == "call"]
        library = collections.Counter(op.attrs["op"] for op in calls if op.attrs["role"] == "library")
        self.ledger.tally(self.ledger.library_kernels, library + collections.Counter(executable.library_kernels))
        on_aten = [
            (op.origin, f"{op.attrs['op']}: {op.attrs['reason']}") for op in calls if op.attrs["role"] == "fallback"
        ]
        timing = Timing(cost.arithmetic(program))
        self.ledger.timings.append(timing)

        def run(args: Sequence[Any]) -> Sequence[torch.Tensor]:
            return binding.restore(executable.run(binding.inputs(args)))

        return Loaded(run, timing, [*on_aten, *executable.fallbacks], built)

    def _executable(self, target: Target, program: Program, context: Context, where: str) -> tuple[Executable, bool]:
        built = False

        def build() -> bytes:
            nonlocal built
            with self.working(f"building {where}"):
                binary = target.build(program, context)
            built = True
            return binary

        with _as_compile_error():
            switches = sorted(set(self.options.disable) & set(target.switches))
            key = repr(
                (own_source(), target.name, target.fingerprint(context), context.device, switches, program.digest)
            )
            binary = build() if self.options.dump_dir else self.cache.fetch("binary", key, build)
            self.ledger.add("builds" if built else "cache_hits")
            with self.charged():
                return target.load(binary, program, context), built


class ForbiddenError(CompileError):
    """Compiling would work, but is ruled out for now."""


def place_of(values: Sequence[Any]) -> torch.device:
    """Where a graph of these arguments computes. Scalars and indices may stay on the host."""
    places = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((place for place in places if place.type != "cpu"), torch.device("cpu"))


def located(where: str, fallbacks: Sequence[tuple[Origin, str]]) -> list[tuple[str, str]]:
    """The ops of the region `where` that run on ATen, each with its module path and source line."""
    return [
        (".".join(filter(None, (where, origin.module))), f"{reason} ({origin.line})" if origin.line else reason)
        for origin, reason in fallbacks
    ]


def strict_error(fallbacks: Sequence[tuple[str, str]]) -> StrictError:
    lines = "".join(f"\n  {where}: {reason}" for where, reason in dict.fromkeys(fallbacks))
    return StrictError(f"With strict=True nothing may fall back to eager, and these would:{lines}")


@contextlib.contextmanager
def _as_compile_error() -> Iterator[None]:
    """Whatever goes wrong while compiling, eager can still give the answer."""
    try:
        yield
    except (AccelError, MemoryError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}") from error
