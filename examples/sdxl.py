"""Stable Diffusion XL with one added line. `python examples/sdxl.py --tiny` tries it without a download."""

from arguments import parse_arguments
from diffusers import StableDiffusionXLPipeline

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_pipeline

args = parse_arguments(model="stabilityai/stable-diffusion-xl-base-1.0", tiny="sdxl", steps=30)
if args.tiny:
    pipe = tiny_pipeline("sdxl").to(dtype=args.dtype)
else:
    pipe = StableDiffusionXLPipeline.from_pretrained(args.model, dtype=args.dtype)

pipe = enable_accel(pipe, device=args.device)

pipe(**args.call).images[0].save(args.out)
print(accel_report(pipe))
print(f"Saved {args.out}")
