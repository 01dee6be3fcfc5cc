"""Quantized weights and precision="int8", beside the peers' own. `python -m benchmarks.low_bits`

It rewrites its tables in docs/benchmarks.md. Rows that are not run keep their earlier figures.
"""

from __future__ import annotations

import argparse
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from accelshim import enable_accel, load_gguf
from accelshim.base.compare import relative_error
from accelshim.cli.contest import interleave, timed, twin
from accelshim.cli.quality import mean_kl
from accelshim.compiler.targets import native
from benchmarks import (
    arguments,
    contenders,
    generate,
    gguf_files,
    llama_cpp_peer,
    machine,
    quantized,
    record,
    sd_cpp_peer,
    workloads,
)
from benchmarks.processes import in_fresh_process
from benchmarks.publish import spread_of
from benchmarks.quality import chat_text
from benchmarks.record import table
from benchmarks.workloads import Case

FORMATS = ("q4_0", "q4_k", "torchao", "torchao-dynamic", "e4m3", "nf4")
DENOISERS = ("pixart", "flux2", "sd3", "wan")
FILES = ("Q8_0", "Q4_0", "Q4_K_M")
DENOISER_FILES = ("flux2-q8_0", "flux2-q4_0")
ROWS = (*FORMATS, *DENOISERS, *DENOISER_FILES, *FILES, "prompt")
_PROMPT_TOKENS = 1000


def _ours(model: Any, args: argparse.Namespace, precision: str = "full") -> Any:
    return enable_accel(model, strict=True, cache_dir=args.cache / "accelshim", precision=precision)


