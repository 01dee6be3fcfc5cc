"""Tokenizers that need no files, and text encoders of width 32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WIDTH = 32
_CLIP_LENGTH = 24
_VOCABULARY = {"vocab_size": 264, "pad_token_id": 0, "eos_token_id": 1}
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = {**_VOCABULARY, **_SIZES, "bos_token_id": None, "num_key_value_heads": 1}
_T5 = {**_VOCABULARY, "d_model": WIDTH, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}


def tokenizer(max_length: int = 512, phrases: Sequence[str] = ()) -> Any:
    """One token for each byte, so a prompt in any script works, and one for each of `phrases`."""
    symbols = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(list(phrases))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for message in messages %}{{ message['content'] }}{% endfor %}",
    )


def clip_tokenizer() -> Any:
    return tokenizer(_CLIP_LENGTH)


def qwen_image_tokenizer() -> Any:
    """The pipeline drops the first 34 tokens as its system prompt, so here too that prompt must take 34."""
    system = (
        "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
        "spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
    )
    return tokenizer(2048, [system[33:], "<|im_end|>\n<|im_start|>assistant\n"])


def clip(*, projection: bool) -> Any:
    config = transformers.CLIPTextConfig(
        **_VOCABULARY, **_SIZES, bos_token_id=None, projection_dim=WIDTH, max_position_embeddings=_CLIP_LENGTH
    )
    return (transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel)(config)


def t5(width: int = WIDTH) -> Any:
    return transformers.T5EncoderModel(transformers.T5Config(**{**_T5, "d_model": width}))


def umt5() -> Any:
    return transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5))


def gemma2() -> Any:
    return transformers.Gemma2Model(transformers.Gemma2Config(**_DECODER, head_dim=16))


def qwen3() -> Any:
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_DECODER, head_dim=16))


def qwen2_5_vl() -> Any:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
    config = transformers.Qwen2_5_VLConfig(text_config={**_DECODER, "rope_parameters": rope}, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)
