"""SmolLM2, the language model of the benchmarks: its checkpoint, its GGUF files and a `generate` call."""

from __future__ import annotations

import functools
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from accelshim import enable_accel, load_gguf
from benchmarks import llama_server_peer
from benchmarks.settings import Settings

NEW_TOKENS = 64
_TEXT = "The keeper climbed the stairs of the lighthouse every evening, and"
_WARM_CALLS, _WARM_TOKENS = 5, 4  # the first calls trace, count the arithmetic and make the guards quick


def checkpoint(size: str = "135M") -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def load(dtype: str, size: str = "135M") -> Any:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint(size), dtype=dtype)


def load_quantized(kind: str, settings: Settings, size: str = "135M") -> Any:
    path = gguf_file(kind, settings, size)
    return load_gguf(path.parent, path.name)


@functools.cache
def prompt() -> torch.Tensor:
    return transformers.AutoTokenizer.from_pretrained(checkpoint())(_TEXT, return_tensors="pt")["input_ids"]


def call(model: Any, count: int = NEW_TOKENS, **options: Any) -> Callable[[], Any]:
    """A whole `generate` of exactly `count` tokens, with the default cache. It is greedy unless `options` say not."""
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    options = {"attention_mask": torch.ones_like(prompt()), "max_new_tokens": count, "do_sample": False, **options}
    return functools.partial(model.generate, prompt(), **options)


def ours(model: Any, settings: Settings, precision: str = "full") -> Any:
    """The model, enabled and warmed up."""
    enable_accel(model, strict=True, cache_dir=settings.our_cache, precision=precision)
    for _ in range(_WARM_CALLS):
        call(model, _WARM_TOKENS)()
    return model


def same_tokens(found: torch.Tensor, expected: torch.Tensor) -> int:
    """The number of new tokens before the first that differs."""
    return int((found == expected).cumprod(1).sum()) - prompt().shape[1]


def gguf_file(kind: str, settings: Settings, size: str = "135M") -> Path:
    """As bf16, Q8_0 or Q4_0, made once: by llama-quantize, or without it by the gguf package."""
    path = settings.files / f"{Path(checkpoint(size)).name}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if kind == "bf16" or llama_server_peer.missing(settings.llama_cpp):
            _write(size, kind, partial)
        else:
            words = [Path(str(settings.llama_cpp), "llama-quantize"), gguf_file("bf16", settings, size), partial, kind]
            subprocess.run(words, check=True, capture_output=True)
        partial.rename(path)
    return path


def _write(size: str, kind: str, path: Path) -> None:
    import gguf

    from benchmarks import gguf_files

    model, tokenizer = load("bfloat16", size), transformers.AutoTokenizer.from_pretrained(checkpoint(size))
    writer, tensors = gguf_files.language_writer(model, path, "llama")
    ids, special = list(range(model.config.vocab_size)), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([gguf.TokenType.CONTROL if index in special else gguf.TokenType.NORMAL for index in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    embeddings = "bf16" if kind == "bf16" else "Q8_0"  # as llama-quantize leaves them
    gguf_files.write(writer, tensors, lambda name: embeddings if name == "token_embd.weight" else kind)
