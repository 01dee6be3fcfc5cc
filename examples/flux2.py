"""FLUX.2 klein with one added line. `python examples/flux2.py --tiny` tries it without a download."""

from arguments import parse_arguments
from diffusers import Flux2KleinPipeline

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_pipeline

args = parse_arguments(model="black-forest-labs/FLUX.2-klein-4B", tiny="flux2-klein", steps=4)
if args.tiny:
    pipe = tiny_pipeline("flux2-klein").to(dtype=args.dtype)
else:
    pipe = Flux2KleinPipeline.from_pretrained(args.model, dtype=args.dtype)

pipe = enable_accel(pipe, device=args.device)

pipe(**args.call).images[0].save(args.out)
print(accel_report(pipe))
print(f"Saved {args.out}")
