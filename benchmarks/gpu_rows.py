"""What `make gpu` measures of one row, in a process of its own. It prints the figures as one line of JSON."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from accelshim import accel_report, enable_accel
from accelshim.base.compare import relative_error
from accelshim.cli.contest import interleave, timed, twin
from benchmarks import workloads
from benchmarks.workloads import Case


@dataclasses.dataclass
class Generation(Case):
    """A step is one whole `generate` call."""

    def step(self) -> torch.Tensor:
        return self.model.generate(**self.inputs)


def llama(new_tokens: int, **sizes: int) -> Case:
    config = transformers.LlamaConfig(eos_token_id=None, pad_token_id=0, **sizes)
    ids = torch.arange(1, 33)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": new_tokens}
    return Generation(workloads.random_model(transformers.LlamaForCausalLM, config=config), inputs)


def _llama_sizes(*values: int) -> dict[str, int]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip(names.split(), values, strict=True))


# The released models' sizes, at 1024 px: SDXL, PixArt-Sigma, Flux2-klein-4B and Llama-3.2-1B.
FULL: workloads.Builders = {
    "sdxl": partial(workloads.sdxl, 128, 128, transformer_layers_per_block=(1, 2, 10)),
    "pixart": partial(workloads.pixart, 128, 128, 300, num_layers=28, sample_size=128),
    "flux2": partial(workloads.flux2, 64, 64, 512, num_layers=5, num_single_layers=20),
    "generate": partial(llama, 128, **_llama_sizes(128256, 2048, 8192, 16, 32, 8)),
}
TINY: workloads.Builders = {
    "sdxl": partial(workloads.sdxl, 8, 8, block_out_channels=(32,) * 3, attention_head_dim=2, layers_per_block=1),
    "pixart": workloads.smoke,
    "flux2": partial(workloads.flux2, 4, 4, 8, num_attention_heads=1),
    "generate": partial(llama, 8, **_llama_sizes(64, 32, 64, 2, 4, 2)),
}


def build(row: str, place: torch.device, tiny: bool) -> Case:
    with place:
        return (TINY if tiny else FULL)[row]().to(torch.bfloat16)


def stock(case: Case, cache: Path) -> None:
    """Each library's own advice for compiling."""
    if not isinstance(case, Generation):
        case.model.compile_repeated_blocks(fullgraph=True) if case.model._repeated_blocks else _by_block(case.model)
        return
    case.inputs = {**case.inputs, "cache_implementation": "static"}
    if case.model.device.type == "cpu":  # where transformers does not compile by itself
        config = case.inputs["compile_config"] = transformers.CompileConfig(mode="default")
        config._compile_all_devices = True


def _by_block(model: Any) -> None:
    """For a class that does not name its repeated blocks, as PixArt's does not."""
    model._repeated_blocks = [type(model.transformer_blocks[0]).__name__]
    model.compile_repeated_blocks(fullgraph=True)


def ours(case: Case, cache: Path) -> None:
    enable_accel(case.model, target="inductor", strict=True, cache_dir=cache / "accelshim")


CONTENDERS: dict[str, Callable[[Case, Path], None]] = {"stock": stock, "accelshim": ours}


def _awaited(case: Case) -> Callable[[], torch.Tensor]:
    def step() -> torch.Tensor:
        output = case.step()
        torch.get_device_module(output.device).synchronize()
        return output

    return step


def _first_call(case: Case, name: str, cache: Path) -> tuple[torch.Tensor, float]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / name / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(cache / name / "triton")
    set_up = timed(lambda: CONTENDERS[name](case, cache))[1]
    output, seconds = timed(_awaited(case))
    return output, set_up + seconds


def start(case: Case, name: str, cache: Path) -> dict[str, Any]:
    """Set-up and the first call."""
    found = {"seconds": _first_call(case, name, cache)[1]}
    return found | ({"traces": accel_report(case.model).to_dict()["traces"]} if name == "accelshim" else {})


def contest(case: Case, cache: Path, rounds: int) -> dict[str, Any]:
    steps, expected = {"eager": _awaited(case)}, case.step()
    agreement = {}
    for name in CONTENDERS:
        output, _ = _first_call(copy := dataclasses.replace(case, model=twin(case.model)), name, cache)
        steps[name] = _awaited(copy)
        for _ in range(5):  # CUDA graphs are recorded, and our guards are made quick, in later calls
            steps[name]()
        if isinstance(case, Generation):
            same = int((output == expected).cumprod(1).sum()) - case.inputs["input_ids"].numel()
            agreement[name] = f"{same} of {case.inputs['max_new_tokens']} tokens"
        else:
            agreement[name] = f"{relative_error(output, expected):.0e}"
    timings = interleave(steps, rounds)
    return {"seconds": {name: timing.rounds for name, timing in timings.items()}, "agreement": agreement}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=FULL)
    parser.add_argument("job", choices=[*CONTENDERS, "contest"], help="a contender's start, or all of them in turns")
    parser.add_argument("device", type=torch.device)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    case = build(args.row, args.device, args.tiny)
    found = contest(case, args.cache, 7) if args.job == "contest" else start(case, args.job, args.cache)
    print(f"\n{json.dumps(found)}")


if __name__ == "__main__":
    main()
