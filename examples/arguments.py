"""The command line that sdxl.py, pixart.py and flux2.py share."""

import argparse
import os
from pathlib import Path

import torch

from accelshim.testing.pipelines import tiny_inputs


def parse_arguments(model: str, tiny: str, steps: int) -> argparse.Namespace:
    """The options, and in `.call` the keywords for the pipeline that they come to."""
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=model, help="a hub id or a folder")
    source.add_argument("--tiny", action="store_true", help="random weights: no download, and the picture is noise")
    parser.add_argument("--prompt", default="a lighthouse on a cliff at dusk", help="what to draw")
    parser.add_argument("--device", default="auto", help="such as cpu, cuda or npu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="of the weights")
    parser.add_argument("--steps", type=int, help=f"{steps} if left out, or 2 with --tiny")
    parser.add_argument("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="the model's own if left out")
    parser.add_argument("--seed", type=int, default=0, help="of the noise")
    parser.add_argument("--out", type=Path, default=Path("out", f"{tiny}.png"), help="where the picture goes")
    args = parser.parse_args()
    args.model, args.out = os.path.expanduser(args.model), args.out.expanduser()
    if not Path(args.model).is_dir() and (args.model.count("/") != 1 or args.model[0] in "./"):
        parser.error(f"the model folder {args.model!r} does not exist: give a folder, a hub id, or --tiny")

    args.dtype = getattr(torch, args.dtype)
    args.call = tiny_inputs(tiny) if args.tiny else {"num_inference_steps": steps}
    args.call.update(prompt=args.prompt, output_type="pil", generator=torch.Generator().manual_seed(args.seed))
    if args.steps is not None:
        args.call["num_inference_steps"] = args.steps
    if args.size:
        args.call["width"], args.call["height"] = args.size
    args.out.parent.mkdir(parents=True, exist_ok=True)
    return args
