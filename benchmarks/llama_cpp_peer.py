"""llama.cpp as a peer of `generate`: a greedy loop of model steps alone."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import numpy as np
import torch

NAME = "llama.cpp"


def missing() -> str | None:
    if importlib.util.find_spec("llama_cpp") is None:
        return "run pip install --no-binary llama-cpp-python llama-cpp-python, which builds it for this CPU"
    return None


class Llama:
    """A GGUF file with one prompt, and room for `new_tokens` after it."""

    def __init__(self, path: Path, ids: torch.Tensor, new_tokens: int) -> None:
        import llama_cpp

        threads = torch.get_num_threads()
        settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
        self._llama = llama_cpp.Llama(str(path), n_ctx=ids.shape[1] + new_tokens, **settings)
        self._get_logits, self._prompt = llama_cpp.llama_get_logits_ith, ids[0].tolist()

    def _step(self, tokens: list[int]) -> np.ndarray:
        self._llama.eval(tokens)
        return np.ctypeslib.as_array(self._get_logits(self._llama.ctx, -1), (self._llama.n_vocab(),))

    def first_logits(self) -> torch.Tensor:
        self._llama.reset()
        return torch.tensor(self._step(self._prompt))

    def generate(self, count: int) -> torch.Tensor:
        self._llama.reset()
        tokens = pending = self._prompt
        for _ in range(count):
            pending = [int(self._step(pending).argmax())]
            tokens = tokens + pending
        return torch.tensor([tokens])
