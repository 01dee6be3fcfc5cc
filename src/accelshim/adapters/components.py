"""What kind of thing an object is, which modules it holds, and where it computes."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch

from accelshim._torch_private import modules as private
from accelshim.adapters.compat.diffusers import onload_device
from accelshim.base.errors import UnsupportedObjectError

_CPU = torch.device("cpu")


class Kind(enum.Enum):
    DIFFUSERS_PIPELINE = "a diffusers pipeline"
    DIFFUSERS_MODEL = "a diffusers model"
    TRANSFORMERS_MODEL = "a transformers model"
    TRANSFORMERS_PIPELINE = "a transformers pipeline"
    HOLDER = "a module that holds such models"  # as a PeftModel or a SentenceTransformer does


# By name, so that someone who uses one of the libraries does not wait for the other to be imported.
_BASES = {
    ("diffusers", "DiffusionPipeline"): Kind.DIFFUSERS_PIPELINE,
    ("diffusers", "ModularPipeline"): Kind.DIFFUSERS_PIPELINE,
    ("diffusers", "ModelMixin"): Kind.DIFFUSERS_MODEL,
    ("transformers", "PreTrainedModel"): Kind.TRANSFORMERS_MODEL,
    ("transformers", "Pipeline"): Kind.TRANSFORMERS_PIPELINE,
}


def find_kind(obj: Any) -> Kind | None:
    """By its class alone, so never HOLDER."""
    return _kind_of_class(type(obj))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> Kind | None:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
    return next((_BASES[name] for name in names if name in _BASES), None)


def kind_of(obj: Any) -> Kind:
    """Raises UnsupportedObjectError, naming what is accepted."""
    if (kind := find_kind(obj)) is not None:
        return kind
    if isinstance(obj, torch.nn.Module) and inner_models(obj):
        return Kind.HOLDER
    given = f"the class {obj.__name__}" if isinstance(obj, type) else f"an object of type {type(obj).__name__}"
    hint = " For any other module, use torch.compile(module, backend='accelshim')."
    raise UnsupportedObjectError(
        f"Cannot accelerate {given}. Valid choices: {', '.join(kind.value for kind in Kind)}."
        + (hint if isinstance(obj, torch.nn.Module) else "")
    )


def components(obj: Any) -> dict[str, torch.nn.Module]:
    """A pipeline's modules or a holder's models, by name, as they are now. A bare model is its own, named ""."""
    if isinstance(obj, torch.nn.Module):
        return inner_models(obj) or {"": obj}
    return {name: value for name, value in vars(obj).items() if isinstance(value, torch.nn.Module)}


def inner_models(module: torch.nn.Module, path: str = "") -> dict[str, torch.nn.Module]:
    """The outermost diffusers and transformers models in `module`, itself included, by their paths."""
    if find_kind(module) is not None:
        return {path: module}
    found: dict[str, torch.nn.Module] = {}
    if not private.is_compile_wrapper(module):
        for name, child in private.children(module).items():
            found |= {} if child is None else inner_models(child, f"{path}.{name}" if path else name)
    return found


def schedulers(obj: Any) -> list[Any]:
    if isinstance(obj, torch.nn.Module):
        return []
    return [value for value in vars(obj).values() if hasattr(type(value), "set_timesteps")]


def module_device(module: torch.nn.Module) -> torch.device:
    """Where a module computes: with offloading, that is not where its weights wait."""
    branch, weight = _first_weight(module)
    tensor = next(module.buffers(), None) if weight is None else weight
    if tensor is None or tensor.is_cpu or tensor.is_meta:
        return _onload_device(branch or [module]) or (_CPU if tensor is None else tensor.device)
    return tensor.device


def placement(module: torch.nn.Module) -> tuple[Any, ...] | None:
    """Quicker to find than `module_device`. It changes when a module is moved, or is first offloaded."""
    branch, weight = _first_weight(module)
    return None if weight is None else (weight.device, *map(len, map(vars, branch)))


def offload_device(module: torch.nn.Module) -> torch.device | None:
    """The device to which offloading brings a module when it is called; None if it is not offloaded."""
    return _onload_device(_first_weight(module)[0] or [module])


def execution_device(obj: Any) -> torch.device:
    """Where a pipeline or model computes. A pipeline split between the host and a device computes on the device."""
    for module in components(obj).values():
        if (place := module_device(module)).type not in ("cpu", "meta"):
            return place
    return _CPU


def move(obj: Any, place: torch.device) -> None:
    """Move a pipeline or model. Do it after the adapters are applied: they narrow what the device cannot hold."""
    if find_kind(obj) is Kind.TRANSFORMERS_PIPELINE:
        obj.model.to(place)
        obj.device = obj.model.device
    elif not any(_is_offloaded_to(module, place) for module in components(obj).values()):
        obj.to(place)
    else:  # moving an offloaded model would undo that, or fail on weights that are not in memory
        for module in components(obj).values():
            if not _is_offloaded_to(module, place):
                module.to(place)


def _is_offloaded_to(module: torch.nn.Module, place: torch.device) -> bool:
    device = offload_device(module)
    return device is not None and device.type == place.type and place.index in (None, device.index or 0)


def _first_weight(module: torch.nn.Module) -> tuple[list[torch.nn.Module], torch.Tensor | None]:
    """The modules from the root down to the first parameter, and that parameter. This runs at every call."""
    for weight in private.own_weights(module).values():
        if weight is not None:
            return [module], weight
    for child in private.children(module).values():
        if child is not None and (found := _first_weight(child))[0]:
            return [module, *found[0]], found[1]
    return [], None


def _onload_device(branch: list[torch.nn.Module]) -> torch.device | None:
    """Offloading hooks the root, or each child that has weights, so one branch is enough to look at."""
    for part in branch:
        if (place := onload_device(part)) is not None:
            return torch.device(place)
    return None
