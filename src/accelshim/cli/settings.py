"""`--set NAME=VALUE`: from the text that was typed to a value that the keyword takes."""

from __future__ import annotations

import argparse
import ast
import re
from typing import Any

from accelshim.base.errors import OptionError

_NUMBERS = {"int", "float", "bool"}
_TYPES = _NUMBERS | {"str", "list", "tuple", "dict", "sequence", "any"}


def split(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip(), value.strip()


def value_of(name: str, text: str, default: Any = None, annotation: Any = None) -> Any:
    """A Python literal, or else the text. The keyword's default and annotation, where known, say which is meant."""
    value, takes = _literal(text), _types(default, annotation)
    if "str" in takes and takes <= {"str", "list"}:
        return value if isinstance(value, str | list | None) else text
    if re.fullmatch(r"[-+]?\d+,\d+", text) and ("float" in takes or takes <= _NUMBERS):
        as_list = f", or [{text}] for a list" * (not takes or not takes <= _NUMBERS)
        raise OptionError(f"--set {name}={text} is not valid: write a number with no comma, such as 3.5{as_list}.")
    only_numbers = bool(takes) and takes <= _NUMBERS
    if (only_numbers and not isinstance(value, int | float | None)) or (
        isinstance(default, int | float) and isinstance(value, str) and "str" not in takes
    ):
        wanted = f"a value such as {default}" if isinstance(default, int | float) else "a number"
        raise OptionError(f"--set {name}={text} is not valid: {name} takes {wanted}.")
    return value


def _literal(text: str) -> Any:
    if text.lower() in ("true", "false"):  # as a string, "false" would switch the keyword on
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _types(default: Any, annotation: Any) -> set[str]:
    """Read from the annotation's text, since many are strings."""
    words = re.findall(r"\w+", f"{annotation} {type(default).__name__}".lower().replace("literal", "str"))
    return set(words) & _TYPES
