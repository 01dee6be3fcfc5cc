"""Lets traced code read Python values from tensors that follow from its inputs. Import this only to trace.

A truth value, as in `if mask.all():`, becomes a guard. An int, as from `lengths.tolist()`, becomes a symbolic size.
Both are computed before each call, by the expression that `slices.py` writes. Any other read is left to Dynamo.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GetItemSource
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, ListVariable, TensorVariable
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import GuardSource, Source
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.multiprocessing.reductions import StorageWeakRef

from accelshim._torch_private.loops import MOST_ROWS, TooLongError
from accelshim._torch_private.misses import wrapping
from accelshim._torch_private.slices import NoSliceError, Slice

_JUMPS = [code for code, name in enumerate(dis.opname[:256]) if re.search("JUMP.*IF_(TRUE|FALSE)", name)]
_TRANSLATORS = (
    symbolic_convert.InstructionTranslator,
    symbolic_convert.InliningInstructionTranslator,
    symbolic_convert.InliningGeneratorInstructionTranslator,
)


@dataclasses.dataclass(frozen=True)
class ReadSource(Source):
    """A value read from a tensor. `template` is its expression, with `{n}` for `inputs[n]`."""

    template: str
    inputs: tuple[Any, ...]
    value: Any = dataclasses.field(compare=False)  # in the call that is traced, the only one that Dynamo's code serves

    @property
    def guard_source(self) -> GuardSource:
        return GuardSource.LOCAL

    @property
    def _name_template(self) -> str:
        return self.template.format(*(source.name for source in self.inputs))

    def reconstruct(self, codegen: Any) -> None:
        codegen.append_output(codegen.create_load_const_unchecked(self.value))


@contextlib.contextmanager
def reading_values(ints: bool) -> Iterator[None]:
    """Without `ints`, only truth values are read. Hold Dynamo's lock."""
    reader = _Reader(ints)
    with contextlib.ExitStack() as stack:
        for translator in _TRANSLATORS:
            table: list[Any] = list(translator.dispatch_table)
            for code in _JUMPS:
                table[code] = functools.partial(reader.jump, table[code])
            stack.enter_context(mock.patch.object(translator, "dispatch_table", table))
        stack.enter_context(
            wrapping(
                (TensorVariable, "call_method", reader.call_method),
                (BuiltinVariable, "call_function", reader.call_builtin),
                (FakeTensorMode, "dispatch", reader.writes.dispatch),
            )
        )
        yield
    if any(size.node.expr.is_number and size.node.expr not in (0, 1) for size in reader.sizes):
        raise NotImplementedError("it needs an int from a tensor as a constant, so each value would be a trace")


class _Writes:
    """The memory that the trace has written to so far, through any view."""

    def __init__(self) -> None:
        self._storages: set[StorageWeakRef] = set()
        self._anywhere = False
        self._inside = False  # an op, whose decomposition writes only to what it makes

    def dispatch(self, mode: Any, original: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._inside:
            return original(mode, op, types, args, kwargs or {})
        self._inside = True
        try:
            self._note(op, args, kwargs or {})
            return original(mode, op, types, args, kwargs or {})
        finally:
            self._inside = False

    def _note(self, op: Any, args: Any, kwargs: Any) -> None:
        if (schema := getattr(op, "_schema", None)) is None or schema.name == "accelshim::opaque_call":
            self._anywhere = True
        elif (has_statistics := "batch_norm" in schema.name) or schema.is_mutable:  # its schema hides that write
            for position, argument in enumerate(schema.arguments):
                if argument.is_write or (has_statistics and argument.name.startswith("running_")):
                    given = args[position] if position < len(args) else kwargs.get(argument.name)
                    parts = given if isinstance(given, list | tuple) else [given]
                    self._storages.update(_storage(part) for part in parts if isinstance(part, torch.Tensor))
            self._anywhere |= schema.name == "aten::set_"  # which gives a tensor other memory

    def include(self, tensor: torch.Tensor) -> bool:
        return self._anywhere or tensor.layout != torch.strided or _storage(tensor) in self._storages


def _storage(tensor: torch.Tensor) -> Any:
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


class _Reader:
    def __init__(self, ints: bool) -> None:
        self.writes = _Writes()
        self.sizes: list[torch.SymInt] = []
        self._reads_ints = ints

    def jump(self, original: Callable[..., None], tx: Any, instruction: Any) -> None:
        depth, value = len(tx.stack), tx.stack[-1]
        with contextlib.suppress(NoSliceError):
            if isinstance(value, TensorVariable):
                tx.stack[-1] = self._truth(tx, value)
        original(tx, instruction)
        if len(tx.stack) == depth:  # `tensor or other` gives the tensor itself
            tx.stack[-1] = value

    def call_builtin(self, variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        converts = variable.fn in (bool, operator.not_, int) and len(args) == 1 and not kwargs
        if converts and isinstance(args[0], TensorVariable):
            with contextlib.suppress(NoSliceError):
                if variable.fn is int and args[0].dtype is not torch.bool:
                    return self._ints(tx, args[0], "item")
                return ConstantVariable.create(variable.fn(self._truth(tx, args[0]).value))
        return original(variable, tx, args, kwargs)

    def call_method(self, variable: Any, original: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("item", "tolist", "__bool__") and not args and not kwargs:
            with contextlib.suppress(NoSliceError):
                is_single = name == "item" or variable.ndim == 0
                if name == "__bool__" or (variable.dtype is torch.bool and is_single):
                    return self._truth(tx, variable)
                return self._ints(tx, variable, name)
        return original(variable, tx, name, args, kwargs)

    def _truth(self, tx: Any, variable: Any) -> Any:
        found, tensor = self._slice(tx, variable)
        if tensor.numel() != 1:
            raise NoSliceError
        source = ReadSource(f"truth({found.template})", tuple(found.sources), bool(tensor))
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
        return ConstantVariable.create(source.value)

    def _ints(self, tx: Any, variable: Any, method: str) -> Any:
        dtype = variable.dtype
        if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
            raise NoSliceError
        found, tensor = self._slice(tx, variable)
        if method == "item" and tensor.numel() != 1:
            raise NoSliceError
        fake = variable.as_proxy().node.meta["example_value"]
        if tensor.numel() > MOST_ROWS:
            raise TooLongError(tx, fake.numel(), MOST_ROWS)
        if not self._reads_ints:
            raise NoSliceError
        for size in fake.shape if method == "tolist" else ():
            int(size)  # a guard: the length of a list is a constant

        def build(value: Any, source: Any) -> Any:
            if isinstance(value, list):
                parts = [build(part, GetItemSource(source, index)) for index, part in enumerate(value)]
                return ListVariable(parts, mutation_type=ValueMutationNew())
            if not found.sources:
                return ConstantVariable.create(value)
            size: Any = VariableBuilder(tx, source).wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
            self.sizes.append(size.sym_num)
            return size

        value, reshape = getattr(tensor, method)(), ".reshape(())" * (method == "item" and tensor.ndim > 0)
        return build(value, ReadSource(f"ints({found.template}{reshape})", tuple(found.sources), value))

    def _slice(self, tx: Any, variable: Any) -> tuple[Slice, torch.Tensor]:
        variable = variable.realize()
        if type(variable) is not TensorVariable or not tx.output.is_root_tracer():
            raise NoSliceError
        found = Slice(variable.as_proxy().node, self.writes.include)
        tensor = found.evaluate()
        if tensor.dtype != variable.dtype or tensor.is_meta:  # as under an autocast that the traced code entered
            raise NoSliceError
        return found, tensor
