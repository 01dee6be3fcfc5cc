"""Repairs that are in force for the length of one call of an enabled object.

An object can be moved, and its parts replaced, at any time. So a repair is chosen anew for each call, from the device
and the parts of that moment, and nothing is left on the object between calls.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from accelshim.adapters.base import Adapter, Subject, Undo, subject_of, subjects
from accelshim.adapters.components import Kind, components, execution_device, find_kind, offload_device, placement
from accelshim.adapters.interception import Around, intercept
from accelshim.adapters.repairs.eager_mode import EagerRepairs
from accelshim.base.errors import AccelError
from accelshim.base.thread_state import PerThread
from accelshim.devices import Device, attention, get_device
from accelshim.devices.registry import record_for
from accelshim.devices.repair_mode import RepairMode, outside_modes

_RUNS = ("__call__", "encode_prompt", "encode", "decode", "generate")
_MOVES = ("to", "cpu")


@dataclasses.dataclass(frozen=True)
class Repair:
    """`skip` gives the reason why the repair is not needed on a device, or None. `begin` puts it in force for a call.

    A move (`to`) counts as a call only for the repairs with `on_moves`.
    """

    name: str
    skip: Callable[[Subject, Device], str | None]
    begin: Callable[[Call], None]
    on_moves: bool = False

    def adapter(self) -> Adapter:
        def check(subject: Subject) -> None:
            self.skip(subject, get_device(execution_device(subject.obj)))  # it may raise; its verdict may change

        return Adapter(self.name, check, lambda subject: _add(subject, self))


class Move(NamedTuple):
    device: torch.device | None
    dtype: torch.dtype | None


class Call:
    """One outermost call, on one thread. `target` is the enabled object, or one of its components called directly."""

    def __init__(self, subject: Subject, target: Any, place: torch.device, move: Move | None) -> None:
        self.subject, self.target, self.place, self.move = subject, target, place, move
        self.device = get_device(place)
        self.mode = EagerRepairs(place, subject.ledger)
        self.exits = contextlib.ExitStack()

    def intercept(self, cls: type, name: str, around: Around, optional: bool = False) -> None:
        """Run `around` in place of a method of `cls`, during this call only. An `optional` method may be absent."""

        def scoped(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if current_call() is self else original(*args, **kwargs)

        if _can_wrap(self.subject, cls, name, optional):
            self.exits.callback(intercept(cls, name, scoped))


def _can_wrap(subject: Subject, cls: type, name: str, optional: bool) -> bool:
    method = inspect.getattr_static(cls, name, None)
    if not inspect.isfunction(method) and not (method is None and optional):
        why = "there is no such method" if method is None else f"it is a {type(method).__name__}, not a plain method"
        subject.ledger.note(f"{cls.__name__}.{name}", f"the device adapters could not wrap it: {why}")
    return inspect.isfunction(method)


_call: PerThread[Call | None] = PerThread(None)


def current_call() -> Call | None:
    return _call.value


class _Repairs:
    """The repairs of one enabled object, and the entry points through which it or its components can be called."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.repairs: tuple[Repair, ...] = ()
        self.members: weakref.WeakSet[Any] = weakref.WeakSet()
        self.undos: list[Undo] = []
        self.idle_on: tuple[Any, ...] = ()  # what a bare model last needed no repair with; see `_run`

    def watch(self) -> None:
        """Take in the object and the components that it has now."""
        obj = self.subject.obj
        for member in (obj, *components(obj).values()):
            if member in self.members:
                continue
            # A holder's class is wrapped too, unless it is one of torch's, of which every model has instances.
            kind, is_holder = find_kind(member), member is obj and not type(obj).__module__.startswith("torch.")
            if kind is not None or is_holder:
                self.members.add(member)
                expected = ("__call__",) if kind is Kind.TRANSFORMERS_PIPELINE else ("__call__", "to")
                for name in (*_RUNS, *_MOVES):
                    if _can_wrap(self.subject, type(member), name, optional=name not in expected):
                        self.undos.append(intercept(type(member), name, _move if name in _MOVES else _run))

    def needed(self, place: torch.device, record: bool, moving: bool = False) -> list[Repair]:
        device = get_device(place)
        verdicts = [
            (repair, repair.skip(self.subject, device)) for repair in self.repairs if repair.on_moves or not moving
        ]
        if record:
            for repair, reason in verdicts:
                self.subject.ledger.adapter(repair.name, reason)
        return [repair for repair, reason in verdicts if reason is None]


_lock = threading.RLock()


def _add(subject: Subject, repair: Repair) -> Undo:
    with _lock:
        held = subject.kept(_Repairs)
        held.repairs, held.idle_on = (*held.repairs, repair), ()
        held.watch()
    subject.ledger.adapter(repair.name, repair.skip(subject, get_device(execution_device(subject.obj))))

    def undo() -> None:
        with _lock:
            held.repairs = tuple(each for each in held.repairs if each is not repair)
            if not held.repairs:
                held.members.clear()
                while held.undos:
                    held.undos.pop()()

    return undo


def _repairs_of(target: Any) -> _Repairs | None:
    """The repairs that a call of `target` starts; None if `target` is not ours, or the current call covers it."""
    if (call := _call.value) is not None and _holds(call.target, target):
        return None
    owner = subject_of(target) or next((each for each in reversed(subjects()) if _holds(each.obj, target)), None)
    return None if owner is None else owner.kept(_Repairs)


def _holds(obj: Any, target: Any) -> bool:
    return obj is target or (obj is not None and id(target) in map(id, components(obj).values()))


def _run(original: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (held := _repairs_of(target)) is None:
        return original(target, *args, **kwargs)
    whole, situation = held.subject.ref() is target, None
    if whole and _call.value is None and isinstance(target, torch.nn.Module) and (where := placement(target)):
        # A bare model has no parts to replace, so only a move, a new device record or a new kernel can matter.
        situation = where, record_for(where[0].type), attention.registered()
        if situation == held.idle_on:
            return original(target, *args, **kwargs)
    place = execution_device(target)
    with _lock:
        if whole and held.repairs:
            held.watch()
    repairs = held.needed(place, record=whole)
    held.idle_on = () if repairs or not situation or offload_device(target) else situation
    with _in_force(Call(held.subject, target, place, None), repairs):
        return original(target, *args, **kwargs)


def _move(original: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (held := _repairs_of(target)) is None:
        return original(target, *args, **kwargs)
    given = (*args, *kwargs.values())
    move = Move(
        next((torch.device(item) for item in given if type(item) in (str, torch.device)), None),
        next((item for item in given if isinstance(item, torch.dtype)), None),
    )
    # On the way back to the host, the limits that count are those of the device that is left.
    place = move.device if move.device and move.device.type != "cpu" else execution_device(target)
    repairs = held.needed(place, record=False, moving=True)
    with _in_force(Call(held.subject, target, place, move), repairs):
        result = original(target, *args, **kwargs)
    for subject in subjects():  # pipelines that share the moved components have moved too
        if (obj := subject.obj) is not None:
            with contextlib.suppress(AccelError):  # such as a named kernel that cannot follow; its next call says so
                subject.kept(_Repairs).needed(execution_device(obj), record=True)
    return result


def _in_force(call: Call, repairs: list[Repair]) -> contextlib.ExitStack:
    with call.exits as exits:
        exits.enter_context(_call.set_to(call))
        exits.enter_context(outside_modes(RepairMode))  # those of a pipeline that called this one
        for repair in repairs:
            repair.begin(call)
        if call.mode.has_work():
            exits.enter_context(call.mode)
        return exits.pop_all()
