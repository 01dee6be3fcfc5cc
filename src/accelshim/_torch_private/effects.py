"""Dynamo's record of the Python objects that traced code has changed. Import it only to trace: it needs Dynamo."""

from __future__ import annotations

import functools
from typing import Any

from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, DeletedVariable, UserDefinedObjectVariable
from torch.nn.utils.weight_norm import WeightNorm

_ABSENT = object()


def forget_undone_changes() -> None:
    """End a trace with this. A flag that was set and put back, or an attribute set and deleted, is no side effect."""
    comptime(_forget)


def _forget(context: Any) -> None:
    changes = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects.store_attr_mutations
    for variable, stores in list(changes.items()):
        if isinstance(variable, UserDefinedObjectVariable) and variable.source is not None:
            before = getattr(variable.value, "__dict__", {})
            # The old `weight_norm` sets its weight anew before each call, so no call reads what an earlier one left.
            hooks = before.get("_forward_pre_hooks", {}).values()
            derived = {hook.name for hook in hooks if type(hook) is WeightNorm}
            stores = {name: value for name, value in stores.items() if name not in derived}
            if all(_is(value.realize(), before.get(name, _ABSENT)) for name, value in stores.items()):
                for name in stores:  # with another value to begin with, the same code would change it
                    if name in before:
                        install_guard(AttrSource(variable.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
                    else:
                        absent = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
                        install_guard(variable.source.make_guard(absent))
                del changes[variable]


def _is(variable: Any, value: object) -> bool:
    if value is _ABSENT:
        return isinstance(variable, DeletedVariable)
    return isinstance(variable, ConstantVariable) and isinstance(value, bool | None) and variable.value is value
