"""On a device without int64 arithmetic, compute in int32. Results keep the dtype that they would have had."""

from __future__ import annotations

import functools
from typing import Any

import torch

from accelshim.adapters.base import Subject
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.adapters.repairs.eager_mode import (
    Args,
    EagerRepairs,
    Kwargs,
    Proceed,
    place_of,
    run_converted,
    run_on_host,
    tensors_of,
)
from accelshim.devices import Device
from accelshim.devices.limits import is_arithmetic, op_name

_INT32 = range(torch.iinfo(torch.int32).min, torch.iinfo(torch.int32).max + 1)


def _skip(subject: Subject, device: Device) -> str | None:
    return f"{device.name} has it" if device.int64 else None


def _begin(call: Call) -> None:
    call.mode.dtypes |= {torch.int64, int}
    call.mode.functions |= {"arange", "quantile", "nanquantile"}  # these make int64 without being given any
    call.mode.rules.append(functools.partial(_narrow, call.mode))


def _narrow(mode: EagerRepairs, proceed: Proceed, op: Any, args: Args, kwargs: Kwargs) -> Any:
    if not is_arithmetic(op) or place_of(args, kwargs) is None:
        return proceed(op, args, kwargs)
    operands, dtype = tensors_of(args, kwargs), kwargs.get("dtype")
    if op_name(op) == "arange" and dtype is None and all(isinstance(bound, int) for bound in args):
        dtype = torch.int64
    if dtype is not torch.int64 and all(tensor.dtype is not torch.int64 for tensor in operands):
        return proceed(op, args, kwargs)
    if any(isinstance(item, int) and item not in _INT32 for item in (*args, *kwargs.values())):
        mode.note(op, "ran on the host: a constant does not fit int32")
        return run_on_host(proceed, op, args, kwargs)

    # A 0-d operand does not widen a result.
    shaped = {tensor.dtype for tensor in operands if tensor.dim()}
    widen = dtype is torch.int64 or (dtype is None and (torch.int64 in shaped or torch.int32 not in shaped))
    return run_converted(
        proceed,
        op,
        args,
        {**kwargs, "dtype": torch.int32} if dtype is torch.int64 and "out" not in kwargs else kwargs,
        before=lambda tensor: tensor.int() if tensor.dtype is torch.int64 else tensor,
        after=lambda tensor: tensor.long() if widen and tensor.dtype is torch.int32 else tensor,
    )


INT64 = Repair("int64", _skip, _begin).adapter()
