"""One pass through a whole language model, as a function of tensors whose shapes do not change."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from accelshim.adapters.compat.transformers import CACHE
from accelshim.adapters.generate.blocks import by_blocks
from accelshim.adapters.generate.cache.traced_layers import (
    CrossLayer,
    Pair,
    PassCache,
    State,
    WriteSlots,
    made_pair,
    made_state,
    make_layer,
)

ENCODER_FIELD = "encoder_outputs."  # among the inputs, before the name of a further field of the encoder's output


class ForwardPass(torch.nn.Module):
    """Puts some tokens through the model, and writes their keys and values into the buffers that it is given.

    Traced, it is one program. Called as Python, it runs the model's own code around compiled blocks. Exported packages
    hold traces of it, so its arguments and its results can only be added to.

    `windows` has each layer's sliding window, 0 for a layer that sees everything, or None for one without attention.
    """

    def __init__(self, model: Any, windows: tuple[int | None, ...]) -> None:
        super().__init__()
        self.model = model
        self.windows = windows
        self.encoder_output = BaseModelOutput

    def forward(self, **arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._forward(**arguments)
        with by_blocks():
            return self._forward(**arguments)

    def _forward(
        self,
        inputs: dict[str, Any],
        mask: Tensor,
        start: Tensor,
        last: Tensor | None,
        ring: Tensor | None,
        buffers: list[Pair | None],
        cross: list[Pair | None],
        states: list[State | None] | None = None,
        capacity: int | None = None,
    ) -> tuple[Tensor, dict[str, Pair], dict[str, State], dict[str, Any]]:
        """Returns the logits; the buffers and the states that had to be made, by index; and the other outputs.

        Args:
            inputs: The model's own keywords.
            mask: [batch, capacity], true for each token so far that is not padding.
            start: The number of tokens before these.
            last: The index of the one token whose logits are wanted; None leaves that to the inputs.
            ring: The position in each slot of the sliding layers, if those have fewer slots than the others.
            buffers: Each layer's keys and values; None where their shape is not known yet.
            cross: The same for cross-attention, if the model has it.
            states: Each layer's recurrent state, if any layer has one.
            capacity: The length of the buffers, if `mask` is the caller's own and so is shorter.
        """
        model, inputs = self.model, dict(inputs)
        tokens = next(iter(inputs.values()))
        count, capacity = tokens.shape[1], mask.shape[1] if capacity is None else capacity
        positions = torch.arange(count, device=start.device) + start
        full = WriteSlots(start, positions, capacity, capacity)
        sliding = full if ring is None else WriteSlots(start, positions % ring.shape[0], ring.shape[0], capacity)
        states = states or [None] * len(buffers)
        layers = [
            make_layer(pair, sliding if window else full, None if window is None else window > 0, state)
            for pair, window, state in zip(buffers, self.windows, states, strict=True)
        ]
        cache, masks = self._cache(layers, full, sliding), mask
        if ring is not None:
            empty = torch.empty((tokens.shape[0], count, 0), dtype=model.dtype, device=start.device)
            masks = _in_ring_order(create_masks_for_generate(model.config, empty, mask, cache), ring)
        cross_layers = [CrossLayer(pair) for pair in cross]
        inputs[CACHE] = EncoderDecoderCache(cache, Cache(layers=cross_layers)) if cross else cache
        inputs["decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"] = masks
        if isinstance(inputs.get("encoder_outputs"), Tensor):
            further = [name for name in inputs if name.startswith(ENCODER_FIELD)]
            fields = {name.removeprefix(ENCODER_FIELD): inputs.pop(name) for name in further}
            inputs["encoder_outputs"] = self.encoder_output(last_hidden_state=inputs["encoder_outputs"], **fields)
        if last is not None and "logits_to_keep" in inputs:
            inputs["logits_to_keep"], last = last, None
        output = model.forward(**inputs, use_cache=True, return_dict=True)
        logits = output.logits if last is None else output.logits.index_select(1, last)
        pairs = {str(i): pair for i, pair in enumerate(map(made_pair, layers + cross_layers)) if pair is not None}
        made = {str(i): state for i, state in enumerate(map(made_state, layers, states)) if state is not None}
        others = {name: value for name, value in output.items() if name not in ("logits", CACHE)}
        if "encoder_outputs" in inputs:  # the caller has it without padding
            others.pop("encoder_last_hidden_state", None)
        # A program returns only tensors, in containers. So the name of the output's class travels as a key.
        return logits, pairs, made, {f"{type(output).__module__}:{type(output).__name__}": others}

    def _cache(self, layers: list[Any], full: WriteSlots, sliding: WriteSlots) -> PassCache:
        return PassCache(layers, full)


def model_output(others: dict[str, Any] | None, **fields: Any) -> Any:
    """The model's own kind of output, from the last result of a pass. The passes of format-1 packages lack that."""
    if others is None:
        return CausalLMOutputWithPast(logits=fields["logits"], **{CACHE: fields[CACHE]})
    ((path, found),) = others.items()
    module, _, name = path.partition(":")
    kind = getattr(sys.modules[module], name)
    return kind(**found, **{key: value for key, value in fields.items() if key in kind.__dataclass_fields__})


def _in_ring_order(masks: Any, ring: Tensor) -> Any:
    """`masks` is one for all layers, or one for each kind of layer."""
    if isinstance(masks, dict):
        return {kind: mask if kind == "full_attention" else mask.index_select(3, ring) for kind, mask in masks.items()}
    return masks.index_select(3, ring)
