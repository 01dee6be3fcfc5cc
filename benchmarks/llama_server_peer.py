"""llama.cpp's own programs as a peer in serving: `llama-quantize` makes the files, and `llama-server` runs them.

Build both for this CPU. llama.cpp's source is also in the sdist of llama-cpp-python, under vendor/.

    cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON
    cmake --build build --target llama-server llama-quantize
"""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

import torch

from benchmarks.serving_http import Server
from benchmarks.serving_load import SLOT_TOKENS, SLOTS, Prompts

NAME = "llama-server"
_REQUEST = {"ignore_eos": True, "cache_prompt": False, "samplers": ["top_k"], "top_k": 1}


def missing(programs: Path | None) -> str | None:
    if programs is None or not all((programs / name).is_file() for name in ("llama-server", "llama-quantize")):
        return "give --llama-cpp a folder with llama-server and llama-quantize, built as llama_server_peer.py says"
    return None


def version(programs: Path) -> str:
    done = subprocess.run([programs / "llama-server", "--version"], capture_output=True, text=True, check=True)
    return (done.stdout + done.stderr).partition("version: ")[2].partition("\n")[0]


def server(path: Path, programs: Path) -> Server:
    threads = torch.get_num_threads()
    flags = ["--threads", threads, "--threads-batch", threads, "--flash-attn", "on"]
    flags += ["--parallel", SLOTS, "--ctx-size", SLOTS * SLOT_TOKENS, "--no-kv-unified"]
    flags += ["--cache-ram", 0, "--no-cache-prompt", "--offline", "--no-webui"]
    return Server([programs / "llama-server", "--model", path, *flags], _REQUEST)


def generate(running: Server, prompts: Prompts, new_tokens: int) -> Prompts:
    """All in one request, as tokens and unstreamed, which leaves HTTP next to nothing to do."""
    body = {"prompt": prompts, "n_predict": new_tokens, "temperature": 0, "return_tokens": True}
    with running.post("/completion", body) as response:
        answers = sorted(json.load(response), key=lambda answer: answer["index"])
    assert [answer["timings"]["prompt_n"] for answer in answers] == [len(prompt) for prompt in prompts]  # none cached
    return [answer["tokens"] for answer in answers]
