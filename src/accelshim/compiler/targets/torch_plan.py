"""The kernel calls that run a program on torch: fused where torch has a kernel, in place where that is safe."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accelshim.compiler.program import Op, Program, Value
from accelshim.compiler.program.ops import BINARY, COMPARISONS, ELEMENTWISE, VIEWS
from accelshim.compiler.targets.torch_ops import Kernel
from accelshim.compiler.targets.torch_sizes import RUNNING, AtSizes, Kernels, has_symbols

aten = torch.ops.aten  # unlike `torch.nn.functional`, which the user may have patched
_SECOND_MAY_BE_NUMBER = (BINARY | COMPARISONS) - {"maximum", "minimum"}
_CPU = torch.device("cpu")


def fresh(tensor: Tensor, strides: tuple[int, ...], place: torch.device, shared: bool) -> Tensor:
    """`tensor` as an output: copied if its memory is `shared`, or if it lies elsewhere or otherwise."""
    if not shared and tensor.device.type == place.type and not tensor.storage_offset():
        if tensor.stride() == strides:
            return tensor
        if all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
            return tensor.as_strided(tensor.shape, strides)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=place).copy_(tensor)


def _typed(number: Any, constant: Op) -> Any:
    dtype = constant.results[0].dtype
    return float(number) if dtype.is_floating_point else bool(number) if dtype is torch.bool else int(number)


@dataclasses.dataclass
class _Call:
    """`reads` are the ids of the kernel's arguments, which after a fusion are not the operands of `op`."""

    op: Op
    reads: tuple[int, ...]
    function: Kernel | None = None


