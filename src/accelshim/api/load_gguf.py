"""`load_gguf`: a transformers model whose weights stay as its GGUF file stores them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from accelshim.adapters.weights.gguf.file import GgufFile, part_names
from accelshim.base.errors import AccelError

_HUB_SETTINGS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download")


def load_gguf(repo_or_folder: str | os.PathLike[str], filename: str, *, dtype: Any = None, **settings: Any) -> Any:
    """Load a language model from a GGUF file, in about as much memory as the file takes.

    It runs as it is, and fast after `enable_accel`. Its tokenizer is
    `AutoTokenizer.from_pretrained(repo_or_folder, gguf_file=filename)`.

    Args:
        repo_or_folder: A repository on the Hugging Face Hub, or a local folder.
        filename: The file in it, or any part of a split one.
        dtype: The type to compute in. It is float32, or the file's own if nothing in it is quantized.
        settings: As for `from_pretrained`, such as `revision` or `attn_implementation`.
    """
    hub = {name: settings.pop(name) for name in _HUB_SETTINGS if name in settings}
    file = GgufFile.open(_locate(repo_or_folder, os.fspath(filename), hub))
    from accelshim.adapters.weights.gguf.model import load  # it imports transformers and gguf

    return load(file, dtype, settings)


def _locate(repo_or_folder: str | os.PathLike[str], filename: str, hub: dict[str, Any]) -> Path:
    given = Path(repo_or_folder).expanduser()
    if given.is_file():
        raise AccelError(
            f"{given} is a file. Pass its folder and its name: load_gguf({str(given.parent)!r}, {given.name!r})"
        )
    if given.is_dir():
        if not (path := given / hub.get("subfolder", "") / filename).is_file():
            others = ", ".join(sorted(file.name for file in path.parent.glob("*.gguf"))) or "none"
            raise AccelError(f"There is no file {path}. The GGUF files beside it: {others}.")
        return path.absolute()
    from huggingface_hub import hf_hub_download

    try:
        parts = [hf_hub_download(os.fspath(repo_or_folder), name, **hub) for name in part_names(filename)]
    except (OSError, ValueError) as error:
        raise AccelError(
            f"{repo_or_folder} is no folder, and {filename} could not be fetched from it: {error}"
        ) from error
    return Path(parts[0])
