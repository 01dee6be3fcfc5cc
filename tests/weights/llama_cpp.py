"""Compares the logits of `load_gguf` with those of llama.cpp itself, on the same files: `make gguf-check`.

    python -m tests.weights.llama_cpp PREFIX [NAME...]

PREFIX holds llama.cpp's `include` and `lib`, as after `micromamba create -p PREFIX -c conda-forge llama.cpp`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from accelshim import load_gguf
from tests.core.twins import error
from tests.weights import gguf_models

# llama.cpp takes GELU from a table of float16, and always in its tanh form.
TOLERANCE = 2e-3
# Where llama.cpp is not the model that was converted. The suite compares `load_gguf` with that model.
DEPARTURES = {
    "qwen 3 with an attention factor": "llama.cpp does not read yarn_attn_factor",
    "gemma 3n": "llama.cpp's sparsity divides a variance by n - 1, which shows at this width",
    "phi 3 with a window": "llama.cpp leaves out the window",
    "t5": "llama.cpp does not scale the input of a tied head",
}


def build(prefix, folder):
    source, program = Path(__file__).with_name("llama_cpp_logits.c"), folder / "llama_cpp_logits"
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"]
    subprocess.run([os.environ.get("CC", "cc"), source, f"-I{prefix}/include", *libraries, "-o", program], check=True)
    return program


def distance(program, name, folder):
    path, output = gguf_models.write(gguf_models.make(name), folder / "model.gguf"), folder / "logits"
    ours = gguf_models.logits(load_gguf(folder, path.name))
    run = subprocess.run(
        [program, path, output, *map(str, gguf_models.IDS[0].tolist())], capture_output=True, text=True
    )
    if run.returncode:
        sys.exit(f"llama.cpp failed on {name}:\n{run.stderr[-600:]}")
    return error(ours, torch.from_numpy(np.fromfile(output, np.float32)).view(ours.shape))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("names", nargs="*", default=list(gguf_models.MODELS))
    args, failures = parser.parse_args(), 0
    if not (args.prefix / "include/llama.h").is_file():
        parser.error(f"{args.prefix} has no include/llama.h")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        program = build(args.prefix.absolute(), Path(folder))
        for name in args.names:
            found = distance(program, name, Path(folder))
            verdict = "ok" if found < TOLERANCE else DEPARTURES.get(name, "DIFFERS")
            failures += verdict == "DIFFERS"
            print(f"{name:34}{found:9.1e}  {verdict}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
