"""The state of the calling thread that changes what torch ops do: gradients, autocast, defaults and modes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from accelshim._torch_private import aten as private_aten
from accelshim._torch_private import capture as private
from accelshim._torch_private import modules as private_modules
from accelshim.base.tensors import tensors_in
from accelshim.devices.repair_mode import RepairMode, outside_modes
from accelshim.dispatch.meter import Meter

NEEDS_GRADIENTS = "the call needs gradients; use torch.no_grad() or torch.inference_mode() to run compiled"
_OURS = (RepairMode, Meter)
_DEFAULT_KERNELS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "CUDNN_ATTENTION", "OVERRIDEABLE"]
_KERNELS = "the choice of attention kernels"
_usual_settings: dict[tuple[Any, ...], dict[str, str]] = {}  # on the CPU, with no autocast and no mode


def settings(device_type: str) -> dict[str, str]:
    """What a trace bakes in. A trace serves only calls for which this is the same. Do not change the result."""
    if device_type != "cpu" or private.any_autocast() or private.function_mode_count():
        return _settings(device_type)
    switches = private.deterministic(), private.flash_enabled(), private.math_enabled()
    key = torch.is_grad_enabled(), torch.get_default_dtype(), switches
    if (found := _usual_settings.get(key)) is None:
        found = _usual_settings[key] = _settings(device_type)
    return found


def _settings(device_type: str) -> dict[str, str]:
    autocast = private.any_autocast() and [
        (kind, torch.get_autocast_dtype(kind))
        for kind in dict.fromkeys(("cpu", device_type))
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    ]
    found = {
        "gradient mode": str(torch.is_grad_enabled()),
        "autocast": str(autocast or "off"),
        "the default dtype": str(torch.get_default_dtype()),
        "the default device": str(torch.get_default_device()) if private.function_mode_count() else "cpu",
    }
    # The rest is named only where it differs from the default.
    if private.deterministic():
        found["use_deterministic_algorithms"] = "on"
    if device_type == "cpu":  # which has only these two kernels
        switches = {"flash attention": private.flash_enabled(), "math attention": private.math_enabled()}
        found |= {name: "off" for name, enabled in switches.items() if not enabled}
    elif (kernels := _attention_kernels(device_type)) != _DEFAULT_KERNELS:
        found[_KERNELS] = ", ".join(kernels)
    if device_type == "cuda":  # Inductor writes this into its own matmul and convolution kernels
        found["the precision of float32 matmuls"] = torch.backends.cuda.matmul.fp32_precision
        found["the precision of float32 convolutions"] = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return found


def _attention_kernels(device_type: str) -> list[str]:
    if device_type == "cuda":
        _settle_attention_order()
    return [kernel.name for kernel in private_aten.sdpa_backends(with_priority=True)]


@functools.cache
def _settle_attention_order() -> None:
    """On an H100 or a B200, a process's first choice of an SDPA kernel moves cuDNN to the front. Have it made now.

    Otherwise no trace from before the first attention would serve after it, nor a stored one until then.
    """
    if torch.cuda.is_available():
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # if no enabled kernel fits
            empty = torch.empty(0, 1, 1, 8, dtype=torch.float16, device="cuda")  # which allocates nothing
            private_aten.sdpa_choice(empty, empty, empty)


def only_attention_kernels_differ(before: dict[str, str], now: dict[str, str]) -> bool:
    return {name for name, _ in before.items() ^ now.items()} == {_KERNELS}


def why_eager(module: torch.nn.Module, args: Any, kwargs: Any) -> str | None:
    """Why this call must run the module's own code, whatever has been compiled."""
    if torch.is_grad_enabled() and need_gradients(itertools.chain(module.parameters(), tensors_in((args, kwargs)))):
        return NEEDS_GRADIENTS
    if private_modules.has_global_hooks():
        return "a global module hook must see every submodule's call"
    if private.dispatch_mode_count() or private.functorch_active() or private.in_forward_ad() or private.jit_tracing():
        return "a torch dispatch mode, function transform or tracer must see every op"
    if private.function_mode_count():
        for mode in private.function_modes():
            if not isinstance(mode, (*_OURS, private.DeviceContext)):
                return f"the torch function mode {type(mode).__name__} must see every op"
    return None


def need_gradients(values: Iterable[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def outside_our_modes() -> contextlib.AbstractContextManager[None]:
    """Our own function modes are for eager code. Tracing and running a program happen outside them."""
    return outside_modes(*_OURS)
