"""A pipeline from one .safetensors or .gguf file. Its base gives the configs, and the parts that the file lacks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import diffusers
import safetensors
import torch

from accelshim.adapters.compat import diffusers as private
from accelshim.adapters.weights.gguf.file import open_reader
from accelshim.base.errors import OptionError

_BESIDES_A_DENOISER = ("first_stage_model.", "vae.", "cond_stage_model.", "conditioner.", "text_encoders.")


def checked(path: Path) -> Path:
    """diffusers' own message for a damaged file does not say what is wrong with it."""
    if path.suffix.lower() == ".gguf":
        open_reader(path)
    elif path.suffix.lower() == ".safetensors":
        try:
            safetensors.safe_open(path, "pt")
        except (safetensors.SafetensorError, OSError) as error:
            size = f"{path.stat().st_size:,} bytes"
            raise OptionError(f"{path} is cut off, or is no safetensors file ({size}; {error}).") from error
    return path


def read(path: Path) -> dict[str, Any]:
    try:
        return private.read_checkpoint(checked(path))
    except OSError as error:
        raise OptionError(f"{path} cannot be read as weights: {error.__context__ or error}") from error


def usual_base(checkpoint: dict[str, Any], path: Path) -> str:
    if (base := private.usual_base(checkpoint)) is None:
        raise OptionError(f"diffusers cannot tell which model {path} is. Name its pipeline with --base.")
    return base


def assemble(checkpoint: dict[str, Any], path: Path, base: str, dtype: torch.dtype, hub: dict[str, Any]) -> Any:
    revision = hub.get("revision")
    try:
        index = diffusers.DiffusionPipeline.load_config(base, revision=revision)
    except (OSError, ValueError) as error:
        raise OptionError(f"{path} needs the pipeline {base}, which cannot be read. See --base. {error}") from error
    name = next((name for name in ("transformer", "unet") if name in index), None)
    if name is None:
        raise OptionError(f"{base} has no `unet` or `transformer` for {path} to replace.")
    is_whole, parts = any(key.startswith(_BESIDES_A_DENOISER) for key in checkpoint), {}
    packing = diffusers.GGUFQuantizationConfig(compute_dtype=dtype) if path.suffix.lower() == ".gguf" else None
    try:
        source = {"config": base, "subfolder": name, "config_revision": revision, "quantization_config": packing}
        parts[name] = getattr(diffusers, index[name][1]).from_single_file(checkpoint, dtype=dtype, **source)
    except (NotImplementedError, private.missing_component()) as error:
        # A weight that the file lacks stays on the meta device, and torch cannot move it from there.
        raise OptionError(f"{path} does not hold the {name} of {base}: some of its weights are missing.") from error
    except Exception as error:  # each converter fails in its own way on the first name or shape that it does not expect
        cause = f"{type(error).__name__}: {error}"
        raise OptionError(f"{path} does not hold the {name} of {base}: {cause}") from error
    try:
        if not is_whole:
            return diffusers.DiffusionPipeline.from_pretrained(base, dtype=dtype, **hub, **parts)
        load = getattr(diffusers, index["_class_name"]).from_single_file
        try:
            return load(str(path), config=base, dtype=dtype, revision=revision, **parts)
        except private.missing_component():  # of a hub id, diffusers has fetched the configs alone
            folder = base if Path(base).is_dir() else diffusers.DiffusionPipeline.download(base, **hub, **parts)
            return load(str(path), config=str(folder), dtype=dtype, **parts)
    except Exception as error:
        raise OptionError(f"The rest of the pipeline cannot be loaded from {path} and {base}: {error}") from error
