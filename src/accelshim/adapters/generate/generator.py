"""What one language model keeps from one `generate` to the next, and what becomes of each call of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from accelshim._torch_private.modules import call_with_hooks
from accelshim.adapters.generate import gate
from accelshim.adapters.generate.blocks import Blocks
from accelshim.adapters.generate.decoding import Decoding, Route
from accelshim.adapters.generate.forward_pass import WholeModel
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import ALL_EAGER


class Generator:
    """Stands in for the calls of the model, which alone keeps it alive."""

    def __init__(self, where: str, state: ModelState) -> None:
        self.where, self.state, self.ledger = where, state, state.compiler.ledger
        self.blocks = Blocks(where, state)
        self.prefill, self.decode = (WholeModel(f"{where}.generate, {part}", state) for part in ("prefill", "decode"))

    def __call__(self, proceed: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if isinstance(cache, Decoding):
            return call_with_hooks(model, self._step, args, kwargs)
        if ALL_EAGER.value or (cache is None and not kwargs.get("use_cache", getattr(model.config, "use_cache", True))):
            return proceed(*args, **kwargs)
        with self.eager("", "a call that fills a cache is compiled only within generate; or pass use_cache=False"):
            return proceed(*args, **kwargs)

    def route(self, model: Any) -> Route:
        """How a call that has passed the gate runs, given the model as it is now."""
        survey, windows = self.blocks.survey(model), gate.windows(model)
        reason = gate.moving_rope(model)
        pads = survey.stock and not reason  # a hook, or any other code of the user's, must see the prompt as it is
        if survey.layers != list(range(len(windows))) or None in windows or model.config.is_encoder_decoder:
            return Route(self.prefill, self.decode, pads)
        if survey.hooked_outside:
            reason = "hooks on its blocks, or between them, run as Python"
        if reason:
            self.ledger.note(f"{self.where}.generate", f"each step runs block by block, because {reason}")
        return Route(None, None if reason else self.decode, pads)

    def eager(self, suffix: str, reason: str) -> contextlib.AbstractContextManager[Any]:
        self.ledger.note(self.where + suffix, reason)
        self.ledger.add("eager_calls")
        return ALL_EAGER.set_to(True)

    def _step(self, model: Any, args: Any, kwargs: Any) -> Any:
        decoding = kwargs["cache"]
        if (name := decoding.unknown_input(kwargs)) is None:
            return decoding.forward(kwargs)
        given = {key: value.to(model.device) if isinstance(value, Tensor) else value for key, value in kwargs.items()}
        with self.eager(".generate", f"a step that is given {name} runs eager: it is not known how to pad that"):
            outputs = model.forward(*args, **{**given, "cache": decoding.finish()})
        if outputs.get("cache") is decoding.stock:
            outputs.cache = decoding
        return outputs
