"""OpenVINO GenAI's continuous batching as a peer in serving.

It needs `pip install openvino-genai`. Its models are exported once, by optimum-intel and NNCF. Those pin another
transformers, so they live in a folder of their own, which only the export's process sees.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.openvino_peer import NO_REPORTING
from benchmarks.serving_load import SLOT_TOKENS, SLOTS, Prompts

NAME = "OpenVINO GenAI"
_BLOCK_TOKENS = 32  # on a CPU

# Its own nearest formats. 64 is the largest group that divides the rows of both models; its default is 128.
_COMPRESS = """
import sys, nncf, openvino
kind, source, target = sys.argv[1:]
modes = nncf.CompressWeightsMode
settings = {"Q8_0": {"mode": modes.INT8_ASYM}, "Q4_0": {"mode": modes.INT4_SYM, "group_size": 64, "ratio": 1.0}}[kind]
openvino.save_model(nncf.compress_weights(openvino.Core().read_model(source), **settings), target, False)
"""


def folder_of(checkpoint: str, kind: str, folder: Path) -> Path:
    return folder / f"{Path(checkpoint).name}-{kind}-openvino"


def missing(model: Path, exporter: Path | None) -> str | None:
    if importlib.util.find_spec("openvino_genai") is None:
        return "run pip install openvino-genai"
    if exporter is None and not model.exists():
        return "to export its model, run pip install --target FOLDER optimum-intel nncf, and give --exporter FOLDER"
    return None


def exported(checkpoint: str, kind: str, folder: Path, exporter: Path | None) -> Path:
    """The model's folder for bf16, Q8_0 or Q4_0, made once by `exporter`."""
    if not (path := folder_of(checkpoint, kind, folder)).exists():
        assert exporter is not None
        folder.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(partial := path.with_suffix(".partial"), ignore_errors=True)
        if kind == "bf16":  # with no --weight-format, the weights stay as the checkpoint has them
            words = ["-m", "optimum.commands.optimum_cli", "export", "openvino", "--task", "text-generation-with-past"]
            _python(exporter, *words, "--model", checkpoint, partial)
        else:
            source = exported(checkpoint, "bf16", folder, exporter)
            shutil.copytree(source, partial, ignore=shutil.ignore_patterns("openvino_model.*"))
            _python(exporter, "-c", _COMPRESS, kind, source / "openvino_model.xml", partial / "openvino_model.xml")
        partial.rename(path)
    return path


def _python(exporter: Path, *words: str | Path) -> None:
    subprocess.run([sys.executable, *words], env=os.environ | NO_REPORTING | {"PYTHONPATH": str(exporter)}, check=True)


def generator(path: Path) -> Callable[[Prompts, int], Prompts]:
    os.environ.update(NO_REPORTING)
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_seqs, scheduler.num_kv_blocks = SLOTS, SLOTS * SLOT_TOKENS // _BLOCK_TOKENS
    scheduler.enable_prefix_caching = False
    # By default it would keep keys and values in 8 bits, which no other contender does.
    properties = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "KV_CACHE_PRECISION": "f16"}
    pipeline = openvino_genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)

    def generate(prompts: Prompts, new_tokens: int) -> Prompts:
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        return [result.m_generation_ids[0] for result in pipeline.generate(inputs, [config] * len(prompts))]

    return generate
