"""One picture on several processes: diffusers splits the tokens, and each process runs compiled blocks on its share.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/context_parallel.py --tiny
"""

import os
from unittest import mock

import torch
import torch.distributed as dist
from arguments import parse_arguments
from diffusers import ContextParallelConfig, FluxPipeline

from accelshim import accel_report, enable_accel, get_device
from accelshim.testing.pipelines import tiny_pipeline

args = parse_arguments(model="black-forest-labs/FLUX.1-schnell", tiny="flux", steps=4)
device = get_device(args.device)
dist.init_process_group(device.process_group)
if device.name != "cpu":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())

if args.tiny:
    pipe = tiny_pipeline("flux").to(dtype=args.dtype)
else:
    pipe = FluxPipeline.from_pretrained(args.model, dtype=args.dtype)
pipe = enable_accel(pipe, device=device.name)
# diffusers 0.43 divides by the number of accelerators here, which is 0 on a machine that has only a CPU.
with mock.patch("torch.accelerator.device_count", return_value=torch.accelerator.device_count() or 1):
    pipe.transformer.enable_parallelism(config=ContextParallelConfig(ulysses_degree=dist.get_world_size()))

picture = pipe(**args.call).images[0]  # every process has the same seed, and ends with the whole picture
if dist.get_rank() == 0:
    picture.save(args.out)
    print(accel_report(pipe))
    print(f"Saved {args.out}")
dist.destroy_process_group()