def _race(steps: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    return {name: samples.rounds for name, samples in interleave(steps, rounds).items()}


def _matmul_rate(step: Callable[[], Any], word: str = "") -> float:
    """GOP/s of the matmuls that have this word in their label, in the best of ten calls, as the peak is."""
    rates = []
    for _ in range(10):
        with native.profile() as profile:
            step()
        steps = [each for each in profile.steps if each.kind == "matmul" and word in each.label]
        rates.append(sum(each.flops for each in steps) / sum(each.seconds for each in steps) / 1e9)
    return max(rates)


# Flux2 from packed weights


def _packed_case(format: str, folder: Path) -> Case:
    return Case(quantized.load(workloads.diffusers.Flux2Transformer2DModel, folder, format), torch.load(folder / "in"))


def _peak_mb(format: str, folder: Path, args: argparse.Namespace | None) -> float:
    """In a fresh process, over two steps of a loaded model. With no `args`, of stock's."""
    case = _packed_case(format, folder)
    for weight in case.model.parameters():  # a checkpoint is mapped lazily
        getattr(weight, "qdata", weight).as_subclass(torch.Tensor).view(torch.uint8).max()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    if args is not None:
        _ours(case.model, args)
    case.step(), case.step()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _packed_contest(format: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    dense = workloads.build("flux2")
    quantized.save(dense.model, folder, format)
    torch.save(dense.inputs, folder / "in")
    case = _packed_case(format, folder)
    expected, stock_seconds = timed(case.step)
    _ours(dense.model, args), _ours(case.model, args), dense.step()
    error = relative_error(case.step(), expected.as_subclass(torch.Tensor))
    seconds = _race({"dense": dense.step, "packed": case.step}, args.rounds)
    return {"seconds": seconds, "stock_seconds": stock_seconds, "error": error}


def packed(format: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    found = in_fresh_process(_packed_contest, format, folder, args)
    peaks = {who: in_fresh_process(_peak_mb, format, folder, given) for who, given in (("stock", None), ("ours", args))}
    return {**found, "peak_mb": peaks}


# Denoisers in int8


def denoiser(name: str, args: argparse.Namespace) -> dict[str, Any]:
    half = workloads.build(name).to(torch.bfloat16)
    full, int8 = contenders.in_fp32(half), contenders.in_fp32(half)
    _ours(half.model, args), _ours(int8.model, args, "int8")
    steps = {"eager": full.step, "bf16": half.step, "int8": int8.step}
    if "OpenVINO" in args.peers and name in workloads.GOALS:
        steps["OpenVINO"] = contenders.openvino(full, name, args.cache, int8=True)
    expected = full.step()
    errors = {who: relative_error(step(), expected) for who, step in steps.items()}
    seconds = _race(steps, args.rounds)
    return {"seconds": seconds, "errors": errors, "rate": _matmul_rate(int8.step, "int8"), "peak": machine.int8_peak()}


def denoiser_file(format: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """A step of Flux2 for 256 by 256 pixels, from the same file as stable-diffusion.cpp's."""
    dense = workloads.flux2(text=sd_cpp_peer.TEXT_TOKENS, joint_attention_dim=sd_cpp_peer.TEXT_WIDTH)
    dense.model.save_config(folder)
    sd_cpp_peer.write_denoiser(dense.model, path := folder / f"{format}.gguf", format)
    cases = [Case(quantized.load(type(dense.model), folder, format), dense.inputs) for _ in range(2)]
    expected = cases[0].step().as_subclass(torch.Tensor)
    _ours(cases[0].model, args), _ours(cases[1].model, args, "int8"), cases[0].step()
    error = relative_error(cases[1].step(), expected)
    timers = {
        "stable-diffusion.cpp": sd_cpp_peer.step_timer(path, 256),
        "packed": lambda: timed(cases[0].step)[1],
        "int8": lambda: timed(cases[1].step)[1],
    }
    rounds = [{who: timer() for who, timer in timers.items()} for _ in range(args.rounds)]
    return {"seconds": {who: [each[who] for each in rounds] for who in timers}, "error": error}


# SmolLM2


def _file(kind: str, folder: Path) -> Path:
    """llama.cpp's own quantization of the real weights."""
    if not (source := folder / "smollm2.gguf").exists():
        gguf_files.write_llama(generate.load(generate.ROWS["smollm2-bf16"])[0], source, "bf16")
    llama_cpp_peer.quantize(source, path := folder / f"{kind}.gguf", kind)
    return path


@torch.no_grad()
def _stepwise_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Those of `generate`, which is made to write this text."""

    def allowed(_: int, so_far: torch.Tensor) -> list[int]:
        return [int(ids[0, min(len(so_far), ids.shape[1] - 1)])]

    settings = {"prefix_allowed_tokens_fn": allowed, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(generate.call(model, ids[:, :1], ids.shape[1], **settings)().logits)


def decoding(kind: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    path, (eager, ids) = _file(kind, folder), generate.load(generate.ROWS["smollm2-bf16"])
    models = {"eager": eager, "bf16": _ours(twin(eager), args)}
    for who, precision in (("packed", "full"), ("int8", "int8")):
        models[who] = _ours(load_gguf(folder, path.name), args, precision)
        models[who].generation_config.update(eos_token_id=None, pad_token_id=0)
    steps = {who: generate.call(model, ids) for who, model in models.items()}
    steps["llama.cpp"] = llama_cpp_peer.file_generator(path, ids, generate.NEW_TOKENS)
    for step in reversed(steps.values()):
        step()
    bandwidth, seconds = machine.read_bandwidth(), _race(steps, args.rounds)
    profile = generate.profile(models["int8"], ids)
    with torch.no_grad():
        expected = generate.load(generate.ROWS["smollm2-fp32"])[0](text := chat_text()).logits[0]
    logits = {who: _stepwise_logits(models[who], text) for who in ("packed", "int8")}
    logits["llama.cpp"] = llama_cpp_peer.stepwise_logits(path, text)
    rate = sum(weight.nbytes for weight in models["int8"].parameters()) / profile["parts"]["matmul"] / 1e6
    return {
        "seconds": seconds,
        "tokens": text.shape[1],
        "kl": {who: mean_kl(found, expected) for who, found in logits.items()},
        "kl_from_file": {who: mean_kl(logits[who], logits["packed"]) for who in ("int8", "llama.cpp")},
        "profile": profile,
        "rate": rate,
        "peak": max(bandwidth, machine.read_bandwidth()),
    }


def prompt(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    half, full = (generate.load(generate.ROWS[name])[0] for name in ("smollm2-bf16", "smollm2-fp32"))
    ids, int8 = chat_text(_PROMPT_TOKENS), _ours(twin(half), args, "int8")
    models = {"eager": full, "bf16": _ours(half, args), "int8": int8}
    steps = {who: generate.call(model, ids, 1) for who, model in models.items()}
    if "llama.cpp" in args.peers:
        steps["llama.cpp"] = llama_cpp_peer.file_generator(_file("Q8_0", folder), ids, 1)
    with torch.no_grad():
        logits = {who: model(ids, use_cache=False).logits for who, model in models.items()}
    errors = {who: mean_kl(found, logits["eager"]) for who, found in logits.items()}
    for step in steps.values():
        step()
    seconds = _race(steps, args.rounds)
    return {
        "seconds": seconds,
        "errors": errors,
        "rate": _matmul_rate(steps["int8"], "int8"),
        "peak": machine.int8_peak(),
    }


def _ratio(seconds: dict[str, list[float]], who: str, baseline: str) -> str:
    ratios = [theirs / ours for theirs, ours in zip(seconds[baseline], seconds.get(who, ()), strict=False)]
    return spread_of(ratios) if ratios else "not run"


def write_page(folder: Path) -> Path:
    lines: dict[str, list[list[str]]] = {"packed": [], "int8": [], "files": [], "decoding": []}
    for label, name, found in record.rows_of(folder, "low_bits", ROWS):
        ratio = functools.partial(_ratio, found["seconds"])
        if name in FORMATS:
            stock, peaks = found["stock_seconds"] / median(found["seconds"]["packed"]), found["peak_mb"]
            cells = [f"{stock:.1f}x", f"{found['error']:.0e}", f"{peaks['ours'] / peaks['stock']:.2f}x"]
            lines["packed"].append([label, name, ratio("packed", "dense"), *cells])
            continue
        if name in DENOISER_FILES:
            speeds = [ratio(who, "stable-diffusion.cpp") for who in ("packed", "int8")]
            lines["files"].append([label, name, *speeds, f"{found['error']:.1e}"])
            continue
        reached = f"{found['rate']:.0f} of {found['peak']:.0f}, {found['rate'] / found['peak']:.0%}"
        if name in FILES:
            speeds = [ratio(who, "eager") for who in ("bf16", "packed", "int8", "llama.cpp")]
            kl = ", ".join(f"{found['kl'][who]:.4f}" for who in ("packed", "int8", "llama.cpp"))
            own = ", ".join(f"{value:.4f}" for value in found.get("kl_from_file", {}).values()) or "not run"
            cells = [f"{kl} ({found['tokens']} tokens)", own, reached, generate.parts(found["profile"]["parts"])]
            lines["decoding"].append([label, name, *speeds, *cells])
        else:
            peer, errors = "llama.cpp" if name == "prompt" else "OpenVINO", found["errors"]
            cells = [ratio(who, "eager") + (f", {errors[who]:.1e}" if who in errors else "") for who in ("int8", peer)]
            lines["int8"].append([label, name, *cells, ratio("int8", "bf16"), reached])
    headers = {
        "packed": ["Times our dense speed", "Times stock's", "Error", "Peak memory"],
        "int8": ["int8, and its error", "The peer's int8", "Times our bf16", "Matmuls, GOP/s"],
        "files": ["The file", "With int8", "Its error"],
        "decoding": [
            "Our bf16",
            "The file",
            "With int8",
            "llama.cpp",
            "KL of those three",
            "KL of the last two from the file",
            "Matmuls, GB/s",
            "A token, ms",
        ],
    }
    tables = {f"low-bits-{part}": table(["Machine", "Row", *headers[part]], lines[part]) for part in lines}
    return record.rewrite_page(folder, tables)


def main() -> None:
    parser, peers = argparse.ArgumentParser(description=__doc__), ["OpenVINO", "llama.cpp", "stable-diffusion.cpp"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="default: all")
    args = arguments.parse(parser, ROWS, rounds=11)
    if "llama.cpp" in args.peers and (package := llama_cpp_peer.missing()):
        print(f"Skipping llama.cpp: {package} is not installed. benchmarks/llama_cpp_peer.py says how to build it.")
        args.peers.remove("llama.cpp")
    if "stable-diffusion.cpp" in args.peers and sd_cpp_peer.is_missing():
        print("Skipping stable-diffusion.cpp: it is not installed. benchmarks/sd_cpp_peer.py says how to build it.")
        args.peers.remove("stable-diffusion.cpp")

    here = record.Record(args.out, "low_bits", ["torch", "transformers", "diffusers", "nncf"])
    with tempfile.TemporaryDirectory(prefix="accelshim-bench-") as scratch:
        for name in args.rows or ROWS:
            if name in FORMATS:
                here.rows[name] = packed(name, Path(scratch), args)
            elif name in DENOISERS:
                here.rows[name] = in_fresh_process(denoiser, name, args)
            elif name in DENOISER_FILES:
                if "stable-diffusion.cpp" in args.peers:
                    here.rows[name] = in_fresh_process(denoiser_file, name.partition("-")[2], Path(scratch), args)
            elif name == "prompt":
                here.rows[name] = in_fresh_process(prompt, Path(scratch), args)
            elif "llama.cpp" in args.peers:  # which makes the files
                here.rows[name] = in_fresh_process(decoding, name, Path(scratch), args)
            here.save()
    print(f"Wrote {here.path} and {write_page(args.out)}")


if __name__ == "__main__":
    main()
