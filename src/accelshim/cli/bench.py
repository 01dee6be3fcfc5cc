"""`accelshim bench`: one denoiser step of a user's pipeline, eager, under Inductor and under accelshim."""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
from typing import Any

from accelshim.base.errors import OptionError
from accelshim.cli import pipeline


class _Reached(Exception):
    """Stops the pipeline at its first denoiser call, and carries that call."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pipeline.add_pipeline_arguments(parser)
    pipeline.add_accel_arguments(parser)
    parser.add_argument("--rounds", type=pipeline.positive, default=7, metavar="N", help="default: %(default)s")
    parser.add_argument("--no-inductor", action="store_true", help="leave out Inductor, whose compile takes long")


def run(args: argparse.Namespace) -> int:
    import torch

    from accelshim import accel_report, enable_accel, synchronize
    from accelshim.cli import contest, slow_targets
    from accelshim.cli.tables import print_table
    from accelshim.devices.selection import resolve_device
    from accelshim.store.cache import Cache

    options, place = pipeline.accel_options(args), resolve_device(args.device)
    denoiser, positional, keywords = _first_denoiser_call(args, place)

    @torch.no_grad()
    def step(model: torch.nn.Module) -> torch.Tensor:
        output = model(*positional, **keywords)
        synchronize(place)
        return output if isinstance(output, torch.Tensor) else output[0]

    steps = {"eager": functools.partial(step, denoiser)}
    first = {"eager": contest.timed(steps["eager"])}
    ours = contest.twin(denoiser)
    steps["accelshim"] = functools.partial(step, ours)
    first["accelshim"] = contest.timed(lambda: step(enable_accel(ours, **options)))
    if not args.no_inductor:
        print("Compiling with Inductor, which can take minutes (--no-inductor leaves it out).", file=sys.stderr)
        contest.compile_with_inductor(theirs := contest.twin(denoiser))
        try:
            first["Inductor"] = contest.timed(lambda: step(theirs))
            steps["Inductor"] = functools.partial(step, theirs)
        except Exception as error:  # a peer that cannot run here is a result, not a reason to stop
            print(f"Inductor is left out: {type(error).__name__}: {str(error).strip()[:200]}", file=sys.stderr)

    timings = contest.interleave(steps, args.rounds)
    rows = [
        (
            name,
            f"{first[name][1]:.2f} s",
            f"{timing.median * 1e3:.1f} ms",
            f"{min(timing.rounds) * 1e3:.1f} to {max(timing.rounds) * 1e3:.1f} ms",
            f"{timing.speed_up(timings['eager']):.2f}x",
            f"{contest.relative_error(first[name][0], first['eager'][0]):.1e}",
        )
        for name, timing in timings.items()
    ]
    report = accel_report(ours)
    shape = "x".join(map(str, first["eager"][0].shape))
    case = f"target {report.to_dict()['target']} on {place}, with {args.model} ({shape}, {args.dtype})"
    title = f"One step of {type(denoiser).__name__}: {case}, {torch.get_num_threads()} threads, {args.rounds} rounds"
    print_table(rows, header=("", "first call", "step", "spread", "speed-up", "error"), title=title)
    print(report)
    if not report.to_dict()["compiled_calls"]:
        print("Nothing was compiled, so the accelshim row times eager code; the report says why.")
        return 0
    speed_up = timings["accelshim"].speed_up(timings["eager"])
    slow_targets.remember(Cache(), case, speed_up)
    if speed_up < 1:
        print(slow_targets.warning(case, speed_up))
    return 0


def _first_denoiser_call(args: argparse.Namespace, place: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The stock denoiser on `place`, and the arguments that the pipeline gives it."""
    import torch

    from accelshim import disable_accel, enable_accel

    def stop(module: Any, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        raise _Reached(module, positional, keywords)

    pipe = pipeline.load_pipeline(args)
    denoisers = [part for name, part in pipe.components.items() if name.startswith(("unet", "transformer")) and part]
    call = pipeline.call_arguments(pipe, args, default_prompt="a lighthouse at dusk")
    pipe.set_progress_bar_config(disable=True)
    with contextlib.ExitStack() as undo, pipeline.refusals_explained(pipe):
        undo.callback(disable_accel, enable_accel(pipe, device=place, compile=False))
        for denoiser in denoisers:
            undo.enter_context(denoiser.register_forward_pre_hook(stop, with_kwargs=True))
        try:
            if denoisers:
                pipe(**call, generator=torch.Generator().manual_seed(args.seed))
        except _Reached as reached:
            return reached.args
    raise OptionError(f"{type(pipe).__name__} calls no `unet` or `transformer`, so there is no step to time.")
