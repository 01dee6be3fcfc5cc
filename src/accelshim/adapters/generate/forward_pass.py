"""One pass through a whole language model, as a function of tensors whose shapes do not change."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DummyLayer, EncoderDecoderCache
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_outputs import BaseModelOutput

from accelshim.adapters.generate.blocks import by_blocks
from accelshim.adapters.generate.cache_layers import CrossLayer, Layer, Pair, PassCache, WriteSlots, made_by
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import Region

# The batch, and the lengths of a prompt, the cache and the encoder's output, by Dynamo's names.
_VARYING = (
    r"L\['kwargs'\]\['(mask|ring)'\]",
    r"L\['kwargs'\]\['(buffers|cross|inputs)'\]:0",
    r"L\['kwargs'\]\['(buffers|cross)'\]:2",
    r"L\['kwargs'\]\['inputs'\]:1",
)


class WholeModel:
    """Runs a `Step` as one program.

    A trace with variable sizes takes twice as long, so the first sizes that are seen get a trace of their own.
    """

    def __init__(self, where: str, state: ModelState) -> None:
        self._fixed, self._variable = (
            Region(where, state, split=lambda step: True, varying=varying) for varying in ((), _VARYING)
        )
        self._first: list[torch.Size] = []

    def __call__(self, step: ForwardPass, **arguments: Any) -> Any:
        given = (arguments["mask"], arguments["ring"], *arguments["inputs"].values())
        shapes = [value.shape for value in given if isinstance(value, Tensor)]
        self._first = self._first or shapes
        return (self._fixed if shapes == self._first else self._variable).forward(step, (), arguments)


class ForwardPass(torch.nn.Module):
    """Puts some tokens through the model, and writes their keys and values into the buffers that it is given.

    Traced, it is one program. Called as Python, it runs the model's own code around compiled blocks.
    `windows` has each layer's sliding window, 0 for a layer that sees everything, or None for one with no cache.
    """

    def __init__(self, model: Any, windows: tuple[int | None, ...]) -> None:
        super().__init__()
        self.model = model
        self.windows = windows

    def forward(self, **arguments: Any) -> tuple[Tensor, dict[str, Pair]]:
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
    ) -> tuple[Tensor, dict[str, Pair]]:
        """Returns the logits of one token, and the buffers that had to be made, by their index in `buffers + cross`.

        Args:
            inputs: The model's own keywords.
            mask: [batch, capacity], true for each token so far that is not padding.
            start: The number of tokens before these.
            last: The index of the token whose logits are wanted; None if it is the last.
            ring: The position in each slot of the sliding layers, if those have fewer slots than the others.
            buffers: Each layer's keys and values; None where their shape is not known yet.
            cross: The same for cross-attention, if the model has an encoder.
        """
        model, inputs = self.model, dict(inputs)
        tokens = next(inputs[name] for name in ("input_ids", "decoder_input_ids", "inputs_embeds") if name in inputs)
        (batch, capacity), count = mask.shape, tokens.shape[1]
        positions = torch.arange(count, device=start.device) + start
        full = WriteSlots(start, positions, capacity, capacity)
        sliding = full if ring is None else WriteSlots(start, positions % ring.shape[0], ring.shape[0], capacity)
        layers = [
            DummyLayer() if window is None else Layer(pair, sliding if window else full, window > 0)
            for pair, window in zip(buffers, self.windows, strict=True)
        ]
        cache = PassCache(layers=layers)
        masks = create_masks_for_generate(
            config=model.config,
            inputs_embeds=torch.empty((batch, count, 0), dtype=model.dtype, device=start.device),
            attention_mask=mask,
            cache=cache,
        )
        if ring is not None:
            masks = _in_ring_order(masks, ring)
        if len(cross) == 0:
            inputs.update(cache=cache, attention_mask=masks)
        else:
            cross_layers = [CrossLayer(pair) for pair in cross]
            layers = [*layers, *cross_layers]
            inputs.update(
                cache=EncoderDecoderCache(cache, Cache(layers=cross_layers)),
                decoder_attention_mask=masks,
                encoder_outputs=BaseModelOutput(last_hidden_state=inputs["encoder_outputs"]),
            )
        if last is not None and "logits_to_keep" in inputs:
            inputs["logits_to_keep"], last = last, None
        logits = model.forward(**inputs, use_cache=True, return_dict=True).logits
        made = {str(index): pair for index, pair in enumerate(map(made_by, layers)) if pair is not None}
        return logits if last is None else logits.index_select(1, last), made


def _in_ring_order(masks: Any, ring: Tensor) -> Any:
    """`masks` is one for all layers, or one for each kind of layer."""
    if isinstance(masks, dict):
        return {kind: mask if kind == "full_attention" else mask.index_select(3, ring) for kind, mask in masks.items()}
    return masks.index_select(3, ring)
