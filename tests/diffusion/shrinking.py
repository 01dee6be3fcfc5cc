"""Small configs for diffusers' model classes, made from their defaults, and inputs that they may accept."""

import inspect
import itertools
import re

import torch

FEATURES, TOKENS = 32, 6
_HEADS = re.compile(r"(^|_)(n|num_\w*|n_\w*)heads$|^dit_heads$")
_DEPTH = re.compile(r"(layers|depth|num_\w*blocks|_per_block|num_res_blocks)$")
_WIDTH = re.compile(r"(dim|dim2|dim_t5|dims|size|channels?|features|_ch|^ch|d_model|d_ff|_dim_in|_dim_out)$")
_NO_WIDTH = re.compile(
    r"head|axes|rope|patch|kernel|sample_size|^in_channels|^out_channels|^in_dim|^out_dim|image_size|input_size"
)
_HIDDEN = ("hidden_size", "dim", "dit_dim", "embed_dim", "model_dim", "token_dim")

# What the rules below get wrong, or a default leaves out.
CONFIGS = {
    "AudioLDM2ProjectionModel": {"text_encoder_dim": 32, "text_encoder_1_dim": 32, "langauge_model_dim": 16},
    "AuraFlowTransformer2DModel": {"num_mmdit_layers": 2, "attention_head_dim": 16, "caption_projection_dim": 32},
    "AutoencoderKLHunyuanImage": {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "layers_per_block": 1}
    | {"block_out_channels": (32, 64), "spatial_compression_ratio": 2, "sample_size": 32},
    "AutoencoderKLMochi": {"encoder_block_out_channels": (32,) * 4, "decoder_block_out_channels": (32,) * 4},
    "AutoencoderOobleck": {"encoder_hidden_size": 8, "decoder_channels": 8, "decoder_input_channels": 4},
    "AutoencoderKLQwenImage21": {"base_dim": 8, "decoder_base_dim": 8},
    "AutoencoderTiny": {"encoder_block_out_channels": (16,) * 4, "decoder_block_out_channels": (16,) * 4},
    "DreamLiteTransformer2DModel": {"in_channels": 32, "cross_attention_dim": 32},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2, "text_embed_dim": 32},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "in_channels": 4, "caption_channels": [32, 32]}
    | {"axes_dims_rope": (64, 32, 32), "llama_layers": [0, 1, 0, 1]},
    "HunyuanDiT2DControlNetModel": {
        "in_channels": 4,
        "patch_size": 2,
        "sample_size": 8,
        "transformer_num_layers": 6,
        "hidden_size": 176,
    }
    | {"text_len": TOKENS, "text_len_t5": TOKENS, "use_style_cond_and_image_meta_size": False},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2, "sample_size": 8, "num_layers": 4, "hidden_size": 176}
    | {"text_len": TOKENS, "text_len_t5": TOKENS, "use_style_cond_and_image_meta_size": False},
    "LatteTransformer3DModel": {"in_channels": 4, "out_channels": 8, "patch_size": 2, "sample_size": 8}
    | {"norm_type": "ada_norm_single", "caption_channels": 32, "cross_attention_dim": 176, "video_length": 3},
    "LuminaNextDiT2DModel": {"hidden_size": 32, "num_kv_heads": 2, "multiple_of": 16},
    "PriorTransformer": {"num_embeddings": TOKENS},
    "StableCascadeUNet": {"block_out_channels": (32, 32), "num_attention_heads": (2, 2)},
    "TransformerTemporalModel": {"in_channels": 32},
    "UNet1DModel": {"block_out_channels": (32, 32, 64), "extra_in_channels": 16},
    "UNetSpatioTemporalConditionModel": {"num_attention_heads": (2,) * 4, "projection_class_embeddings_input_dim": 96},
    "UNet3DConditionModel": {"attention_head_dim": 16},
    "I2VGenXLUNet": {"attention_head_dim": 8},
    "Kandinsky3UNet": {"groups": 4, "attention_head_dim": 8, "layers_per_block": 1},
    "UVit2DModel": {"in_channels": 32, "block_num_heads": 2, "micro_cond_embed_dim": 5 * 32, "hidden_size": 32},
    "WanVACETransformer3DModel": {"vace_layers": [0, 1]},
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": (1,)},
    "CogVideoXTransformer3DModel": {
        "sample_width": 8,
        "sample_height": 8,
        "sample_frames": 9,
        "max_text_seq_length": 6,
    },
    "ConsisIDTransformer3DModel": {"sample_width": 8, "sample_height": 8, "sample_frames": 9, "max_text_seq_length": 6},
    "LTX2VideoTransformer3DModel": {"audio_cross_attention_dim": 128},
    "UNetMotionModel": {"cross_attention_dim": 32},
    "PixArtTransformer2DModel": {"sample_size": 8},
    "Transformer2DModel": {"in_channels": 32, "cross_attention_dim": 32},
    "StableAudioProjectionModel": {"text_encoder_dim": 32, "conditioning_dim": 16, "min_value": 0, "max_value": 9},
    "OmniGenTransformer2DModel": {"pad_token_id": 0, "hidden_size": 32}
    | {"rope_scaling": {"long_factor": [1.0] * 8, "short_factor": [1.0] * 8, "type": "su"}},
    "MMAudioVocoder": {"upsample_initial_channel": 128},
    "AutoencoderRAE": {"encoder_hidden_size": 128, "encoder_input_size": 28, "image_size": 32},
    "PH3ImageTextConnector": {"hidden_state_indices": (0,)},
    "ControlNetUnionModel": {"addition_time_embed_dim": 8},
    "AutoencoderSAME": {"encoder_channels": 16, "dim_heads": 16},
    **{f"Kandinsky{name}Transformer3DModel": {"model_dim": 128} for name in ("5", "6", "6SR", "S2V")},
}


