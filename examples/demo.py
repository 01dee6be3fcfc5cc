"""The same pictures from stock diffusers and from accelshim, side by side, and how long each took."""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMPipeline, DDPMScheduler
from PIL import Image, ImageDraw

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_pipeline

MODEL = "google/ddpm-cifar10-32"
GRID_PIXELS, MARGIN = 384, 24


def load(tiny: bool) -> DDPMPipeline:
    if not tiny:
        try:
            pipe = DDPMPipeline.from_pretrained(MODEL)
        except Exception as error:  # offline, the hub's client raises one of several classes
            print(f"{MODEL} could not be loaded ({type(error).__name__}); is this machine offline?")
        else:
            # The checkpoint's own setting is meant for 1000 steps, and leaves grain after 50.
            pipe.scheduler = DDPMScheduler.from_config(pipe.scheduler.config, variance_type="fixed_small")
            return pipe
    print("Using a tiny built-in pipeline with random weights: its pictures are noise, and its speed-up says little.")
    return tiny_pipeline("ddpm")


def draw(pipe: DDPMPipeline, label: str, steps: int, args: argparse.Namespace) -> tuple[np.ndarray, float]:
    pipe.set_progress_bar_config(desc=label, disable=not label)
    generator = torch.Generator().manual_seed(args.seed)
    start = time.perf_counter()
    pictures = pipe(batch_size=args.batch, num_inference_steps=steps, generator=generator, output_type="np").images
    return pictures, time.perf_counter() - start


def side_by_side(batches: dict[str, np.ndarray]) -> Image.Image:
    sheet = Image.new("RGB", (MARGIN + len(batches) * (GRID_PIXELS + MARGIN), GRID_PIXELS + 2 * MARGIN), "white")
    for place, (caption, batch) in enumerate(batches.items()):
        left, columns = MARGIN + place * (GRID_PIXELS + MARGIN), math.ceil(math.sqrt(len(batch)))
        side = GRID_PIXELS // columns
        ImageDraw.Draw(sheet).text((left, 4), caption, fill="black", font_size=15)
        for index, picture in enumerate(DDPMPipeline.numpy_to_pil(batch)):
            corner = (left + index % columns * side, MARGIN + index // columns * side)
            sheet.paste(picture.resize((side, side), Image.Resampling.NEAREST), corner)
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="random weights, and no download")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=lambda text: Path(text).expanduser(), default=Path("out", "demo.png"))
    args = parser.parse_args()
    if min(args.steps, args.batch) < 1:
        parser.error("--steps and --batch must be at least 1")

    pipe = enable_accel(load(args.tiny), device=args.device, compile=False)  # on the device, and still eager
    draw(pipe, "", 1, args)  # so that neither side is timed while it pages the weights in
    eager, eager_seconds = draw(pipe, "eager      ", args.steps, args)

    start = time.perf_counter()
    pipe = enable_accel(pipe, device=args.device)
    draw(pipe, "", 1, args)
    first_seconds = time.perf_counter() - start
    accelerated, seconds = draw(pipe, "accelerated", args.steps, args)

    args.out.parent.mkdir(parents=True, exist_ok=True)
    side_by_side({f"eager, {eager_seconds:.1f} s": eager, f"accelshim, {seconds:.1f} s": accelerated}).save(args.out)
    print(accel_report(pipe))
    print(f"Speed-up:   {eager_seconds / seconds:.2f}x ({eager_seconds:.1f} s eager, {seconds:.1f} s accelerated)")
    print(f"First step: {first_seconds:.1f} s, timed apart; it compiles, or loads what an earlier run compiled")
    print(f"Difference: at most {np.abs(accelerated - eager).max() * 255:.3f} of 255 levels in any pixel")
    print(f"Pictures:   {args.out}")


if __name__ == "__main__":
    main()
