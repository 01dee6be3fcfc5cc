"""A chat with SmolLM2 whose turns share one cache. `python examples/chat.py "Name a colour." "And another?"`"""

import argparse
import itertools
import operator
import os
import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

from accelshim import accel_report, enable_accel

parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("messages", nargs="*", help="your turns; with none, each line of standard input is one")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's hub id or folder")
parser.add_argument("--device", default="auto", help="such as cpu, cuda or npu")
parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="bfloat16", help="of the weights")
parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
args = parser.parse_args()

source = os.path.expanduser(args.model)
tokenizer = AutoTokenizer.from_pretrained(source)
model = enable_accel(AutoModelForCausalLM.from_pretrained(source, dtype=args.dtype), device=args.device)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

if not args.messages:
    print("Type a message and press Enter. Ctrl-D ends the chat.", file=sys.stderr)
chat, cache, cached_ids = [], DynamicCache(), []
for message in filter(None, map(str.strip, args.messages or sys.stdin)):
    chat.append({"role": "user", "content": message})
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    ids = inputs["input_ids"][0].tolist()

    # An answer may tokenize differently when it is read back, so keep only the part of the cache that still matches.
    kept = len(list(itertools.takewhile(bool, map(operator.eq, cached_ids, ids[:-1]))))
    if surplus := cache.get_seq_length() - kept:
        cache.crop(-surplus)

    start = time.perf_counter()
    output = model.generate(**inputs, past_key_values=cache, max_new_tokens=args.tokens, streamer=streamer)[0].tolist()
    print(f"({len(output) - len(ids)} tokens in {time.perf_counter() - start:.2f} s; {kept} came from the cache)\n")
    chat.append({"role": "assistant", "content": tokenizer.decode(output[len(ids) :], skip_special_tokens=True)})
    cached_ids = output[: cache.get_seq_length()]

print(accel_report(model))
