"""The private names of transformers. Importing this file does not import the library."""

from __future__ import annotations

import collections
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from accelshim._torch_private import lazy

NAMES = {
    "active_collector": "transformers.utils.output_capturing:_active_collector",
    "GenerationMixin": "transformers.generation:GenerationMixin",
}
_private = lazy(globals(), NAMES)


def _cache_name() -> str:
    parameters = inspect.signature(_private("GenerationMixin").prepare_inputs_for_generation).parameters
    return "cache" if "cache" in parameters else "past_key_values"


# Names whose values depend on the release. Each is worked out on first use.
_BY_RELEASE: dict[str, Callable[[], Any]] = {
    "CACHE": _cache_name,  # the name of the cache among a model's arguments and outputs
    "KVSharingDict": lambda: getattr(
        importlib.import_module("transformers.cache_utils"), "KVSharingDict", collections.UserDict
    ),
}


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, _BY_RELEASE[name]()) if name in _BY_RELEASE else _private(name)


AUTO_COMPILE_GATE = "_valid_auto_compile_criteria"  # the method by which `generate` decides to compile by itself

GIVEN_BY_USER = "_is_user_defined"  # the flag that `generate` sets on a cache that it is given
OLD_CACHE_NAMES = ("past_key_values", "cache_params")
# Where transformers compiles `generate` by itself, with device graphs and a deferred stop check that we lack.
SELF_COMPILING_DEVICES = ("cuda", "xpu", "mps")


def call_config(model: Any, config: Any, keywords: dict[str, Any]) -> Any:
    """The complete GenerationConfig of a call of `generate`."""
    return model._prepare_generation_config(config, **keywords)[0]


def compile_on_any_device(compile_config: Any) -> None:
    compile_config._compile_all_devices = True


def uses_stock_cache(model: Any) -> bool:
    return model._supports_default_dynamic_cache()


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def is_recording_hook(hook: Any) -> bool:
    """Whether it is one that transformers leaves on a model that was once asked for its hidden states."""
    return getattr(hook, "__module__", None) == NAMES["active_collector"].partition(":")[0]
