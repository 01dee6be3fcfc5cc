"""Runs each compiled region beside eager, and stops at the first that differs."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from accelshim.base.compare import tensors_in, worst_difference
from accelshim.base.errors import AccelError, OptionError
from accelshim.debug import reproduction
from accelshim.dispatch.observe import RegionCall, observing


class AccuracyError(AccelError):
    """A compiled region differs from eager. `where` names it; `script` reproduces it, if one could be written."""

    def __init__(self, message: str, where: str = "", script: Path | None = None) -> None:
        super().__init__(message)
        self.where, self.script = where, script


@contextlib.contextmanager
def check_accuracy(
    folder: str | os.PathLike[str] = "accelshim-accuracy", *, tolerance: float | None = None
) -> Iterator[dict[str, float]]:
    """Inside the block, raise AccuracyError from the first compiled region whose result is not eager's.

    Both get the same inputs, so an error is the region's own. What they return and what they write to their arguments
    and buffers is compared. Yields a dict that holds the largest error of each region checked so far.

    Args:
        folder: Where to write the script that reproduces a difference. It is made only then.
        tolerance: The relative L2 error allowed. By default 1e-4, or 4e-3 with float16 and 3e-2 with bfloat16.
    """
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise OptionError(f"tolerance={tolerance!r} is not valid: pass a number that is not negative.")
    parent, errors, local = Path(folder).expanduser(), dict[str, float](), threading.local()

    def check(call: RegionCall) -> Any:
        if getattr(local, "busy", False):  # a region inside the eager run of another
            return call.run()
        inputs = _copied((tuple(call.args), dict(call.kwargs)), call.where)
        local.busy = True
        try:
            eager, buffers = _run_eager(call, _copied(inputs, call.where))
        finally:
            local.busy = False
        result = call.run()
        difference = worst_difference(outcome(result, call.module, call.args, call.kwargs), eager, tolerance)
        errors[call.where] = max(difference.error, errors.get(call.where, 0.0))
        if difference.excess <= 1:
            return result
        script, advice = reproduction.write(parent, call, inputs, buffers, tolerance)
        raise AccuracyError(f"{call.where} differs from eager: {difference}. {advice}", call.where, script)

    with observing(check):
        yield errors


def outcome(result: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Everything that a call gives or may have changed."""
    return {"output": result, "args": args, "kwargs": kwargs, "buffers": dict(module.named_buffers())}


def _copied(inputs: Any, where: str) -> Any:
    # deepcopy refuses a tensor that has a gradient function, which a call under no_grad may still be given.
    memo = {id(t): t.detach().clone() for _, t in tensors_in(inputs, "") if not t.is_leaf}
    try:
        return copy.deepcopy(inputs, memo)
    except Exception as error:
        raise AccelError(
            f"Cannot check {where}: its arguments cannot be copied for the eager run ({error})."
        ) from error


def _run_eager(call: RegionCall, inputs: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Eager's outcome, and the buffers from before it. They and the random number generators are put back."""
    args, kwargs = inputs
    buffers = dict(call.module.named_buffers())
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[], device_type="cpu"))
        for place in {t.device for _, t in tensors_in(inputs, "") if not t.is_cpu}:
            if hasattr(getattr(torch, place.type, None), "get_rng_state"):
                stack.enter_context(torch.random.fork_rng(devices=[place], device_type=place.type))
        result = call.eager(*args, **kwargs)
    eager = outcome(result, call.module, args, kwargs)
    after = eager["buffers"]
    if any(after[name] is not buffers.get(name) or not torch.equal(after[name], before[name]) for name in after):
        eager = _copied(eager, call.where)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(call.module.get_submodule(owner), attribute, buffer.copy_(before[name]))
    return eager, before
