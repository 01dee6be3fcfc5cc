"""Whole `generate` calls: eager, Inductor, llama.cpp and accelshim, interleaved. `python -m benchmarks.generate`

It writes docs/generate-speed.md. Rows that are not run keep their earlier figures, if those are of this machine.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import platformdirs
import torch
import transformers

from accelshim import enable_accel
from accelshim.cli.contest import interleave, timed, twin
from accelshim.cli.pipeline import positive
from accelshim.compiler.targets import native
from benchmarks import llama_cpp_peer, machine
from benchmarks.denoisers import describe_machine, in_fresh_process
from benchmarks.publish import table

NAME = "generate-speed"
NEW_TOKENS = 64
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PEERS = ("Inductor", "llama.cpp")
_TEXT = "The keeper climbed the stairs of the lighthouse every evening, and "
_STATUS = Path("/proc/self/status")


class Row(NamedTuple):
    model: str
    dtype: str
    prompt: int = 12
    batch: int = 1
    peers: tuple[str, ...] = ()


ROWS = {
    "smollm2-bf16": Row(SMOLLM2, "bfloat16", peers=PEERS),
    "smollm2-fp32": Row(SMOLLM2, "float32", peers=PEERS),
    "gpt2-fp32": Row(GPT2, "float32"),
    "long-prompt": Row(SMOLLM2, "bfloat16", prompt=1000, peers=("llama.cpp",)),
    "batch-8": Row(SMOLLM2, "bfloat16", batch=8),
}
STARTS = ("smollm2-bf16",)


def load(row: Row) -> tuple[Any, torch.Tensor]:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(row.model, dtype=row.dtype)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    words = torch.tensor(transformers.AutoTokenizer.from_pretrained(row.model)(_TEXT)["input_ids"])
    return model, torch.stack([words.roll(-i).repeat(row.prompt)[: row.prompt] for i in range(row.batch)])


def call(model: Any, ids: torch.Tensor, count: int = NEW_TOKENS, **settings: Any) -> Callable[[], torch.Tensor]:
    mask = torch.ones_like(ids)
    return lambda: model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, **settings)


def contest(row: Row, peers: list[str], cache: Path, rounds: int) -> dict[str, Any]:
    model, ids = load(row)
    ours = enable_accel(twin(model), strict=True, cache_dir=cache / "accelshim")
    calls = {"eager": call(model, ids), "accelshim": call(ours, ids, cache_implementation="static")}
    with tempfile.TemporaryDirectory() as folder:
        if "Inductor" in peers:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
            config = transformers.CompileConfig(fullgraph=True, mode="default")
            config._compile_all_devices = True
            calls["Inductor"] = call(twin(model), ids, cache_implementation="static", compile_config=config)
        if "llama.cpp" in peers:
            calls["llama.cpp"] = llama_cpp_peer.generator(model, ids, NEW_TOKENS, Path(folder))
        # The peers go first: what they change in the process as they compile would make ours trace again.
        tokens = {name: run()[:, row.prompt :] for name, run in reversed(calls.items())}
        bandwidth = machine.read_bandwidth()
        timings = interleave(calls, rounds)
    return {
        "seconds": {name: timing.rounds for name, timing in timings.items()},
        "same_tokens": {name: int((t == tokens["eager"]).cumprod(1).sum(1).min()) for name, t in tokens.items()},
        "read_gb_per_s": max(bandwidth, machine.read_bandwidth()),
        "weights_gb": sum(weight.nbytes for weight in model.parameters()) / 1e9,
        "profile": _profile(ours, ids),
    }


def _profile(model: Any, ids: torch.Tensor) -> dict[str, float]:
    """Milliseconds: all up to the first token, and then each kind of kernel in a later one."""
    first, whole = (call(model, ids, count, cache_implementation="static") for count in (1, NEW_TOKENS))
    until_first, until_last = (min(timed(run)[1] for _ in range(3)) for run in (first, whole))
    kinds = []
    for run in (first, whole):
        with native.profile() as profile:
            run()
        kinds.append(profile.seconds)
    later = {kind: (seconds - kinds[0].get(kind, 0)) / (NEW_TOKENS - 1) for kind, seconds in kinds[1].items()}
    token = (until_last - until_first) / (NEW_TOKENS - 1)
    return {name: 1000 * seconds for name, seconds in {"first": until_first, "token": token, **later}.items()}


def start(row: Row, cache: str | None) -> dict[str, float | None]:
    """In a fresh process: what the first call costs beyond the second, and the peak memory. No cache means eager."""
    model, ids = load(row)
    for weight in model.parameters():
        weight.sum()  # a checkpoint is mapped lazily, and paging it in is nobody's cost
    set_up = timed(lambda: enable_accel(model, strict=True, cache_dir=cache))[1] if cache else 0
    run = call(model, ids, cache_implementation="static" if cache else None)
    first, later = timed(run)[1], timed(run)[1]
    peak = re.search(r"VmHWM:\s*(\d+) kB", _STATUS.read_text()) if _STATUS.exists() else None
    return {"extra_seconds": set_up + first - later, "peak_mb": int(peak[1]) / 1024 if peak else None}


def starts(row: Row) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        states = (("eager", None), ("cold", cache), ("warm", cache))
        return {state: in_fresh_process(start, row, folder) for state, folder in states}


def page(results: dict[str, Any]) -> str:
    rows = {name: results["rows"][name] for name in ROWS if name in results["rows"]}
    speeds, tokens, firsts = [], [], []
    for name, found in rows.items():
        row, seconds, spent = ROWS[name], found["seconds"], dict(found["profile"])
        rates = [f"{row.batch * NEW_TOKENS / median(seconds[who]):.0f}" for who in ("eager", "accelshim")]
        speeds.append([name, str(row.prompt), *rates, *(_speed_up(seconds, who) for who in (*PEERS, "accelshim"))])
        first, token = spent.pop("first"), spent.pop("token")
        share = 1000 * found["weights_gb"] / token / found["read_gb_per_s"]
        spent["Python"] = token - sum(spent.values())
        parts = ", ".join(f"{kind} {ms:.2f}" for kind, ms in sorted(spent.items(), key=lambda p: -p[1]) if ms >= 0.01)
        tokens.append([name, f"{first:.0f}", f"{token:.2f}", parts, f"{found['read_gb_per_s']:.0f}", f"{share:.0%}"])
        for state, start in found.get("starts", {}).items():
            peak, eager = start["peak_mb"], found["starts"]["eager"]["peak_mb"]
            memory = f"{peak:.0f} MB, {peak / eager:.2f}x" if peak else ""
            firsts.append([name, state, f"{start['extra_seconds']:.1f} s", memory])
    info = results["machine"]
    versions = ", ".join(f"{package} {version}" for package, version in info["versions"].items())
    parts = [
        "# Speed of generate",
        f"`python -m benchmarks.generate` writes this page from [{NAME}.json]({NAME}.json).\n"
        f"Machine: {info['cpu']}, {info['vectors']}, {info['threads']} threads; {versions}.",
        "## Whole calls",
        f"{NEW_TOKENS} new tokens, greedy, prompt included; the last two rows are SmolLM2 in bf16. Speed-ups are over\n"
        "eager in the same dtype with its default cache: the median of interleaved rounds, with the range.\n"
        "Inductor is transformers' own compile. llama.cpp is built for this CPU, and runs model steps alone.",
        table(["Row", "Prompt", "Eager, tokens/s", "accelshim, tokens/s", *PEERS, "accelshim"], speeds),
        "## Where accelshim's time goes",
        "In milliseconds. Python is what the kernels leave of a token. The share is the weights' size over the whole\n"
        "time of a token, beside the read bandwidth measured in the same run.",
        table(["Row", "To the first token", "A later token", "Of which", "Read, GB/s", "Share"], tokens),
        "## First call and memory",
        "From fresh processes: `enable_accel` and the first call, less a later call. Cold is an empty cache, kernel\n"
        "builds included, and warm is the cache that it left. Memory is the peak of the process.",
        table(["Row", "Start", "Extra time", "Peak memory"], firsts),
    ]
    return "\n\n".join(parts if firsts else parts[:-3]) + "\n"


def _speed_up(seconds: dict[str, list[float]], who: str) -> str:
    ratios = [eager / theirs for eager, theirs in zip(seconds["eager"], seconds.get(who, ()), strict=False)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})" if ratios else "not run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)} (default: all)")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all")
    add("--rounds", type=positive, default=5, help="default: %(default)s")
    add("--no-starts", action="store_true", help="leave out the first calls in fresh processes")
    add("--cache", type=Path, default=platformdirs.user_cache_path("accelshim-bench"), help="default: %(default)s")
    add("--out", type=Path, default=Path(__file__).parents[1] / "docs", help="default: docs/")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"unknown row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    if "llama.cpp" in args.peers and (package := llama_cpp_peer.missing()):
        print(f"Skipping llama.cpp: {package} is not installed. benchmarks/llama_cpp_peer.py says how to build it.")
        args.peers.remove("llama.cpp")

    path, here = args.out / f"{NAME}.json", describe_machine()
    here["versions"] = {"torch": torch.__version__, "transformers": transformers.__version__}
    results = json.loads(path.read_text()) if path.exists() else {}
    if results.get("machine") != here:
        results = {"machine": here, "rows": {}}
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.rows or ROWS:
        row, found = ROWS[name], results["rows"].setdefault(name, {})
        found |= in_fresh_process(contest, row, [p for p in row.peers if p in args.peers], args.cache, args.rounds)
        if name in STARTS and not args.no_starts:
            found["starts"] = starts(row)
        print(name, *(f"{who} {_speed_up(found['seconds'], who)}" for who in list(found["seconds"])[1:]), flush=True)
        path.write_text(json.dumps(results, indent=1) + "\n")
        path.with_suffix(".md").write_text(page(results), encoding="utf-8")
    print(page(results))


if __name__ == "__main__":
    main()
