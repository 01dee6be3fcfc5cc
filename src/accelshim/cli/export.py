"""`accelshim export`: a package for a pipeline at some sizes, or for a language model at some prompt lengths."""

from __future__ import annotations

import argparse
from typing import Any

from accelshim.adapters import pipeline_calls
from accelshim.base.errors import OptionError
from accelshim.cli import language, loading, pipeline, settings
from accelshim.cli.layouts import layout_of

_NEW_TOKENS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pipeline.add_pipeline_arguments(parser)
    pipeline.add_accel_arguments(parser)
    add, positive = parser.add_argument, pipeline.positive
    add("--out", type=pipeline.expanded, required=True, metavar="FILE", help="the package to write")
    add("--sizes", type=pipeline.size, nargs="+", metavar="WxH", help="several sizes, in place of --size")
    add("--prompt-lengths", type=positive, nargs="+", metavar="N", help="in tokens; MODEL is then a language model")
    language.add_arguments(parser, _NEW_TOKENS)


def run(args: argparse.Namespace) -> int:
    if args.sizes and args.size:
        raise OptionError("Give --size or --sizes, not both.")
    if args.prompt_lengths and any(
        (args.sizes, args.size, args.width, args.height, args.steps, args.prompt, args.image)
    ):
        raise OptionError("--prompt-lengths is for a language model, which takes no size, steps, prompt or image here.")
    if args.prompt_lengths and args.scheduler is not None:
        raise OptionError("--prompt-lengths is for a language model, which has no scheduler: leave out --scheduler.")
    if args.max_new_tokens and not args.prompt_lengths:
        raise OptionError("--max-new-tokens is for a language model: add --prompt-lengths.")

    from accelshim import accel_report, enable_accel
    from accelshim.api.export import checked_destination, export

    checked_destination(args.out)
    options = pipeline.accel_options(args)
    obj, planned = _language_model(args) if args.prompt_lengths else _pipeline(args)
    enable_accel(obj, device=args.device, **options)
    with pipeline.refusals_explained(obj):
        file = export(obj, args.out, *planned)
    print(accel_report(obj))
    print(f"Saved {file} ({file.stat().st_size / 1000:.0f} kB)")
    return 0


def _pipeline(args: argparse.Namespace) -> tuple[Any, list[dict[str, Any]]]:
    pipe = loading.load_pipeline(args)
    pipeline_calls.show_progress(pipe, False)
    each = [argparse.Namespace(**{**vars(args), "size": size}) for size in args.sizes or [args.size]]
    return pipe, [pipeline.call_arguments(pipe, one, default_prompt="a") for one in each]


def _language_model(args: argparse.Namespace) -> tuple[Any, list[dict[str, Any]]]:
    if not loading.single_file(args.model):
        layout_of(str(pipeline.expanded(args.model)), args.revision)  # it raises for a part of a diffusers pipeline
    common = {"max_new_tokens": args.max_new_tokens or _NEW_TOKENS}
    common |= {name: settings.value_of(name, text) for name, text in args.set}
    return language.load_model(args), [{"prompt_length": length, **common} for length in args.prompt_lengths]
