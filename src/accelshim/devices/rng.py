"""Noise that is the same on every device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from accelshim.base.errors import OptionError
from accelshim.devices.selection import get_device, resolve_device


def randn_tensor(
    shape: Sequence[int],
    generator: torch.Generator | Sequence[torch.Generator] | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    host_rng: bool | None = None,
) -> torch.Tensor:
    """Normal noise on `device` (the CPU if None), in the nearest dtype that it has.

    A generator draws where it lives; a list holds one for each item of the batch. With none, the noise comes from the
    CPU's global seed if `host_rng` is true, which by default it is where the device's record has no `rng`.
    """
    place = resolve_device(device or "cpu")
    record = get_device(place)
    on_host = record.draws_on_host(host_rng)
    dtype = dtype or torch.get_default_dtype()
    generators = list(generator) if isinstance(generator, Sequence) else [generator]
    if len(generators) != 1:
        if not generators or not shape or len(generators) != shape[0]:
            raise OptionError(
                f"randn_tensor got {len(generators)} generators for the shape {tuple(shape)}: "
                "pass one, or one for each item of the batch."
            )
        shape = (1, *shape[1:])

    def draw(source: torch.Generator | None) -> torch.Tensor:
        where = source.device if source is not None else torch.device("cpu") if on_host else place
        noise = torch.randn(tuple(shape), generator=source, device=where, dtype=get_device(where).narrowed(dtype))
        return noise.to(record.narrowed(dtype)).to(place)

    parts = [draw(source) for source in generators]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
