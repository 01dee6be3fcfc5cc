"""From MODEL to a stock pipeline on the CPU: a folder, a hub id or a single file, with its scheduler and LoRAs."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from pathlib import Path
from typing import Any

from accelshim.adapters import pipeline_calls
from accelshim.base.errors import OptionError
from accelshim.cli.layouts import Layout, layout_of
from accelshim.cli.pipeline import TINY, Unsaid, expanded

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SUFFIXES = (".safetensors", ".gguf")
_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_|pytorch_)?model(?:\.(?!safetensors|bin)(\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)"
)


def load_pipeline(args: argparse.Namespace) -> Any:
    loras = args.lora or []
    for path, _ in loras:
        if not path.is_file():
            raise OptionError(
                f"--lora {path} {'is a folder: name the file in it' if path.is_dir() else 'does not exist'}."
            )
    pipe = _for_the_task(_pipeline(args), args)
    if args.scheduler is not None:
        from accelshim.cli import schedulers

        schedulers.replace(pipe, args.scheduler)
    for number, (path, _) in enumerate(loras):
        _add_lora(pipe, path, f"lora{number}")
    if loras:
        pipe.set_adapters([f"lora{number}" for number in range(len(loras))], [scale for _, scale in loras])
    return pipe


def single_file(model: str) -> Path | None:
    path = expanded(model)
    return path if path.suffix.lower() in SUFFIXES and path.is_file() else None


def hub_settings(source: str, args: argparse.Namespace) -> dict[str, Any]:
    """`variant` and `revision`, for `from_pretrained`. A folder with one variant alone gives that."""
    if not (folder := Path(source)).is_dir():
        return {"variant": args.variant, "revision": args.revision}
    if args.revision:
        raise OptionError(f"--revision is for a hub id, and {source} is a folder.")
    files = (*folder.glob("*"), *folder.glob("*/*"))
    found = {match[1] for file in files if (match := _WEIGHTS.fullmatch(file.name))}
    if not found or args.variant in found:
        return {"variant": args.variant}
    if args.variant is None and len(found) == 1:
        return {"variant": found.pop()}
    choices = " or ".join(f"--variant {name}" if name else "no --variant" for name in sorted(found, key=str))
    raise OptionError(f"{source} has no weights in the {args.variant or 'default'} variant. Give {choices}.")


def advise_on_dtype(args: argparse.Namespace, device: Any) -> None:
    if isinstance(args.dtype, Unsaid) and device.type != "cpu":
        advice = "--dtype bfloat16 takes half the memory, and is faster on most accelerators"
        print(f"Running in float32 on {device}. {advice}.", file=sys.stderr)


def offload(pipe: Any, how: str, device: Any) -> None:
    import torch

    if pipeline_calls.is_modular(pipe):
        raise OptionError("A modular pipeline offloads through a ComponentsManager, from Python: leave out --offload.")
    if how == "sequential" and device.type == "cpu":  # accelerate fails there, in the first call
        raise OptionError("--offload sequential keeps the weights on the CPU, so it needs another --device.")
    try:
        if how == "block":
            pipe.enable_group_offload(device, torch.device("cpu"), "block_level", num_blocks_per_group=1)
        else:
            getattr(pipe, f"enable_{how}_cpu_offload")(device=device)
    except ValueError as error:
        raise OptionError(f"{type(pipe).__name__} cannot take --offload {how}: {error}") from error


def _pipeline(args: argparse.Namespace) -> Any:
    file, is_tiny = single_file(args.model), args.model.startswith(TINY)
    if args.base and not file:
        raise OptionError(f"--base is for a single .safetensors or .gguf file, and {args.model} is not one.")
    if is_tiny and (args.variant or args.revision):
        raise OptionError(f"{args.model} has no variants or revisions: leave out --variant and --revision.")
    source = args.base if file else args.model
    source = source if is_tiny or source is None else _folder_or_hub_id(source)
    layout = None if is_tiny or source is None else layout_of(source, args.revision)
    if layout is Layout.TRANSFORMERS_MODEL:
        raise OptionError(f"{source} has a config.json and no model_index.json: it is one model, and no pipeline.")
    if layout is Layout.MODULAR_PIPELINE and file:
        raise OptionError(f"--base takes a pipeline with a model_index.json, and {source} is a modular one.")

    import diffusers
    import torch

    dtype = getattr(torch, args.dtype)
    if is_tiny:
        from accelshim.testing.pipelines import tiny_pipeline

        pipe = tiny_pipeline(source.removeprefix(TINY))
        return pipe if dtype is torch.float32 else pipe.to(dtype=dtype)
    if file:
        from accelshim.cli import checkpoints

        checkpoint = checkpoints.read(file)
        source = source or checkpoints.usual_base(checkpoint, file)
        return checkpoints.assemble(checkpoint, file, source, dtype, hub_settings(source, args))
    settings = hub_settings(source, args)
    try:
        if layout is Layout.MODULAR_PIPELINE:
            return _modular_pipeline(source, dtype, settings)
        return diffusers.DiffusionPipeline.from_pretrained(source, dtype=dtype, **settings)
    except OptionError:
        raise
    except Exception as error:  # the hub's client, the config readers and safetensors each have their own classes
        if Path(source).is_dir():
            raise OptionError(f"The pipeline in {source} cannot be loaded: {error}") from error
        what = f"its revision {args.revision!r}" if args.revision else "it"
        raise OptionError(f"{source!r} is not a folder, and loading {what} from the hub failed: {error}") from error


def _modular_pipeline(source: str, dtype: Any, hub: dict[str, Any]) -> Any:
    """Its components are loaded one by one, since `load_components` only logs a failure."""
    import diffusers
    import torch

    pipe = diffusers.ModularPipeline.from_pretrained(source, trust_remote_code=False, revision=hub.get("revision"))
    given = {name: value for name, value in hub.items() if value is not None}
    for name in pipe.pretrained_component_names:
        spec = pipe.get_component_spec(name)
        if not (place := spec.pretrained_model_name_or_path):  # an optional one, such as a ControlNet
            continue
        try:  # the index gives the variant and the revision of a component that is kept elsewhere
            pipe.update_components(**{name: spec.load(dtype=dtype, **(given if place == source else {}))})
        except Exception as error:
            raise OptionError(f"The {name} of {source} cannot be loaded from {place}: {error}") from error
    if not any(isinstance(part, torch.nn.Module) for part in pipe.components.values()):
        raise OptionError(f"The modular_model_index.json of {source} does not say where any of its models is.")
    return pipe


def _folder_or_hub_id(model: str) -> str:
    path = expanded(model)
    if model and path.is_dir():
        if layout_of(str(path), None) is None:
            raise OptionError(
                f"{path} has no model_index.json or modular_model_index.json. "
                "Name the folder that `pipe.save_pretrained` wrote."
            )
        return str(path)
    if path.is_file() or not HUB_ID.fullmatch(model) or path.suffix.lower() in SUFFIXES:
        problem = "is a file of another kind" if path.is_file() else "does not exist"
        raise OptionError(
            f"The model {model!r} {problem}. Valid choices: a folder that `pipe.save_pretrained` wrote, "
            "a .safetensors or .gguf file, a hub id such as google/ddpm-cifar10-32, or tiny:NAME."
        )
    return model


def _for_the_task(pipe: Any, args: argparse.Namespace) -> Any:
    """The same components in the pipeline that takes `--image` or `--mask`, if this one does not and there is one."""
    import diffusers

    keyword = "mask_image" if args.mask else "image"
    if args.image and not pipeline_calls.is_modular(pipe) and keyword not in pipeline_calls.parameters(pipe):
        auto = diffusers.AutoPipelineForInpainting if args.mask else diffusers.AutoPipelineForImage2Image
        with contextlib.suppress(ValueError):  # checking the call's arguments then names the flag
            return auto.from_pipe(pipe)
    return pipe


def _add_lora(pipe: Any, path: Path, name: str) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise OptionError(f"diffusers loads no LoRA into {type(pipe).__name__}: leave out --lora.")
    from accelshim.cli import checkpoints

    weights = checkpoints.read(path) if path.suffix.lower() != ".safetensors" else checkpoints.checked(path)
    try:
        if isinstance(weights, Path):  # by name, since its metadata may hold its alpha
            pipe.load_lora_weights(str(path.parent), weight_name=path.name, adapter_name=name, local_files_only=True)
        else:
            pipe.load_lora_weights(weights, adapter_name=name)
    except Exception as error:  # diffusers' converters and peft each have their own classes
        raise OptionError(f"{path} cannot be loaded as a LoRA of {type(pipe).__name__}: {error}") from error
    if not any(name in names for names in pipe.get_list_adapters().values()):  # diffusers only logs that
        raise OptionError(f"{path} has no LoRA for any layer of {type(pipe).__name__}. It may be for another model.")
