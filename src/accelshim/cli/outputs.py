"""Saving what a pipeline returned."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelshim.base.errors import OptionError, unknown_choice

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
VIDEO_SUFFIXES = (".gif", ".webp", ".png")  # what Pillow animates without a video codec


def check_file(path: Path, *, video: bool | None = None) -> None:
    """Raise now what saving would raise after the work is done. `video` is None until the pipeline is known."""
    suffixes = {True: VIDEO_SUFFIXES, False: PICTURE_SUFFIXES, None: {*PICTURE_SUFFIXES, *VIDEO_SUFFIXES}}[video]
    if path.is_dir():
        raise OptionError(f"--out {path} is a folder. Name a file, such as {path / 'picture.png'}.")
    if path.suffix.lower() not in suffixes:
        raise unknown_choice("--out file type", path.suffix, suffixes)
    check_folder(path.parent)


def check_folder(folder: Path) -> None:
    """The folder need not exist yet, and is not made until there is something to put in it."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OptionError(f"Nothing can be saved in {folder}: {error.strerror}. Change --out.") from error


def pictures_of(results: Any) -> list[Any]:
    """A batch of pictures, or of lists of frames. Raises for anything else."""
    from PIL import Image

    for result in results:
        if not isinstance(first := result[0] if isinstance(result, list) else result, Image.Image):
            raise OptionError(f"The pipeline returned {type(first).__name__}; only pictures and videos can be saved.")
    return list(results)


def save(results: Any, path: Path, fps: int) -> list[Path]:
    """Save each picture, or each list of frames, of a batch: the first as `path`, the next as NAME-2 and so on."""
    paths = []
    for number, result in enumerate(pictures_of(results), start=1):
        first, *rest = result if isinstance(result, list) else [result]
        paths.append(path if number == 1 else path.with_stem(f"{path.stem}-{number}"))
        with replacing(paths[-1]) as partial:
            if rest:
                first.save(partial, save_all=True, append_images=rest, duration=round(1000 / fps), loop=0)
            else:
                first.save(partial)
    return paths


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write in place of `path`, so that a failure leaves the old one whole."""
    partial = path.with_name(f".{os.getpid()}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OptionError(f"{path} cannot be saved: {error.strerror or error}.") from error
