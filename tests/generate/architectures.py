"""Every architecture in transformers that can generate, shrunk from its default config, against an eager twin.

`python -m tests.generate.architectures [KIND ...]` runs the sweep, with random weights, and prints a line for each.
"""

import argparse
import collections
import copy
import multiprocessing
import resource
import signal
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from accelshim import accel_report, enable_accel
from accelshim.adapters.compat.transformers import CACHE

VOCABULARY = 200
_OTHERS = {
    auto.AutoModelForSeq2SeqLM: ("t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100", "blenderbot"),
    auto.AutoModelForSpeechSeq2Seq: ("whisper", "moonshine", "speech_to_text"),
    auto.AutoModelForImageTextToText: ("llava", "gemma3", "paligemma", "mistral3", "qwen2_vl", "qwen3_vl", "qwen3_5"),
}
FAMILIES = dict.fromkeys(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.AutoModelForCausalLM) | {
    kind: family for family, kinds in _OTHERS.items() for kind in kinds
}
_SMALL = {
    64: "hidden_size d_model n_embd n_embed embed_dim emb_dim dim word_embed_proj_dim embedding_size lru_width "
    "hidden_dim attention_hidden_size adapter_in_dim out_hidden_size projection_dim mamba_d_ssm",
    48: "intermediate_size d_ff ffn_dim n_inner dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank kv_channels global_head_dim linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input index_head_dim linear_head_dim d_head",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size window_size state_size "
    "mamba_d_state ssm_state_size chunk_size mamba_chunk_size num_mel_bins input_feat_per_channel",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "encoder_num_attention_heads decoder_num_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads zero_expert_num num_key_value_heads "
    "encoder_num_key_value_heads decoder_num_key_value_heads linear_num_heads index_topk",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers num_expert_group",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}
# What a default config leaves out, or leaves in a state that does not generate.
_MISSING = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
_MISSING |= {"n_shared_experts": 1, "attn_layer_indices": [1], "indexer_n_heads": 2, "indexer_kv_heads": 1}
_MISSING |= {"indexer_head_dim": 16, "indexer_budget": 8, "indexer_compress_ratio": 2}
_SPECIAL = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zaya": {"num_experts_per_tok": 1},
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers num_decoder_layers"
_DEPTHS += " encoder_num_hidden_layers decoder_num_hidden_layers"


def shrunk(settings):
    """Smaller sizes, and two layers, or one of each kind if there are more kinds."""
    small, depth = dict(settings), next((settings[name] for name in _DEPTHS.split() if settings.get(name)), None)
    per_layer = [name for name, value in settings.items() if isinstance(value, list) and len(value) == depth]
    kinds = {repr([settings[name][i] for name in per_layer if "type" in name]): i for i in range(depth or 0)[::-1]}
    kept = sorted(kinds.values()) if len(kinds) > 1 else [0, 1]
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config") and "per_layer" not in name:
            small[name] = shrunk(value)
        elif name in per_layer and depth > 1:
            small[name] = [_SIZES.get(name, value[i]) for i in kept]
        elif type(value) is int and name in _DEPTHS.split():
            small[name] = len(kept)
        elif type(value) is int and value > 0 and name in _SIZES:
            small[name] = _SIZES[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            small[name] = None if name.startswith(("eos", "forced")) else 1 if "pad" not in name else 0
    fitted = {
        "num_key_value_heads": 2 if settings.get("num_key_value_heads") != settings.get("num_attention_heads") else 4,
        "head_dim": 8 if "qk_rope_head_dim" in settings else 16,
        "qk_head_dim": 16,
        "mamba_n_heads": 4 * settings.get("mamba_expand", 2) // (2 if settings.get("mamba_d_ssm") else 1),
        "mamba_d_head": 16,
        "num_heads": 8 if "expand" in settings else 4,
        "num_kv_shared_layers": 0,
        "is_decoder": settings.get("is_encoder_decoder") is not True,
        "initializer_range": 0.2,
        "init_std": 0.2,
        "image_size": 8,
        "patch_size": 4,
        "max_source_positions": 10,
    }
    small |= {name: value for name, value in fitted.items() if settings.get(name) is not None}
    small |= {name: value for name, value in _MISSING.items() if settings.get(name, 0) is None}
    for name in ("per_layer_config", "suppress_tokens", "begin_suppress_tokens"):
        small.pop(name, None)
    return small


def build(kind):
    default = transformers.AutoConfig.for_model(kind)
    config = type(default).from_dict(shrunk(default.to_dict()) | _SPECIAL.get(kind, {}))
    torch.manual_seed(0)
    model = FAMILIES[kind].from_config(config, dtype=torch.float32).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0, suppress_tokens=None, begin_suppress_tokens=None)
    model.generation_config.cache_implementation, model.generation_config.use_cache = None, True
    if config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = 1
    return model


def calls(model, beams):
    """Two beams; two rows of unequal length; and then a longer turn on the cache that those left."""
    ids = torch.randint(5, VOCABULARY, (2, 11), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(11) >= torch.tensor([[0], [3]])).long()
    inputs = {"input_ids": ids * mask, "attention_mask": mask}
    if model.main_input_name in ("input_features", "input_values"):
        shape = {"whisper": (2, 8, 20), "moonshine": (2, 2000)}.get(model.config.model_type, (2, 20, 8))
        inputs = {model.main_input_name: torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    settings = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    if beams:
        yield model.generate(**{name: value[:1] for name, value in inputs.items()}, **settings, num_beams=2)
    yield (first := model.generate(**inputs, **settings))
    if not model.config.is_encoder_decoder and isinstance(first.get(CACHE), transformers.DynamicCache):
        more = torch.cat([first.sequences, ids], 1)
        mask = torch.cat([mask, mask.new_ones(2, more.shape[1] - 11)], 1)
        yield model.generate(more, attention_mask=mask, **{CACHE: first[CACHE]}, **settings)


def takes_beams(model):
    try:
        return bool(next(calls(model, beams=True)))
    except Exception:
        return False


def verdict(kind, **options):
    """One of "compiles", "partly", "eager", "WRONG", "CRASH" and "no stock", and a reason."""
    try:
        twin, expected = build(kind), []
        model = copy.deepcopy(twin)
        beams = takes_beams(copy.deepcopy(twin))
        expected.extend(calls(twin, beams))
    except Exception as error:
        if not locals().get("expected"):
            return "no stock", f"{type(error).__name__}: {error}"
    try:
        ours = [result for _, result in zip(expected, calls(enable_accel(model, **options), beams), strict=False)]
    except Exception as error:
        return "CRASH", f"{type(error).__name__}: {error}"
    for mine, theirs in zip(ours, expected, strict=True):
        a, b = (torch.stack(result.logits).nan_to_num(neginf=0).clamp(min=-1e9) for result in (mine, theirs))
        if not torch.equal(mine.sequences, theirs.sequences) or not (a - b).norm() <= 1e-4 * b.norm():
            return "WRONG", f"relative error {(a - b).norm() / b.norm():.1e}"
    report = accel_report(model).to_dict()
    if not report["eager_calls"] and not report["fallbacks"]:
        return "compiles", ""
    reasons = report["fallbacks"] + [note for note in report["notes"] if not note["reason"].startswith("traced")]
    return "partly" if report["compiled_calls"] else "eager", reasons[0]["reason"]


def _alone(job):
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))  # a size that was not shrunk must not take the machine
    signal.signal(signal.SIGALRM, lambda *_: (_ for _ in ()).throw(TimeoutError("over five minutes")))
    signal.alarm(300)
    return job[0], *verdict(job[0], target=job[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=list(FAMILIES))
    parser.add_argument("--target", default="native")
    parser.add_argument("--jobs", type=int, default=2)
    args, counts = parser.parse_args(), collections.Counter()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    verdict("llama", target="torch")  # each child then starts with everything imported
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=1) as pool:
        for kind, outcome, reason in pool.imap(_alone, [(kind, args.target) for kind in args.kinds]):
            counts[outcome] += 1
            print(f"{kind:28}{outcome:10}{' '.join(reason.split())[:200]}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] + counts["CRASH"]))


if __name__ == "__main__":
    main()
