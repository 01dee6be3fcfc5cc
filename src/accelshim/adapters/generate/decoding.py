"""The cache that transformers' loop carries in a compiled `generate`, and the model calls that come with it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from accelshim.adapters.generate import gate, sizes
from accelshim.adapters.generate.buffers import Buffers, self_attention
from accelshim.adapters.generate.inputs import check_token_ids, host_for, position_limit
from accelshim.adapters.generate.steps import DecoderStep
from accelshim.compiler.capture.region import Region
from accelshim.compiler.capture.tree import as_model_call
from accelshim.devices import get_device

_TOKENS = ("input_ids", "decoder_input_ids", "inputs_embeds")
# What has an entry for each token, and along which dimension.
_PER_TOKEN = {**dict.fromkeys(_TOKENS, 1), "position_ids": -1, "decoder_position_ids": -1, "token_type_ids": -1}
_SETTINGS = ("cache", "use_cache", "return_dict", "logits_to_keep")
_OF_ENCODER = ("encoder_outputs", "attention_mask")


class Regions(NamedTuple):
    """Each has its own history of shapes."""

    encoder: Region
    prefill: Region
    decode: Region


class Decoding(Cache):
    """Stands in for transformers' static cache, `stock`, during one loop.

    It has no layers, so transformers takes it for a cache that cannot be compiled, and leaves the masks to the model.
    """

    is_croppable = False

    def __init__(self, model: Any, regions: Regions, config: Any, stock: Any, end: int) -> None:
        """The loop will put up to `end` tokens through the model, counting those that `stock` holds."""
        super().__init__(layers=[])
        self.model, self.regions, self.config, self.stock, self.end = model, regions, config, stock, end
        self.place = model.device
        self.host = host_for(self.place)
        self.step = DecoderStep(model, gate.windows(model))
        self.has_encoder = model.config.is_encoder_decoder
        self.mask_name = "decoder_attention_mask" if self.has_encoder else "attention_mask"
        self.known = {*_PER_TOKEN, *_SETTINGS, self.mask_name, *(_OF_ENCODER if self.has_encoder else ())}
        layers = zip(self_attention(stock).layers, self.step.windows, strict=True)
        self.room = min((a.max_cache_len for a, w in layers if w == 0 or (w and a.max_cache_len < w)), default=end)
        self.buffers: Buffers | None = None
        self.chunk = 1
        self.constants: dict[str, Tensor] = {}
        self.all_seen: Tensor | None = None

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

    def forward(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What `model.forward` gives, with the logits of the last token alone."""
        inputs = {name: kwargs[name] for name in _PER_TOKEN if kwargs.get(name) is not None}
        batch, count = next(iter(inputs.values())).shape[:2]
        start = self.get_seq_length()
        if start + count > self.room:
            raise IndexError(
                f"The static cache has room for {self.room} tokens, and this call needs {start + count}. "
                "Make it with a larger max_cache_len."
            )
        first = self.buffers is None
        buffers = self.buffers = self.buffers or self._begin(kwargs, batch, start, count)
        others = {name: value for name, value in kwargs.items() if name not in self.known and value is not None}
        if "logits_to_keep" in kwargs:
            others["logits_to_keep"] = 1
        others.update(self.constants)
        mask = self._mask(kwargs.get(self.mask_name), batch, buffers.capacity)
        if count == 1 and (self.chunk == 1 or not first):
            region = self.regions.prefill if first and self.has_encoder else self.regions.decode
            logits = self._run(region, buffers, inputs, others, mask, 0, 1, 1)
        else:
            for offset in range(0, count, self.chunk):
                length = min(self.chunk, buffers.capacity - buffers.length)
                real = min(length, count - offset)
                logits = self._run(self.regions.prefill, buffers, inputs, others, mask, offset, real, length)
        return CausalLMOutputWithPast(logits=logits, cache=self)

    def _begin(self, kwargs: dict[str, Any], batch: int, start: int, count: int) -> Buffers:
        model, config = self.model, self.config
        if (ids := kwargs.get("input_ids")) is not None:
            check_token_ids(model, ids.to(self.host))
        if not (self.has_encoder and count == 1):
            self.chunk = config.prefill_chunk_size or sizes.chunk_length(count)
        end = max(self.end, start + count, config.max_cache_len or 0)
        if getattr(self.stock, "_is_user_defined", False) and get_device(self.place).static_shapes:
            end = max(end, self.room)
        capacity = sizes.bucket(max(end, start + sizes.round_up(count, self.chunk)), sizes.LONGEST_CHUNK)
        if end <= (limit := position_limit(model.config.get_text_config(decoder=True))):
            capacity = min(capacity, limit)
        # One size of ring serves every length of prompt, and so does one trace of the decode step.
        buffers = Buffers(self.step.windows, capacity, max(self.chunk, sizes.LONGEST_CHUNK), self.place, self.host)
        if start:
            buffers.load(self.stock)
        elif (shape := model._get_static_cache_init_shape()) is not None:
            buffers.allocate(batch, *shape, model.dtype)
        if self.has_encoder:
            buffers.cross = [None] * len(self.stock.cross_attention_cache)
            self.constants = self._encoded(kwargs["encoder_outputs"][0], kwargs.get("attention_mask"))
        return buffers

    def _encoded(self, hidden: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """The encoder's part of each step. Only a model that reads text masks what its encoder gave."""
        if self.model.main_input_name != "input_ids":
            given = {"encoder_outputs": hidden, "attention_mask": mask}
            return {name: value.to(self.place) for name, value in given.items() if value is not None}
        mask = torch.ones(hidden.shape[:2], dtype=torch.bool, device=self.host) if mask is None else mask
        length = sizes.bucket(hidden.shape[1])
        return {
            "encoder_outputs": sizes.padded(hidden.to(self.host), 1, length).to(self.place),
            "attention_mask": sizes.padded(mask.to(self.host).bool(), 1, length).to(self.place),
        }

    def _mask(self, given: Tensor | None, batch: int, capacity: int) -> Tensor:
        if given is not None:
            return sizes.padded(given.to(self.host).bool(), 1, capacity).to(self.place)
        if self.all_seen is None:
            self.all_seen = torch.ones(batch, capacity, dtype=torch.bool, device=self.host).to(self.place)
        return self.all_seen

    def _run(
        self,
        region: Region,
        buffers: Buffers,
        inputs: dict[str, Tensor],
        others: dict[str, Any],
        mask: Tensor,
        offset: int,
        real: int,
        length: int,
    ) -> Tensor:
        """One step: `real` tokens of `inputs` from `offset`, padded to `length`."""
        chunk = {
            name: sizes.padded(value.to(self.host).narrow(dim, offset, real), dim, length).to(self.place)
            for name, value in inputs.items()
            for dim in [_PER_TOKEN[name]]
        }
        start = torch.tensor(buffers.length, device="cpu").to(self.place)
        last = None if length == 1 else torch.tensor([real - 1], device="cpu").to(self.place)
        ring = buffers.ring(buffers.length + length)
        args = ({**chunk, **others}, mask, start, last, ring, buffers.pairs, buffers.cross or None)
        logits, made = as_model_call(region.shared, lambda: region.forward(self.step, args, {}))
        if any(made):
            buffers.adopt(made)
        buffers.length += real
        return logits
