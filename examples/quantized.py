"""A GGUF denoiser and a GGUF language model, each with its weights left packed.

python examples/quantized.py denoiser FILE.gguf --pipeline black-forest-labs/FLUX.2-klein-4B
python examples/quantized.py language bartowski/SmolLM2-135M-Instruct-GGUF SmolLM2-135M-Instruct-Q4_K_M.gguf
"""

import argparse
import os
from pathlib import Path

import diffusers
import torch
from transformers import AutoTokenizer

from accelshim import accel_report, enable_accel, load_gguf

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
kinds = parser.add_subparsers(dest="kind", required=True)
denoiser, language = kinds.add_parser("denoiser"), kinds.add_parser("language")
denoiser.add_argument("file", type=os.path.expanduser, help="the denoiser's .gguf file")
denoiser.add_argument("--pipeline", type=os.path.expanduser, required=True, help="a hub id or folder, for the rest")
denoiser.add_argument("--steps", type=int, default=4)
denoiser.add_argument("--size", type=int, default=512)
language.add_argument("source", type=os.path.expanduser, help="a hub id or a folder")
language.add_argument("file", help="the .gguf file in it")
for kind in (denoiser, language):
    kind.add_argument("--prompt", default="A lighthouse on a cliff")
    kind.add_argument("--precision", default="full", help="int8 is faster, and a little less exact")
args = parser.parse_args()

if args.kind == "denoiser":
    # Loaded as diffusers describes it. Only the call of enable_accel is ours.
    cls = getattr(diffusers, diffusers.DiffusionPipeline.load_config(args.pipeline)["transformer"][1])
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    model = cls.from_single_file(args.file, config=args.pipeline, subfolder="transformer", quantization_config=settings)
    pipe = diffusers.DiffusionPipeline.from_pretrained(args.pipeline, transformer=model, torch_dtype=torch.float32)
    enabled = enable_accel(pipe, precision=args.precision)
    picture = pipe(prompt=args.prompt, num_inference_steps=args.steps, height=args.size, width=args.size).images[0]
    Path("out").mkdir(exist_ok=True)
    picture.save("out/quantized.png")
else:
    enabled = model = enable_accel(load_gguf(args.source, args.file), precision=args.precision)
    tokenizer = AutoTokenizer.from_pretrained(args.source, gguf_file=args.file)
    inputs = tokenizer(args.prompt, return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0]))

print(accel_report(enabled))
