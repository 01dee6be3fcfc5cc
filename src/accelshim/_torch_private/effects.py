"""Dynamo's record of the Python objects that traced code has changed. Import it only to trace: it needs Dynamo."""

from __future__ import annotations

from typing import Any

from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable


def forget_undone_changes() -> None:
    """End a trace with this. A flag that was set and then put back, as by a context manager, is no side effect."""
    comptime(_forget)


def _forget(context: Any) -> None:
    changes = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects.store_attr_mutations
    for variable, stores in list(changes.items()):
        if isinstance(variable, UserDefinedObjectVariable) and variable.source is not None:
            before = getattr(variable.value, "__dict__", {})
            if all(name in before and _is(value.realize(), before[name]) for name, value in stores.items()):
                for name in stores:  # with another value to begin with, the same code would change it
                    install_guard(AttrSource(variable.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
                del changes[variable]


def _is(variable: Any, value: object) -> bool:
    return isinstance(variable, ConstantVariable) and isinstance(value, bool | None) and variable.value is value
