"""Tiny models with random weights for each architecture of `load_gguf`, and their files."""

import copy
import math

import gguf
import torch
import transformers

from benchmarks import gguf_converter, gguf_files

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_PLAIN = {"intermediate_size": 96, "max_position_embeddings": 128}
_GROUPED = {**_PLAIN, "num_key_value_heads": 2}
_WIDE = {**_GROUPED, "head_dim": 32, "rms_norm_eps": 1e-3}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 64}
_THETA = {"rope_type": "default", "rope_theta": 500.0}
_YARN = {**_THETA, "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LINEAR = {**_WIDE, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_MROPE = {"rope_parameters": {**_THETA, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
_GEMMA = {**_WIDE, "sliding_window": 8}
_LOCAL_ROPE = {"sliding_attention": {**_THETA, "rope_theta": 100.0}}
_GEMMA4 = {**_GEMMA, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"global_head_dim": 64, "vocab_size_per_layer_input": 96, "final_logit_softcapping": 3.0}
_T5 = {"d_ff": 96, "d_kv": 32, "num_decoder_layers": 2, "decoder_start_token_id": 1}


def _rope(parameters, **more):
    return {"rope_parameters": {**parameters, **more}}


# Each has a model type, and settings that differ from its config's defaults wherever a file can say so.
MODELS = {
    "llama": ("llama", {**_WIDE, **_rope(_THETA), "tie_word_embeddings": True}),
    "llama with biases": ("llama", {**_GROUPED, "attention_bias": True, "mlp_bias": True}),
    "llama 3": (
        "llama",
        {**_WIDE, "max_position_embeddings": 2**17, **_rope(_LLAMA3, original_max_position_embeddings=8192)},
    ),
    "llama with other divisors": ("llama", {**_WIDE, **_rope(_LLAMA3, original_max_position_embeddings=32)}),
    "llama with linear scaling": ("llama", {**_WIDE, **_rope(_THETA, rope_type="linear", factor=4.0)}),
    "mistral": ("mistral", {**_WIDE, "sliding_window": None}),
    "mixtral": ("mixtral", {**_WIDE, "num_local_experts": 4}),
    "ministral 3": (
        "ministral3",
        {
            **_WIDE,
            **_rope(_YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5, beta_fast=4.0, beta_slow=0.5),
        },
    ),
    "smollm 3": ("smollm3", {**_GROUPED, "num_hidden_layers": 4}),
    "qwen 2": ("qwen2", {**_GROUPED, **_rope(_THETA)}),
    "qwen 2 moe": ("qwen2_moe", {**_GROUPED, **_SHARED}),
    "qwen 3 with yarn": ("qwen3", {**_WIDE, **_rope(_YARN)}),
    "qwen 3 with an attention factor": ("qwen3", {**_WIDE, **_rope(_YARN, attention_factor=1.5)}),
    "qwen 3 with vLLM's factor": ("qwen3", {**_WIDE, **_rope(_YARN, attn_factor=1 / (1 + 0.1 * math.log(4)))}),
    "qwen 3 moe": ("qwen3_moe", {**_WIDE, **_EXPERTS, "norm_topk_prob": True}),
    "qwen 3 next": ("qwen3_next", {**_LINEAR, **_SHARED}),
    "qwen 3.5": ("qwen3_5_text", {**_LINEAR, **_MROPE}),
    "qwen 3.5 moe": ("qwen3_5_moe_text", {**_LINEAR, **_MROPE, **_SHARED}),
    "gemma": ("gemma", _WIDE),
    "gemma 2": (
        "gemma2",
        {**_GEMMA, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma 2 of 46 layers": ("gemma2", {**_GEMMA, "query_pre_attn_scalar": 16, "num_hidden_layers": 46}),
    "gemma 3": (
        "gemma3_text",
        {
            **_GEMMA,
            "query_pre_attn_scalar": 32,
            "num_hidden_layers": 6,
            **_rope(_LOCAL_ROPE, full_attention={**_THETA, "rope_type": "linear", "factor": 8.0}),
        },
    ),
    "gemma 3 of 62 layers": ("gemma3_text", {**_GEMMA, "query_pre_attn_scalar": 16, "num_hidden_layers": 62}),
    "gemma 3n": (
        "gemma3n_text",
        {
            **_GEMMA,
            "num_hidden_layers": 25,
            "num_kv_shared_layers": 5,
            "vocab_size_per_layer_input": 96,
            "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15,
        },
    ),
    "gemma 4": (
        "gemma4_text",
        {**_GEMMA4, "hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma 4 moe": (
        "gemma4_text",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "phi 2": ("phi", {**_PLAIN, "intermediate_size": 256, "partial_rotary_factor": 0.25}),
    "phi 3 with a window": ("phi3", {**_GROUPED, "sliding_window": 8}),
    "phi 4 mini": (
        "phi3",
        {
            **_GROUPED,
            "original_max_position_embeddings": 32,
            "tie_word_embeddings": True,
            **_rope(
                _THETA,
                rope_type="longrope",
                partial_rotary_factor=0.75,
                short_factor=[1.5] * 6,
                long_factor=[1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
            ),
        },
    ),
    "lfm 2": ("lfm2", {**_GROUPED, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "minimax m2": (
        "minimax_m2",
        {**_WIDE, "num_local_experts": 4, "num_experts_per_tok": 2, **_rope(_THETA, partial_rotary_factor=0.5)},
    ),
    "nemotron": ("nemotron", _GROUPED),
    "stablelm": ("stablelm", {**_GROUPED, "use_qkv_bias": True}),
    "starcoder 2": ("starcoder2", _GROUPED),
    "falcon 7b": ("falcon", {}),
    "falcon 40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "bloom": ("bloom", {}),
    "gpt 2": ("gpt2", {"n_positions": 128}),
    "mamba": ("mamba", {}),
    "t5": ("t5", {**_T5, "num_decoder_layers": 1}),
    "flan t5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "umt5": ("umt5", {**_T5, "tie_word_embeddings": False}),
}
IDS = torch.randint(2, 96, (1, 48), generator=torch.Generator().manual_seed(0))


def make(name, **changes):
    """Its norms and biases are random too, so that one in the wrong place shows."""
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy({**SIZES, **settings, **changes}))
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    if settings.get("tie_word_embeddings") is False:  # T5's config ties them anyway
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for weight in model.state_dict().values():
        weight.normal_(0, 0.1) if weight.ndim > 1 else weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def write(model, path, format="f32", change=lambda keys, tensors: None, architecture=None, **settings):
    """`change` may edit what the converter gives. `settings` are the writer's."""
    architecture = architecture or gguf_converter.architecture_of(model)
    keys, tensors = gguf_converter.convert(model, architecture)
    change(keys, tensors)
    writer = gguf_files.writer_with(keys, path, architecture, **settings)
    writer.add_tokenizer_model("none")
    gguf_files.write(writer, tensors, format)
    return path


def unpack(path, target):
    """Writes the same file in float32, by the gguf package's own unpacking."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.get_field("general.architecture").contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0])
    values = {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}
    gguf_files.write(writer, values, "f32")
    return target


@torch.no_grad()
def logits(model, ids=IDS):
    more = {"decoder_input_ids": ids[:, :20]} if model.config.is_encoder_decoder else {}
    return model(ids, **more, use_cache=model.config.model_type.startswith("gemma3n")).logits
