"""`accelshim bench`: a pipeline's step and whole call, or a `generate` call: eager, Inductor and accelshim."""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from accelshim.adapters import pipeline_calls
from accelshim.base.errors import OptionError
from accelshim.cli import language, loading, outputs, pipeline

_NEW_TOKENS = 64
_FEW_STEPS, _FEW_ROUNDS = 4, 3  # for the whole call
_PICTURES = Path("out", "full-and-int8.png")


class _Work(NamedTuple):
    """What is timed. `call` runs it on `model` or a twin, and `columns` compare a result and its time with eager's."""

    title: str
    model: Any
    call: Callable[[Any], Any]
    with_inductor: Callable[[Any], None]
    columns: Callable[[Any, Any, float], dict[str, str]]
    unit: str
    distance: Callable[[Any, Any], str]  # of the whole result, from the enabled twin and eager's output
    whole_call: Callable[[], Any] | None = None  # times it and prints its table; returns its report


class _Reached(Exception):
    """Stops the pipeline at its first denoiser call, and carries that call."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pipeline.add_pipeline_arguments(parser)
    pipeline.add_accel_arguments(parser)
    language.add_arguments(parser, _NEW_TOKENS)
    parser.add_argument("--rounds", type=pipeline.positive, default=7, metavar="N", help="default: %(default)s")
    wording = f"where a pipeline's two pictures go, with --precision int8 (default: {_PICTURES})"
    parser.add_argument("--out", type=pipeline.expanded, metavar="FILE", help=wording)
    parser.add_argument("--no-inductor", action="store_true", help="leave out Inductor, whose compile takes long")


def run(args: argparse.Namespace) -> int:
    import torch

    from accelshim import accel_report, disable_accel, enable_accel, synchronize
    from accelshim.cli import contest, slow_targets
    from accelshim.cli.tables import print_table
    from accelshim.devices.selection import resolve_device
    from accelshim.store.cache import Cache

    options, place = pipeline.accel_options(args), resolve_device(args.device)
    if args.out and args.precision == "full":
        raise OptionError("--out is for the pictures of --precision int8. To make a picture, use `accelshim run`.")
    work = (_generate_call if language.is_language_model(args) else _denoiser_step)(args, place)
    loading.advise_on_dtype(args, place)

    @torch.no_grad()
    def step(model: torch.nn.Module) -> torch.Tensor:
        output = work.call(model)
        synchronize(place)
        return output if isinstance(output, torch.Tensor) else output[0]

    steps = {"eager": functools.partial(step, work.model)}
    first = {"eager": contest.timed(steps["eager"])}
    ours = contest.twin(work.model)
    steps["accelshim"] = functools.partial(step, ours)
    first["accelshim"] = contest.timed(lambda: step(enable_accel(ours, **options)))
    if not args.no_inductor:
        print("Compiling with Inductor, which can take minutes (--no-inductor leaves it out).", file=sys.stderr)
        work.with_inductor(theirs := contest.twin(work.model))
        try:
            first["Inductor"] = contest.timed(lambda: step(theirs))
            steps["Inductor"] = functools.partial(step, theirs)
        except Exception as error:  # a peer that cannot run here is a result, not a reason to stop
            print(f"Inductor is left out: {type(error).__name__}: {str(error).strip()[:200]}", file=sys.stderr)

    timings = contest.interleave(steps, args.rounds)
    extra = {name: work.columns(first[name][0], first["eager"][0], timing.median) for name, timing in timings.items()}
    rows = [
        (
            name,
            f"{first[name][1]:.2f} s",
            f"{timing.median * 1e3:.1f} ms",
            f"{min(timing.rounds) * 1e3:.1f} to {max(timing.rounds) * 1e3:.1f} ms",
            f"{timing.speed_up(timings['eager']):.2f}x",
            *extra[name].values(),
        )
        for name, timing in timings.items()
    ]
    report = accel_report(ours)
    shape = "x".join(map(str, first["eager"][0].shape))
    types = args.dtype if args.precision == "full" else f"{args.dtype}, precision {args.precision}"
    case = f"target {report.to_dict()['target']} on {place}, with {args.model} ({shape}, {types})"
    title = f"{work.title}: {case}, {torch.get_num_threads()} threads, {args.rounds} rounds"
    print_table(rows, header=("", "first call", work.unit, "spread", "speed-up", *extra["eager"]), title=title)
    if args.precision != "full":
        print(work.distance(ours, first["eager"][0]), end="\n\n")
    disable_accel(ours)
    print(work.whole_call() if work.whole_call else report)
    if not report.to_dict()["compiled_calls"]:
        print("Nothing was compiled, so the accelshim row times eager code; the report says why.")
        return 0
    speed_up = timings["accelshim"].speed_up(timings["eager"])
    slow_targets.remember(Cache(), case, speed_up)
    if speed_up < 1:
        print(slow_targets.warning(case, speed_up))
    return 0


def _generate_call(args: argparse.Namespace, place: Any) -> _Work:
    """Greedy, and always of the full length, so that each contender does the same work."""
    import torch

    from accelshim import disable_accel, enable_accel

    model = language.load_model(args)
    disable_accel(enable_accel(model, device=place, compile=False))
    tokenizer, inputs = language.load_prompt(args, args.prompt or "What does a lighthouse keeper do?")
    given = language.generate_arguments(model, tokenizer, args, _NEW_TOKENS)
    keywords = {"do_sample": False, "min_new_tokens": given["max_new_tokens"], **given}

    def call(model: Any) -> Any:
        torch.manual_seed(args.seed)
        with language.refusals_explained(model):
            return language.new_tokens(model, inputs, keywords)

    def with_inductor(model: Any) -> None:
        model.generation_config.update(cache_implementation="static")
        if place.type == "cpu":  # elsewhere a static cache makes transformers compile by itself
            model.forward = torch.compile(model.forward)

    def columns(ours: Any, eager: Any, seconds: float) -> dict[str, str]:
        pairs = zip(ours[0].tolist(), eager[0].tolist(), strict=False)
        same = next((index for index, (a, b) in enumerate(pairs) if a != b), min(ours.shape[1], eager.shape[1]))
        return {"tokens/s": f"{ours.numel() / seconds:.1f}", "same tokens": f"{same} of {eager.shape[1]}"}

    @torch.no_grad()
    def distance(ours: Any, tokens: torch.Tensor) -> str:
        """Both read the prompt and eager's answer in one pass."""
        from accelshim.cli.quality import mean_kl

        ids, tokens = inputs["input_ids"].to(place), tokens.to(place)
        text = {"input_ids": ids, "labels": tokens}
        text = text if model.config.is_encoder_decoder else {"input_ids": torch.cat([ids, tokens], 1)}
        lossy, full = (each(**text, use_cache=False).logits for each in (ours, model))
        same = int((lossy.argmax(-1) == full.argmax(-1)).sum())
        return (
            f"Distance from full precision, over the {full.shape[1]} tokens of the prompt and the answer: "
            f"mean KL {mean_kl(lossy, full):.4f}, and the same next token for {same}."
        )

    return _Work(f"One generate call of {type(model).__name__}", model, call, with_inductor, columns, "call", distance)


