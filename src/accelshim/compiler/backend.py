"""The compiler's driver: from Dynamo's graph through ATen, passes and lowering to a built and loaded program."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from accelshim._torch_private.inductor import graphs_from_cache
from accelshim.base.errors import AccelError, CompileError, PackageError, StrictError, UnavailableError, unknown_choice
from accelshim.base.ledger import LOG, Flops, Ledger
from accelshim.base.options import Options
from accelshim.base.progress import Progress
from accelshim.compiler import arithmetic, targets
from accelshim.compiler.build_queue import WARMING_UP
from accelshim.compiler.capture.binding import Binding, bind, example_values
from accelshim.compiler.dump import dumper, graph_digest, graph_text
from accelshim.compiler.executor import Compiled, Delegated, Loaded
from accelshim.compiler.padding.delegation import DelegateLoader
from accelshim.compiler.padding.loader import CompiledWithArguments, PaddedLoader
from accelshim.compiler.passes import PASS_NAMES, run_passes
from accelshim.compiler.passes.limits import check_limits
from accelshim.compiler.passes.user import check_additions
from accelshim.compiler.program import Op, Origin, Program, expression
from accelshim.compiler.program.verify import verify
from accelshim.compiler.targets.base import AnySize, Arithmetic, Context, Delegate, Executable, NeedsSizesError, Target
from accelshim.devices import get_device
from accelshim.store.cache import Cache
from accelshim.store.fingerprint import own_source
from accelshim.store.package import Package


class Compiler:
    """Compiles graphs under one set of options, for whichever device they are on, and records it in `ledger`."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.options = options
        self.ledger = ledger
        self.package = None if options.package is None else Package.read(options.package)
        self.cache = Cache(options.cache_dir, self.package.entries if self.package else None)
        self.forbidden = False  # after a warm-up, a server may rule out tracing and building
        self._targets: dict[torch.device, tuple[Target | Delegate, Context]] = {}
        self.passed_over: set[torch.device] = set()  # where the best target cannot be used
        self.packaged: set[torch.device] = set()  # where the package's binaries run

    def compile(self, graph: GraphModule, inputs: Sequence[Any], where: str, for_padding: bool = False) -> Compiled:
        """Raises CompileError. The binary is built later, when a call needs it.

        With `for_padding` the result suits `adopt_padded`: it has a program even where the target is a delegate.
        """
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
            binding = bind(graph, place, lone_views=not for_padding)
            graph = to_aten(graph, fakes, self.options, None if for_padding else target.takes_whole)
            dump_graph("aten.py", graph)
            fuse = isinstance(target, Target) or target.fuses
            with on_fakes(fakes):
                fusions = run_passes(graph, context.device, self.options, fuse=fuse, dump=context.dump)
            has_host = isinstance(target, Delegate) and not for_padding
            check_limits(graph, place, context.device, self.options, has_host=has_host)
            if isinstance(target, Delegate) and not for_padding:
                flops, hits = {"ours": arithmetic.of_graph(graph)}, graphs_from_cache()
                digest = graph_digest(graph)
                function = target.compile(graph, inputs, context)
                self.ledger.add("cache_hits" if graphs_from_cache() > hits else "builds")
                self.ledger.tally(self.ledger.fusions, fusions)
                return Compiled(binding, None, fusions, place, Delegated.of(function, flops, digest))
            program = lower(graph, context.device, self.options)
            context.dump("program.txt", program.text)
        return self.adopt(binding, program, fusions, context)

    def adopt(self, binding: Binding, program: Program, fusions: dict[str, int], context: Context) -> Compiled:
        """The runnable form of a program that was just lowered, or that was stored."""
        self.ledger.tally(self.ledger.fusions, fusions)
        target, _ = self.target(context.place)
        if isinstance(target, Delegate):
            loader = DelegateLoader(target, context, binding, program, self._delegating)
            return CompiledWithArguments(binding, program, fusions, context.place, loader)
        return Compiled(
            binding, program, fusions, context.place, ProgramLoader(self, target, context, binding, program)
        )

    def adopt_padded(
        self, binding: Binding, program: Program, context: Context, exact: Collection[str] | None = None
    ) -> Compiled:
        """As `adopt`, to run at a few padded sizes. This, or the result's `loaded`, may raise NotProvenError."""
        loader = PaddedLoader(self, binding, program, context, exact)
        return CompiledWithArguments(binding, program, {}, context.place, loader)

    @contextlib.contextmanager
    def _delegating(self, where: str) -> Iterator[None]:
        hits = graphs_from_cache()
        with self.working(f"building {where}"), _as_compile_error():
            yield
        self.ledger.add("cache_hits" if graphs_from_cache() > hits else "builds")

    def check(self, place: torch.device) -> str | None:
        """Refuse options that cannot work there. Returns the target's name, or None if compiling is off."""
        check_additions(self.options)
        if self.options.compile:
            return self.target(place)[0].name
        if self.options.precision != "full":
            self.ledger.note("precision", "it stays full, because compiling is off")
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
                self.passed_over.add(place)
            if remark := target.remark():
                self.ledger.note(target.name, remark)
            self._targets[place] = target, dataclasses.replace(context, precision=self._precision(target))
        self.ledger.target = self._targets[place][0].name
        return self._targets[place]

    @contextlib.contextmanager
    def working(self, text: str) -> Iterator[None]:
        """Around a trace or a build: show it, and add its time to `compile_seconds`."""
        if self.forbidden and not WARMING_UP.value:
            raise ForbiddenError("this call was not warmed up, and compiling is forbidden")
        LOG.debug("%s", text)
        with Progress() as line, self.charged():
            line.step(text)
            yield

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.ledger.add("compile_seconds", time.perf_counter() - start)

    def _precision(self, target: Target | Delegate) -> str:
        """The one that was asked for, if the target can do it."""
        if self.options.precision == "full" or (reason := target.lacks_int8()) is None:
            return self.options.precision
        if self.options.strict:
            raise StrictError(f"precision='int8' cannot be used, because {reason}. Leave it out, or strict=True.")
        self.ledger.note("precision", f"it stays full, because {reason}")
        targets.warn_once(f"accelshim keeps full precision in place of int8, because {reason}.")
        return "full"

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
            self.packaged.add(context.place)
            return target, None
        if lacks:
            raise PackageError(
                f"The package {self.options.package} cannot run here: {misfit}. Nor can it be rebuilt: {lacks}"
            )
        return target, f"the package's programs are rebuilt, because {misfit}"


