"""With compiling off, keep transformers from compiling `generate` by itself, as it does on some devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accelshim.adapters.base import Subject
from accelshim.adapters.compat.transformers import AUTO_COMPILE_GATE
from accelshim.adapters.components import components
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.devices import Device


def _generators(obj: Any) -> set[type]:
    return {type(module) for module in components(obj).values() if hasattr(type(module), AUTO_COMPILE_GATE)}


def _skip(subject: Subject, device: Device) -> str | None:
    if subject.options.compile:
        return "compiling is on"
    if device.name == "cpu":
        return "transformers compiles nothing by itself on the CPU"
    return None if _generators(subject.obj) else "nothing here generates text"


def _begin(call: Call) -> None:
    for cls in _generators(call.target):
        call.intercept(cls, AUTO_COMPILE_GATE, _only_on_request)


def _only_on_request(gate: Callable[..., bool], model: Any, model_kwargs: Any, generation_config: Any) -> bool:
    return generation_config.compile_config is not None and gate(model, model_kwargs, generation_config)


NO_AUTO_COMPILE = Repair("no_auto_compile", _skip, _begin).adapter()