class Plan:
    def __init__(self, program: Program, place: torch.device) -> None:
        self._program, self._place, self._kernel = program, place, Kernels()
        self._producers = {result.id: op for op in program.ops for result in op.results}
        self._kept = [output.value.id for output in program.outputs] + [value.id for _, value in program.updates]
        self._uses = collections.Counter([*self._kept, *(x.id for op in program.ops for x in op.operands)])
        self._slots: list[Any] = [None] * (max([-1, *self._producers, *(i.value.id for i in program.inputs)]) + 1)
        self._inputs = [item.value.id for item in program.inputs]
        steps = self._needed([self._fused(op) or self._plain(op) for op in program.ops])
        steps = self._placed(steps)
        self._owners = self._choose_in_place(steps)
        last = {read: number for number, step in enumerate(steps) for read in step.reads}
        self._steps = [
            (
                step.function or self._kernel(step.op, place),
                step.reads,
                tuple(result.id for result in step.op.results) if step.op.kind == "call" else step.op.results[0].id,
                [read for read in step.reads if last[read] == number and read not in self._kept],
            )
            for number, step in enumerate(steps)
        ]
        taken = {*self._inputs, *(number for number, item in enumerate(self._slots) if item is not None)}
        self._outputs = []
        for value, strides in program.outputs:
            owners = self._owners.get(value.id, {value.id})
            self._outputs.append((value.id, strides, bool(owners & taken)))
            taken |= owners
        changed = {target.id for target, _ in program.updates}
        self._updates = [
            (self._inputs.index(target.id), value.id, bool(self._owners.get(value.id, {value.id}) & changed))
            for target, value in program.updates
        ]

    def run(self, inputs: Sequence[Tensor], at: AtSizes | None = None) -> list[Tensor]:
        """`at` is needed if the program has symbols."""
        if at is None or not self._program.symbols:
            return self._run(AtSizes({}), inputs)
        token = RUNNING.set(at)
        try:
            return self._run(at, inputs)
        finally:
            RUNNING.reset(token)

    def _run(self, at: AtSizes, inputs: Sequence[Tensor]) -> list[Tensor]:
        slots = self._slots.copy()
        for number, tensor in zip(self._inputs, inputs, strict=True):
            slots[number] = tensor
        for function, reads, writes, dead in self._steps:
            if isinstance(writes, int):
                slots[writes] = function(*[slots[read] for read in reads])
            else:
                for write, result in zip(writes, function(*[slots[read] for read in reads]), strict=True):
                    slots[write] = result
            for read in dead:
                slots[read] = None
        outputs = [
            fresh(slots[number], tuple(map(at.number, strides)), self._place, shared)
            for number, strides, shared in self._outputs
        ]
        pending = [
            (inputs[position], slots[number].clone() if shared else slots[number])
            for position, number, shared in self._updates
            if slots[number] is not inputs[position]
        ]
        for target, value in pending:
            target.copy_(value)
        return outputs

    def _from(self, value: Value, kind: str, alone: bool = False) -> Op | None:
        op = self._producers.get(value.id)
        return op if op is not None and op.kind == kind and not (alone and self._uses[value.id] > 1) else None

    def _unbroadcast(self, value: Value) -> Value:
        """`value` without the broadcast and the leading dimensions that torch would add by itself."""
        value = op.operands[0] if (op := self._from(value, "broadcast")) else value
        if op := self._from(value, "reshape"):
            inner = op.operands[0]
            if inner.shape and (1,) * (len(value.shape) - len(inner.shape)) + inner.shape == value.shape:
                return inner
        return value

    def _plain(self, op: Op) -> _Call:
        operands = list(op.operands)
        if op.kind in ("add", "mul") and self._from(operands[0], "constant"):
            operands.reverse()
        if op.kind in _SECOND_MAY_BE_NUMBER and (constant := self._from(operands[1], "constant")):
            function, number = self._kernel(op, self._place), constant.attrs["value"]  # which is not rounded to half
            if has_symbols(number):
                return _Call(
                    op, (operands[0].id,), lambda x: function(x, _typed(RUNNING.get().number(number), constant))
                )
            return _Call(op, (operands[0].id,), lambda x: function(x, number))
        if op.kind in ELEMENTWISE and len(operands) > 1:
            lean = [self._unbroadcast(operand) for operand in operands]
            if any(operand.shape == op.results[0].shape for operand in lean):
                operands = lean
        return _Call(op, tuple(operand.id for operand in operands))

    def _fused(self, op: Op) -> _Call | None:
        """Linear layers and norms with their weights, which torch computes in one kernel and rounds once."""
        if op.kind == "matmul" and len(op.operands[1].shape) == 2 and (flip := self._from(op.operands[1], "permute")):
            return _Call(op, (op.operands[0].id, flip.operands[0].id), aten.linear.default)
        if op.kind not in ("add", "mul"):
            return None
        vector = self._unbroadcast(op.operands[1])
        if len(vector.shape) != 1 or vector.shape != op.operands[0].shape[-1:]:
            return None
        for kind in ("layer_norm", "rms_norm") if op.kind == "mul" else ():
            if norm := self._from(op.operands[0], kind, alone=True):
                return _Call(op, (norm.operands[0].id, vector.id), self._kernel(norm, self._place))
        if op.kind == "add" and (product := self._from(op.operands[0], "matmul", alone=True)):
            x, weight = product.operands
            if linear := self._fused(product):
                return _Call(op, (*linear.reads, vector.id), aten.linear.default)
            if len(weight.shape) == 2:
                return _Call(
                    op, (x.id, weight.id, vector.id), lambda x, weight, bias: aten.linear.default(x, weight.t(), bias)
                )
        scaling = self._from(op.operands[0], "mul", alone=True) if op.kind == "add" else None
        if scaling and self._from(scaling.operands[0], "layer_norm") and (step := self._fused(scaling)):
            return _Call(op, (*step.reads, vector.id), step.function)
        return None

    def _needed(self, steps: list[_Call]) -> list[_Call]:
        live, needed = set(self._kept), []
        for step in reversed(steps):
            if step.op.kind == "call" or step.op.results[0].id in live:
                live.update(step.reads)
                needed.append(step)
        return needed[::-1]

    def _placed(self, steps: list[_Call]) -> list[_Call]:
        """Make constants once. Keep arithmetic on a host's scalars on the host, which has float64, until it is used."""
        host = {item.value.id for item in self._program.inputs if item.host}
        placed = []
        for step in steps:
            op = step.op
            if not op.operands and op.kind != "call":
                (result,) = op.results
                scalar = not result.shape and result.dtype == torch.float64 and self._place != _CPU
                step.function = self._kernel(op, _CPU if scalar else self._place)
                host.update([result.id] * scalar)
                if not has_symbols((result.shape, *op.attrs.values())) and math.prod(result.shape) <= 1 << 16:
                    self._slots[result.id] = step.function()
                    continue
            if not host.isdisjoint(step.reads):
                if op.kind in ELEMENTWISE and not op.results[0].shape and host.issuperset(step.reads):
                    host.add(op.results[0].id)
                else:
                    step.function = self._moving(step, [read in host for read in step.reads])
            placed.append(step)
        return placed

    def _moving(self, step: _Call, moved: list[bool]) -> Kernel:
        function, place = step.function or self._kernel(step.op, self._place), self._place
        if step.op.kind == "cast":
            return lambda x: function(x).to(place)  # in this order: the device may lack the dtype it had
        if step.op.kind in ("add", "sub", "mul", "div") and moved == [False, True] and not step.op.operands[1].shape:
            return function  # torch takes such a scalar from the host by itself
        return lambda *args: function(*(x.to(place) if move else x for x, move in zip(args, moved, strict=True)))

    def _choose_in_place(self, steps: list[_Call]) -> dict[int, set[int]]:
        """Let writes reuse memory that nothing reads later. Returns, for each value, whose memory it may be in."""
        views: dict[int, set[int]] = {}
        last: dict[int, int] = {}
        for number, step in enumerate(steps):
            sources = {owner for read in step.reads for owner in views.get(read, {read})}
            last.update(dict.fromkeys(sources, number))
            same_dtype = step.op.kind == "cast" and step.op.operands[0].dtype == step.op.results[0].dtype
            if step.op.kind in VIEWS or same_dtype or step.op.kind == "call":  # a call may return a view too
                own = len(step.op.results) - len(step.op.attrs.get("mutates", ()))
                aliased = step.op.kind != "call" or step.op.attrs["op"].startswith("aten.")
                views.update((result.id, sources | {result.id}) for result in step.op.results[: own * aliased])
        for value in self._kept:
            last.update(dict.fromkeys(views.get(value, {value}), len(steps)))
        updated = {target.id for target, _ in self._program.updates}
        fixed = {*self._inputs, *(number for number, item in enumerate(self._slots) if item is not None)} - updated
        reused: dict[int, int] = {}
        for number, step in enumerate(steps):
            op = step.op
            positions = (0,) if op.kind in ("index_put", "update_slice") else op.attrs.get("mutates", ())
            readers = collections.Counter(owner for read in step.reads for owner in views.get(read, {read}))
            targets = [step.reads[position] for position in positions]
            free = [x not in views and x not in fixed and last[x] == number and readers[x] == 1 for x in targets]
            if targets and all(free) and step.function is None:
                step.function = self._kernel(op, self._place, in_place=True)
                for result, target in zip(op.results[-len(targets) :], targets, strict=True):
                    reused[result.id] = reused.get(target, target)
        return {value: {reused.get(x, x) for x in views.get(value, {value})} for value in (*views, *reused)}
