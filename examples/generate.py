"""Streams an answer from SmolLM2, compiled. `python examples/generate.py "Why is the sky blue?"`"""

import argparse
import os
import time

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from accelshim import accel_report, enable_accel, warmup

parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("question", nargs="?", default="What does a lighthouse keeper do?", help="what to ask")
parser.add_argument(
    "--model",
    type=os.path.expanduser,
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    help="a chat model's hub id or folder",
)
parser.add_argument("--device", default="auto", help="such as cpu, cuda or npu")
parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="bfloat16", help="of the weights")
parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)

model = enable_accel(model, device=args.device)

chat = [{"role": "user", "content": args.question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
length = inputs["input_ids"].shape[1]
# Only so that the figure below leaves out the compile. Without this line, generate compiles by itself.
warmup(model, prompt_length=length, cache_implementation="dynamic")

streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
start = time.perf_counter()
output = model.generate(**inputs, max_new_tokens=args.tokens, streamer=streamer)
seconds, count = time.perf_counter() - start, output.shape[1] - length

print(f"\n{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens a second\n")
print(accel_report(model))
