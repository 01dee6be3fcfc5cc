"""The rules of the emulated device, and its record of what happened on it."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

import accelshim
from accelshim.base.errors import AccelError
from accelshim.devices import Device, get_device

# An event is attributed to the innermost frame outside torch and accelshim.
MACHINERY = (*(package.__path__[0] + os.sep for package in (torch, accelshim)), "<eval_with_key>")


class Refused(AccelError):
    """The emulated device was asked for something that its record forbids."""


class Event(NamedTuple):
    """`what` happened in the operator `op`, called from `where` ("file:line")."""

    what: str
    op: str
    where: str


class Emulation:
    """What `emulate` returns. The three lists grow as the device is used.

    Attributes:
        device: The torch device.
        refusals: Uses of "float64", "complex", "int64" or "rng" that the record forbids.
        syncs: The times that the host had to wait for a value.
        new_shapes: Each first use of an operator with given shapes and dtypes: a build, on a static-shape device.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.refusals: list[Event] = []
        self.syncs: list[Event] = []
        self.new_shapes: list[Event] = []
        self.generator = torch.Generator()  # the device's own: one seed gives other numbers than on the CPU
        self._raises = True
        self._seen: set[Hashable] = set()

    @property
    def record(self) -> Device:
        return get_device(self.device)

    @contextlib.contextmanager
    def watch(self, *, refuse: bool = True, forget_shapes: bool = False) -> Iterator[Emulation]:
        """Start the lists afresh. With `refuse=False`, what is forbidden is listed and then done all the same."""
        self.refusals, self.syncs, self.new_shapes = [], [], []
        if forget_shapes:
            self._seen.clear()
        before, self._raises = self._raises, refuse
        try:
            yield self
        finally:
            self._raises = before

    def refuse(self, what: str, op: object) -> None:
        event = Event(what, str(op), _caller())
        self.refusals.append(event)
        if self._raises:
            raise Refused(f"The emulated {self.device.type} device has no {what}: {op} at {event.where}.")

    def sync(self, what: str, op: object) -> None:
        self.syncs.append(Event(what, str(op), _caller()))

    def ran(self, op: object, operands: tuple[tuple[torch.Size, torch.dtype], ...]) -> None:
        if (op, operands) not in self._seen:
            self._seen.add((op, operands))
            shapes = ", ".join(f"{str(dtype).removeprefix('torch.')}{list(shape)}" for shape, dtype in operands)
            self.new_shapes.append(Event(shapes, str(op), _caller()))


def _caller() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(MACHINERY):
        frame = frame.f_back
    return "unknown" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
