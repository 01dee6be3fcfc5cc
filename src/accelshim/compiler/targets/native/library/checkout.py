"""A checkout's libraries. Each is built when it is first needed, and again after an edit to its sources."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

from accelshim.base import sources
from accelshim.base.errors import CompileError
from accelshim.compiler.program import formats
from accelshim.compiler.targets.native import declarations
from accelshim.compiler.targets.native.library import toolchain
from accelshim.compiler.targets.native.library.contents import KERNELS, contents, path_of
from accelshim.compiler.targets.native.library.systems import InstructionSet, this_system

FOLDER = sources.PACKAGE.parents[1] / ".kernels"


def local_toolchain() -> toolchain.Toolchain:
    return toolchain.Toolchain(toolchain.local_command(), FOLDER / "zig")


def path(library: str, instructions: InstructionSet) -> Path:
    """It changes with all that decides the library, other than a compiler that was not asked for by name."""
    return FOLDER / _key(toolchain.named_compiler()) / path_of(library, instructions, this_system())


@functools.cache
def _key(compiler: str) -> str:
    recipes = [*sorted(Path(__file__).parent.glob("*.py")), Path(formats.__file__), Path(declarations.__file__)]
    parts = (sources.c_digest(), [path.read_bytes() for path in recipes], this_system().tag, compiler)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def build(library: str, instructions: InstructionSet) -> None:
    if sources.digest(".c", ".h") != sources.c_digest():  # the new library might not fit those that are loaded
        raise CompileError("The C sources of the kernels have changed since this process started. Start it again.")
    local_toolchain().build(contents(instructions)[library], instructions.flags, path(library, instructions))


def install() -> None:
    """Builds the kernels for this CPU, as an editable install does."""
    if not path(KERNELS, instructions := _best_for_this_cpu()).exists():
        build(KERNELS, instructions)


def _best_for_this_cpu() -> InstructionSet:
    """An install has no torch to ask, so the compiler's macros say which extensions there are.

    They say nothing of a set that has no extensions of its own, which is left until it is first needed.
    """
    best, *others = this_system().instruction_sets
    if others := [each for each in others if each.extensions]:
        FOLDER.mkdir(exist_ok=True)
        macros = local_toolchain().run(FOLDER, "-march=native", "-dM", "-E", "-x", "c", os.devnull)
        for each in others:
            if all(f"__{name.upper()}__" in macros for name in each.extensions.values()):
                best = each
    return best
