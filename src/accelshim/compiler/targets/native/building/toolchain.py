"""The C compiler: finding it, naming it for cache keys, and running it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from accelshim.base.errors import CompileError, UnavailableError
from accelshim.compiler.targets.native.cpu import cpu_signature, extensions
from accelshim.compiler.targets.native.declarations import SOURCES
from accelshim.store.cache import Cache

_COMMON_FLAGS = ("-O2", "-fPIC", "-pipe", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv")
_THREAD_FLAGS = (("-fopenmp",), ())
_ADVICE = "Install gcc or clang, or name one in the environment variable CC."
_PROBE = """#include <stdlib.h>
#ifdef _OPENMP
#include <omp.h>
int threads(void) { return omp_get_max_threads(); }
#endif
typedef float lanes __attribute__((vector_size(16)));
lanes twice(lanes x) { return x + x; }
"""


def _command() -> tuple[str, ...]:
    """CC may be a path with spaces in it, or a command with arguments."""
    given = os.environ.get("CC", "").strip()
    if not given:
        if found := shutil.which("gcc") or shutil.which("cc") or shutil.which("clang"):
            return (found,)
        raise UnavailableError(f"No C compiler was found on PATH. {_ADVICE}")
    try:
        program, *arguments = [given] if shutil.which(given) else shlex.split(given)
    except ValueError as error:
        raise UnavailableError(f"CC={given!r} cannot be read as a command ({error}). {_ADVICE}") from None
    if found := shutil.which(program):
        return (os.path.abspath(found), *arguments)
    raise UnavailableError(f"CC={given!r} names no program that can be run. {_ADVICE}")


@dataclasses.dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    identity: str  # changes with the compiler's file, its arguments and the CPU
    version: str = ""
    flags: tuple[str, ...] = ()

    def build(self, sources: Mapping[str, str]) -> bytes:
        """A shared library of these C files, given by name and text. They may include the headers in csrc/."""
        try:
            with tempfile.TemporaryDirectory(prefix="accelshim-") as name:
                folder = Path(name)
                for file, text in sources.items():
                    (folder / file).write_text(text, encoding="utf-8")
                inputs = list(sources)
                if len(inputs) > 1:
                    with ThreadPoolExecutor(_cores(), "accelshim-cc") as pool:
                        list(pool.map(lambda file: self._run(folder, "-c", file), inputs))
                    inputs = sorted(file.removesuffix(".c") + ".o" for file in inputs)
                self._run(folder, "-shared", *inputs, "-o", "library.so", "-lm")
                return (folder / "library.so").read_bytes()
        except OSError as error:
            raise CompileError(f"The C compiler {self.command[0]} could not be run to the end: {error}") from error

    def _run(self, folder: Path, *arguments: str) -> None:
        done = _execute([*self.command, *self.flags, "-I", str(SOURCES), *arguments], folder)
        if done.returncode:
            raise CompileError(f"{shlex.join(self.command)} failed ({done.returncode}): {done.stdout.strip()[-2000:]}")


def _execute(command: list[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=folder, text=True, errors="replace", check=False, **pipes)  # type: ignore[call-overload]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _probe(bare: Toolchain) -> bytes:
    """The best flags that this compiler accepts, and its version."""
    wanted = tuple(f"-m{name}" for name in extensions())
    older = tuple(flag for flag in wanted if flag != "-mavx512bf16")
    machines = dict.fromkeys([(*wanted, "-mtune=native"), older, ()])
    for flags in (_COMMON_FLAGS + machine + threads for threads in _THREAD_FLAGS for machine in machines):
        try:
            dataclasses.replace(bare, flags=flags).build({"probe.c": _PROBE})
        except CompileError as error:
            problem = error
        else:
            version = _execute([*bare.command, "--version"]).stdout.partition("\n")[0]
            return json.dumps([version, flags]).encode()
    raise UnavailableError(f"The C compiler cannot build a shared library. {problem} {_ADVICE}")


_found: dict[str, Toolchain] = {}


def find_toolchain(cache: Cache | None = None) -> Toolchain:
    """Raises UnavailableError. With a cache that has seen this compiler, no process is started."""
    command = _command()
    programs = [os.path.realpath(path) for word in command if (path := shutil.which(word))]  # as in "ccache gcc"
    files = [(path, os.path.getsize(path), os.path.getmtime(path)) for path in programs]
    identity = json.dumps([files, command[1:], _COMMON_FLAGS, cpu_signature()])
    if identity not in _found:
        bare = Toolchain(command, hashlib.sha256(identity.encode()).hexdigest())
        probed = cache.fetch("toolchain", identity, lambda: _probe(bare)) if cache else _probe(bare)
        version, flags = json.loads(probed)
        _found[identity] = dataclasses.replace(bare, version=version, flags=tuple(flags))
    return _found[identity]


def describe() -> dict[str, str]:
    """Lines for `accelshim doctor`. Without a working compiler there is a "problem" in place of most of them."""
    try:
        toolchain = find_toolchain()
    except UnavailableError as error:
        return {"cpu": cpu_signature(), "problem": str(error)}
    return {
        "cpu": cpu_signature(),
        "compiler": shlex.join(toolchain.command),
        "version": toolchain.version,
        "flags": " ".join(toolchain.flags),
        "threads": "OpenMP" if "-fopenmp" in toolchain.flags else "one, since this compiler has no OpenMP",
    }
