"""Send eager SDPA calls to the chosen attention kernel. Inside compiled regions a graph pass does the same."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from accelshim.adapters.base import Subject
from accelshim.adapters.compat.diffusers import SDPA_BACKENDS, attention_dispatch, has_attention_backend
from accelshim.adapters.components import components
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.base.errors import UnavailableError, unknown_choice
from accelshim.devices import Device, attention
from accelshim.devices.selection import DeviceLike

_BRIDGE = "diffusers:"
_CHOSEN = "you chose its kernel, with sdpa_kernel or set_attention_backend"
_UNSUPPORTED = "it has dropout, is not 4-d, or runs on another device"


def select_kernel(name: str, device: DeviceLike) -> attention.Kernel:
    """As `attention.select`; "diffusers:NAME" also names a back end of diffusers' own dispatcher."""
    if name.startswith(_BRIDGE) and name not in attention.registered():
        _bridge(name)
    return attention.select(name, device)


def _bridge(name: str) -> None:
    dispatch = attention_dispatch()
    backends = {_BRIDGE + backend.value: backend for backend in dispatch.AttentionBackendName}
    if name not in backends:
        raise unknown_choice("attention kernel", name, backends)

    def probe() -> None:
        with dispatch.attention_backend(backends[name]):  # it raises, saying what to install, or fetches the kernel
            pass

    def kernel(*tensors: torch.Tensor, attn_mask: torch.Tensor | None, **options: Any) -> torch.Tensor:
        if backends[name].value not in SDPA_BACKENDS and (attn_mask is not None or options["is_causal"]):
            return NotImplemented
        query, key, value = (tensor.transpose(1, 2) for tensor in tensors)  # it takes the sequence before the heads
        out = dispatch.dispatch_attention_fn(query, key, value, attn_mask, **options, backend=backends[name])
        return out.transpose(1, 2)

    attention.register_attention(name, kernel, probe=probe)


def _skip(subject: Subject, device: Device) -> str | None:
    name = subject.options.attention
    try:
        kernel = select_kernel(name, device)
    except UnavailableError:
        # A kernel that works, but not on the CPU, waits for the object to be moved.
        kernel = attention.registered()[name]
        if device.name == "cpu" and any(kernel.problem(elsewhere) is None for elsewhere in kernel.devices):
            return f"{name} does not run on the CPU"
        raise
    return "SDPA is the kernel" if kernel.name == "sdpa" else None


def _begin(call: Call) -> None:
    call.mode.replacements[sdpa] = functools.partial(_attend, call)
    if any(map(has_attention_backend, components(call.target).values())):
        call.exits.enter_context(attention.MODEL_HAS_BACKEND.set_to(True))


def _attend(
    call: Call,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    kind = query.device.type
    chosen = attention.user_chose_sdpa(call.subject.options.attention)
    if chosen or dropout_p or not query.dim() == key.dim() == value.dim() == 4 or kind != call.place.type:
        call.mode.note("attention", f"left to SDPA: {_CHOSEN if chosen else _UNSUPPORTED}")
        return sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        query, key, value = (tensor.to(torch.get_autocast_dtype(kind)) for tensor in (query, key, value))
    return attention.attend(query, key, value, attn_mask, scale, is_causal, call.subject.options.attention)


ATTENTION = Repair("attention", _skip, _begin).adapter()