@dataclasses.dataclass
class ProgramLoader:
    """Finds or builds one program's binary: the package's, the cache's or a new one.

    If the target takes any size, one binary serves all. If not, each set of sizes has its own.
    """

    compiler: Compiler
    target: Target
    context: Context
    binding: Binding
    program: Program

    def __post_init__(self) -> None:
        self._takes_any_size = self.target.takes_any_size and bool(self.program.symbols)
        self._any_size: tuple[AnySize, str] | None = None  # with the report's share for what it hands to torch
        self._reported: set[int] = set()  # its cases
        self._counted = False  # the target's fusions, which would otherwise count again for each set of sizes
        calls = [op for op in self.program.ops if op.kind == "call"]
        self._library = [op.attrs["op"] for op in calls if op.attrs["role"] == "library"]
        fallbacks = (op for op in calls if op.attrs["role"] == "fallback")
        self._on_aten = [(op.origin, f"{op.attrs['op']}: {op.attrs['reason']}") for op in fallbacks]
        shares = [arithmetic.formula(op for op in calls if _is_lacking(op) is lacking) for lacking in (True, False)]
        self._flops_of_calls = expression.function(self.program.symbols, shares)

    def load(self, sizes: tuple[int, ...], where: str) -> Loaded:
        if self._takes_any_size and self._any_size is None:
            try:
                self._any_size = self._open(self.program, where)
            except NeedsSizesError as error:
                self._takes_any_size = False
                self.compiler.ledger.note(where, f"it is built for each set of sizes, because {error}")
        if self._any_size is not None and (executable := self._any_size[0](sizes)) is not None:
            if executable.case not in self._reported:
                self._report(executable, where, with_kernels=not self._reported)
                self._reported.add(executable.case)
            return self._loaded(executable, self._flops(executable, sizes, self._any_size[1]), any_size=True)
        with self.compiler.charged():
            program = self.program.specialize(sizes)
        at, on_torch = self._open(program, where)
        executable = at(())
        assert executable is not None
        self._report(executable, where, with_kernels=True)
        return self._loaded(executable, self._flops(executable, sizes, on_torch))

    def stand_in(self, sizes: tuple[int, ...]) -> Loaded | None:
        if self._any_size is not None:
            return None
        program = self._to_build(sizes)
        if self._packaged(program) is not None or self.compiler.cache.get("binary", self._key(program)) is not None:
            return None
        return self._loaded(self._on_torch(sizes), {})

    def tune(self, sizes: tuple[int, ...], where: str) -> None:
        # What fails here fails in the build too, which reports it.
        with contextlib.suppress(AccelError), _as_compile_error(), self.compiler.working(f"building {where}"):
            self.target.measure(self._to_build(sizes), self.context)

    def exported(self, sizes: tuple[int, ...]) -> tuple[dict[tuple[str, str], bytes], Collection[str]]:
        """A package's entries for the binary that has served these sizes, and what a machine needs to run it."""
        programs = [self.program] if self.target.takes_any_size and self.program.symbols else []
        if self._any_size is None or self._any_size[0](sizes) is None:
            programs.append(self.program.specialize(sizes))
        entries: dict[tuple[str, str], bytes] = {}
        needs: set[str] = set()
        for program in programs:
            binary, _ = self._binary(program, "the package")
            entries["binary", self._portable_key(program)] = binary
            entries |= self.target.shared_entries(binary, self.context)
            needs.update(self.target.needs(binary, self.context))
        return entries, needs

    def _to_build(self, sizes: tuple[int, ...]) -> Program:
        return self.program if self._takes_any_size else self.program.specialize(sizes)

    def _open(self, program: Program, where: str) -> tuple[AnySize, str]:
        """The program's binary, or if the target fails, the program on torch; and the share for torch's work."""
        compiler, on_torch = self.compiler, "torch_lacking"
        if self.target.name == "torch":
            on_torch = "torch_unbuilt" if self.context.place in compiler.passed_over else "torch_target"
        try:
            with _as_compile_error():
                binary, built = self._binary(program, where)
                with compiler.charged():
                    at = _load(self.target, binary, program, self.context)
            if binary and program.ops:
                compiler.ledger.add("builds" if built else "cache_hits")
        except (ForbiddenError, NeedsSizesError):
            raise
        except (CompileError, UnavailableError) as error:
            failure = [(Origin(), f"the {self.target.name} target failed, so the program runs on ATen: {error}")]
            if not compiler.options.strict:
                targets.warn_once(f"accelshim: the {self.target.name} target failed to build; accel_report says why.")
            unbuilt: Any = _load(targets.find("torch"), b"", program, self.context)
            return lambda sizes: dataclasses.replace(unbuilt(sizes), fallbacks=failure), "torch_unbuilt"
        return at, on_torch

    @functools.cached_property
    def _on_torch(self) -> Any:
        return _load(targets.find("torch"), b"", self.program, self.context)

    def _report(self, executable: Executable, where: str, with_kernels: bool) -> None:
        ledger = self.compiler.ledger
        if with_kernels:
            kernels = collections.Counter(self._library) + collections.Counter(executable.library_kernels)
            ledger.tally(ledger.library_kernels, kernels)
        for place, note in located(where, [(origin._replace(line=""), note) for origin, note in executable.notes]):
            ledger.note(place, note)
        if executable.fusions and not self._counted:
            self._counted = True
            ledger.tally(ledger.fusions, executable.fusions)

    def _flops(self, executable: Executable, sizes: tuple[int, ...], on_torch: str) -> Flops:
        """A call's arithmetic by who does it. `on_torch` is the share for what the target hands over with no race."""
        ours, faster, handed_over = executable.arithmetic or Arithmetic(ours=self._flops_of_rest(*sizes))
        lacking, requested = self._flops_of_calls(*sizes)
        flops = {"ours": ours, "torch_faster": faster, "torch_lacking": lacking, "torch_requested": requested}
        flops[on_torch] = flops.get(on_torch, 0) + handed_over
        return {share: count for share, count in flops.items() if count}

    @functools.cached_property
    def _flops_of_rest(self) -> Callable[..., int]:
        built = (op for op in self.program.ops if op.kind != "call")
        return expression.function(self.program.symbols, arithmetic.formula(built))

    def _loaded(self, executable: Executable, flops: Flops, any_size: bool = False) -> Loaded:
        binding = self.binding

        def run(args: Sequence[Any]) -> Sequence[torch.Tensor]:
            return binding.restore(executable.run(binding.inputs(args)))

        return Loaded(run, flops, [*self._on_aten, *executable.fallbacks], any_size=any_size)

    def _binary(self, program: Program, where: str) -> tuple[bytes, bool]:
        """The binary, and whether it was built just now."""
        compiler, built = self.compiler, False
        if (binary := self._packaged(program)) is not None:
            return binary, built

        def build() -> bytes:
            nonlocal built
            with compiler.working(f"building {where}"):
                verify(program)
                binary = self.target.build(program, self.context)
            built = True
            return binary

        binary = build() if compiler.options.dump_dir else compiler.cache.fetch("binary", self._key(program), build)
        return binary, built

    def _packaged(self, program: Program) -> bytes | None:
        runs_here = self.context.place in self.compiler.packaged
        return self.compiler.cache.given.get(("binary", self._portable_key(program))) if runs_here else None

    def _key(self, program: Program) -> str:
        return repr((own_source(), self.target.fingerprint(self.context), self._portable_key(program)))

    def _portable_key(self, program: Program) -> str:
        """What decides a binary, other than the toolchain, the machine and our release."""
        switches = sorted(set(self.compiler.options.disable) & set(self.target.switches))
        return repr((self.target.name, self.context.device, switches, self.context.precision, program.digest))


class ForbiddenError(CompileError):
    """Compiling would work, but is ruled out for now."""


def _load(target: Any, binary: bytes, program: Program, context: Context) -> AnySize:
    if program.symbols:
        return target.load_any_size(binary, program, context)
    executable = target.load(binary, program, context)
    return lambda sizes: executable


def _is_lacking(call: Op) -> bool:
    return call.attrs["role"] == "fallback" or call.attrs["op"].startswith("accelshim.library_")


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
    """Turn any error in compiling into a CompileError, on which the caller falls back to eager."""
    try:
        yield
    except (AccelError, MemoryError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}") from error
