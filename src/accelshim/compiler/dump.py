"""`dump_dir`: a folder for each region that is compiled, and in it a numbered file for each stage."""

from __future__ import annotations

import hashlib
import itertools
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from torch.fx import GraphModule
from torch.fx.node import map_arg

from accelshim.base.errors import AccelWarning
from accelshim.base.options import Options


def graph_text(graph: GraphModule) -> str:
    """The graph as Python, with each value's dtype, shape and strides."""
    return graph.print_readable(print_output=False, include_stride=True)


def graph_digest(graph: GraphModule) -> str:
    """Covers the ops and their arguments, and not the source lines that they came from."""
    numbers = {node: f"%{number}" for number, node in enumerate(graph.graph.nodes)}
    calls = [
        (node.target, map_arg((node.args, node.kwargs), numbers.get)) for node in numbers if node.op != "placeholder"
    ]
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(calls)).encode()).hexdigest()


def file_name(name: str) -> str:
    """`name` as one harmless part of a path. Module names come from the user's model, and may hold anything."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip(".")[-100:] or "region"


def new_folder(parent: Path, name: str) -> Path:
    """A folder that did not exist before, even if other threads and processes are making theirs."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (file_name(name) + (f"-{number}" if number > 1 else ""))
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def dumper(options: Options, region: str) -> Callable[[str, str], None]:
    """The `dump(name, text)` of one compilation of `region`. It does nothing without `dump_dir`."""
    folder: Path | None = None
    stages = itertools.count(1)

    def dump(name: str, text: str) -> None:
        nonlocal folder
        if options.dump_dir is None:
            return
        try:
            folder = folder or new_folder(Path(options.dump_dir).expanduser(), region)
            (folder / f"{next(stages):02}_{file_name(name)}").write_text(text, encoding="utf-8")
        except OSError as error:
            message = f"Cannot write to dump_dir {options.dump_dir}: {error.strerror}. Pass a folder you can write to."
            warnings.warn(message, AccelWarning, stacklevel=2)

    return dump
