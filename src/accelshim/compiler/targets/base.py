"""The two kinds of target: one builds our programs, the other hands an FX graph to somebody else's compiler."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from accelshim.base.errors import CompileError
from accelshim.base.options import Options
from accelshim.compiler.program import Origin, Program
from accelshim.devices.record import Device
from accelshim.store.cache import Cache


@dataclasses.dataclass(frozen=True)
class Context:
    """What a target is told. `cache` is for parts that programs share; `dump(name, text)` saves a debugging file.

    `precision` is the one in force: that of the options, if the target can do it.
    """

    device: Device
    place: torch.device
    options: Options
    cache: Cache
    dump: Callable[[str, str], None] = lambda name, text: None
    precision: str = "full"


class Arithmetic(NamedTuple):
    """A program's floating-point operations, by whose kernels do them. Its `call` ops are in none of the three."""

    ours: int = 0  # the target's own kernels
    torch_faster: int = 0  # torch's, which won a timing race against ours
    torch_only: int = 0  # torch's, because the target has no such kernel


@dataclasses.dataclass(frozen=True)
class Executable:
    """`run` takes the program's inputs in order, applies its updates, and returns its outputs. Threads may share it.

    `library_kernels` counts the torch kernels that the target chose to call. `fallbacks` lists the ops, other than
    `call`, that it could not build and runs on ATen. `fusions` counts, by name, the work that it folded into its
    kernels. `arithmetic` may be left out by a target that builds every op itself. `notes` go to the report.
    A binary for any size may run in several ways, which `case` numbers. Within one, only `run` and `arithmetic` vary.
    """

    run: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
    library_kernels: Mapping[str, int] = dataclasses.field(default_factory=dict)
    fallbacks: Sequence[tuple[Origin, str]] = ()
    fusions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    arithmetic: Arithmetic | None = None
    notes: Sequence[tuple[Origin, str]] = ()
    case: int = 0
    remarks: set[str] = dataclasses.field(default_factory=set)  # more notes, which a run adds and the report takes


# From the values of a program's symbols to what runs it there; None for sizes that need a build of their own.
AnySize = Callable[[tuple[int, ...]], Executable | None]


class NeedsSizesError(CompileError):
    """A program can be built only with numbers for its sizes. The message says why."""


class TargetBase(abc.ABC):
    name: ClassVar[str]
    switches: ClassVar[tuple[str, ...]] = ()  # names of its own that `disable=` accepts
    takes_any_size: ClassVar[bool] = False  # whether it is an `AnySizeTarget`

    def unavailable(self, context: Context) -> str | None:
        """Why this target cannot be used, and what to install; None if it can."""
        return None

    def remark(self) -> str | None:
        """What a user should know of how it runs on this machine. It becomes a note in the report."""
        return None

    def lacks_int8(self) -> str | None:
        """Why it cannot multiply in 8-bit integers here; None if it can."""
        return f"the {self.name} target has no integer kernels; the native target, on a CPU, has"

    def takes_whole(self, op: str, args: Sequence[Any]) -> bool:
        """Whether this call of a higher-order operator, on fake tensors, stays one node. Only a delegate can say so."""
        return False


class Target(TargetBase):
    """Builds programs, once for each set of sizes, which it gets as numbers. Binaries are cached and exported."""

    @abc.abstractmethod
    def fingerprint(self, context: Context) -> str:
        """Everything outside the program, the options and accelshim's own source that decides what `build` gives."""

    @abc.abstractmethod
    def build(self, program: Program, context: Context) -> bytes:
        """Raises CompileError. The bytes hold no pickle and no path."""

    @abc.abstractmethod
    def load(self, binary: bytes, program: Program, context: Context) -> Executable: ...

    def measure(self, program: Program, context: Context) -> None:
        """Do and cache whatever timing `build` would do. It is called first where builds run side by side."""

    def machine(self, context: Context) -> Collection[str]:
        """What binaries built here may rely on. An exported one runs where all of that is found."""
        return [self.fingerprint(context)]

    def needs(self, binary: bytes, context: Context) -> Collection[str]:
        """The part of `machine` that this binary does rely on."""
        return self.machine(context)


class AnySizeTarget(Target):
    """Builds a program once for all sizes: `build` and `measure` are given it with its symbols."""

    takes_any_size = True

    @abc.abstractmethod
    def load_any_size(self, binary: bytes, program: Program, context: Context) -> AnySize:
        """What it returns is called for each new set of sizes, perhaps at each token, so it must be quick.

        Raises NeedsSizesError to have the program built for each set of sizes after all.
        """

    def load(self, binary: bytes, program: Program, context: Context) -> Executable:
        executable = self.load_any_size(binary, program, context)(())
        assert executable is not None, "a program without symbols has only one set of sizes"
        return executable


class Delegate(TargetBase):
    """Compiles the ATen graph, after our passes, and keeps its own cache."""

    fuses: ClassVar[bool] = True  # False for a compiler whose own patterns our fusions would hide

    @abc.abstractmethod
    def compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any], context: Context) -> Callable[..., Any]:
        """A function of the graph's arguments that returns its outputs. `inputs` are one real call's."""


class StoringDelegate(Delegate):
    """A delegate whose work can be stored beside our guards, so that a later process neither traces nor compiles."""

    @abc.abstractmethod
    def fingerprint(self, context: Context) -> str:
        """Everything outside the graph, the options and torch's version that decides what `compile` gives."""

    @abc.abstractmethod
    def store(self, function: Callable[..., Any], context: Context) -> bytes | None:
        """What `compile` gave, as bytes for the user's own cache; None if this one cannot be stored."""

    @abc.abstractmethod
    def load(self, artifact: bytes, context: Context) -> Callable[..., Any]:
        """The function again. If this raises, the region is traced and compiled anew."""
