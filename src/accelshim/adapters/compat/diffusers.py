"""The private names of diffusers and of accelerate's hooks. Importing this file imports neither library."""

from __future__ import annotations

import importlib
import inspect
import sys
import types
from pathlib import Path
from typing import Any

import torch

# The attention back ends that are torch's own SDPA. Some others drop a mask or the causal flag silently.
SDPA_BACKENDS = ("native", "_native_math", "_native_efficient", "_native_cudnn")


def attention_dispatch() -> Any:
    return importlib.import_module("diffusers.models.attention_dispatch")


def has_attention_backend(model: torch.nn.Module) -> bool:
    """Whether `set_attention_backend` has been called on the model, or on a part of it."""
    processors = (getattr(module, "processor", None) for module in model.modules())
    return any(getattr(processor, "_attention_backend", None) is not None for processor in processors)


def brownian_tree() -> type | None:
    """The class that draws the SDE schedulers' noise; None if no such scheduler has been imported."""
    module = sys.modules.get("diffusers.schedulers.scheduling_dpmsolver_sde")
    return None if module is None else module.BatchedBrownianTree


def repeated_blocks(model: torch.nn.Module) -> list[str]:
    """The class names that `compile_repeated_blocks` compiles."""
    return getattr(model, "_repeated_blocks", None) or []


def _single_file() -> Any:
    return importlib.import_module("diffusers.loaders.single_file_utils")


def read_checkpoint(path: Path) -> dict[str, Any]:
    return _single_file().load_single_file_checkpoint(str(path))


def usual_base(checkpoint: dict[str, Any]) -> str | None:
    """The hub id that diffusers takes its configs from. What it does not know, it would take for Stable Diffusion 1."""
    known = _single_file()
    is_default = known.infer_diffusers_model_type(checkpoint) == "v1"
    if is_default and not any(name.startswith(known.LDM_UNET_KEY + "input_blocks.") for name in checkpoint):
        return None
    return known.fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]


def missing_component() -> type[Exception]:
    return _single_file().SingleFileComponentError


def live_blocks(modular_pipeline: Any) -> Any:
    """Its public `blocks` is a copy."""
    return modular_pipeline._blocks


def accelerate_hook(module: torch.nn.Module) -> Any:
    return vars(module).get("_hf_hook")


def onload_device(module: torch.nn.Module) -> torch.device | str | int | None:
    """The device to which this module's own offloading hook brings it, if it has such a hook."""
    if (hook := accelerate_hook(module)) is not None:
        places = (getattr(part, "execution_device", None) for part in getattr(hook, "hooks", [hook]))
        return next((place for place in places if place is not None), None)
    registry = vars(module).get("_diffusers_hook")
    group = registry and registry.get_hook("group_offloading")
    return group and group.config.onload_device


def forward_under_step_cache(module: torch.nn.Module) -> tuple[Any, str] | None:
    """If a hook with state wraps the module's own `forward`: the object and the attribute that hold the latter."""
    registry = vars(module).get("_diffusers_hook")
    if registry is None or not any(map(_keeps_state, registry.hooks.values())):
        return None
    own = types.MethodType(type(module).forward, module)
    places = ((link, name) for link in registry._fn_refs for name in ("original_forward", "forward"))
    return next((place for place in places if getattr(*place) == own), None)


def _keeps_state(hook: Any) -> bool:
    """Where the hooks of several blocks share their state, only the first says that it has any."""
    return hook._is_stateful or hasattr(hook, "state_manager")


def source_of_from_pipe() -> Any:
    """Within `register_to_config`: if a `from_pipe` of diffusers has called that, the pipeline that it was given."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith("accelshim."):
        frame = frame.f_back
    is_from_pipe = frame.f_code.co_name == "from_pipe" and frame.f_globals["__name__"].startswith("diffusers.")
    return frame.f_locals.get("pipeline") if is_from_pipe else None
