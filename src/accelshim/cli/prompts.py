"""The prompts file: one prompt a line."""

from __future__ import annotations

import io
import json
from pathlib import Path

from accelshim.base.errors import OptionError


def read_prompts(path: Path) -> list[str]:
    """The lines that are not blank, trimmed. The file is UTF-8, UTF-16 or UTF-32, with any kind of line end."""
    advice = "Save it as UTF-8 text, one prompt a line."
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise OptionError(f"The prompts file {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise OptionError(f"Line {line} of {path} is not valid {error.encoding.upper()}. {advice}") from error
    if "\0" in text:
        raise OptionError(f"The prompts file {path} is not text. {advice}")
    # Not `splitlines`, which also breaks at separators that a prompt may hold. Files joined by `cat` keep their BOMs.
    prompts = [prompt for line in io.StringIO(text, newline=None) if (prompt := line.lstrip("\ufeff").strip())]
    if not prompts:
        raise OptionError(f"The prompts file {path} has no prompts. Write one a line.")
    return prompts
