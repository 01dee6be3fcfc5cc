"""CTranslate2 as a peer of `generate`, in fp32, held to the same number of tokens."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers


def translator(name: str, text: str, beams: int, count: int, folder: Path) -> Callable[[], Any]:
    import ctranslate2

    model = ctranslate2.Translator(_converted(name, folder), intra_threads=torch.get_num_threads())
    words = transformers.AutoTokenizer.from_pretrained(name)
    tokens = words.convert_ids_to_tokens(words.encode(text))
    return lambda: model.translate_batch(
        [tokens], beam_size=beams, min_decoding_length=count, max_decoding_length=count
    )


def transcriber(name: str, features: torch.Tensor, beams: int, count: int, folder: Path) -> Callable[[], Any]:
    """It has no least length, so the token that ends a text is suppressed. It writes up to half of `max_length`."""
    import ctranslate2

    model = ctranslate2.models.Whisper(_converted(name, folder), intra_threads=torch.get_num_threads())
    words = transformers.AutoTokenizer.from_pretrained(name)
    prompt = words.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    sound = ctranslate2.StorageView.from_array(features.numpy())
    settings = {"beam_size": beams, "max_length": 2 * count, "suppress_tokens": [-1, words.eos_token_id]}

    def transcribe() -> None:
        (result,) = model.generate(sound, [prompt], **settings)
        assert len(result.sequences_ids[0]) == count

    return transcribe


def _converted(name: str, folder: Path) -> str:
    from ctranslate2.converters import TransformersConverter

    if not (folder / "model.bin").exists():
        TransformersConverter(name).convert(str(folder), quantization="float32", force=True)
    return str(folder)
