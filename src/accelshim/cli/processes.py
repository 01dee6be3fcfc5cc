"""Joining the other processes that `accelerate launch` or `torchrun` started."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from accelshim.base.errors import OptionError
from accelshim.devices import get_device
from accelshim.devices.selection import resolve_device

_PATIENCE = datetime.timedelta(days=1)  # at the end, the quickest process waits for the slowest


@dataclasses.dataclass(frozen=True)
class Process:
    rank: int
    count: int
    device: torch.device

    def wait_for_all(self) -> None:
        if self.count > 1:
            dist.barrier()


@contextlib.contextmanager
def joined(device: str) -> Iterator[Process]:
    """This process's place among the others, on its own device. A process started alone joins nothing."""
    place = resolve_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Process(0, 1, place)
        return
    try:
        dist.init_process_group(get_device(place).process_group, timeout=_PATIENCE)
    except ValueError as error:
        raise OptionError(f"WORLD_SIZE is set, but the processes cannot join: {error}.") from error
    try:
        module = torch.get_device_module(place.type)
        if place.type != "cpu" and place.index is None:
            # A runtime that gives each process one core shows it one device.
            place = torch.device(place.type, int(os.environ.get("LOCAL_RANK", "0")) % module.device_count())
        if place.type != "cpu" and hasattr(module, "set_device"):
            module.set_device(place)
        yield Process(dist.get_rank(), dist.get_world_size(), place)
    finally:
        dist.destroy_process_group()
