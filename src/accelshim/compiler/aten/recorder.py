"""The dispatch mode of the tracer: each operator is recorded, decomposed or functionalized.

Tracing runs below autograd, so composite operators such as `linear` arrive whole. Keeping the common ones whole makes
the graph a third of the size, and that much quicker to trace, match and lower.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from accelshim._torch_private import aten as private
from accelshim.base.errors import CompileError
from accelshim.base.reasons import Cause, Reason
from accelshim.compiler.aten.operators import by_name, functional_variant, required, written
from accelshim.compiler.aten.tape import Tape

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
_CONSTANTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)


class Recorder(private.TorchDispatchMode):
    """`table` maps an operator to the function that replaces it, or to None to keep a composite one whole."""

    def __init__(self, tape: Tape, table: Mapping[Any, Callable[..., Any] | None]) -> None:
        super().__init__()
        self.tape = tape
        self._table = table

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].fake_device if op is _DEVICE else self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        replacement = self._table.get(op)
        if replacement is not None:
            with self:
                if (result := replacement(*args, **kwargs)) is not NotImplemented:
                    return result
        if _is_composite(op) and (replacement is not None or op not in self._table):
            with self, _autocast_as_in_eager(op, args):
                return op.decompose(*args, **kwargs)
        if op in _CONSTANTS and not isinstance(args[0], private.FakeTensor):
            return self.tape.constant(args[0])
        if written(op):
            return self._write(op, args, kwargs)
        try:
            result = op(*args, **kwargs)
        except (RuntimeError, ValueError):
            if op is not aten.view.default:
                raise
            with self:  # Dynamo found this view possible, so one of our ops has other strides than the one it replaces
                return args[0].clone(memory_format=torch.contiguous_format).view(args[1])
        if op is aten.detach.default or op is aten.lift_fresh.default:
            self.tape.alias(result, args[0])
        elif not isinstance(result, int | float):
            if _may_depend_on_data(op) and free_unbacked_symbols(result):
                text = f"the shape of a tensor depends on the data ({op})"
                raise CompileError(Reason(Cause.DATA_DEPENDENT_SHAPE, text))
            self.tape.record(op, args, kwargs, result, view=op.is_view)
        return result

    def _write(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        variant = functional_variant(op)
        if torch.Tag.inplace_view in op.tags:
            if variant is None or not variant.is_view:
                raise CompileError(f"{op} changes a tensor's storage")
            view = self._dispatch(variant, (self.tape.detach_history(args[0]), *args[1:]), kwargs)
            self.tape.alias(args[0], view)
            return op(*args, **kwargs)
        named = by_name(op, args, kwargs)
        targets = [named[name] for name in written(op)]
        if variant is not None:
            needed = {*kwargs, *required(variant)[len(args) :]} - set(written(op))  # its defaults may be fewer
            values = self._dispatch(variant, args, {name: item for name, item in named.items() if name in needed})
            values = values if isinstance(values, tuple) else (values,)
        else:
            named = {name: item for name, item in named.items() if name in kwargs or name in list(named)[: len(args)]}
            results = private.auto_functionalized(op, **named)
            self.tape.record(private.auto_functionalized, (op,), named, results)
            values = results[-len(targets) :]
        for target, value in zip(targets, values, strict=True):
            for tensor, new in zip(target, value, strict=True) if isinstance(target, list) else [(target, value)]:
                if tensor is not None:
                    self.tape.write(tensor, new)
        result = op(*args, **kwargs)  # this clears the fake tensor's cached constant
        if variant is None and result is not None and not any(result is target for target in targets):
            return results[: -len(targets)] if isinstance(result, tuple) else results[0]
        return result


@functools.cache
def _is_composite(op: Any) -> bool:
    return _has_kernel(op, "CompositeImplicitAutograd")


@functools.cache
def _has_kernel(op: Any, key: str) -> bool:
    try:
        return private.has_kernel(op.name(), getattr(private.DispatchKey, key))
    except RuntimeError:  # not one of the dispatcher's own, such as prim.layout
        return False


@functools.cache
def _may_depend_on_data(op: Any) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags or op.namespace != "aten"


def _autocast_as_in_eager(op: Any, args: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Autocast applies to the parts of a composite operator only if it has no policy for the whole."""
    device = next((arg.device.type for arg in args if isinstance(arg, torch.Tensor)), "cpu")
    if _has_kernel(op, _AUTOCAST_KEYS.get(device, "AutocastPrivateUse1")):
        return contextlib.nullcontext()
    return torch.overrides.enable_reentrant_dispatch()
