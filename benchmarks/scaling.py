"""How the kernels would scale on 8, 16 and 64 cores, by simulation. `python -m benchmarks.scaling [ROW...]`

Each native call runs on one thread, with its work cut up as for each of those teams, and `replay.py` schedules the
logged tasks. The same call then runs on one and on two real threads, which checks the model. A run of all
the rows rewrites their table in docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import transformers

from accelshim import enable_accel
from accelshim.cli.contest import timed
from accelshim.compiler.targets import native
from accelshim.compiler.targets.native.running.profiling import NativeCall
from benchmarks import machine, markdown, replay, workloads
from benchmarks.page import ROOT
from benchmarks.processes import in_fresh_process
from benchmarks.replay import Machine

MACHINES = (Machine(8, 60e9), Machine(16, 100e9), Machine(64, 300e9))
_WARM_UPS = 4  # they compile, and set up the quick check of the guards; a denoiser's skip the kernels
_CONTEXT, _NEW_TOKENS = 1024, 12
_SHARED_MICROSECONDS = 200  # an op of torch's that takes this long is one that torch shares among threads


class Row(NamedTuple):
    """`step` is timed. One that is bound by memory gives the `bytes` that it must read."""

    model: Any
    step: Callable[[], Any]
    bytes: int = 0


def _denoiser(build: Callable[..., workloads.Case], *sizes: int, **config: Any) -> Row:
    case = build(*sizes, **config)
    return Row(case.model, case.step)


def _decoding() -> Row:
    """Llama 3.2 1B's shape in bfloat16, after a long prompt."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=16, eos_token_id=None, **sizes)
    model = workloads.random_model(transformers.LlamaForCausalLM, config=config).bfloat16()
    cache, ids = transformers.DynamicCache(config=config), torch.ones(1, _CONTEXT + 1, dtype=torch.long)
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(2, 1, 8, _CONTEXT, 64).bfloat16(), layer)
    read = [weight for weight in model.parameters() if weight is not model.model.embed_tokens.weight]
    read += [half for layer in cache.layers for half in (layer.keys, layer.values)]
    caches = [copy.deepcopy(cache) for _ in range(_WARM_UPS + 1)]

    def step() -> Any:
        return model.generate(ids, cache=caches.pop(), max_new_tokens=_NEW_TOKENS, do_sample=False)

    return Row(model, step, _NEW_TOKENS * sum(tensor.nbytes for tensor in read))


ROWS: dict[str, tuple[str, Callable[[], Row]]] = {
    "pixart": ("PixArt, 512 px", functools.partial(_denoiser, workloads.pixart, 64, 64, sample_size=64)),
    "flux2": ("Flux2, 512 px", functools.partial(_denoiser, workloads.flux2, 32, 32, 512)),
    "sdxl": ("SDXL, 1024 px", functools.partial(_denoiser, workloads.sdxl, 128, 128)),
    "vae": ("VAE, 512 px", functools.partial(_denoiser, workloads.vae, 64, 64)),
    "decoding": ("Decoding, 1B in bf16", _decoding),
}


class Study:
    """Makes the native calls of one step. `seconds` has their sums on each real team, and on each simulated one.

    `bandwidth` gives the GB/s of two real threads.
    """

    def __init__(self, bandwidth: Callable[[], float]) -> None:
        self._bandwidth, self._known = bandwidth, dict[Hashable, dict[str, float]]()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.spent = 0.0

    def __call__(self, call: NativeCall) -> None:
        start = time.perf_counter()
        torch.set_num_threads(2)
        call.run(2, None)  # it also maps the pages of the results
        if call.key not in self._known:
            self._known[call.key] = self._measure(call)
        for name, seconds in self._known[call.key].items():
            self.seconds[name] += seconds
        torch.set_num_threads(1)
        self.spent += time.perf_counter() - start

    def _measure(self, call: NativeCall) -> dict[str, float]:
        found = {}
        for each in (Machine(2, 1e9 * self._bandwidth()), Machine(1, math.inf), *MACHINES):
            if each.threads <= 2:
                found[f"real {each.threads}"] = timed(functools.partial(call.run, each.threads, None))[1]
            steps = replay.record(call, each.threads)
            if each.threads > 2:
                steps = replay.without_stalls(steps, replay.record(call, each.threads))
            found[f"simulated {each.threads}"] = sum(replay.replay(steps, each))
        return found


def measure(name: str) -> dict[str, float]:
    """The seconds of one step's native calls on each team, of torch's large ops between them, and of all the rest."""
    torch.set_num_threads(2)
    row, usual = ROWS[name][1](), machine.read_bandwidth()
    enable_accel(row.model, strict=True)
    torch.set_num_threads(1)
    with native.profile() as profile:
        profile.instead = (lambda call: call.run(1, None)) if row.bytes else lambda call: None
        for _ in range(_WARM_UPS):
            row.step()
        profile.instead = study = Study(machine.read_bandwidth if row.bytes else lambda: usual)
        # A decode step has no large op, and the profiler would slow its many small ones.
        with torch.profiler.profile(profile_memory=True) if not row.bytes else contextlib.nullcontext() as ops:
            outside = timed(row.step)[1] - study.spent
    events = ops.events() if ops else ()
    large = [op for op in events if op.cpu_parent is None and op.cpu_time_total >= _SHARED_MICROSECONDS]
    seconds = sum(op.cpu_time_total for op in large) / 1e6
    size = 3 * sum(max(op.cpu_memory_usage, 0) for op in large)  # a result is cleared and written, and as much is read
    return {"torch": seconds, "torch's bytes": size, "serial": outside - seconds, "bytes": row.bytes, **study.seconds}


def cells(found: dict[str, float]) -> list[str]:
    errors = (found[f"simulated {threads}"] / found[f"real {threads}"] - 1 for threads in (1, 2))
    alone, shares = found["real 1"] + found["torch"] + found["serial"], []
    for each in MACHINES:
        in_torch = max(found["torch"] / each.threads, found["torch's bytes"] / each.bytes_per_second)
        seconds = found[f"simulated {each.threads}"] + in_torch + found["serial"]
        shares.append(f"{(found['bytes'] / each.bytes_per_second or alone / each.threads) / seconds:.0%}")
    return [", ".join(f"{error:+.0%}" for error in errors), *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)} (default: all)")
    names = parser.parse_args().rows
    if unknown := set(names) - set(ROWS):
        parser.error(f"unknown row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    lines = []
    for name in names or ROWS:
        lines.append([ROWS[name][0], *cells(found := in_fresh_process(measure, name))])
        print(*lines[-1], {key: round(value, 3) for key, value in found.items()}, sep=" | ", flush=True)
    if not names:
        header = ["Simulated", "Error at 1, 2 threads", *(f"{each.threads} threads" for each in MACHINES)]
        markdown.rewrite_section(ROOT / "docs/benchmarks.md", "scaling", markdown.table(header, lines))


if __name__ == "__main__":
    main()
