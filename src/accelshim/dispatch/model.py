"""Intercepting the calls of a whole model, so that its regions compile as they are called."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from accelshim.dispatch.failures import Streak
from accelshim.dispatch.intercept import BYPASS, intercept
from accelshim.dispatch.meter import Readings
from accelshim.dispatch.model_call import ALL_EAGER, MODEL_CALL, ModelCall, as_model_call
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.partition import Partition, is_inner_model
from accelshim.dispatch.region import Region

_lock = threading.RLock()


class Model:
    """Keeps a model's partition current, and an `Entry` on each of its inner models.

    A method such as `generate` or `get_text_features` may call those without calling the model itself.
    """

    def __init__(self, root: nn.Module, where: str, state: ModelState, region: type[Region]) -> None:
        self.root, self.state = weakref.ref(root), state
        self.partition = Partition(where, state, region)
        self._inner: list[Callable[[], None]] = []

    def update(self) -> None:
        if (root := self.root()) is not None and self.partition.update(root):
            with _lock:
                self._release_inner()
                for child in filter(is_inner_model, root.children()):
                    self._inner.append(intercept(child, Entry(self), innermost=True))

    def remove(self) -> None:
        with _lock:
            self.partition.remove()
            self._release_inner()

    def _release_inner(self) -> None:
        while self._inner:
            self._inner.pop()()


class Entry:
    """The handler that makes each call of a model a `ModelCall`.

    While its calls run nothing compiled, most of them bypass the regions, and are counted as the last one that did not.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.state = model, model.state
        self._readings = Readings()
        self._unhelped: tuple[Streak, int, int] | None = None  # with a call's eager regions and arithmetic

    def __call__(self, proceed: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (outer := MODEL_CALL.value) is not None and outer.state is self.state:
            return proceed(*args, **kwargs)
        if ALL_EAGER.value:
            with BYPASS.set_to(True):
                return as_model_call(self.state, lambda: proceed(*args, **kwargs), args, kwargs, self._readings)
        if (unhelped := self._unhelped) is not None and unhelped[0].skips(args, kwargs):
            BYPASS.value, start = True, time.perf_counter()
            try:
                return proceed(*args, **kwargs)
            finally:
                BYPASS.value = False
                self.state.compiler.ledger.eager_model_call(*unhelped[1:], time.perf_counter() - start)
        return self._through_regions(lambda: proceed(*args, **kwargs), module, args, kwargs)

    def _through_regions(self, run: Callable[[], Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        streak = self._unhelped[0] if self._unhelped else None

        def watched() -> tuple[Any, ModelCall]:
            call = MODEL_CALL.value
            assert call is not None
            call.thorough = streak is not None and streak.has_skipped
            return run(), call

        self.model.update()
        result, call = as_model_call(self.state, watched, args, kwargs, self._readings)
        self._unhelped = None
        if call.eager_regions and not call.compiled_regions and not call.unusual:
            streak = streak or Streak()
            streak.failed(module, args, kwargs)
            self._unhelped = streak, call.eager_regions, call.eager_flops
        return result


def compile_regions(
    root: nn.Module, where: str, state: ModelState, region: type[Region] = Region
) -> Callable[[], None]:
    """Compile the regions of `root` as they are called. Only `root` keeps what this makes alive; the undo does not."""
    model = Model(root, where, state, region)
    model.update()
    release, ref = intercept(root, Entry(model), innermost=True), weakref.ref(model)

    def undo() -> None:
        if (alive := ref()) is not None:
            alive.remove()
        release()

    return undo
