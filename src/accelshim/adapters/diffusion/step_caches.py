"""diffusers' step caches, which wrap a block's `forward` and decide at each step whether to call it.

The wrapper keeps state, so it runs as Python. Where it calls the block's own `forward`, that runs as one program.
"""

from __future__ import annotations

from typing import Any

import torch

from accelshim.adapters.compat.diffusers import forward_under_step_cache
from accelshim.dispatch import torch_state
from accelshim.dispatch.model_call import run_eager
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import Region, Split


class DenoiserRegion(Region):
    """One that is under no step cache is like any other region."""

    def __init__(self, where: str, state: ModelState, split: Split) -> None:
        super().__init__(where, state, split)
        self._unwrapped = Region(where, state, split, own_forward)

    def run(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (place := forward_under_step_cache(module)) is None:
            return super().run(module, args, kwargs)

        original = getattr(*place)

        def compiled(*args: Any, **kwargs: Any) -> Any:
            if text := torch_state.why_eager(module, args, kwargs):  # another wrapper may have entered a mode
                return run_eager(self.state, self.where, text, lambda: original(*args, **kwargs))
            return self._unwrapped.run(module, (*args, original.__func__), kwargs)

        # Only for this call, so that copies, pickles and `disable_cache` find the wrapper as diffusers made it.
        setattr(*place, compiled)
        try:
            return module.forward(*args, **kwargs)
        finally:
            setattr(*place, original)


def own_forward(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """The function is the last of `args`, since Dynamo cannot look it up on a class that is `allow_in_graph`."""
    return args[-1](module, *args[:-1], **kwargs)
