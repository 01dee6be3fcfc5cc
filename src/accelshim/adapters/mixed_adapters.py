"""PEFT's `adapter_names`, which gives each row of a batch its own LoRA.

PEFT turns the names into lists of row numbers in Python, so each assignment of adapters to rows needs its own traces.
The first few are compiled, and the others run eager.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from accelshim.adapters import interception
from accelshim.adapters.base import Undo
from accelshim.base.reasons import Cause, Reason
from accelshim.dispatch.intercept import handler_of
from accelshim.dispatch.model import Entry
from accelshim.dispatch.model_call import ALL_EAGER, record_eager
from accelshim.dispatch.model_state import ModelState

_HOOKS = "_enable_peft_forward_hooks"  # a context manager around each `forward` and `generate` of a PeftModel
_MOST_ASSIGNMENTS = 2
_REASON = (
    f"adapter_names has had {_MOST_ASSIGNMENTS} values already, and each needs its own traces; "
    "batch the requests by adapter, and use set_adapter"
)
_compiled: weakref.WeakKeyDictionary[ModelState, set[tuple[str, ...]]] = weakref.WeakKeyDictionary()


def limit_assignments(state: ModelState) -> Undo:
    """Does nothing unless peft has been imported."""
    if (lora := sys.modules.get("peft.tuners.lora.model")) is None:
        return lambda: None
    if not hasattr(lora.LoraModel, _HOOKS):
        state.compiler.ledger.note(f"LoraModel.{_HOOKS}", "it could not be wrapped: there is no such method")
        return lambda: None
    return interception.intercept(lora.LoraModel, _HOOKS, _around_hooks)


def _around_hooks(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    hooks, names = original(tuner, *args, **kwargs), kwargs.get("adapter_names")
    if not isinstance(names, list | tuple) or (entry := handler_of(tuner.model, Entry)) is None:
        return hooks
    seen = _compiled.setdefault(entry.state, set())
    if len(seen) < _MOST_ASSIGNMENTS:
        seen.add(tuple(names))
    return hooks if tuple(names) in seen else _eagerly(hooks, entry)


@contextlib.contextmanager
def _eagerly(hooks: contextlib.AbstractContextManager[None], entry: Entry) -> Iterator[None]:
    record_eager(entry.state, entry.model.partition.where, Reason(Cause.RULED_OUT, _REASON))
    with hooks, ALL_EAGER.set_to(True):
        yield
