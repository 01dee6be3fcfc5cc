"""Whose code an object is: a pinned library's, which its version vouches for, or the user's."""

from __future__ import annotations

import functools
import inspect
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_TRUSTED = ("torch", "accelshim", "diffusers", "transformers", "kernels", "bitsandbytes", "torchao")


def home(value: Any) -> str:
    """The name of the module that defines a function or a class. `functools.wraps` cannot change it."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if hasattr(type(value), "cache_info"):
        value = inspect.unwrap(value, stop=inspect.isfunction)
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type | types.BuiltinFunctionType) else type(value)).__module__)


def is_pinned(value: Any) -> bool:
    """Whether it comes from Python, torch, accelshim or an installed package that has a version."""
    package = home(value).partition(".")[0]
    return package in ("torch", "accelshim") or _is_pinned(sys.modules.get(package))


def is_trusted(value: Any) -> bool:
    """Whether it may run unseen in a trace: it comes from torch, a library that we support, or a device's plug-in."""
    package = home(value).partition(".")[0]
    return package in _TRUSTED or (package.startswith("torch_") and is_pinned(value))


def is_mutable_class(cls: type) -> bool:
    return not cls.__flags__ & _IMMUTABLE_TYPE


@functools.lru_cache(maxsize=1024)
def _is_pinned(package: types.ModuleType | None) -> bool:
    if (file := getattr(package, "__file__", None)) is None:
        return getattr(package, "__name__", "") in sys.stdlib_module_names
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return isinstance(getattr(package, "__version__", None), str)
    return Path(file).is_relative_to(_STANDARD_LIBRARY)
