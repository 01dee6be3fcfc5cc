"""Shape buckets: a diffusers model's batch and prompt are padded up to a few sizes, and its outputs are cut back.

Padding happens only where it is known to leave the result alone. Otherwise the call keeps its shape, with a note.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from accelshim._torch_private import modules as private
from accelshim.adapters.compat.diffusers import accelerate_hook
from accelshim.adapters.stock import is_stock
from accelshim.base.ledger import Ledger
from accelshim.base.options import Buckets, Options
from accelshim.base.tensors import tensors_in
from accelshim.dispatch import torch_state
from accelshim.dispatch.model_call import ALL_EAGER

Arguments = dict[str, Any]

# Arguments by diffusers' names. Shapes cannot tell: a table of positions may have as many rows as the batch.
_PER_SAMPLE = frozenset(
    {
        *("sample", "hidden_states", "timestep", "timestep_cond", "guidance", "class_labels", "latent_embeds"),
        *("encoder_hidden_states", "encoder_hidden_states_image", "pooled_projections", "added_cond_kwargs"),
        *("attention_mask", "encoder_attention_mask", "encoder_hidden_states_mask", "controlnet_cond"),
        *("down_block_additional_residuals", "mid_block_additional_residual", "block_controlnet_hidden_states"),
        *("controlnet_block_samples", "controlnet_single_block_samples"),
    }
)
_PER_SAMPLE_LISTS = frozenset({"img_shapes"})
_POSITIONS = frozenset({"img_ids", "txt_ids"})  # a row for each token, in some models under a batch dimension

# The models that let no masked prompt token reach the picture: the mask's name, and its value for padding. PixArt and
# Sana add (1 - mask) * -10000 to the scores, so -5 keeps padding out even where every real token is masked too.
_PROMPT_MASKS: dict[str, tuple[str, float]] = {
    "PixArtTransformer2DModel": ("encoder_attention_mask", -5.0),
    "SanaTransformer2DModel": ("encoder_attention_mask", -5.0),
    "QwenImageTransformer2DModel": ("encoder_hidden_states_mask", 0.0),
}
_STOCK = ("diffusers.models.", "diffusers.utils.", "torch.nn.", "peft.tuners.")


class _NotPaddedError(Exception):
    """Says why a call keeps its shape."""


class Bucketing:
    """Wraps the calls of one model, through `intercept`."""

    def __init__(self, where: str, options: Options, ledger: Ledger) -> None:
        self.where = where
        self.options = options
        self.ledger = ledger

    def __call__(self, proceed: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        names = list(inspect.signature(type(model).forward).parameters)[1 : 1 + len(args)]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if ALL_EAGER.value or len(arguments) < len(args) + len(kwargs) or torch_state.why_eager(model, args, kwargs):
            return proceed(*args, **kwargs)

        def call(given: Arguments) -> Any:
            return proceed(*(given[name] for name in names), **{k: v for k, v in given.items() if k not in names})

        try:
            arguments = _with_padded_prompt(model, arguments, self.options.sequence_buckets)
        except _NotPaddedError as why:
            self.ledger.note(self.where, f"the prompt keeps its length, because {why}")
        try:
            return _in_batches(call, model, arguments, self.options.batch_buckets)
        except _NotPaddedError as why:
            self.ledger.note(self.where, f"the batch keeps its size, because {why}")
        return call(arguments)


def _bucket(size: int, buckets: Buckets) -> int | None:
    """The smallest that holds `size`."""
    if isinstance(buckets, str):
        return 1 << (size - 1).bit_length()
    return min((bucket for bucket in buckets if bucket >= size), default=None)


def _with_padded_prompt(model: torch.nn.Module, arguments: Arguments, buckets: Buckets) -> Arguments:
    prompt = arguments.get("encoder_hidden_states")
    if not buckets or not isinstance(prompt, torch.Tensor) or prompt.ndim != 3 or not prompt.shape[1]:
        return arguments
    batch, length, _ = prompt.shape
    if (size := _bucket(length, buckets)) is None:
        raise _NotPaddedError("it is longer than the largest bucket")
    if type(model).__name__ not in _PROMPT_MASKS:
        if size == length:
            return arguments
        raise _NotPaddedError(f"{type(model).__name__} has no mask that is known to hide padding")
    _require_stock(model)
    name, hidden = _PROMPT_MASKS[type(model).__name__]
    mask = prompt.new_ones(batch, length) if arguments.get(name) is None else arguments[name]
    if mask.shape != (batch, length):
        raise _NotPaddedError(f"its {name} is not one value for each token")
    mask = F.pad(mask.to(prompt.dtype), (0, size - length), value=hidden)
    return arguments | {"encoder_hidden_states": F.pad(prompt, (0, 0, 0, size - length)), name: mask}


def _in_batches(
    call: Callable[[Arguments], Any], model: torch.nn.Module, arguments: Arguments, buckets: Buckets
) -> Any:
    first = arguments.get("hidden_states", arguments.get("sample"))
    if not buckets:
        return call(arguments)
    if not isinstance(first, torch.Tensor) or not first.ndim:
        raise _NotPaddedError("the call has no tensor named hidden_states or sample")
    batch = len(first)
    if batch in (0, _bucket(batch, buckets)):
        return call({name: _laid_out_as_if_padded(value) for name, value in arguments.items()})
    _require_stock(model)
    results: list[Any] = []
    counts: list[int] = []
    while (start := sum(counts)) < batch:
        size = _bucket(batch - start, buckets) or int(max(buckets))
        counts.append(min(size, batch - start))
        rows = [min(row, batch - 1) for row in range(start, start + size)]  # a copy of the last sample fills it up
        results.append(call({name: _rows_of(name, value, batch, rows) for name, value in arguments.items()}))
        if any(tensor.shape[:1] != (size,) for tensor in tensors_in(results[-1])):
            raise _NotPaddedError("an output does not have one row for each sample")

    def joined(*parts: Any) -> Any:
        if not isinstance(parts[0], torch.Tensor):
            return parts[0]
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    return private.tree_map(joined, *results)


def _laid_out_as_if_padded(value: Any) -> Any:
    """Guards check strides too, and a pipeline's timestep is often an expanded scalar."""
    if isinstance(value, torch.Tensor) and (0 in value.stride() or not value.is_contiguous()):
        return value.clone(memory_format=torch.contiguous_format)
    return value