def defaults(cls):
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def shrunk(cls):
    """Two heads of the real size, two layers, and FEATURES for any other large width."""
    config, small = defaults(cls), {}
    heads = next((value for name, value in config.items() if _HEADS.search(name) and type(value) is int), None)
    head = next((config[name] for name in ("attention_head_dim", "head_dim") if type(config.get(name)) is int), None)
    hidden = next((config[name] for name in _HIDDEN if type(config.get(name)) is int), None)
    head = head or (hidden // heads if heads and hidden else None)
    inner = heads * head if heads and head else None
    for name, value in config.items():
        follows_heads = name in (*_HIDDEN, "cross_attention_dim", "caption_projection_dim")
        if type(value) is int and _HEADS.search(name):
            small[name] = 2
        elif type(value) is int and _DEPTH.search(name):
            small[name] = min(value, 1 if "per_block" in name or "res_" in name else 2)
        elif type(value) is int and value == inner and follows_heads:
            small[name] = 2 * head
        elif type(value) is int and _WIDTH.search(name) and not _NO_WIDTH.search(name):
            small[name] = FEATURES if value > 128 or name in ("ch", "channels", "base_dim", "base_channels") else value
        elif isinstance(value, tuple | list) and value and all(type(each) is int for each in value):
            if _DEPTH.search(name):
                small[name] = type(value)(min(each, 1) for each in value)
            elif name.endswith("channels") and max(value) > 128:
                unit = max(min(each for each in value if each >= 64) // 32, 1)
                small[name] = type(value)(max(each // unit // 32, 1) * 32 if each >= 64 else each for each in value)
    return small | CONFIGS.get(cls.__name__, {})


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _main_inputs(model):
    config = getattr(model, "config", {})
    names = ["in_channels", "in_visual_dim", "io_channels", "audio_channels"]
    names += ["latent_channels", "latent_dim", "num_mels"]
    channels = next((config[name] for name in names if config.get(name)), 3)
    if hasattr(model, "decode"):
        shapes = [(32, 32), (9, 32, 32), (7, 32, 32), (17, 64, 64), (1, 32, 32), (4096,)]
        return [_noise(1, each, *shape) for each in dict.fromkeys((channels, 3, 1, 2)) for shape in shapes]
    shapes = [(channels, 8, 8), (16, channels), (channels, 3, 8, 8), (3, channels, 8, 8), (channels, 64)]
    shapes += [(3, 8, 8, channels), (channels, 64, 64), (TOKENS, FEATURES), (FEATURES,)]
    return [_noise(1, *shape) for shape in shapes]


def _others(model, main):
    """What each argument may be. Those in the first group are tried left out as well."""
    config = getattr(model, "config", {})
    text, pooled, mask = _noise(1, TOKENS, FEATURES), _noise(1, FEATURES), (torch.arange(TOKENS) < 4)[None]
    widths = dict.fromkeys([FEATURES, config.get("cross_attention_dim"), config.get("hidden_size")])
    texts = [_noise(1, TOKENS, width) for width in widths if type(width) is int]
    axes, time, size = len(config.get("axes_dims_rope", "thw")), torch.tensor([3.0]), torch.tensor([[8.0, 8.0]])

    def places(count):
        grid = torch.arange(count * axes).view(count, axes).float() % 4
        return [grid, grid[None]]

    picture = _noise(1, 3, 64, 64)
    groups = {
        "timestep timestep_r r_timestep timestep_ratio t decoder_noise_time": [time, time.long(), time[None]],
        "encoder_hidden_states": [*texts, [text[0]], None],
        "pooled_projections pooled_text_emb proj_embedding": [pooled, None],
        "encoder_attention_mask encoder_mask text_embedding_mask encoder_attention_mask_2": [mask, mask.long()],
        "text_embedding_mask_t5": [mask],
        "encoder_hidden_states_t5 encoder_hidden_states_2 audio_encoder_hidden_states text_bth": [text],
        "image_embeddings clip_text_pooled global_hidden_states": [pooled[None], pooled],
        "img_ids": places(16),
        "txt_ids": places(TOKENS),
        "guidance": [None, time],
        "original_size target_size crop_coords": [size],
        "controlnet_cond": [main, picture, picture[:, :, None].expand(-1, -1, 3, -1, -1), [picture]],
        "class_labels": [None, time.long()],
        "img_shapes": [[(1, 4, 4)], [[(1, 4, 4)]]],
        "num_frames": [None, 1],
        "height width": [4],
        "fps": [None, time],
        "image_latents": [main],
        "added_time_ids": [_noise(1, 3)],
        "added_cond_kwargs": [None, {"resolution": None, "aspect_ratio": None}],
        "text_lens": [torch.tensor([4])],
    }
    return {name: values for names, values in groups.items() for name in names.split()}


# Arguments that no rule gives, from the model.
INPUTS = {
    "AceStepLyricEncoder": lambda m: {"attention_mask": torch.ones(1, TOKENS)},
    "AceStepTransformer1DModel": lambda m: {"hidden_states": _noise(1, 16, 64), "context_latents": _noise(1, 16, 128)},
    "AnimaTextConditioner": lambda m: {"target_input_ids": torch.arange(5)[None]},
    "AudioLDM2ProjectionModel": lambda m: {"hidden_states_1": _noise(1, 5, 32)},
    "ChronoEditTransformer3DModel": lambda m: {"hidden_states": _noise(1, 16, 2, 8, 8)},
    "CosmosTransformer3DModel": lambda m: {"padding_mask": torch.zeros(1, 1, 8, 8)},
    "GlmImageTransformer2DModel": lambda m: {
        "prior_token_id": torch.arange(16)[None],
        "prior_token_drop": torch.zeros(1, 16, dtype=torch.bool),
    },
    "HiDreamImageTransformer2DModel": lambda m: {
        "timesteps": torch.tensor([3.0]),
        "encoder_hidden_states_llama3": _noise(2, 1, TOKENS, 32),
        "pooled_embeds": _noise(1, 32),
        "img_ids": None,
    },
    "HunyuanVideo15Transformer3DModel": lambda m: {"image_embeds": _noise(1, 3, 32)},
    "HunyuanImageTransformer2DModel": lambda m: {"encoder_hidden_states_2": None, "encoder_attention_mask_2": None},
    "Kandinsky5Transformer3DModel": lambda m: {
        "visual_rope_pos": [torch.arange(3), torch.arange(4), torch.arange(4)],
        "text_rope_pos": torch.arange(TOKENS),
    },
    "Krea2Transformer2DModel": lambda m: {
        "encoder_hidden_states": _noise(1, TOKENS, 2, 32),
        "position_ids": torch.arange(22 * 3).view(22, 3) % 4,
    },
    "LTX2VideoTransformer3DModel": lambda m: {
        "audio_hidden_states": _noise(1, 5, 128),
        "audio_num_frames": 5,
        "fps": 24,
    },
    "LuminaNextDiT2DModel": lambda m: {
        "image_rotary_emb": torch.polar(torch.ones(8, 8, 8), _noise(8, 8, 8)),
        "cross_attention_kwargs": {},
    },
    "BriaFiboTransformer2DModel": lambda m: {"text_encoder_layers": [_noise(1, TOKENS, 32)] * 4},
    "Kandinsky6SRLatentUpscalerBank": lambda m: {"scale": 2},
    "MiniMaxMusic3RVQDepthDecoder": lambda m: {"inputs_embeds": _noise(1, 4, 512)},
    "LTX2TextConnectors": lambda m: (
        {"attention_mask": torch.ones(1, 128)} | {"text_encoder_hidden_states": _noise(1, 128, 32 * 49)}
    ),
    "OmniGenTransformer2DModel": lambda m: (
        {"input_ids": torch.arange(TOKENS)[None], "input_img_latents": []}
        | {"input_image_sizes": {}, "attention_mask": torch.ones(1, 23, 23), "position_ids": torch.arange(23)[None]}
    ),
    "StableAudioProjectionModel": lambda m: {"start_seconds": torch.ones(1), "end_seconds": torch.ones(1)},
    "UNetMotionModel": lambda m: {"encoder_hidden_states": _noise(3, TOKENS, 32)},
    "StableAudio3DurationEmbedder": lambda m: {"seconds": torch.tensor([3.0])},
    "T5FilmDecoder": lambda m: {
        "encodings_and_masks": [(_noise(1, TOKENS, 32), torch.ones(1, TOKENS))],
        "decoder_input_tokens": _noise(1, 16, 128),
    },
    "UVit2DModel": lambda m: {"input_ids": torch.arange(16).view(1, 4, 4), "micro_conds": _noise(1, 5)},
    "WanVACETransformer3DModel": lambda m: {"control_hidden_states": _noise(1, 96, 3, 8, 8)},
    "ZImageTransformer2DModel": lambda m: {"x": [_noise(16, 1, 8, 8)], "cap_feats": [_noise(TOKENS, 32)]},
    "ControlNetUnionModel": lambda m: {"control_type": torch.eye(6)[:1], "control_type_idx": [0]},
}


def calls(model):
    """Keywords to try, the likeliest first: each argument at its first value, and then one or two at another."""
    first, *names = (name for name in inspect.signature(model.forward).parameters if name != "kwargs")
    given = INPUTS.get(type(model).__name__, lambda _: {})(model)
    for changed in range(3):
        for main in [given[first]] if first in given else _main_inputs(model):
            options = {name: values for name, values in _others(model, main).items() if name in set(names) - set(given)}
            usual = {name: values[0] for name, values in options.items()}
            for chosen in itertools.combinations(options, changed):
                for values in itertools.product(*(options[name][1:] for name in chosen)):
                    call = usual | dict(zip(chosen, values, strict=True))
                    yield {first: main, **{name: value for name, value in call.items() if value is not None}, **given}
