"""How the kernels would scale on 8, 16 and 64 cores, by simulation. `python -m benchmarks.scaling [ROW...]`

Each native call runs on one thread, with its work cut up as for each of those teams, and `replay.py` schedules the
logged tasks. The same call then runs on one and on two real threads, which checks the model. A run of all
the rows rewrites their table in docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import collections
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
_CONTEXT, _NEW_TOKENS = 1024, 8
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
    """Makes the native calls of one step. `seconds` has their sums on each real team, and on each simulated one."""

    def __init__(self, machines: list[Machine]) -> None:
        self._machines, self._known = machines, dict[Hashable, dict[str, float]]()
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
        for each in self._machines:
            steps = replay.record(call, each.threads)
            if each.threads <= 2:
                found[f"real {each.threads}"] = timed(functools.partial(call.run, each.threads, None))[1]
            else:
                steps = replay.without_stalls(steps, replay.record(call, each.threads))
            found[f"simulated {each.threads}"] = sum(replay.replay(steps, each))
        return found


def measure(name: str) -> dict[str, float]:
    """Seconds of one step: in native calls on each team, and between them in torch's large ops and in all the rest."""
    torch.set_num_threads(2)
    row, here = ROWS[name][1](), [Machine(2, 1e9 * machine.read_bandwidth()), Machine(1, math.inf)]
    enable_accel(row.model, strict=True)
    torch.set_num_threads(1)
    with native.profile() as profile:
        profile.instead = (lambda call: call.run(1, None)) if row.bytes else lambda call: None
        for _ in range(_WARM_UPS):
            row.step()
        profile.instead = study = Study([*here, *MACHINES])
        with torch.profiler.profile() as ops:
            outside = timed(row.step)[1] - study.spent
    times = (op.cpu_time_total for op in ops.events() if op.cpu_parent is None)
    large = sum(each for each in times if each >= _SHARED_MICROSECONDS) / 1e6
    found = {"large ops": large, "serial": outside - large, "one core reads": 1e9 * machine.read_bandwidth()}
    return found | study.seconds | {"bytes": row.bytes}


def cells(found: dict[str, float]) -> list[str]:
    """torch's large ops are taken to be bound by memory, and to gain only what more cores add to its bandwidth."""
    errors = (found[f"simulated {threads}"] / found[f"real {threads}"] - 1 for threads in (1, 2))
    alone, shares = found["real 1"] + found["large ops"] + found["serial"], []
    for each in MACHINES:
        gain = min(each.threads, each.bytes_per_second / found["one core reads"])
        seconds = found[f"simulated {each.threads}"] + found["large ops"] / gain + found["serial"]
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
