"""Where the benchmarks keep their files and find their peers, and the options that say so."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

import platformdirs


@dataclasses.dataclass(frozen=True)
class Settings:
    cache: Path
    files: Path  # SmolLM2 as GGUF files and as OpenVINO's models
    llama_cpp: Path | None = None
    exporter: Path | None = None

    @property
    def our_cache(self) -> Path:
        return self.cache / "accelshim"

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        add, cache = parser.add_argument, platformdirs.user_cache_path("accelshim-bench")
        add("--cache", type=folder, default=cache, metavar="FOLDER", help="default: %(default)s")
        add("--files", type=folder, metavar="FOLDER", help="keeps the converted SmolLM2s (default: in the cache)")
        add("--llama-cpp", type=folder, metavar="FOLDER", help="where llama-server and llama-quantize are")
        add("--exporter", type=folder, metavar="FOLDER", help="where optimum-intel is installed, for OpenVINO GenAI")
        add("--prepare", action="store_true", help="only convert the models for the peers")

    @classmethod
    def of(cls, args: argparse.Namespace) -> Settings:
        return cls(args.cache, args.files or args.cache / "smollm2", args.llama_cpp, args.exporter)


def folder(text: str) -> Path:
    return Path(text).expanduser().resolve()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def is_left_out(peer: str, reason: str | None) -> bool:
    """Says so, if there is a reason."""
    if reason:
        print(f"Leaving out {peer}: {reason}.", flush=True)
    return bool(reason)
