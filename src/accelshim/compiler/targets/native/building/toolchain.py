"""The C compiler: finding it, naming it for cache keys, and running it."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from accelshim.base.errors import CompileError, UnavailableError
from accelshim.compiler.targets.native import cpu, platforms
from accelshim.compiler.targets.native.declarations import SOURCES
from accelshim.store.cache import Cache, default_folder

COMMON_FLAGS = ("-O2", "-fPIC", "-pipe", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv")
_ADVICE = (
    """Install accelshim's cc extra, which brings one (pip install ".[cc]" in its folder, or pip install ziglang), """
    "or install gcc or clang, or name one in the environment variable CC."
)
_PROBE = """#include <stdlib.h>
typedef float lanes __attribute__((vector_size(16)));
lanes twice(lanes x) { return x + x; }
"""


def zig_command(target: str) -> tuple[str, ...] | None:
    """The compiler of the `cc` extra, if that is installed: Zig's build of clang, which brings its own C headers."""
    spec = importlib.util.find_spec("ziglang")
    found = spec and spec.origin and shutil.which("zig", path=os.path.dirname(spec.origin))
    return (found, "cc", "-target", target, "-s") if found else None


def _commands() -> Iterator[tuple[str, ...]]:
    """The compilers to try, the best first. CC may be a path with spaces in it, or a command with arguments."""
    given = os.environ.get("CC", "").strip()
    if not given:
        yield from ((found,) for name in platforms.SYSTEM_COMPILERS if (found := shutil.which(name)))
        yield from filter(None, [zig_command(platforms.zig_target())])
        return
    try:
        program, *arguments = [given] if shutil.which(given) else shlex.split(given)
    except ValueError as error:
        raise UnavailableError(f"CC={given!r} cannot be read as a command ({error}). {_ADVICE}") from None
    if not (found := shutil.which(program)):
        raise UnavailableError(f"CC={given!r} names no program that can be run. {_ADVICE}")
    yield (os.path.abspath(found), *arguments)


@dataclasses.dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    identity: str  # changes with the compiler's file, its arguments and the CPU
    zig_cache: Path  # where Zig keeps the support libraries that it builds at its first run
    version: str = ""
    flags: tuple[str, ...] = ()

    def build(self, sources: Mapping[str, str], suffix: str = platforms.LIBRARY_SUFFIX) -> bytes:
        """A shared library of these C files, given by name and text. They may include the headers in csrc/."""
        try:
            with tempfile.TemporaryDirectory(prefix="accelshim-") as name:
                folder = Path(name)
                for file, text in sources.items():
                    (folder / file).write_text(text, encoding="utf-8")
                inputs = list(sources)
                if len(inputs) > 1:
                    with ThreadPoolExecutor(platforms.cores(), "accelshim-cc") as pool:
                        list(pool.map(lambda file: self._run(folder, "-c", file, "-o", f"{file}.o"), inputs))
                    inputs = sorted(f"{file}.o" for file in inputs)
                self._run(folder, "-shared", *inputs, "-o", f"library{suffix}", "-lm")
                return (folder / f"library{suffix}").read_bytes()
        except OSError as error:
            raise CompileError(f"The C compiler {self.command[0]} could not be run to the end: {error}") from error

    def _run(self, folder: Path, *arguments: str) -> None:
        done = self.execute([*self.flags, "-I", str(SOURCES), *arguments], folder)
        if done.returncode:
            raise CompileError(f"{shlex.join(self.command)} failed ({done.returncode}): {done.stdout.strip()[-2000:]}")

    def execute(self, arguments: list[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
        caches = {"ZIG_GLOBAL_CACHE_DIR": str(self.zig_cache), "ZIG_LOCAL_CACHE_DIR": str(folder or self.zig_cache)}
        return subprocess.run(
            [*self.command, *arguments],
            cwd=folder,
            env=caches | dict(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )


def _probe(bare: Toolchain) -> bytes:
    """The best flags that this compiler accepts, and its version."""
    wanted = tuple(f"-m{name}" for name in cpu.extensions())
    older = tuple(flag for flag in wanted if flag != "-mavx512bf16")
    caches = tuple(f"-DAS_{level}_BYTES={size}" for level, size in cpu.cache_sizes().items())
    for machine in dict.fromkeys([(*wanted, "-mtune=native"), wanted, older, ()]):
        flags = COMMON_FLAGS + machine + caches
        try:
            dataclasses.replace(bare, flags=flags).build({"probe.c": _PROBE})
        except CompileError as error:
            problem = error
        else:
            version = bare.execute(["--version"]).stdout.partition("\n")[0]
            return json.dumps([version, flags]).encode()
    raise UnavailableError(f"The C compiler cannot build a shared library. {problem} {_ADVICE}")


_found: dict[str, Toolchain] = {}
_broken: dict[str, str] = {}  # compilers that failed the probe while a later one passed it, and why


def find_toolchain(cache: Cache | None = None) -> Toolchain:
    """The first compiler that works. Raises UnavailableError. One that the cache has seen work is not started."""
    problems: dict[str, str] = {}
    for command in _commands():
        programs = [os.path.realpath(path) for word in command if (path := shutil.which(word))]  # as in "ccache gcc"
        files = [(path, os.path.getsize(path), os.path.getmtime(path)) for path in programs]
        identity = json.dumps([files, command[1:], COMMON_FLAGS, cpu.cpu_signature()])
        try:
            if identity in _broken:
                raise UnavailableError(_broken[identity])
            toolchain = _found.get(identity) or _found.setdefault(identity, _probed(command, identity, cache))
        except UnavailableError as error:
            problems[identity] = str(error)
        else:
            _broken.update(problems)
            return toolchain
    raise UnavailableError(next(iter(problems.values()), f"No C compiler was found on PATH. {_ADVICE}"))


def _probed(command: tuple[str, ...], identity: str, cache: Cache | None) -> Toolchain:
    folder = cache.folder if cache else default_folder().absolute()
    bare = Toolchain(command, hashlib.sha256(identity.encode()).hexdigest(), folder / "zig")
    version, flags = json.loads(cache.fetch("toolchain", identity, lambda: _probe(bare)) if cache else _probe(bare))
    return dataclasses.replace(bare, version=version, flags=tuple(flags))


def describe() -> dict[str, str]:
    """Lines for `accelshim doctor`. Without a working compiler there is a "problem" in place of most of them."""
    try:
        toolchain = find_toolchain()
    except UnavailableError as error:
        return {"cpu": cpu.cpu_signature(), "problem": str(error)}
    return {
        "cpu": cpu.cpu_signature(),
        "compiler": shlex.join(toolchain.command),
        "version": toolchain.version,
        "flags": " ".join(toolchain.flags),
        "threads": platforms.fewer_threads() or f"{platforms.team_size()}, of torch's own pool",
    }
