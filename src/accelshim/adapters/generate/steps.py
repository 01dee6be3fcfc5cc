"""The code that is traced: a whole pass through the model, as a function of tensors whose shapes do not change."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DummyLayer, EncoderDecoderCache
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_outputs import BaseModelOutput

Pair = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, slots, width]


class DecoderStep(torch.nn.Module):
    """Puts some tokens through the model, and writes their keys and values into the buffers that it is given.

    `windows` has each layer's sliding window, 0 for a layer that sees everything, or None for one with no cache.
    """

    def __init__(self, model: Any, windows: tuple[int | None, ...]) -> None:
        super().__init__()
        self.model = model
        self.windows = windows

    def forward(
        self,
        inputs: dict[str, Any],
        mask: Tensor,
        start: Tensor,
        last: Tensor | None,
        ring: Tensor | None,
        buffers: list[Pair | None],
        cross: list[Pair | None] | None,
    ) -> tuple[Tensor, list[Pair | None]]:
        """Returns the logits of one token, and the buffers that had to be made, self-attention's before the others.

        Args:
            inputs: The model's own keywords.
            mask: [batch, capacity], true for each token so far that is not padding.
            start: The number of tokens before these.
            last: The index of the token whose logits are wanted; None if there is only one.
            ring: The position in each slot of the sliding layers, if those have fewer slots than the others.
            buffers: Each layer's keys and values; None where their shape is not known yet.
            cross: The same for cross-attention, if the model has an encoder.
        """
        model, inputs = self.model, dict(inputs)
        tokens = next(inputs[name] for name in ("input_ids", "decoder_input_ids", "inputs_embeds") if name in inputs)
        (batch, capacity), count = mask.shape, tokens.shape[1]
        positions = torch.arange(count, device=start.device) + start
        in_ring = (positions, capacity) if ring is None else (positions % ring.shape[0], ring.shape[0])
        layers = [
            DummyLayer()
            if window is None
            else _Layer(pair, start, capacity, *(in_ring if window else (positions, capacity)), window > 0)
            for pair, window in zip(buffers, self.windows, strict=True)
        ]
        cache = Cache(layers=layers)
        masks = create_masks_for_generate(
            config=model.config,
            inputs_embeds=torch.empty((batch, count, 0), dtype=model.dtype, device=start.device),
            attention_mask=mask,
            cache=cache,
        )
        if ring is not None:
            masks = _in_ring_order(masks, ring)
        if cross is None:
            inputs.update(cache=cache, attention_mask=masks)
        else:
            cross_layers = [_CrossLayer(pair) for pair in cross]
            layers = [*layers, *cross_layers]
            inputs.update(
                cache=EncoderDecoderCache(cache, Cache(layers=cross_layers)),
                decoder_attention_mask=masks,
                encoder_outputs=BaseModelOutput(last_hidden_state=inputs["encoder_outputs"]),
            )
        if last is not None and "logits_to_keep" in inputs:
            inputs["logits_to_keep"], last = last, None
        logits = model.forward(**inputs, use_cache=True, return_dict=True).logits
        made = [(layer.keys, layer.values) if getattr(layer, "made", False) else None for layer in layers]
        return logits if last is None else logits.index_select(1, last), made


class EncoderStep(torch.nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.encoder(**inputs, return_dict=True).last_hidden_state


class _Layer(CacheLayerMixin):
    """A layer's buffers for the length of one step. Masks are made for `capacity` positions, whatever it holds."""

    is_compileable = True

    def __init__(self, pair: Pair | None, start: Tensor, capacity: int, slots: Tensor, size: int, sliding: bool):
        self.keys, self.values = pair or (None, None)
        self.length, self.capacity, self.slots, self.size = start.clone(), capacity, slots, size
        self.is_sliding, self.is_initialized, self.made = sliding, True, False

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = (new.new_zeros(*new.shape[:2], self.size, new.shape[3]) for new in (keys, values))
        self.made = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Pair:
        if self.keys is None or _layout(self.keys) != _layout(keys) or _layout(self.values) != _layout(values):
            self.lazy_initialization(keys, values)
        self.length.add_(keys.shape[2])
        return self.keys.index_copy_(2, self.slots, keys), self.values.index_copy_(2, self.slots, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity, 0

    def get_seq_length(self) -> Tensor:
        return self.length

    def get_max_length(self) -> int:
        return self.capacity


class _CrossLayer(CacheLayerMixin):
    """The encoder's keys and values, which the first step computes."""

    is_compileable = True

    def __init__(self, pair: Pair | None) -> None:
        self.keys, self.values = pair or (None, None)
        self.is_initialized, self.made = True, False

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.made = keys.contiguous(), values.contiguous(), True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Pair:
        self.lazy_initialization(keys, values)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length(), 0

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def get_max_length(self) -> int:
        return self.get_seq_length()


def _layout(states: Tensor) -> tuple[Any, ...]:
    batch, heads, _, width = states.shape
    return batch, heads, width, states.dtype


def _in_ring_order(masks: Any, ring: Tensor) -> Any:
    """`masks` is one for all layers, or one for each kind of layer."""
    if isinstance(masks, dict):
        return {kind: mask if kind == "full_attention" else mask.index_select(3, ring) for kind, mask in masks.items()}
    return masks.index_select(3, ring)
