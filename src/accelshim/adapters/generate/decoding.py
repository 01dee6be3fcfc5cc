"""The cache that transformers' loop carries in a compiled `generate`, and the model calls that come with it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from accelshim.adapters.generate import encoder, gate, sizes
from accelshim.adapters.generate.buffers import Buffers, self_attention
from accelshim.adapters.generate.forward_pass import ForwardPass, WholeModel
from accelshim.adapters.generate.host import host_for
from accelshim.devices import get_device
from accelshim.dispatch.model_call import as_model_call

# What has an entry for each token, and along which dimension. The tokens themselves come first.
_PER_TOKEN = {
    **dict.fromkeys(("input_ids", "decoder_input_ids", "inputs_embeds"), 1),
    **dict.fromkeys(("position_ids", "decoder_position_ids", "token_type_ids", "mm_token_type_ids"), -1),
}
_SETTINGS = ("cache", "use_cache", "return_dict", "logits_to_keep")
_OF_ENCODER = ("encoder_outputs", "attention_mask")


class Route(NamedTuple):
    """How one call runs. None stands for block by block. With `pads`, the prompt is bucketed."""

    prefill: WholeModel | None
    decode: WholeModel | None
    pads: bool


class Decoding(Cache):
    """Stands in for transformers' static cache, `stock`, during one loop.

    It has no layers, so transformers takes it for a cache that cannot be compiled, and leaves the masks to the model.
    """

    is_croppable = False

    def __init__(self, model: Any, state: Any, route: Route, config: Any, stock: Any, end: int) -> None:
        """The loop will put up to `end` tokens through the model, counting those that `stock` holds."""
        super().__init__(layers=[])
        self.model, self.state, self.route, self.config, self.stock, self.end = (
            model,
            state,
            route,
            config,
            stock,
            end,
        )
        self.place = model.device
        self.host = host_for(self.place)
        self.step = ForwardPass(model, gate.windows(model))
        self.has_encoder = model.config.is_encoder_decoder
        self.mask_name = "decoder_attention_mask" if self.has_encoder else "attention_mask"
        self.known = {*_PER_TOKEN, *_SETTINGS, self.mask_name, *(_OF_ENCODER if self.has_encoder else ())}
        self.room = _room(self_attention(stock), self.step.windows)
        self.buffers: Buffers | None = None
        self.of_encoder: dict[str, Tensor] = {}
        self.no_padding: Tensor | None = None

    def __len__(self) -> int:
        return len(self.step.windows)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.stock.get_seq_length()) if self.buffers is None else self.buffers.length

    def finish(self) -> Any:
        """transformers' cache, brought up to date."""
        buffers, self.buffers = self.buffers, None
        if buffers is not None and buffers.length:
            buffers.store(self.stock)
        return self.stock

    def unknown_input(self, kwargs: dict[str, Any]) -> str | None:
        """The name of an input, such as an image, of which it is not known how to pad or split it."""
        unknown = (name for name in kwargs.keys() - self.known if not isinstance(kwargs[name], bool | None))
        return min(unknown, default=None)

    def forward(self, kwargs: dict[str, Any]) -> Any:
        """What the model's `forward` gives, with the logits of the last token alone."""
        inputs = {name: kwargs[name] for name in _PER_TOKEN if kwargs.get(name) is not None}
        batch, count = next(iter(inputs.values())).shape[:2]
        start = self.get_seq_length()
        if self.room is not None and start + count > self.room:
            raise IndexError(
                f"The static cache has room for {self.room} tokens, and this call needs {start + count}. "
                "Make it with a larger max_cache_len."
            )
        chunks = [count]
        if self.route.pads and count > 1:
            chunks = sizes.chunk_lengths(count, self.place, self.config.prefill_chunk_size)
        if self.buffers is None:
            self.buffers = self._begin(kwargs, batch, start, chunks)
        buffers = self.buffers
        others = {name: value for name, value in kwargs.items() if name not in self.known and value is not None}
        others.update(self.of_encoder, **({"logits_to_keep": 1} if "logits_to_keep" in kwargs else {}))
        mask = self._mask(kwargs.get(self.mask_name), batch, buffers.capacity)
        for chunk in chunks:
            offset, length = buffers.length - start, min(chunk, buffers.capacity - buffers.length)
            real = min(length, count - offset)
            tokens = self._cut(inputs, offset, real, length)
            logits = self._run(buffers, {**tokens, **others}, mask, real, length)
        return CausalLMOutputWithPast(logits=logits, cache=self)

    def _begin(self, kwargs: dict[str, Any], batch: int, start: int, chunks: list[int]) -> Buffers:
        if (held := self_attention(self.stock).batch_size) not in (-1, batch):
            raise ValueError(f"The static cache was made for a batch of {held}, and this call has {batch} sequences.")
        model, needed = self.model, max(self.end, self.config.max_cache_len or 0)
        if getattr(self.stock, "_is_user_defined", False) and get_device(self.place).static_shapes:
            needed = max(needed, self.room or 0)  # its length was chosen to serve many calls
        text, heads = model.config.get_text_config(decoder=True), model._get_static_cache_init_shape()
        capacity = sizes.cache_length(max(needed, start + sum(chunks), sizes.free_tokens(text, batch, heads)))
        capacity = sizes.within_positions(capacity, self.end, text)
        longest = max(*chunks, self.config.prefill_chunk_size or 0, sizes.LONGEST_CHUNK)
        buffers = Buffers(self.step.windows, capacity, longest, self.place, self.host)
        if start:
            buffers.load(self.stock)
        elif heads is not None:
            buffers.allocate(batch, heads[0], heads[1], model.dtype)
        if self.has_encoder:
            buffers.cross = [None] * len(self.stock.cross_attention_cache)
            self.of_encoder = encoder.step_inputs(model, kwargs["encoder_outputs"][0], kwargs.get("attention_mask"))
        return buffers

    def _mask(self, given: Tensor | None, batch: int, capacity: int) -> Tensor:
        if given is not None:
            return sizes.padded(given.to(self.host).bool(), 1, capacity).to(self.place)
        if self.no_padding is None:
            self.no_padding = torch.ones(batch, capacity, dtype=torch.bool, device=self.host).to(self.place)
        return self.no_padding

    def _cut(self, inputs: dict[str, Tensor], offset: int, real: int, length: int) -> dict[str, Tensor]:
        """`real` tokens from `offset`, and padding up to `length`."""
        if length == 1 and all(value.shape[1] == value.stride(0) == 1 for value in inputs.values()):
            return inputs  # the usual token, as it comes
        parts = ((name, _PER_TOKEN[name], value.to(self.host)) for name, value in inputs.items())
        return {
            name: sizes.padded(value.narrow(dim, offset, real), dim, length).to(self.place)
            for name, dim, value in parts
        }

    def _run(self, buffers: Buffers, inputs: dict[str, Any], mask: Tensor, real: int, length: int) -> Tensor:
        arguments = {
            "inputs": inputs,
            "mask": mask,
            "start": torch.tensor(buffers.length, device="cpu").to(self.place),
            "last": None if length == 1 else torch.tensor([real - 1], device="cpu").to(self.place),
            "ring": buffers.ring(buffers.length + length),
            "buffers": buffers.pairs,
            "cross": buffers.cross,
        }
        run = (self.route.prefill if length > 1 or None in buffers.cross else self.route.decode) or ForwardPass.forward
        logits, made = as_model_call(self.state, lambda: run(self.step, **arguments))
        if made:
            buffers.adopt(made)
        buffers.length += real
        return logits


def _room(stock: Any, windows: tuple[int | None, ...]) -> int | None:
    """The most tokens that transformers' cache takes; None if each layer has its whole window, and slides."""
    layers = ((layer, window) for layer, window in zip(stock.layers, windows, strict=True) if window is not None)
    return min((layer.max_cache_len for layer, window in layers if not 0 < window <= layer.max_cache_len), default=None)
