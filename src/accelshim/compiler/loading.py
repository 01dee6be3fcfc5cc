"""From a program to what runs it: finds or builds its binary, loads it, and tells the report."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

import torch

from accelshim.base.errors import AccelError, CompileError, ForbiddenError, UnavailableError
from accelshim.base.ledger import Flops, Ledger
from accelshim.base.options import Options
from accelshim.compiler import arithmetic, targets
from accelshim.compiler.capture.binding import Binding
from accelshim.compiler.choices import TargetChoices
from accelshim.compiler.executor import Loaded
from accelshim.compiler.program import Op, Origin, Program, expression
from accelshim.compiler.program.verify import verify
from accelshim.compiler.targets.base import AnySize, Arithmetic, Context, Executable, NeedsSizesError, Target
from accelshim.store.cache import Cache
from accelshim.store.fingerprint import own_source


class Owner(Protocol):
    """What a loader uses of the `backend.Compiler` that makes it."""

    options: Options
    ledger: Ledger
    cache: Cache
    choices: TargetChoices

    def working(self, text: str) -> contextlib.AbstractContextManager[None]: ...

    def charged(self) -> contextlib.AbstractContextManager[None]: ...


@dataclasses.dataclass
class ProgramLoader:
    """Finds or builds one program's binary: the package's, the cache's or a new one.

    If the target takes any size, one binary serves all. If not, each set of sizes has its own.
    """

    compiler: Owner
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
        with contextlib.suppress(AccelError), as_compile_error(), self.compiler.working(f"building {where}"):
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
            needs.update(self.target.needs(binary, self.context))
        return entries, needs

    def _to_build(self, sizes: tuple[int, ...]) -> Program:
        return self.program if self._takes_any_size else self.program.specialize(sizes)

    def _open(self, program: Program, where: str) -> tuple[AnySize, str]:
        """The program's binary, or if the target fails, the program on torch; and the share for torch's work."""
        compiler, on_torch = self.compiler, "torch_lacking"
        if self.target.name == "torch":
            on_torch = "torch_unbuilt" if self.context.place in compiler.choices.passed_over else "torch_target"
        try:
            with as_compile_error():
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
        for origin, note in executable.notes:
            ledger.note(".".join(filter(None, (where, origin.module))), note)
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
        binding, ledger = self.binding, self.compiler.ledger

        def run(args: Sequence[Any]) -> Sequence[torch.Tensor]:
            outputs = executable.run(binding.inputs(args))
            for remark in list(executable.remarks):
                executable.remarks.discard(remark)
                ledger.note(self.target.name, remark)
            return binding.restore(outputs)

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
        runs_here = self.context.place in self.compiler.choices.packaged
        return self.compiler.cache.given.get(("binary", self._portable_key(program))) if runs_here else None

    def _key(self, program: Program) -> str:
        return repr((own_source(), self.target.fingerprint(self.context), self._portable_key(program)))

    def _portable_key(self, program: Program) -> str:
        """What decides a binary, other than the target's fingerprint, the machine and our release."""
        switches = sorted(set(self.compiler.options.disable) & set(self.target.switches))
        return repr((self.target.name, self.context.device, switches, self.context.precision, program.digest))


def _load(target: Any, binary: bytes, program: Program, context: Context) -> AnySize:
    if program.symbols:
        return target.load_any_size(binary, program, context)
    executable = target.load(binary, program, context)
    return lambda sizes: executable


def _is_lacking(call: Op) -> bool:
    return call.attrs["role"] == "fallback" or call.attrs["op"].startswith("accelshim.library_")


@contextlib.contextmanager
def as_compile_error() -> Iterator[None]:
    """Turn any error in compiling into a CompileError, on which the caller falls back to eager."""
    try:
        yield
    except (AccelError, MemoryError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}") from error
