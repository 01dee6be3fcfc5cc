"""Random numbers for a call whose result is thrown away, such as a warm-up."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def spare_noise(place: torch.device) -> Iterator[None]:
    """Leave the global generators of the CPU and of `place` where they are, with no number ever given out twice.

    Saving and restoring their state alone would make another thread draw again what it drew meanwhile. So the block
    runs on a new seed, and the caller's sequence goes on after it.
    """
    seeds = secrets.randbits(63), secrets.randbits(63)
    with contextlib.ExitStack() as stack:
        if place.type != "cpu":
            device = torch.get_device_module(place)
            index = place.index or 0
            stack.callback(device.set_rng_state, device.get_rng_state(index), index)
            if generators := getattr(device, "default_generators", None):
                generators[index].manual_seed(seeds[1])
            else:
                device.manual_seed(seeds[1])
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seeds[0])
        stack.callback(torch.default_generator.set_state, state)
        yield
