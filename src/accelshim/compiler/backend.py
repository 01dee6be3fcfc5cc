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

from accelshim.compiler import arithmetic, parallel, progress, targets
from accelshim.compiler.binding import Binding, bind, example_values
from accelshim.compiler.cache import Cache
from accelshim.compiler.capture.step import current
from accelshim.compiler.dump import dumper, graph_text
from accelshim.compiler.executor import Compiled, Loaded
from accelshim.compiler.fingerprint import own_source
from accelshim.compiler.limits import check_limits
from accelshim.compiler.package import Package
from accelshim.compiler.passes import PASS_NAMES, run_passes
from accelshim.compiler.passes.user import check_additions
from accelshim.compiler.program import Origin, Program, cost
from accelshim.compiler.program.verify import verify
from accelshim.compiler.targets.base import Context, Delegate, Executable, Target
from accelshim.devices import get_device
from accelshim.errors import AccelError, CompileError, PackageError, StrictError, UnavailableError, unknown_choice
from accelshim.options import Options
from accelshim.report import Ledger, Timing


class Compiler:
    """Compiles graphs under one set of options, for whichever device they are on, and keeps the record."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.options = options
        self.ledger = ledger
        self.package = None if options.package is None else Package.read(options.package)
        self.cache = Cache(options.cache_dir, self.package.entries if self.package else None)
        self.forbidden = False  # after a warm-up, a server may rule out tracing and building
        self._targets: dict[torch.device, tuple[Target | Delegate, Context]] = {}
        self._packaged: set[torch.device] = set()  # where the package's binaries run

    def compile(self, graph: GraphModule, inputs: Sequence[Any], where: str) -> Compiled:
        """Raises CompileError. Binaries are built later, for the sizes of each call."""
        from accelshim.compiler.aten import on_fakes, to_aten  # a warm start needs neither of these
        from accelshim.compiler.lowering import lower

        fakes = example_values(graph)
        place = place_of(fakes)
        target, context = self.target(place)
        context = dataclasses.replace(context, dump=dumper(self.options, where))

        def dump_graph(name: str, graph: GraphModule) -> None:
            if self.options.dump_dir:
                context.dump(name, graph_text(graph))

        with _as_compile_error():
            dump_graph("dynamo.py", graph)
            binding = bind(graph, place)
            graph = to_aten(graph, fakes, self.options)
            dump_graph("aten.py", graph)
            fuse = isinstance(target, Target) or target.fuses
            with on_fakes(fakes):
                fusions = run_passes(graph, context.device, self.options, fuse=fuse, dump=context.dump)
            check_limits(graph, context, has_host=isinstance(target, Delegate))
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
        check_additions(self.options)
        if self.options.compile:
            return self.target(place)[0].name
        if self.options.target != "auto":
            targets.find(self.options.target)
        return None

    def target(self, place: torch.device) -> tuple[Target | Delegate, Context]:
        """Raises if the options name a target or a switch that cannot be had."""
        if place not in self._targets:
            context = Context(get_device(place), place, self.options, self.cache)
            target, remark = self._package_target(self.package, context) if self.package else targets.choose(context)
            for name in self.options.disable:
                if name not in (known := (*PASS_NAMES, *target.switches, "warm_start")):
                    raise unknown_choice("name in disable=", name, known)
            if remark:
                self.ledger.note("target", remark)
            self._targets[place] = target, context
        self.ledger.target = self._targets[place][0].name
        return self._targets[place]

    def exported_binary(self, compiled: Compiled, sizes: tuple[int, ...]) -> dict[tuple[str, str], bytes]:
        """A package's entries for one program at one set of sizes."""
        target, context = self.target(compiled.place)
        assert isinstance(target, Target) and compiled.program is not None
        program = compiled.program.specialize(sizes)
        binary, _ = self._binary(target, program, context, "the package")
        return {
            ("binary", self._portable_key(target, program, context)): binary,
            **target.shared_entries(binary, context),
        }

    @contextlib.contextmanager
    def working(self, text: str) -> Iterator[None]:
        """Around a trace or a build: show it, and charge its time."""
        if self.forbidden and not current.warming_up:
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

    def _package_target(self, package: Package, context: Context) -> tuple[Target | Delegate, str | None]:
        target = targets.find(package.target if self.options.target == "auto" else self.options.target)
        if not isinstance(target, Target):
            raise PackageError(f"The {target.name} target keeps its own cache, and cannot run a package.")
        lacks = target.unavailable(context)
        try:
            misfit = package.misfit(target.name, target.machine(context))
        except (ImportError, UnavailableError):
            misfit = f"it needs the {target.name} target"
        if misfit is None:
            self._packaged.add(context.place)
            return target, None
        if lacks:
            raise PackageError(
                f"The package {self.options.package} cannot run here: {misfit}. Nor can it be rebuilt: {lacks}"
            )
        return target, f"the package's programs are rebuilt, because {misfit}"

    def _load(self, binding: Binding, program: Program, context: Context, sizes: tuple[int, ...], where: str) -> Loaded:
        target, _ = self.target(context.place)
        assert isinstance(target, Target)
        with self.charged():
            program = program.specialize(sizes)
        on_torch: Any = targets.find("torch")
        deferred = None
        try:
            executable, built = self._executable(target, program, context, where)
        except parallel.DeferredError:
            deferred = functools.partial(self._measure, target, program, context, where)
            executable, built = on_torch.load(b"", program, context), False
        except ForbiddenError:
            raise
        except (CompileError, UnavailableError) as error:
            reason = f"the {target.name} target failed, so the program runs on ATen: {error}"
            executable = dataclasses.replace(on_torch.load(b"", program, context), fallbacks=[(Origin(), reason)])
            built = False
            if not self.options.strict:
                targets.warn_once(f"accelshim: the {target.name} target failed to build; see accel_report for why.")
        calls = [op for op in program.ops if op.kind == "call"]
        library = collections.Counter(op.attrs["op"] for op in calls if op.attrs["role"] == "library")
        on_aten = [
            (op.origin, f"{op.attrs['op']}: {op.attrs['reason']}") for op in calls if op.attrs["role"] == "fallback"
        ]
        timing = Timing(cost.arithmetic(program))
        if deferred is None:
            self.ledger.tally(self.ledger.library_kernels, library + collections.Counter(executable.library_kernels))
            self.ledger.timings.append(timing)

        def run(args: Sequence[Any]) -> Sequence[torch.Tensor]:
            return binding.restore(executable.run(binding.inputs(args)))

        return Loaded(run, timing, [*on_aten, *executable.fallbacks], built, deferred)

    def _executable(self, target: Target, program: Program, context: Context, where: str) -> tuple[Executable, bool]:
        with _as_compile_error():
            binary, built = self._binary(target, program, context, where)
            self.ledger.add("builds" if built else "cache_hits")
            with self.charged():
                return target.load(binary, program, context), built

    def _binary(self, target: Target, program: Program, context: Context, where: str) -> tuple[bytes, bool]:
        """The package's, the cache's or a new one; and whether it is new."""
        key, built = self._portable_key(target, program, context), False
        if context.place in self._packaged and (binary := self.cache.given.get(("binary", key))) is not None:
            return binary, built

        def build() -> bytes:
            nonlocal built
            if current.jobs is not None:
                raise parallel.DeferredError
            with self.working(f"building {where}"):
                verify(program)  # with numbers for its sizes, every check applies
                binary = target.build(program, context)
            built = True
            return binary

        key = repr((own_source(), target.fingerprint(context), key))
        binary = build() if self.options.dump_dir else self.cache.fetch("binary", key, build)
        return binary, built

    def _measure(self, target: Target, program: Program, context: Context, where: str) -> None:
        # What fails here fails in the build too, which reports it.
        with contextlib.suppress(AccelError), _as_compile_error(), self.working(f"building {where}"):
            target.measure(program, context)

    def _portable_key(self, target: Target, program: Program, context: Context) -> str:
        """What decides a binary, other than the toolchain, the machine and our release."""
        switches = sorted(set(self.options.disable) & set(target.switches))
        return repr((target.name, context.device, switches, program.digest))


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
    except (AccelError, MemoryError, parallel.DeferredError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}") from error
