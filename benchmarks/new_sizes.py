"""What the first call at a new size costs over a repeat at that size. `python -m benchmarks.new_sizes`

Each row starts on an empty cache, and is first called at one other size. It rewrites its table in docs/benchmarks.md.
Rows that are not run keep their earlier figures.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

from accelshim import accel_report, enable_accel
from accelshim.cli.contest import timed
from benchmarks import arguments, record, workloads
from benchmarks.generate import SMOLLM2
from benchmarks.processes import in_fresh_process

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_FIRST_CALLS = 5  # at the first size: they trace, build, and set up the quick check of the guards
_LONG_ANSWER = 600
Size = tuple[int, ...]
Seconds = Callable[..., list[float]]  # given the model and a size, the seconds of a call, or of each of its tokens


class Row(NamedTuple):
    what: str
    model: Callable[[], Any]
    seconds: Seconds
    sizes: Sequence[Size]  # the first is the one that is traced


def _text(batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1:, 0] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[float]:
    with torch.no_grad():
        return [timed(partial(function, *args, **kwargs))[1]]


def _encode(model: Any, batch: int, length: int) -> list[float]:
    return _call(model, **_text(batch, length))


def _generate(model: Any, batch: int, length: int, tokens: int = 4, **settings: Any) -> list[float]:
    settings |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    return _call(model.generate, **_text(batch, length), **settings)


def _tokens(model: Any, tokens: int) -> list[float]:
    marks = []

    def mark(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append(time.perf_counter())
        return scores

    _generate(model, 1, 12, tokens, logits_processor=[mark])
    return [after - before for before, after in itertools.pairwise(marks)]


def _pixart(model: Any, batch: int, height: int, width: int) -> list[float]:
    text, timestep = torch.randn(batch, 20, 4096), torch.full((batch,), 500)
    return _call(model, torch.randn(batch, 4, height, width), encoder_hidden_states=text, timestep=timestep)


def _ddpm(model: Any, batch: int, height: int, width: int) -> list[float]:
    return _call(model, torch.randn(batch, 3, height, width), torch.tensor(500))


def _decode(model: Any, batch: int, height: int, width: int) -> list[float]:
    return _call(model.decode, torch.randn(batch, 4, height, width))


def _smollm2() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")


ROWS = {
    "encoder": Row(
        "MiniLM: batch size and length",
        lambda: transformers.AutoModel.from_pretrained(MINILM),
        _encode,
        [(2, 20), (2, 7), (3, 45), (5, 33), (16, 24), (4, 140), (2, 500)],
    ),
    "prompt": Row("SmolLM2: prompt length", _smollm2, _generate, [(1, n) for n in (12, 5, 31, 64, 100, 150, 300)]),
    "batch": Row("SmolLM2: batch size", _smollm2, _generate, [(n, 12) for n in (2, 3, 4, 5, 8, 13)]),
    "answer": Row(f"SmolLM2: the slowest of {_LONG_ANSWER} tokens", _smollm2, _tokens, [(8,), (_LONG_ANSWER,)]),
    "pixart": Row(
        "pixart: image size and batch size",
        lambda: workloads.pixart().model,
        _pixart,
        [(2, 16, 16), (2, 8, 8), (2, 12, 20), (3, 16, 12), (4, 10, 14), (2, 24, 24)],
    ),
    "ddpm": Row(
        "ddpm: image size and batch size",
        lambda: workloads.ddpm().model,
        _ddpm,
        [(2, 32, 32), (2, 16, 16), (2, 24, 40), (3, 32, 24), (5, 16, 24), (2, 48, 48)],
    ),
    "vae": Row(
        "vae: image size and batch size",
        lambda: workloads.vae().model,
        _decode,
        [(2, 6, 6), (2, 4, 4), (2, 5, 7), (3, 4, 6), (4, 3, 5), (2, 8, 8)],
    ),
}


def measure(name: str, rounds: int) -> dict[str, Any]:
    """For each new size, its first call less the median of `rounds` repeats; of an answer, the worst token's."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _, make, seconds, (traced, *sizes) = ROWS[name]
    extra, usual = [], []
    with tempfile.TemporaryDirectory(prefix="accelshim-bench-") as cache:
        model = enable_accel(make(), strict=True, cache_dir=cache)
        for _ in range(_FIRST_CALLS):
            seconds(model, *traced)
        before = accel_report(model).to_dict()
        for size in sizes:
            first, *repeats = (seconds(model, *size) for _ in range(1 + rounds))
            later = [median(each) for each in zip(*repeats, strict=True)]
            extra.append(max(once - again for once, again in zip(first, later, strict=True)))
            usual.append(median(later))
        after = accel_report(model).to_dict()
    counts = {count: after[count] - before[count] for count in ("traces", "builds", "eager_calls")}
    return {"extra_seconds": extra, "repeat_seconds": usual, **counts}


def _line(found: dict[str, Any]) -> list[str]:
    extra = found["extra_seconds"]
    times = (median(found["repeat_seconds"]), median(extra), max(extra))
    counts = (found["traces"], found["builds"], found["eager_calls"])
    return [str(len(extra)), *(f"{1000 * seconds:.0f}" for seconds in times), *map(str, counts)]


def write_page(folder: Path) -> Path:
    rows = record.rows_of(folder, "new_sizes", ROWS)
    header = ["Machine", "What changes", "New sizes", "A repeat, ms", "Extra, median ms", "Extra, highest ms"]
    lines = [[label, ROWS[name].what, *_line(found)] for label, name, found in rows]
    return record.rewrite_page(folder, {"new-sizes": record.table([*header, "Traces", "Builds", "Eager calls"], lines)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    args = arguments.parse(parser, ROWS, rounds=3)
    here = record.Record(args.out, "new_sizes", ["torch", "transformers", "diffusers"])
    for name in args.rows or ROWS:
        here.rows[name] = in_fresh_process(measure, name, args.rounds)
        print(name, *_line(here.rows[name]), flush=True)
        here.save()
    print(f"Wrote {here.path} and {write_page(args.out)}")


if __name__ == "__main__":
    main()
