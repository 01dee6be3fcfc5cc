"""A file's keys, with a record of which have been used. One that is left over makes us refuse the file."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from accelshim.adapters.weights.gguf.file import GgufFile
from accelshim.base.errors import AccelError

# Keys that change no arithmetic, whatever their value. The vocabulary's size is that of the embedding.
_HARMLESS = {"vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned"}
# Keys that change none at this value.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_feed_forward_length": 0,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "nextn_predict_layers": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "ssm.dt_b_c_rms": False,
}
_REQUIRED = object()


class Metadata:
    """Keys are named without the architecture's prefix: `block_count` for `llama.block_count`."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.used_tensors: set[str] = set()
        self._prefix = f"{file.architecture}."
        self._unused = {key.removeprefix(self._prefix) for key in file.fields if key.startswith(self._prefix)}

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key, _REQUIRED)) is _REQUIRED:
            raise AccelError(f"{self.file.path} lacks the key {self._prefix}{key}.")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        self._unused.discard(key)
        return self._value(self._prefix + key, default)

    def allow(self, key: str, *values: Any) -> None:
        """The model has no setting for this key, and acts as if it had one of these values."""
        if self._value(self._prefix + key) in values:
            self._unused.discard(key)

    def ignore(self, *keys: str) -> None:
        """These keys change nothing in this architecture."""
        self._unused.difference_update(keys)

    def refusal(self, key: str) -> AccelError:
        return AccelError(
            f"{self.file.path} sets {self._prefix}{key} to {self._value(self._prefix + key)}, which load_gguf cannot "
            "apply to this architecture. Without it the model would give other results."
        )

    def check_all_used(self) -> None:
        for key, value in _NEUTRAL.items():
            self.allow(key, value)
        if left := self._unused - _HARMLESS:
            raise self.refusal(min(left))

    def has(self, ending: str) -> bool:
        """Whether the name of any tensor ends so."""
        return any(name.endswith(ending) for name in self.file.tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.file.tensors:
            raise AccelError(f"{self.file.path} lacks the tensor {name}.")
        return self.file.tensors[name].shape

    def tensor(self, name: str) -> torch.Tensor | None:
        """The values of a tensor that goes into the config."""
        if name not in self.file.tensors:
            return None
        self.used_tensors.add(name)
        return self.file.tensors[name].read().values()

    def token_ids(self, *other_endings: str) -> dict[str, Any]:
        """A config's special tokens. An answer also ends at those of `other_endings` that the vocabulary has."""
        kinds = ("bos", "padding", "eos", "eot", "eom")
        first, padding, *ends = (self._value(f"tokenizer.ggml.{kind}_token_id") for kind in kinds)
        tokens = self._value("tokenizer.ggml.tokens", []) if other_endings else []
        ends += [tokens.index(token) for token in other_endings if token in tokens]
        ends = [end for end in dict.fromkeys(ends) if end is not None]
        eos = ends if len(ends) > 1 else next(iter(ends), None)
        return {"bos_token_id": first, "pad_token_id": padding, "eos_token_id": eos}

    def _value(self, full_key: str, default: Any = None) -> Any:
        if full_key not in self.file.fields:
            return default
        value = self.file.fields[full_key].contents()
        return float(str(np.float32(value))) if isinstance(value, float) else value  # 1e-06, not 9.99999997e-07
