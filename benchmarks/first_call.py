"""What the first `generate` costs at two depths. `python -m benchmarks.first_call`

The model is a narrow Llama with random weights.
Each depth starts on an empty cache in a new process. It rewrites its table in docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import torch
import transformers

from accelshim import enable_accel
from benchmarks import record
from benchmarks.processes import in_fresh_process

DEPTHS = ("8", "80")
_NARROW = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def seconds(depth: int) -> list[float]:
    """Of the first call; and of it and two more, with another cache length and another batch size."""
    transformers.logging.set_verbosity_error()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=depth, **_NARROW)).eval()
    marks = []
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        enable_accel(model, strict=True, cache_dir=cache)
        for batch, length in ((1, 128), (1, 512), (2, 512)):
            ids = torch.ones(batch, 8, dtype=torch.long)
            model.generate(ids, max_new_tokens=4, min_new_tokens=4, cache_implementation="static", max_cache_len=length)
            marks.append(time.perf_counter() - start)
    return [marks[0], marks[-1]]


def write_page(folder: Path) -> Path:
    rows = record.rows_of(folder, "first_call", DEPTHS)
    lines = [[label, depth, *(f"{each:.1f}" for each in found["seconds"])] for label, depth, found in rows]
    header = ["Machine", "Layers", "First call, s", "With another cache length and batch size, s"]
    return record.rewrite_page(folder, {"first_call": record.table(header, lines)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=record.RESULTS, help="default: benchmarks/results/")
    here = record.Record(parser.parse_args().out, "first_call", ["torch", "transformers"])
    for depth in DEPTHS:
        here.rows[depth] = {"seconds": in_fresh_process(seconds, int(depth))}
        print(depth, here.rows[depth], flush=True)
    here.save()
    print(f"Wrote {here.path} and {write_page(here.path.parent)}")


if __name__ == "__main__":
    main()
