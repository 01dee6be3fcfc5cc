"""PixArt-Sigma with one added line. `python examples/pixart.py --tiny` tries it without a download."""

from arguments import parse_arguments
from diffusers import PixArtSigmaPipeline

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_pipeline

args = parse_arguments(model="PixArt-alpha/PixArt-Sigma-XL-2-1024-MS", tiny="pixart-sigma", steps=20)
if args.tiny:
    pipe = tiny_pipeline("pixart-sigma").to(dtype=args.dtype)
else:
    pipe = PixArtSigmaPipeline.from_pretrained(args.model, dtype=args.dtype)

pipe = enable_accel(pipe, device=args.device)

pipe(**args.call).images[0].save(args.out)
print(accel_report(pipe))
print(f"Saved {args.out}")
