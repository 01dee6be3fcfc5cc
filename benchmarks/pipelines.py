"""Whole pipelines from a text prompt, by component. `python -m benchmarks.pipelines`

It rewrites its tables in docs/benchmarks.md. Rows that are not run keep their earlier figures.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import median
from typing import Any

import diffusers
import torch
import transformers

from accelshim import accel_report, enable_accel
from accelshim.base.compare import relative_error
from accelshim.cli import whole_call
from accelshim.cli.contest import twin
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from benchmarks import arguments, record, workloads
from benchmarks.processes import in_fresh_process
from benchmarks.publish import spread_of

ROWS = ("pixart-sigma", "flux2-klein")


def _pipeline(name: str) -> tuple[Any, dict[str, Any]]:
    """The tiny pipeline's tokenizer and scheduler, around models of real width and about a seventh of the depth."""
    call = {**tiny_inputs(name), "height": 256, "width": 256, "num_inference_steps": 4, "guidance_scale": 1.0}
    if name == "pixart-sigma":
        cases = {"transformer": workloads.pixart(), "text_encoder": workloads.t5(3), "vae": workloads.vae(layers=0)}
        parts = {name: case.model for name, case in cases.items()}
        call["max_sequence_length"] = 120
    else:
        parts = {"transformer": workloads.flux2().model}
        parts["text_encoder"] = workloads.qwen3(4, transformers.Qwen3ForCausalLM).model
        parts["vae"] = workloads.random_model(diffusers.AutoencoderKLFlux2, layers_per_block=0)
        call |= {"max_sequence_length": 64, "text_encoder_out_layers": (1, 2, 3)}
    tiny = tiny_pipeline(name)
    pipe = type(tiny)(**tiny.components | parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe, call


def whole(name: str, args: argparse.Namespace) -> dict[str, Any]:
    pipe, call = _pipeline(name)
    ours = enable_accel(twin(pipe), strict=True, cache_dir=args.cache / "accelshim")

    def draw(each: Any) -> torch.Tensor:
        return torch.as_tensor(each(**call, generator=torch.Generator().manual_seed(0))[0])

    error = relative_error(draw(ours), draw(pipe))
    assert not accel_report(ours).to_dict()["eager_calls"]
    found = whole_call.race({"eager": pipe, "accelshim": ours}, draw, torch.device("cpu"), args.rounds)
    return {"error": error, "parts": {part: {who: s.rounds for who, s in by.items()} for part, by in found.items()}}


def write_page(folder: Path) -> Path:
    calls = []
    for label, name, found in record.rows_of(folder, "pipelines", ROWS):
        for part, by in found["parts"].items():
            ratios = [eager / ours for eager, ours in zip(by["eager"], by["accelshim"], strict=True)]
            calls.append([label, name, part, *(f"{median(times):.2f}" for times in by.values()), spread_of(ratios)])
    header = ["Machine", "Pipeline", "Part", "Eager, s", "accelshim, s", "Speed-up"]
    return record.rewrite_page(folder, {"whole-calls": record.table(header, calls)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    args = arguments.parse(parser, ROWS, rounds=3)
    here = record.Record(args.out, "pipelines", ["torch", "transformers", "diffusers"])
    for name in args.rows or ROWS:
        here.rows[name] = in_fresh_process(whole, name, args)
        here.save()
    print(f"Wrote {here.path} and {write_page(args.out)}")


if __name__ == "__main__":
    main()
