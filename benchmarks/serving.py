"""Prints every load of many requests, beside stock, llama.cpp and OpenVINO GenAI. `python -m benchmarks.serving`

bf16, Q8_0 and Q4_0 are 16 requests at once. In `arrivals` they come at seeded random times, and are streamed from
/v1/completions. `padded` is the first token of a batch that is mostly padding, with a full batch as its peer.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import math
import re
import sys

import numpy as np
import transformers

from benchmarks import llama_server_peer, padded_batch, page, serving_batch, smollm2
from benchmarks.processes import in_fresh_process
from benchmarks.rounds import OURS, Stopwatch, in_turns
from benchmarks.serving_http import Server, streams
from benchmarks.serving_load import FULL, TINY, WARM_UP, Load
from benchmarks.settings import Settings, is_left_out, positive

MODELS = ("135M", "360M")
BATCHES = ("bf16", "Q8_0", "Q4_0")
ROWS = (*BATCHES, "arrivals", "padded")
_MEAN_GAPS = {"135M": 0.6, "360M": 1.6}  # seconds between arrivals


def _our_server(size: str, settings: Settings) -> Server:
    flags = ["--dtype", "bfloat16", "--cb-num-blocks", serving_batch.NUM_BLOCKS, "--cache-dir", settings.our_cache]
    command = [sys.executable, "-m", "accelshim", "serve", smollm2.checkpoint(size), "--strict", "--report", *flags]
    return Server(command, {"model": smollm2.checkpoint(size), "generation_config": json.dumps({"eos_token_id": -1})})


def arrivals(size: str, load: Load, rounds: int, settings: Settings) -> str:
    """Each round has a schedule and prompts of its own, the same for both servers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2.checkpoint(size))
    servers = {OURS: _our_server(size, settings)}
    if not is_left_out(llama_server_peer.NAME, llama_server_peer.missing(settings.llama_cpp)):
        file = smollm2.gguf_file("bf16", settings, size)
        servers[llama_server_peer.NAME] = llama_server_peer.server(file, settings.llama_cpp)
    found: dict[str, list[list[list[float]]]] = {who: [] for who in servers}

    def send(who: str, given: Load, mean_gap: float, seed: int) -> list[list[float]]:
        prompts = [(tokenizer.decode(prompt), len(prompt)) for prompt in given.prompts(tokenizer, seed)]
        return streams(servers[who], prompts, given.arrivals(mean_gap, seed), given.new_tokens)

    def run(who: str) -> None:
        found[who].append(send(who, load, _MEAN_GAPS[size], len(found[who])))

    with contextlib.ExitStack() as stack:
        for who, server in servers.items():
            stack.enter_context(server)
            send(who, WARM_UP if load == FULL else load, 0, rounds)
            server.check_idle()
        in_turns({who: Stopwatch(functools.partial(run, who)) for who in servers}, rounds)
    assert re.search(r"[1-9]\d* compiled, 0 eager", servers[OURS].output), servers[OURS].output[-4000:]
    lines = [f"{who}: {latencies([stream for each in found[who] for stream in each])}" for who in found]
    return "\n  ".join([f"a mean gap of {_MEAN_GAPS[size]} s; ms at the client, median and 99th percentile", *lines])


def latencies(answers: list[list[float]]) -> str:
    waits = {
        "first token": [stream[0] for stream in answers if stream],
        "between tokens": np.concatenate([np.diff(stream) for stream in answers]),
    }
    milliseconds = {name: 1000 * np.percentile(seconds, (50, 99)) for name, seconds in waits.items()}
    return "; ".join(f"{name} {median:.0f} and {tail:.0f}" for name, (median, tail) in milliseconds.items())


def measure(size: str, row: str, load: Load, rounds: int, settings: Settings) -> str:
    transformers.logging.disable_progress_bar()
    if row == "arrivals" or size != MODELS[0]:
        rounds = math.ceil(rounds * 2 / 3)
    if row == "arrivals":
        return arrivals(size, load, rounds, settings)
    if row == "padded":
        timings = padded_batch.first_token_seconds(
            smollm2.checkpoint(size), "bfloat16", rounds, cache_dir=settings.our_cache
        )
        return page.one_line({"seconds": {OURS: timings["padded"].rounds, "a full batch": timings["full"].rounds}})
    found = serving_batch.measure(row, settings, rounds, size, load, with_stock=row == "bf16")
    return f"{page.one_line(found)}; share of first tokens that are ours: {found['same_first_tokens']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)} (default: all)")
    add("--rounds", type=positive, default=3, help="default: %(default)s")
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="sizes of SmolLM2 (default: all)")
    add("--tiny", action="store_true", help="a few short requests, to try the set-up")
    Settings.add_options(parser)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"unknown row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    settings, load = Settings.of(args), TINY if args.tiny else FULL
    for size in args.models:
        for row in args.rows or ROWS:
            if not args.prepare:
                print(f"{size} {row}: {in_fresh_process(measure, size, row, load, args.rounds, settings)}", flush=True)
            elif row in BATCHES:
                print(*filter(None, serving_batch.prepare(row, settings, size)), sep="\n")


if __name__ == "__main__":
    main()
