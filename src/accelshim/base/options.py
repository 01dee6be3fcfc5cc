"""The settings of one `enable_accel` or `torch.compile` call, from its arguments and the environment."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from accelshim.base.errors import OptionError, unknown_choice

Buckets = Sequence[int] | str  # sizes, or "pow2"
PRECISIONS = ("full", "int8")

_SWITCH_VALUES = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def env_switch(name: str, default: bool = False) -> bool:
    """An on/off environment variable. Unset or empty gives `default`."""
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if text.lower() not in _SWITCH_VALUES:
        raise OptionError(f"{name}={text!r} is not a switch value. Valid choices: 1/0, true/false, on/off.")
    return _SWITCH_VALUES[text.lower()]


@dataclasses.dataclass(frozen=True)
class Options:
    """Each field is a keyword of `enable_accel`; docs/reference.md describes them."""

    compile: bool = True
    target: str = "auto"
    strict: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    attention: str = "auto"
    precision: str = "full"
    host_rng: bool | None = None
    text_encoders: str = "device"
    disable: Collection[str] = ()
    passes_before: Sequence[Callable[..., int]] = ()
    passes_after: Sequence[Callable[..., int]] = ()
    decompositions: Mapping[Any, Callable[..., Any] | None] = dataclasses.field(default_factory=dict)
    leave_on_aten: Collection[Any] = ()
    dump_dir: str | os.PathLike[str] | None = None
    verify: bool = False
    batch_buckets: Buckets = ()
    sequence_buckets: Buckets = ()
    package: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, kinds, wanted in _KINDS:
            value = getattr(self, name)
            if not isinstance(value, kinds):
                raise OptionError(f"{name}={value!r} is not valid: pass {wanted}.")
        if self.precision not in PRECISIONS:
            raise unknown_choice("precision", self.precision, PRECISIONS)
        if self.text_encoders not in ("device", "host"):
            raise unknown_choice("text_encoders value", self.text_encoders, ("device", "host"))
        for name in ("batch_buckets", "sequence_buckets"):
            value = getattr(self, name)
            sizes = isinstance(value, list | tuple | range) and all(type(size) is int and size > 0 for size in value)
            if not sizes and value != "pow2":
                raise OptionError(f"{name}={value!r} is not valid: pass a list of sizes above 0, or 'pow2'.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """Options from keywords. The environment fills in what the keywords leave open, and can turn compiling off."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name not in names:
                raise unknown_choice("option", name, names)
        # Copies, so that a list which the caller edits and passes again counts as another setting.
        copies: Any = {name: v.copy() if isinstance(v, list | set | dict) else v for name, v in given.items()}
        options = cls(**copies)
        return dataclasses.replace(
            options,
            compile=not env_switch("ACCELSHIM_DISABLE_COMPILE") and options.compile,
            verify=env_switch("ACCELSHIM_VERIFY") or options.verify,
            target=(options.target == "auto" and os.environ.get("ACCELSHIM_TARGET", "").strip()) or options.target,
            cache_dir=options.cache_dir or os.environ.get("ACCELSHIM_CACHE_DIR") or None,
        )


_PATH = (str, os.PathLike, type(None))
_LIST = (list, tuple, set, frozenset)
_KINDS: tuple[tuple[str, Any, str], ...] = (
    ("compile", bool, "True or False"),
    ("strict", bool, "True or False"),
    ("verify", bool, "True or False"),
    ("host_rng", (bool, type(None)), "True, False or None"),
    ("target", str, "a name"),
    ("attention", str, "a name"),
    ("precision", str, "'full' or 'int8'"),
    ("cache_dir", _PATH, "a folder"),
    ("dump_dir", _PATH, "a folder"),
    ("package", _PATH, "a file that `export` wrote"),
    ("disable", _LIST, "a list of names"),
    ("leave_on_aten", _LIST, "a list of ops"),
    ("passes_before", (list, tuple), "a list of functions"),
    ("passes_after", (list, tuple), "a list of functions"),
    ("decompositions", Mapping, "a dict from op to function"),
)