def _denoiser_step(args: argparse.Namespace, place: Any) -> _Work:
    from accelshim.base.compare import relative_error
    from accelshim.cli import contest

    if args.precision != "full":
        outputs.check_file(args.out or _PICTURES)
    pipe = loading.load_pipeline(args)
    call = pipeline.call_arguments(pipe, args, default_prompt="a lighthouse at dusk")
    pipeline_calls.show_progress(pipe, False)
    denoiser, positional, keywords = _first_denoiser_call(pipe, call, args, place)
    return _Work(
        f"One step of {type(denoiser).__name__}",
        denoiser,
        lambda model: model(*positional, **keywords),
        contest.compile_with_inductor,
        lambda ours, eager, _: {"error": f"{relative_error(ours, eager):.1e}"},
        "step",
        lambda *_: _compare_pictures(pipe, call, args),
        lambda: _whole_call(pipe, call, args, place),
    )


def _whole_call(pipe: Any, call: dict[str, Any], args: argparse.Namespace, place: Any) -> Any:
    import torch

    from accelshim import accel_report, enable_accel
    from accelshim.cli import contest, whole_call
    from accelshim.cli.tables import print_table

    if "num_inference_steps" in pipeline_calls.parameters(pipe):
        call = {"num_inference_steps": pipeline_calls.steps_to_run(_FEW_STEPS, pipe, call), **call}

    def draw(each: Any) -> None:
        with pipeline.refusals_explained(each):
            each(**call, generator=torch.Generator().manual_seed(args.seed))

    ours = enable_accel(contest.twin(pipe), device=place, **pipeline.accel_options(args))
    pipes = {"eager": enable_accel(pipe, device=place, compile=False), "accelshim": ours}
    for each in pipes.values():
        draw(each)
    rounds = min(args.rounds, _FEW_ROUNDS)
    rows = [
        (name, f"{eager.median * 1e3:.1f} ms", f"{fast.median * 1e3:.1f} ms", f"{fast.speed_up(eager):.2f}x")
        for name, times in whole_call.race(pipes, draw, place, rounds).items()
        for eager, fast in [times.values()]
    ]
    steps = f"{call['num_inference_steps']} steps, " if "num_inference_steps" in call else ""
    print_table(rows, header=("", *pipes, "speed-up"), title=f"The whole call, by component: {steps}{rounds} rounds")
    return accel_report(ours)


def _compare_pictures(pipe: Any, call: dict[str, Any], args: argparse.Namespace) -> str:
    """Runs the whole pipeline at each precision, from the same noise."""
    import torch

    from accelshim import disable_accel, enable_accel
    from accelshim.cli import quality

    keywords = {**call, "output_type": "pil"}

    def picture(precision: str) -> Any:
        enable_accel(pipe, device=args.device, **{**pipeline.accel_options(args), "precision": precision})
        try:
            seeded = {**keywords, "generator": torch.Generator().manual_seed(args.seed)}
            return outputs.pictures_of(pipeline_calls.results(pipe, seeded))[0]
        finally:
            disable_accel(pipe)

    full, lossy = picture("full"), picture(args.precision)
    (path,) = outputs.save([quality.side_by_side(full, lossy)], args.out or _PICTURES, fps=8)
    return (
        f"Distance from full precision, for the whole call: PSNR {quality.psnr(lossy, full):.1f} dB. "
        f"{path} has full precision on the left, and {args.precision} on the right."
    )


def _first_denoiser_call(
    pipe: Any, call: dict[str, Any], args: argparse.Namespace, place: Any
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The stock denoiser on `place`, and the arguments that the pipeline gives it."""
    import torch

    from accelshim import disable_accel, enable_accel

    def stop(module: Any, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        raise _Reached(module, positional, keywords)

    denoisers = [part for name, part in pipe.components.items() if name.startswith(("unet", "transformer")) and part]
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
