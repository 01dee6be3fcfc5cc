"""Save a full-depth PixArt with random weights and a small text encoder, to time a whole run without a download.

python -m benchmarks.save_pixart out/pixart
accelshim run out/pixart --prompt "a lighthouse" --steps 4 --out out/pixart.png
"""

from __future__ import annotations

import argparse
from pathlib import Path

import diffusers
import torch

from accelshim.testing.pipelines import text
from benchmarks import workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder; it takes 2.8 GB")
    folder = parser.parse_args().folder.expanduser()
    if folder.exists():
        parser.error(f"{folder} exists; name a new folder")
    torch.manual_seed(0)
    diffusers.PixArtAlphaPipeline(
        transformer=workloads.pixart(num_layers=28).model,
        vae=workloads.vae().model,
        text_encoder=text.t5(width=4096),
        tokenizer=text.tokenizer(),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    ).save_pretrained(folder)
    print(f"Saved {folder}; it draws 256x256 pictures of noise.")


if __name__ == "__main__":
    main()
