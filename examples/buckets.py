"""Serve any number of pictures and any prompt length from one compiled shape."""

from accelshim import accel_report, enable_accel, warmup
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline

pipe = enable_accel(tiny_pipeline("pixart-sigma"), batch_buckets=[2], sequence_buckets=[32], strict=True)
call = tiny_inputs("pixart-sigma")

# From here on, a request that needed a trace or a build would be an error.
warmup(pipe, call, forbid_compile=True)

for pictures, tokens in [(1, 8), (3, 20), (2, 32)]:
    images = pipe(**{**call, "num_images_per_prompt": pictures, "max_sequence_length": tokens}).images
    print(f"{len(images)} pictures from {tokens} tokens")
print(accel_report(pipe))
