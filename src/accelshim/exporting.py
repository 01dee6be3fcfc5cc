"""`export`: what some calls of an enabled object need, as one file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from accelshim.adapters import compiled
from accelshim.adapters.components import execution_device
from accelshim.compiler.backend import Compiler
from accelshim.compiler.package import Package
from accelshim.compiler.targets.base import Target
from accelshim.compiler.warm_start import Trace, exported_entries
from accelshim.errors import PackageError
from accelshim.warm import planned_calls, rehearse

_Use = tuple[Compiler, Trace, tuple[int, ...]]  # a trace at one set of sizes


def export(obj: Any, path: str | os.PathLike[str], /, *calls: Mapping[str, Any], **common: Any) -> Path:
    """Write a package with which `enable_accel(obj, package=path)` runs these calls compiled, with no C compiler.

    `obj` must be enabled, and the calls are given as to `warmup`. The package holds no weights, and serves any weights
    of the same architecture and dtype.
    """
    planned, file = planned_calls(obj, calls, common), checked_destination(path)
    used: set[_Use] = set()
    for call in planned:
        before = dict(_uses(obj))
        rehearse(obj, call)
        used |= {use for use, count in _uses(obj) if count > before.get(use, -1)}
    if not used:
        raise PackageError("These calls compiled nothing, so there is nothing to export. accel_report says why.")

    traces = {trace for _, trace, _ in used}
    entries = exported_entries(t for shared in compiled.models(obj) for t in shared.traces if t in traces)
    for compiler, trace, sizes in used:
        assert trace.compiled is not None
        entries |= compiler.exported_binary(trace.compiled, sizes)
    target, context = compiler.target(execution_device(obj))
    assert isinstance(target, Target)
    Package(target.name, target.machine(context), entries).write(file)
    return file


def checked_destination(path: str | os.PathLike[str]) -> Path:
    """A mistyped path should not wait for the compile."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise PackageError(f"{file} is a folder. Name the package's file, such as {file / 'model.accelshim'}.")
    if not file.parent.is_dir():
        raise PackageError(f"The package {file} cannot be written: the folder {file.parent} does not exist.")
    return file


def _uses(obj: Any) -> Iterator[tuple[_Use, int]]:
    for shared in compiled.models(obj):
        for trace in shared.traces:
            for sizes, count in trace.calls().items():
                yield (shared.compiler, trace, sizes), count
