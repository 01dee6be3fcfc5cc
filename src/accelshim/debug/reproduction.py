"""Saves one region, its inputs and its options, with a script that runs it compiled and eager."""

from __future__ import annotations

import copy
import dataclasses
import pkgutil
import shlex
import shutil
import types
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from accelshim._torch_private import aten as private
from accelshim.compiler.dump import new_folder
from accelshim.dispatch.observe import RegionCall

_SCRIPT = '''\
"""Runs one region compiled and eager, and exits with 1 if they differ.

case.pt holds the module, its inputs and the options. It is a pickle: run this only if you trust where it came from.
"""

import copy
import sys
from pathlib import Path

import torch

from accelshim.base.compare import worst_difference
from accelshim.debug.accuracy import outcome

case = torch.load(Path(__file__).with_name("case.pt"), weights_only=False)
options = case["options"]  # to find the cause, try options["disable"] = ["fusions"] or options["target"] = "torch"


def run(compiled):
    module, (args, kwargs) = copy.deepcopy((case["module"], case["inputs"]))
    function = torch.compile(module.forward, backend="accelshim", options=options) if compiled else module.forward
    torch.manual_seed(0)
    with torch.no_grad(), torch.autocast(**case["autocast"]):
        return outcome(function(*args, **kwargs), module, args, kwargs)


difference = worst_difference(run(compiled=True), run(compiled=False), case["tolerance"])
print(f"{case['where']}: {difference}")
sys.exit(1 if difference.excess > 1 else 0)
'''


class _Pickler(cloudpickle.Pickler):
    """Stores classes and passes defined in a script by value, as cloudpickle does, and torch's ops by name."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, private.OpOverload | private.OpOverloadPacket):
            return pkgutil.resolve_name, (f"torch:ops.{item}",)
        if isinstance(item, private.OpNamespace):
            return pkgutil.resolve_name, (f"torch:ops.{item.name}",)
        if item is torch.ops:
            return pkgutil.resolve_name, ("torch:ops",)
        return super().reducer_override(item)


def write(
    parent: Path, call: RegionCall, inputs: Any, buffers: dict[str, torch.Tensor], tolerance: float | None
) -> tuple[Path | None, str]:
    """The script and how to run it; or None, and why there is none. `buffers` are from before the call."""
    folder = None
    try:
        # Only the structure is copied: the weights are shared, and the buffers are swapped for the earlier ones.
        memo: dict[int, Any] = {id(weight): weight for weight in call.module.parameters()}
        memo |= {id(buffer): buffers.get(name, buffer) for name, buffer in call.module.named_buffers()}
        options = {field.name: getattr(call.options, field.name) for field in dataclasses.fields(call.options)}
        kind = next((weight.device.type for weight in call.module.parameters()), "cpu")
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        case = {
            "where": call.where,
            "module": copy.deepcopy(call.module, memo),
            "inputs": inputs,
            "options": options | {"cache_dir": None, "dump_dir": None, "package": None},
            "autocast": {"device_type": kind, "dtype": torch.get_autocast_dtype(kind)}
            if autocast
            else {"device_type": "cpu", "enabled": False},
            "tolerance": tolerance,
        }
        folder = new_folder(parent, call.where)
        pickler: Any = types.SimpleNamespace(Pickler=_Pickler, __name__="cloudpickle")
        torch.save(case, folder / "case.pt", pickle_module=pickler)
        script = folder / "reproduce.py"
        script.write_text(_SCRIPT, encoding="utf-8")
    except Exception as error:  # a failure here must not hide the AccuracyError
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        return None, f"No script could be written to {parent} ({type(error).__name__}: {error})."
    return script, f"To reproduce it, run: python {shlex.quote(str(script))}"
