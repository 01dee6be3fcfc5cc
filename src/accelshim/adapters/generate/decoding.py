"""One call of a model with a cache, as passes of a few fixed shapes: padding and splitting it, and undoing both."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.modeling_outputs import BaseModelOutput

from accelshim.adapters.compat import transformers as compat
from accelshim.adapters.generate import encoder, sizes
from accelshim.adapters.generate.cache.buffers import Buffers
from accelshim.adapters.generate.forward_pass import ForwardPass, model_output
from accelshim.adapters.generate.host import host_for
from accelshim.adapters.generate.whole_model import WholeModel
from accelshim.base.errors import CompileError
from accelshim.devices import get_device

# What has an entry for each token, and along which dimension. The tokens themselves come first.
_TOKENS = ("input_ids", "inputs_embeds")
_BESIDE_TOKENS = ("position_ids", "token_type_ids", "mm_token_type_ids")
_IGNORED_LABEL = -100
_OURS_TO_SET = (compat.CACHE, "use_cache", "return_dict")


@dataclasses.dataclass
class Route:
    """How a model, as it is now, runs. None for `prefill` or `decode` stands for block by block."""

    prefill: WholeModel | None
    decode: WholeModel | None
    windows: tuple[int, ...]
    is_stock: bool  # no code of the user's runs in it
    pads: bool  # a prompt may be padded and split
    has_plain_masks: bool
    is_recurrent: bool
    is_unproven: bool  # transformers does not say that it works with a padded cache


@dataclasses.dataclass
class Outlook:
    """What is known of the calls to come on one cache."""

    end: int = 0  # the most tokens that it will hold; 0 if that is not known
    reserves_all: bool = False  # room for all of those is made at once
    continues: bool = True  # False for a cache that the caller did not ask for
    chunk: int | None = None  # the caller's own length for the pieces of a prompt
    beams: int = 1  # each prompt comes in this many equal rows
    reads_last_logits: bool = False


class Plan(NamedTuple):
    """How one call runs: in passes of these lengths, on buffers of this capacity."""

    pads: bool
    chunks: list[int]
    capacity: int


class Call:
    """The keywords of one call of the model, sorted by what can be done with each."""

    def __init__(self, model: Any, keywords: dict[str, Any]) -> None:
        has_encoder = model.config.is_encoder_decoder
        prefix = "decoder_" * has_encoder
        rest = {name: value for name, value in keywords.items() if _matters(name, value)}
        dims = {**{prefix + name: 1 for name in _TOKENS}, **{prefix + name: -1 for name in _BESIDE_TOKENS}, "labels": 1}
        self.per_token = {name: (rest.pop(name), dim) for name, dim in dims.items() if name in rest}
        self.mask = rest.pop(prefix + "attention_mask", None)
        self.encoder_outputs = rest.pop("encoder_outputs", None) if has_encoder else None
        self.encoder_mask = rest.pop("attention_mask", None) if self.encoder_outputs is not None else None
        self.others = rest
        # Such as an image: it is not known how to pad or split these, so the call keeps its length.
        self.unknown = [name for name, value in rest.items() if not isinstance(value, bool | int | float | str)]
        self.has_tokens = sum(prefix + name in self.per_token for name in _TOKENS) == 1 or (
            has_encoder and list(self.per_token) == ["labels"]
        )
        tokens = next(iter(self.per_token.values()))[0] if self.has_tokens else None
        self.batch, self.count = tokens.shape[:2] if isinstance(tokens, Tensor) and tokens.ndim > 1 else (0, 0)

    def why_not(self, length: int) -> str | None:
        """`length` is the number of tokens in the cache."""
        if not self.batch or not self.count:
            return "it is not given one batch of tokens"
        if any(
            not isinstance(value, Tensor) or value.shape[dim] != self.count for value, dim in self.per_token.values()
        ):
            return "its inputs do not all have one entry for each token"
        if self.mask is not None and getattr(self.mask, "shape", None) != (self.batch, length + self.count):
            return "its attention mask is not one value for each token so far"
        return None

    def without_copies(self, copies: int) -> Call | None:
        """The call with one row of each `copies`, if those are equal."""
        encoded = {} if self.encoder_outputs is None else self.encoder_outputs
        if self.unknown or self.batch % copies or not isinstance(encoded, dict):
            return None
        if any(dim != 1 and value.ndim != 2 for value, dim in self.per_token.values()):
            return None  # positions on several axes have their rows further in
        masks = [mask for mask in (self.mask, self.encoder_mask) if mask is not None]
        for value in (*(value for value, _ in self.per_token.values()), *masks, *encoded.values()):
            if not isinstance(value, Tensor) or len(value) != self.batch:
                return None
            if not all(torch.equal(value[::copies], value[row::copies]) for row in range(1, copies)):
                return None

        def thin(value: Any) -> Any:
            return None if value is None else value[::copies].clone(memory_format=torch.contiguous_format)

        call = copy.copy(self)
        call.per_token = {name: (thin(value), dim) for name, (value, dim) in self.per_token.items()}
        call.batch, call.mask, call.encoder_mask = self.batch // copies, thin(self.mask), thin(self.encoder_mask)
        if encoded:
            call.encoder_outputs = type(encoded)(**{name: thin(value) for name, value in encoded.items()})
        return call


class Decoding:
    """The calls of one model on one cache. It holds neither the cache nor, between calls, the model."""

    def __init__(self, buffers: Buffers, route: Route, outlook: Outlook) -> None:
        self.buffers, self.route, self.outlook = buffers, route, outlook
        self.place, self.host = buffers.place, host_for(buffers.place)
        self.twin: Any = None  # the cache as stock's code left it, if the last call was a prompt that was compared
        self.unknown_shapes: Any = None  # of the last single token's unknown inputs
        self._whole: ForwardPass | None = None
        self._of_encoder: tuple[Any, dict[str, Tensor]] = (None, {})
        self._no_padding: Tensor | None = None
        self._longest = 0

    def release(self) -> None:
        """Drop what holds only for as long as no code of the user's runs."""
        self._whole, self._of_encoder, self.twin = None, (None, {}), None

    def plan(self, model: Any, call: Call) -> Plan:
        buffers, outlook, count, start = self.buffers, self.outlook, call.count, self.buffers.length
        pads, chunks = count > 1 and self.route.pads and not call.unknown, [count]
        if pads and "labels" in call.per_token:  # a loss is of the whole text
            chunks = [sizes.bucket(count)]
        elif pads:
            chunks = sizes.chunk_lengths(count, self.place, outlook.chunk, continues=start > 0)
        needed = start + count
        if needed <= buffers.capacity:
            return Plan(pads, chunks, buffers.capacity)
        text = model.config.get_text_config(decoder=True)
        wanted = needed + sizes.LOOKAHEAD * outlook.continues
        if outlook.end >= needed:
            wanted = outlook.end if outlook.reserves_all else min(outlook.end, wanted)
        elif get_device(self.place).static_shapes:
            wanted = buffers.room or wanted  # its length was chosen to serve many calls
        if outlook.continues and self.route.decode:
            wanted = max(wanted, sizes.free_tokens(text, call.batch, compat.key_heads(model)))
        capacity = sizes.cache_length(max(wanted, start + sum(chunks)))
        return Plan(pads, chunks, sizes.within_positions(capacity, needed, text))

    def forward(self, model: Any, call: Call, plan: Plan, cache: Any) -> Any:
        """What the model's `forward` gives. The prompt of a beam search is computed once, not for each beam."""
        beams, route = self.outlook.beams, self.route
        is_shared = beams > 1 and not self.buffers.length and route.pads and route.has_plain_masks
        if is_shared and (single := call.without_copies(beams)):
            logits, rest = self._passes(model, single, plan)
            logits = logits.repeat_interleave(beams, 0)
            self.buffers.repeat_rows(beams)
        else:
            logits, rest = self._passes(model, call, plan)
        hidden = {} if call.encoder_outputs is None else _encoder_fields(call.encoder_outputs)
        return model_output(rest, logits=logits, **{compat.CACHE: cache}, **hidden)

    def _passes(self, model: Any, call: Call, plan: Plan) -> tuple[Tensor, Any]:
        """The logits, and the last result of the last pass."""
        buffers, count, start, (pads, chunks, _) = self.buffers, call.count, self.buffers.length, plan
        whole = self._whole = self._whole or ForwardPass(model, buffers.windows)
        others = {**call.others, **self._encoder_inputs(whole, call)}
        encoded = others.get("encoder_outputs", others.get("encoder_hidden_states"))
        slots = encoded.shape[1] if isinstance(encoded, Tensor) else 0
        encoder_length = slots if call.encoder_outputs is None else call.encoder_outputs[0].shape[1]
        self._reserve(model, call, plan, (encoder_length, slots))
        keep = others.get("logits_to_keep", 0)
        only_last = not call.unknown and (keep == 1 or (self.outlook.reads_last_logits and not keep))
        if pads and keep and not only_last:
            others["logits_to_keep"] = 0
        as_given = bool(call.unknown) or (count > 1 and not pads and not self.route.has_plain_masks)
        mask, pieces = None, []
        for chunk in chunks:
            offset, length = buffers.length - start, min(chunk, buffers.capacity - buffers.length)
            real = min(length, count - offset)
            if mask is None or not self.route.has_plain_masks:
                mask = self._mask(call, buffers.length + real, as_given)
            arguments = {
                "inputs": {**self._cut(call, offset, real, length), **others},
                "mask": mask,
                "start": torch.tensor(buffers.length, device="cpu").to(self.place),
                "last": torch.tensor([real - 1], device="cpu").to(self.place) if only_last and length > 1 else None,
                "ring": buffers.ring(buffers.length + length),
                "buffers": buffers.pairs(),
                "cross": [cross.pair for cross in buffers.cross],
            }
            if buffers.has_states:
                arguments["states"] = buffers.states()
            if mask.shape[1] != buffers.capacity:
                arguments["capacity"] = buffers.capacity
            logits, pairs, *later = self._pass(whole, arguments, call, length)
            states, rest = later or ({}, None)  # the passes of format-1 packages return neither
            is_cut = (length > real or len(chunks) > 1) and not self.outlook.reads_last_logits
            if is_cut and rest and (extra := set(next(iter(rest.values()))) - {"loss"}):
                raise CompileError(f"it is not known how to take the padding out of its output {min(extra)}")
            buffers.advance(real, pairs, encoder_length)
            buffers.set_states(states)
            pieces.append(logits[:, :real] if length > real and not only_last else logits)
        if pads and not only_last:
            logits = torch.cat(pieces, 1)[:, -keep:].contiguous()
        return logits, rest

    def _pass(self, whole: ForwardPass, arguments: dict[str, Any], call: Call, length: int) -> Any:
        is_first = length > 1 or None in arguments["cross"] or (self.buffers.has_states and not self.buffers.length)
        program = self.route.prefill if is_first else self.route.decode
        if program is None or call.unknown or "labels" in call.per_token:
            return whole.forward(**arguments)
        return program(whole, arguments, varies=bool(arguments["cross"]) and encoder.reads_text(whole.model))

    def _reserve(self, model: Any, call: Call, plan: Plan, encoder_sizes: tuple[int, int]) -> None:
        buffers, (_, chunks, capacity) = self.buffers, plan
        if buffers.is_loaded and call.count == 1 and capacity == buffers.capacity and not call.unknown:
            return
        has_ring = self.route.has_plain_masks and not call.unknown
        self._longest = max(self._longest, *chunks, self.outlook.chunk or 0, sizes.LONGEST_CHUNK)
        buffers.reserve(capacity, self._longest if has_ring else capacity, encoder_sizes)
        if not buffers.length and (heads := compat.key_heads(model)) is not None:
            buffers.allocate(call.batch, *heads, model.dtype)

    def _encoder_inputs(self, whole: ForwardPass, call: Call) -> dict[str, Tensor]:
        if (outputs := call.encoder_outputs) is None:
            return {}
        if self._of_encoder[0] is not outputs:
            named = outputs if isinstance(outputs, dict) else BaseModelOutput(outputs[0])
            whole.encoder_output = type(named)
            self._of_encoder = outputs, encoder.pass_inputs(whole.model, named, call.encoder_mask)
        return self._of_encoder[1]

    def _mask(self, call: Call, end: int, as_given: bool) -> Tensor:
        """For the tokens up to `end`. A causal mask hides the slots after those; for any other, this one does."""
        capacity = self.buffers.capacity
        # Given a prompt's mask of ones and then zeros, transformers would drop it, and that would need another trace.
        hides_nothing = call.mask is None or (call.count > 1 and bool(call.mask.to(self.host).all()))
        if hides_nothing and self.route.has_plain_masks and not as_given:
            if self._no_padding is None or self._no_padding.shape != (call.batch, capacity):
                self._no_padding = torch.ones(call.batch, capacity, dtype=torch.bool, device=self.host).to(self.place)
            return self._no_padding
        if call.mask is None and not any(self.buffers.attention):  # such a model may multiply its tokens by the mask
            return torch.ones(call.batch, call.count, dtype=torch.long, device=self.place)
        mask = torch.ones(call.batch, end, dtype=torch.long, device=self.host) if call.mask is None else call.mask
        if as_given:
            return mask.to(self.place)
        mask = mask.to(self.host).bool()
        return sizes.padded(mask if self.route.has_plain_masks else mask[:, :end], 1, capacity).to(self.place)

    def _cut(self, call: Call, offset: int, real: int, length: int) -> dict[str, Tensor]:
        """`real` tokens from `offset`, and padding up to `length`."""
        pieces = {}
        for name, (value, dim) in call.per_token.items():
            if not (length == 1 and value.shape[1] == value.stride(0) == 1):  # the usual token goes as it comes
                fill = _IGNORED_LABEL if name == "labels" else 0
                value = sizes.padded(value.to(self.host).narrow(dim, offset, real), dim, length, fill)
            pieces[name] = value.to(self.place)
        return pieces


def _matters(name: str, value: Any) -> bool:
    """`generate` hands on the tokenizer that it was given for `stop_strings`, and an empty table of images."""
    idle = value is None or isinstance(value, PreTrainedTokenizerBase) or (type(value) is dict and not value)
    return not idle and name not in _OURS_TO_SET


def _encoder_fields(outputs: Any) -> dict[str, Any]:
    named = outputs if isinstance(outputs, dict) else {"last_hidden_state": outputs[0]}
    return {f"encoder_{name}": value for name, value in named.items()}
