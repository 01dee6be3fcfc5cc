"""Every architecture in transformers that can generate, and the common encoders, shrunk and held to an eager twin.

`python -m tests.generate.architectures [KIND ...]` runs the sweep, with random weights, and prints a line for each.
"""

import argparse
import collections
import copy
import functools
import math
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

VOCABULARY, LIMIT = 200, 40
_OTHERS = {
    auto.AutoModelForSeq2SeqLM: ("t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100", "blenderbot"),
    auto.AutoModelForSpeechSeq2Seq: ("whisper", "moonshine", "speech_to_text"),
    auto.AutoModelForImageTextToText: ("llava", "gemma3", "paligemma", "mistral3", "qwen2_vl", "qwen3_vl", "qwen3_5"),
}
FAMILIES = dict.fromkeys(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.AutoModelForCausalLM) | {
    kind: family for family, kinds in _OTHERS.items() for kind in kinds
}
_ENCODERS = "bert roberta xlm-roberta distilbert albert electra deberta deberta-v2 mpnet modernbert"
_HEADS = {
    "": (auto.AutoModel, "t5 clip_text_model qwen3"),
    "sequence": (auto.AutoModelForSequenceClassification, _ENCODERS + " llama gpt2 qwen3"),
    "token": (auto.AutoModelForTokenClassification, "bert distilbert deberta-v2"),
    "masked": (auto.AutoModelForMaskedLM, "bert roberta modernbert"),
    "answer": (auto.AutoModelForQuestionAnswering, "bert distilbert"),
}
FAMILIES |= {f"{kind}:{head}": family for head, (family, kinds) in _HEADS.items() for kind in kinds.split()}
FAMILIES["t5:"] = auto.AutoModelForTextEncoding
_SMALL = {
    64: "hidden_size d_model n_embd n_embed embed_dim emb_dim dim word_embed_proj_dim embedding_size lru_width "
    "hidden_dim attention_hidden_size adapter_in_dim out_hidden_size projection_dim mamba_d_ssm pooler_hidden_size",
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
    LIMIT: "max_position_embeddings n_positions max_target_positions max_seq_len n_ctx",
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
    name, is_encoder, _ = kind.partition(":")
    default = transformers.AutoConfig.for_model(name)
    settings = shrunk(default.to_dict()) | _SPECIAL.get(name, {})
    if is_encoder and "is_decoder" in settings:
        settings["is_decoder"] = False
    if is_encoder and settings.get("pad_token_id") is None:  # by which a decoder's head finds each row's last token
        settings["pad_token_id"] = 0
    torch.manual_seed(0)
    model = FAMILIES[kind].from_config(type(default).from_dict(settings), dtype=torch.float32).eval()
    if not is_encoder:
        config = model.generation_config
        config.update(eos_token_id=None, pad_token_id=0, suppress_tokens=None, begin_suppress_tokens=None)
        config.cache_implementation, config.use_cache = None, True
        if model.config.is_encoder_decoder:
            config.decoder_start_token_id = 1
    return model


def inputs_of(model, batch, length):
    """Rows of text, all but the first padded on the left; or of sound. And the text again, as labels."""
    draw = torch.Generator().manual_seed(length)
    ids = torch.randint(5, VOCABULARY, (batch, length), generator=draw)
    mask = (torch.arange(length) >= 3 * torch.arange(batch)[:, None]).long()
    if model.main_input_name in ("input_features", "input_values"):
        shape = {"whisper": (8, 20), "moonshine": (2000,)}.get(model.config.model_type, (20, 8))
        return {model.main_input_name: torch.randn(batch, *shape, generator=draw)}, ids
    return {"input_ids": ids * mask, "attention_mask": mask}, ids.masked_fill(mask == 0, -100)


def forward(model, batch, length):
    """Its first result at each position, and its loss if it has one."""
    inputs, labels = inputs_of(model, batch, length)
    if "Classification" in (name := type(model).__name__):
        inputs["labels"] = labels[:, -1] % 2 if "Sequence" in name else labels.clamp(max=1)
    elif model.can_generate() or "MaskedLM" in name:
        inputs["labels"] = labels
    with torch.no_grad():
        return [value for value in model(**inputs).values() if isinstance(value, torch.Tensor)][:2]


def generated(model, batch, length, turns=1, **more):
    """The tokens and the logits of a plain `generate`, and of further turns on the cache that it left."""
    inputs, _ = inputs_of(model, batch, length)
    settings = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, **settings, **more)
    found = [output.sequences, *output.logits]
    if turns > 1 and not model.config.is_encoder_decoder and isinstance(output.get(CACHE), transformers.DynamicCache):
        ids = torch.cat([output.sequences, inputs["input_ids"][:1].expand(batch, -1)], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - length), value=1)
        output = model.generate(ids, attention_mask=mask, **{CACHE: output[CACHE]}, **settings)
        found += [output.sequences, *output.logits]
    return found