def _rows_of(name: str, value: Any, batch: int, rows: list[int]) -> Any:
    """The argument `name`, for those samples of the batch."""
    if name in _PER_SAMPLE_LISTS and isinstance(value, list) and len(value) == batch:
        return [value[row] for row in rows]

    def select(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, bool | int | float | str):
            return leaf
        if isinstance(leaf, torch.Tensor):
            if not leaf.ndim or (name in _POSITIONS and leaf.ndim == 2):
                return leaf
            if name in _PER_SAMPLE | _POSITIONS and len(leaf) in (1, batch):
                return torch.stack([leaf[row] for row in rows]) if len(leaf) == batch else leaf
        raise _NotPaddedError(f"it is not known which part of {name} belongs to which sample")

    return private.tree_map(select, value)


def _require_stock(model: torch.nn.Module) -> None:
    """Any other code could mix samples or ignore the mask, and a hook would see the padding."""
    for name, module in model.named_modules():
        where = name or "the model"
        for part, method in ((module, "forward"), (vars(module).get("processor"), "__call__")):
            # Perturbed-attention guidance treats the parts of a batch differently.
            if part is not None and (not is_stock(part, method, _STOCK) or type(part).__name__.startswith("PAG")):
                raise _NotPaddedError(f"{where} runs {type(part).__name__}, which could see the padding")
        offloaded = module is model and accelerate_hook(module) is not None
        if private.hooks(module) or ("forward" in vars(module) and not offloaded):
            raise _NotPaddedError(f"{where} has a hook, which would see the padding")
        if module.training and isinstance(module, torch.nn.Dropout | torch.nn.BatchNorm2d) and getattr(module, "p", 1):
            raise _NotPaddedError(f"{where} is in training mode")
        if any(type(weight) is not torch.nn.Parameter for weight in module.parameters(recurse=False)):
            raise _NotPaddedError(f"{where} is quantized, and its scales could see the padding")
