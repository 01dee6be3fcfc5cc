"""The rows of the table. Each names the module that measures it, which is imported only in that row's process.

Such a module has `measure(subject, settings, rounds)`. It gives plain data, whose "seconds" has the rounds of eager, of
accelshim and of any peers. It may have `prepare(subject, settings)`, which converts models for the peers, and
`enabled(subject, settings)`, which gives the call that `--against` times.
"""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple


class Row(NamedTuple):
    title: str
    module: str
    subject: str
    rounds: int
    weights: str = ""  # unless they are the checkpoint's
    is_headline: bool = False  # and so in the README

    def call(self, function: str, *arguments: Any) -> Any:
        """None if the module has no such function."""
        found = getattr(importlib.import_module(f"benchmarks.{self.module}"), function, None)
        return found and found(self.subject, *arguments)


_RANDOM, _REDUCED = "random weights", "random weights, reduced depth"
ROWS = {
    "decode-q4_0": Row("SmolLM2 from Q4_0, int8", "decoding", "Q4_0", 15, is_headline=True),
    "decode-q8_0": Row("SmolLM2 from Q8_0, int8", "decoding", "Q8_0", 15),
    "decode-bf16": Row("SmolLM2, bf16", "decoding", "bf16", 15, is_headline=True),
    "decode-int8": Row("SmolLM2 from bf16, int8", "decoding", "int8", 11),
    "sampling": Row("SmolLM2, sampling", "sampling", "float32", 9),
    "requests": Row("SmolLM2, bf16, 16 requests", "serving_batch", "bf16", 3, is_headline=True),
    "pixart": Row("PixArt", "steps", "pixart", 21, _REDUCED, is_headline=True),
    "pixart-bf16": Row("PixArt, bf16", "steps", "pixart-bf16", 21, _REDUCED),
    "pixart-int8": Row("PixArt, int8", "steps", "pixart-int8", 11, _REDUCED, is_headline=True),
    "flux2": Row("Flux2", "steps", "flux2", 9, _REDUCED, is_headline=True),
    "sdxl": Row("SDXL", "steps", "sdxl", 9, _REDUCED, is_headline=True),
    "ddpm": Row("ddpm", "steps", "ddpm", 15),
    "vae": Row("VAE decoder", "steps", "vae", 9, _RANDOM),
    "t5": Row("T5-XXL", "steps", "t5", 21, _REDUCED),
    "resnet": Row("ResNet-50", "steps", "resnet", 41, is_headline=True),
    "picture": Row("SD 1.5, prompt to picture", "picture", "512", 3, "random CLIP and UNet", is_headline=True),
    "fixed-cost": Row("One tiny region", "small_models", "region", 21, _RANDOM),
    "tiny": Row("A tiny BERT", "small_models", "bert", 21, _RANDOM),
    "busy-ddpm": Row("ddpm, busy cores", "busy", "ddpm", 9),
    "busy-decode": Row("SmolLM2, bf16, busy cores", "busy", "bf16", 6),
    "first-ddpm": Row("ddpm script, very first run", "first_run", "ddpm", 3, is_headline=True),
    "first-resnet": Row("ResNet-50 script, very first run", "first_run", "resnet", 3, is_headline=True),
}


def named(name: str) -> Row:
    """A row of the table, or a step of any other workload."""
    if name in ROWS:
        return ROWS[name]
    from benchmarks.workloads import WORKLOADS

    if name not in WORKLOADS:
        raise ValueError(f"unknown row {name!r}; choose from {', '.join(ROWS | WORKLOADS)}")
    return Row(name, "steps", name, 9)
