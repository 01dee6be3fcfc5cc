"""`--scheduler NAME`: another diffusers scheduler, built from the config of the pipeline's own."""

from __future__ import annotations

import inspect
from typing import Any

import diffusers

from accelshim.adapters import pipeline_calls
from accelshim.base.errors import OptionError, unknown_choice

# The members of a family describe the noise in the same terms, so each can read another's config. diffusers' own
# `compatibles` will not do: it lacks LCM and the flow-matching schedulers, and offers DDIM to a flow model.
_FAMILIES = (
    (
        *("DDIM", "DDPM", "PNDM", "LCM", "TCD", "SASolver", "DEISMultistep", "UniPCMultistep"),
        *("EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "LMSDiscrete"),
        *("DPMSolverMultistep", "DPMSolverSinglestep", "DPMSolverSDE", "KDPM2Discrete", "KDPM2AncestralDiscrete"),
    ),
    ("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "FlowMatchLCM"),
    ("EDMEuler", "EDMDPMSolverMultistep"),
    ("CogVideoXDDIM", "CogVideoXDPM"),
)
# These pipelines do not scale the model's input, and give `step` keywords that most schedulers lack.
_BY_PIPELINE = {"DDPMPipeline": ("DDPM", "DDIM", "DPMSolverMultistep"), "DDIMPipeline": ("DDIM",)}
# Settings that the model was trained with. `from_config` silently drops one that the new class does not take.
_OF_THE_MODEL = ("use_flow_sigmas", "use_dynamic_shifting", "rescale_betas_zero_snr")


def replace(pipe: Any, name: str) -> None:
    current, owner = getattr(pipe, "scheduler", None), type(pipe).__name__
    if current is None:
        raise OptionError(f"{owner} has no scheduler: leave out --scheduler.")
    if name not in (valid := choices(pipe)):
        if not name.endswith("Scheduler") or name not in dir(diffusers):
            raise unknown_choice("scheduler", name, valid)
        raise OptionError(
            f"{name} is not compatible with this {owner}, whose scheduler is {type(current).__name__}. "
            f"Valid choices: {', '.join(valid)}."
        )
    try:
        scheduler = getattr(diffusers, name).from_config(current.config)
    except (ImportError, NotImplementedError, ValueError) as error:  # it needs a package, or refuses a setting
        others = ", ".join(other for other in valid if other != name)
        raise OptionError(
            f"{name} cannot be built from the config of this {type(current).__name__}: "
            f"{str(error).strip().rstrip('.')}. Other choices: {others}."
        ) from error
    if pipeline_calls.is_modular(pipe):
        pipe.update_components(scheduler=scheduler)
    else:
        pipe.scheduler = scheduler


def choices(pipe: Any) -> list[str]:
    """The class names of the schedulers that can take the place of the pipeline's own, and its own."""
    own = type(pipe.scheduler)
    family = next((family for family in _FAMILIES if own.__name__.removesuffix("Scheduler") in family), ())
    names = [f"{stem}Scheduler" for stem in _BY_PIPELINE.get(type(pipe).__name__, family)]
    needed = {setting for setting in _settings(own) if pipe.scheduler.config.get(setting)}
    fitting = (name for name in names if hasattr(diffusers, name) and needed <= _settings(getattr(diffusers, name)))
    return sorted({own.__name__, *fitting})


def _settings(scheduler: type) -> set[str]:
    return set(_OF_THE_MODEL) & set(inspect.signature(scheduler).parameters)
