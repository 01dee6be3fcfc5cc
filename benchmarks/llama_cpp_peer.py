"""llama.cpp as a peer of `generate`: a GGUF file, and a greedy loop of model steps alone.

It needs `pip install --no-binary llama-cpp-python llama-cpp-python gguf`, which builds it for this CPU.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch


def missing() -> str | None:
    return next((name for name in ("llama_cpp", "gguf") if importlib.util.find_spec(name) is None), None)


def generator(model: Any, ids: torch.Tensor, count: int, folder: Path) -> Callable[[], torch.Tensor]:
    """For a Llama and one sequence, with the model's own weights."""
    from benchmarks import gguf_files

    gguf_files.write_llama(model, path := folder / "model.gguf", "bf16" if model.dtype is torch.bfloat16 else "f32")
    return file_generator(path, ids, count)


def quantize(source: Path, path: Path, kind: str) -> None:
    """As llama-quantize does for a name such as Q4_K_M, which keeps some tensors in wider formats."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    _open(source, 8)  # which also silences the library's log
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(path), settings):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {kind}.")


def _open(path: Path, length: int) -> Any:
    import llama_cpp

    threads = torch.get_num_threads()
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    return llama_cpp.Llama(str(path), n_ctx=length, **settings)


def _logits(llama: Any) -> np.ndarray:
    import llama_cpp

    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))


def file_generator(path: Path, ids: torch.Tensor, count: int) -> Callable[[], torch.Tensor]:
    llama = _open(path, ids.shape[1] + count)

    def generate() -> torch.Tensor:
        llama.reset()
        tokens = pending = ids[0].tolist()
        for _ in range(count):
            llama.eval(pending)
            pending = [int(_logits(llama).argmax())]
            tokens = tokens + pending
        return torch.tensor([tokens])

    return generate


def stepwise_logits(path: Path, ids: torch.Tensor) -> torch.Tensor:
    """After each of these tokens, given one at a time as in decoding."""
    llama, rows = _open(path, ids.shape[1]), []
    for token in ids[0].tolist():
        llama.eval([token])
        rows.append(torch.tensor(_logits(llama)))
    return torch.stack(rows)
