"""llama.cpp as a peer of `generate`: the same weights as a GGUF file, and a greedy loop of model steps alone.

It needs `pip install --no-binary llama-cpp-python llama-cpp-python gguf`, which builds it for this CPU.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def missing() -> str | None:
    return next((name for name in ("llama_cpp", "gguf") if importlib.util.find_spec(name) is None), None)


def generator(model: Any, ids: torch.Tensor, count: int, folder: Path) -> Callable[[], torch.Tensor]:
    """For a Llama with tied embeddings, and one sequence."""
    import llama_cpp

    path = folder / "model.gguf"
    _write(model, path)
    threads, vocabulary = torch.get_num_threads(), model.config.vocab_size
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    llama = llama_cpp.Llama(str(path), n_ctx=ids.shape[1] + count, **settings)

    def generate() -> torch.Tensor:
        llama.reset()
        tokens = pending = ids[0].tolist()
        for _ in range(count):
            llama.eval(pending)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (vocabulary,))
            pending = [int(logits.argmax())]
            tokens = tokens + pending
        return torch.tensor([tokens])

    return generate


def _write(model: Any, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    weights = {"token_embd": model.model.embed_tokens.weight, "output_norm": model.model.norm.weight}
    for index, layer in enumerate(model.model.layers):
        weights |= {f"blk.{index}.{theirs}": layer.get_submodule(ours).weight for ours, theirs in _NAMES.items()}
    for name, weight in weights.items():
        if name.endswith(("attn_q", "attn_k")):  # its RoPE pairs neighbours, where transformers' pairs halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 2 and weight.dtype is torch.bfloat16:
            raw = weight.detach().view(torch.uint8).numpy()
            writer.add_tensor(f"{name}.weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(f"{name}.weight", weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
