"""What kind of thing an object is, which modules it holds, and where it computes."""

from __future__ import annotations

import enum
import itertools
from typing import Any

import torch

from accelshim.adapters.compat.diffusers import onload_device
from accelshim.base.errors import UnsupportedObjectError


class Kind(enum.Enum):
    DIFFUSERS_PIPELINE = "a diffusers pipeline"
    DIFFUSERS_MODEL = "a diffusers model"
    TRANSFORMERS_MODEL = "a transformers model"
    TRANSFORMERS_PIPELINE = "a transformers pipeline"


# By name, so that someone who uses one of the libraries does not wait for the other to be imported.
_BASES = {
    ("diffusers", "DiffusionPipeline"): Kind.DIFFUSERS_PIPELINE,
    ("diffusers", "ModularPipeline"): Kind.DIFFUSERS_PIPELINE,
    ("diffusers", "ModelMixin"): Kind.DIFFUSERS_MODEL,
    ("transformers", "PreTrainedModel"): Kind.TRANSFORMERS_MODEL,
    ("transformers", "Pipeline"): Kind.TRANSFORMERS_PIPELINE,
}


def find_kind(obj: Any) -> Kind | None:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in type(obj).__mro__)
    return next((_BASES[name] for name in names if name in _BASES), None)


def is_modular(obj: Any) -> bool:
    return any(base.__name__ == "ModularPipeline" for base in type(obj).__mro__)


def kind_of(obj: Any) -> Kind:
    """Raises UnsupportedObjectError, naming what is accepted."""
    if (kind := find_kind(obj)) is not None:
        return kind
    given = f"the class {obj.__name__}" if isinstance(obj, type) else f"an object of type {type(obj).__name__}"
    hint = " For any other module, use torch.compile(module, backend='accelshim')."
    raise UnsupportedObjectError(
        f"Cannot accelerate {given}. Valid choices: {', '.join(kind.value for kind in Kind)}."
        + (hint if isinstance(obj, torch.nn.Module) else "")
    )


def components(obj: Any) -> dict[str, torch.nn.Module]:
    """The modules of a pipeline, by attribute name, as they are now. A bare model is its own, named ""."""
    if isinstance(obj, torch.nn.Module):
        return {"": obj}
    return {name: value for name, value in vars(obj).items() if isinstance(value, torch.nn.Module)}


def schedulers(obj: Any) -> list[Any]:
    if isinstance(obj, torch.nn.Module):
        return []
    return [value for value in vars(obj).values() if hasattr(type(value), "set_timesteps")]


def module_device(module: torch.nn.Module) -> torch.device:
    """Where a module computes: with offloading, that is not where its weights wait."""
    tensor = next(itertools.chain(module.parameters(), module.buffers()), None)
    place = torch.device("cpu") if tensor is None else tensor.device
    return (offload_device(module) or place) if place.type in ("cpu", "meta") else place


def offload_device(module: torch.nn.Module) -> torch.device | None:
    """The device to which offloading brings a module when it is called; None if it is not offloaded."""
    # Offloading hooks the root, or each child that has weights. Looking no further keeps this cheap for each call.
    places = (onload_device(part) for part in _first_branch(module))
    return next((torch.device(place) for place in places if place is not None), None)


def execution_device(obj: Any) -> torch.device:
    """Where a pipeline or model computes. A pipeline split between the host and a device computes on the device."""
    places = (module_device(module) for module in components(obj).values())
    return next((place for place in places if place.type not in ("cpu", "meta")), torch.device("cpu"))


def move(obj: Any, place: torch.device) -> None:
    """Move a pipeline or model. Do it after the adapters are applied: they narrow what the device cannot hold."""
    if find_kind(obj) is Kind.TRANSFORMERS_PIPELINE:
        obj.model.to(place)
        obj.device = obj.model.device
    else:
        obj.to(place)


def _first_branch(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules from the root down to the one that holds the first parameter."""
    path, _ = next(module.named_parameters(), ("", None))
    return list(itertools.accumulate(path.split(".")[:-1], getattr, initial=module))