# Each call, and whether it differs from an earlier one only in its sizes.
CALLS = [
    (functools.partial(forward, batch=2, length=27), False),
    (functools.partial(forward, batch=2, length=11), True),
    (functools.partial(forward, batch=3, length=LIMIT), True),
    (functools.partial(generated, batch=2, length=11, turns=2), False),
    (functools.partial(generated, batch=2, length=11, num_beams=2), False),
    (functools.partial(generated, batch=3, length=14, turns=2), True),
]


def verdict(kind, calls=CALLS, **options):
    """One of "compiles", "retraces", "partly", "eager", "WRONG", "CRASH" and "no stock", and a reason."""
    try:
        twin = build(kind)
        model = enable_accel(copy.deepcopy(twin), **options)
    except Exception as error:
        return "no stock", f"{type(error).__name__}: {error}"
    ran, refusal, again = 0, "", ""
    for call, is_new_size in calls:
        if call.func is generated and ":" in kind:
            continue
        try:
            expected = call(twin)
        except Exception as error:
            refusal = f"{type(error).__name__}: {error}"
            continue
        before = accel_report(model).to_dict()
        try:
            ours, ran = call(model), ran + 1
        except Exception as error:
            return "CRASH", f"{type(error).__name__}: {error}"
        if (error := max(map(_error, ours, expected))) > 1e-4 or len(ours) != len(expected):
            return "WRONG", f"relative error {error:.1e} in {call.func.__name__}{call.keywords}"
        report = accel_report(model).to_dict()
        if is_new_size and before["traces"] and any(report[name] > before[name] for name in ("traces", "builds")):
            new = [note["reason"] for note in report["notes"] if note not in before["notes"]]
            again = again or f"{call.func.__name__}{call.keywords}: {new[0] if new else 'a build'}"
    if not ran:
        return "no stock", refusal
    if not report["eager_calls"] and not report["fallbacks"]:
        apart = [note["reason"] for note in report["notes"] if "block by block" in note["reason"]]
        return ("retraces", again) if again else ("compiles", "".join(apart[:1]))
    notes = [note for note in report["notes"] if not note["reason"].startswith(("traced", "each"))]
    return "partly" if report["compiled_calls"] else "eager", (report["fallbacks"] + notes)[0]["reason"]


def _error(ours, theirs):
    if ours.shape != theirs.shape or not theirs.is_floating_point():
        return 0.0 if torch.equal(ours, theirs) else math.inf
    a, b = (tensor.double().nan_to_num(1e9, 0, 0).clamp(min=-1e9) for tensor in (ours, theirs))
    return float((a - b).norm() / b.norm().clamp(min=1e-12))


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
    verdict("bert:sequence")  # each child then starts with everything imported
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=1) as pool:
        for kind, outcome, reason in pool.imap(_alone, [(kind, args.target) for kind in args.kinds]):
            counts[outcome] += 1
            print(f"{kind:28}{outcome:10}{' '.join(reason.split())[:220]}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] + counts["CRASH"]))


if __name__ == "__main__":
    main()
