"""Attention kernels by name, and the one way of calling them.

Tensors are [batch, heads, sequence, dim]. A mask means what it does to SDPA: true attends, a float is added.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from accelshim.base.errors import OptionError, UnavailableError, unknown_choice
from accelshim.base.thread_state import PerThread
from accelshim.devices import attention_kernels as kernels
from accelshim.devices import probes
from accelshim.devices.selection import DeviceLike, get_device

# At or below this, an additive mask leaves a key no weight in float32. Models write -10000, or the dtype's minimum.
_HIDDEN = -9000.0
# Set during a call of a model on which the user has chosen a back end: "auto" then means SDPA.
MODEL_HAS_BACKEND: PerThread[bool] = PerThread(False)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """See `register_attention`."""

    name: str
    function: Callable[..., torch.Tensor]
    priority: int | None = None
    devices: Collection[str] = ()
    probe: Callable[[], str | None] | None = None
    bool_masks_only: bool = False

    def problem(self, device: DeviceLike) -> str | None:
        """Why this kernel cannot run on `device`; None if it can."""
        reason = self.probe and probes.probe(self.probe, self.probe)
        if not reason and self.devices and get_device(device).name not in self.devices:
            return f"it runs on {', '.join(self.devices)} only"
        return reason


def _torch_npu_problem() -> str | None:
    return probes.library_problem("torch_npu") or probes.probe(kernels.try_torch_npu, kernels.try_torch_npu)


_kernels = {
    kernel.name: kernel
    for kernel in (
        Kernel("mindie", kernels.mindie, 30, ("npu",), lambda: probes.library_problem("mindiesd"), True),
        Kernel("torch_npu", kernels.torch_npu, 20, ("npu",), _torch_npu_problem, True),
        Kernel("sdpa", sdpa, 10),
        Kernel("math", kernels.math, 0),
    )
}
_BUILT_IN = frozenset(_kernels)


def register_attention(
    name: str,
    function: Callable[..., torch.Tensor],
    *,
    priority: int | None = None,
    devices: Collection[str] = (),
    probe: Callable[[], str | None] | None = None,
    bool_masks_only: bool = False,
) -> None:
    """Add a kernel for `attention=name`, or replace one that was added before.

    Args:
        function: Called as `function(query, key, value, attn_mask=, is_causal=, scale=)`, with SDPA's meanings and
            as many key heads as query heads. It may return `NotImplemented` to leave one call to SDPA.
        priority: `attention="auto"` takes the highest that works; SDPA has 10. With None it runs only when named.
        devices: The device types that it runs on; any, if empty.
        probe: Returns None if the kernel works here, or the reason and what to install. It is called once.
        bool_masks_only: The kernel takes no additive mask.
    """
    if not isinstance(name, str) or not name or name == "auto" or name in _BUILT_IN:
        raise OptionError(f"{name!r} cannot name an attention kernel: pass a name that is not built in.")
    if not callable(function) or not (probe is None or callable(probe)) or not isinstance(priority, int | None):
        raise OptionError(f"The attention kernel {name!r} needs a function, and may have a probe and an int priority.")
    devices = (devices,) if isinstance(devices, str) else tuple(devices)
    _kernels[name] = Kernel(name, function, priority, devices, probe, bool_masks_only)


def registered() -> dict[str, Kernel]:
    return dict(_kernels)


def select(name: str, device: DeviceLike) -> Kernel:
    """The kernel that `attention=name` means on `device`. Naming one that cannot run there is an error."""
    if name == "auto":
        device_type = get_device(device).name
        fit = [k for k in _kernels.values() if k.priority is not None and (not k.devices or device_type in k.devices)]
        return next(k for k in sorted(fit, key=lambda k: -(k.priority or 0)) if k.problem(device) is None)
    if name not in _kernels:
        raise unknown_choice("attention kernel", name, ["auto", *_kernels])
    if reason := _kernels[name].problem(device):
        usable = ", ".join(["auto", *(k.name for k in _kernels.values() if k.problem(device) is None)])
        raise UnavailableError(f"attention={name!r} cannot be used: {reason}. Valid choices here: {usable}.")
    return _kernels[name]


def is_pinned(name: str, device: DeviceLike) -> bool:
    """Whether a compiler must call `attend`. If not, it is free to compute attention in its own way."""
    return select(name, device).name != "sdpa" or name != "auto"


def user_chose_sdpa(name: str) -> bool:
    """Whether the user has chosen among SDPA's own kernels, as `sdpa_kernel` does, so that `name` must give way.

    Turning a single one off is a common workaround, and does not outweigh a kernel that was asked for by name.
    """
    cuda = torch.backends.cuda  # these switches serve every device
    on = (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled())
    return (MODEL_HAS_BACKEND.value or not all(on)) if name == "auto" else on.count(False) > 1


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    name: str = "auto",
) -> torch.Tensor:
    """Attention by the kernel that `name` selects. Keys may have fewer heads than queries."""
    kernel = select("sdpa" if user_chose_sdpa(name) else name, query.device)
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    grouped = 1 < key.shape[1] < query.shape[1] or key.shape[1] == value.shape[1] == 1 < query.shape[1]
    if causal and mask is not None:
        mask, causal = kernels.with_causal(mask, query, key), False
    given = mask
    if kernel.bool_masks_only and mask is not None and mask.dtype is not torch.bool:
        # Telling padding from a real bias takes a sync, so do it only for a kernel that the user named.
        given = _as_bool(mask) if name != "auto" else None
    if kernel.function is not sdpa and (mask is None or given is not None):
        if grouped:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        out = kernel.function(query, key, value, attn_mask=given, is_causal=causal, scale=scale)
        if out is not NotImplemented:
            return out
    return sdpa(query, key, value, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def _as_bool(mask: torch.Tensor) -> torch.Tensor | None:
    """The additive `mask` as a bool one, if that loses nothing."""
    attends = mask == 0
    return attends if bool((attends | (mask <= _HIDDEN)).all() & attends.any(-1).all()) else None


# `attend` as an operator, for graphs. It holds the kernel's name, not the kernel, so a stored program cannot go stale.
_library = torch.library.Library("accelshim", "FRAGMENT")
_library.define(
    "attention_kernel(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, bool causal, str name)"
    " -> Tensor"
)
_library.impl("attention_kernel", lambda *args: attend(*args).contiguous(), "CompositeExplicitAutograd")
_library.impl("attention_kernel", lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1]), "Meta")


def without_flash(device_type: str) -> bool:
    """Whether `sdpa_kernel` has left the CPU only its plain attention, which computes half precision in float32."""
    return device_type == "cpu" and not torch.backends.cuda.flash_sdp_enabled()  # one switch serves every device
