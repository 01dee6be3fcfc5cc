"""Turns a program into steps, in one pass over its ops."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Mapping

import torch

from accelshim.compiler.program import Op, Program, Value
from accelshim.compiler.program.ops import ELEMENTWISE, VIEWS
from accelshim.compiler.targets.native import cpu
from accelshim.compiler.targets.native.ir.expressions import filled, literal
from accelshim.compiler.targets.native.ir.schedule import Deferred, Item, Schedule, allocate, defer, memory_order
from accelshim.compiler.targets.native.ir.steps import DTYPE_CODES, Plan, TorchStep
from accelshim.compiler.targets.native.ir.views import Buffer, Role, View
from accelshim.compiler.targets.native.ops import conv, elementwise, layers, matmul, packed, resampling
from accelshim.compiler.targets.native.ops.assembly import Cat, Gather, Overwrite, Pad
from accelshim.compiler.targets.native.ops.support import has_kernel
from accelshim.compiler.targets.native.planning import updates
from accelshim.compiler.targets.native.planning.precision import Precision
from accelshim.compiler.targets.native.planning.siblings import merge_siblings

LIBRARY = -1  # as a variant, this means torch's kernel


def make_plan(
    program: Program, disabled: Collection[str] = (), choices: Mapping[int, int] | None = None, precision: str = "full"
) -> Plan:
    """`choices` holds, by op number, the variant of our kernel to use, or LIBRARY. The default is variant 0."""
    return _Planner(program, disabled, choices or {}, Precision(program, precision)).plan()


def _overwrites(op: Op) -> list[tuple[Value, Value]]:
    """Each operand that the op mutates or scatters into, with the result that holds its new value."""
    numbers = op.attrs["mutates"] if op.kind == "call" else (0,) if op.kind in ("index_put", "update_slice") else ()
    return [(op.operands[n], op.results[at - len(numbers)]) for at, n in enumerate(numbers)]


def _knows_types(op: Op) -> bool:
    """Loops copy any type, and compute on those that have a code."""
    only_copies = op.kind in VIEWS or (op.kind == "index" and op.results[0].dtype in packed.FLOAT8)
    return only_copies or all(value.dtype in DTYPE_CODES for value in op.operands + op.results)


def _only_multiplied_in_pairs(program: Program) -> set[Value]:
    """The bfloat16 values that gain nothing from being kept in float32, since all their readers would round them."""
    rounded: set[Value] = set()
    others: set[Value] = set()
    for op in program.ops:
        count = int(
            op.kind == "matmul" and matmul.prefers_pairs(op.results[0].dtype, math.prod(op.results[0].shape[:-1]))
        )
        rounded.update(op.operands[:count])
        others.update(op.operands[count:])
    return rounded - others


class _Planner:
    def __init__(
        self, program: Program, disabled: Collection[str], choices: Mapping[int, int], precision: Precision
    ) -> None:
        self.program = program
        self.choices = choices
        self.precision = precision
        self.schedule = Schedule(disabled)
        self.items: dict[int, Item] = {}
        self.readers = collections.Counter(value.id for op in program.ops for value in set(op.operands))
        self.readers.update(value.id for _, value in program.updates)
        self.narrow = _only_multiplied_in_pairs(program)
        self.outputs: dict[int, list[View]] = collections.defaultdict(list)

    def plan(self) -> Plan:
        inputs, outputs = [], []
        for value, strides in self.program.outputs:
            outputs.append(Buffer(value.dtype, math.prod(value.shape), Role.OUTPUT))
            self.outputs[value.id].append(View.strided(outputs[-1], value.shape, strides))
        for value, strides, _ in self.program.inputs:
            inputs.append(Buffer(value.dtype, math.prod(value.shape), Role.INPUT))
            self._define(value, View.strided(inputs[-1], value.shape, strides))
        in_place = self._in_place()
        for index, op in enumerate(self.program.ops):
            operands = self._operands(op)
            if op.kind != "call" and 0 in op.results[0].shape:
                self._define(op.results[0], allocate(op.results[0].dtype, op.results[0].shape))
            elif op.kind == "call":
                self._call(index, op, operands, in_place)
            elif self.choices.get(index) == LIBRARY or not has_kernel(op):
                self._on_torch(index, op, operands, fallback=False)
            elif packed.is_widening(op) or op.results[0] in self.precision.byte_weights:
                self._define(op.results[0], packed.widen(self.schedule, operands[0]))
            elif not _knows_types(op):
                self._on_torch(index, op, operands, fallback=True)
            elif op.results[0].id in in_place and isinstance(target := operands[0], View):
                Overwrite(op.kind, target, operands[1:], op.attrs).assemble(self.schedule, target)
                self._define(op.results[0], target)
            else:
                self._define(op.results[0], self._updated_now(op, self._build(op, operands, index), index))
        self._update()
        steps = self.schedule.steps
        if "native_siblings" not in self.schedule.disabled:
            steps = merge_siblings(steps, self.schedule.overwritten)
        dot = cpu.integer_dot() if self.precision.integers else None
        return Plan(inputs, outputs, steps, [dot] if dot else [])

    def _operands(self, op: Op) -> list[Item]:
        if op.kind not in ELEMENTWISE:  # only a loop can share the work of an operand that it is given twice
            for value in (value for value in op.operands if op.operands.count(value) > 1):
                self.items[value.id] = self.schedule.realize(self.items[value.id])
        return [self.items[value.id] for value in op.operands]

    def _define(self, value: Value, item: Item) -> None:
        for out in self.outputs.get(value.id, ()):
            if item is not out:
                self.schedule.store(item, out)
            item = item if isinstance(item, View) else out
        if self.readers[value.id] > 1 and not isinstance(item, View) and not packed.is_packed(item):
            item = self.schedule.dense(item, dtype=value.dtype) if value in self.narrow else self.schedule.realize(item)
        self.items[value.id] = item

    def _in_place(self) -> set[int]:
        """Results that may overwrite their first operand: nothing else reads it, and they lead to its update."""
        if "native_in_place" in self.schedule.disabled or not self.program.updates:
            return set()
        overwritten: dict[Value, Value] = {}
        for op in self.program.ops:
            for x, result in _overwrites(op):
                if self.readers[x.id] == 1 and op.operands.count(x) == 1:
                    overwritten[result] = x
        found: set[int] = set()
        for target, value in self.program.updates:
            chain = []
            while value in overwritten:
                chain.append(value.id)
                value = overwritten[value]
            if value == target:
                found.update(chain)
        return found

    def _updated_now(self, op: Op, item: Item, index: int) -> Item:
        """An input's new slice is written at once if later ops read the result, and none needs the old values."""
        (result,), target = op.results, self.items[op.operands[0].id] if op.kind == "update_slice" else None
        if not isinstance(target, View) or (op.operands[0], result) not in self.program.updates:
            return item
        if self.readers[result.id] < 2 or "native_in_place" in self.schedule.disabled:
            return item
        needed = {value for later in self.program.ops[index + 1 :] for value in later.operands}
        needed |= {value for _, value in self.program.updates}
        waiting = [self.items[value.id] for value in needed if value.id in self.items]
        if updates.may_read(waiting, target):
            return item
        for new, place in updates.writes(self.schedule, target, item, {target.buffer}, in_place=True):
            self.schedule.store(new, place)
        self.schedule.was_overwritten(target.buffer)
        return target

    def _update(self) -> None:
        """Every new value is computed before any input changes, since it may depend on the old ones."""
        pairs = [(self.items[target.id], self.items[value.id]) for target, value in self.program.updates]
        changes = [(target, item) for target, item in pairs if isinstance(target, View) and item is not target]
        changing = {target.buffer for target, _ in changes}
        in_place = "native_in_place" not in self.schedule.disabled
        ready = [
            write
            for target, item in changes
            for write in updates.writes(self.schedule, target, item, changing, in_place)
        ]
        for item, target in ready:
            self.schedule.store(item, target)

    def _on_torch(self, index: int, op: Op, operands: list[Item], fallback: bool) -> None:
        views = [self._tensor(item, value) for item, value in zip(operands, op.operands, strict=True)]
        self._emit_torch(TorchStep(index, views, [], f"torch {op.kind}", fallback), op.results)

    def _call(self, index: int, op: Op, operands: list[Item], in_place: set[int]) -> None:
        """An operand that the operator mutates is copied first, unless the input may be updated in place."""
        mutates = op.attrs["mutates"]
        own = len(op.results) - len(mutates)
        changed = dict(zip(mutates, op.results[own:], strict=True))
        views = []
        for number, (item, value) in enumerate(zip(operands, op.operands, strict=True)):
            dense = number in op.attrs["contiguous"] or number in op.attrs["complex"]
            private = number in changed and changed[number].id not in in_place
            views.append(self._tensor(item, value, dense=dense, private=private))
        step = TorchStep(index, views, [], f"torch {op.attrs['op']}", mutates=[views[n].buffer for n in changed])
        self._emit_torch(step, op.results[:own], op.attrs["orders"])
        for number, value in changed.items():
            self._define(value, views[number])

    def _emit_torch(
        self, step: TorchStep, results: tuple[Value, ...], orders: tuple[tuple[int, ...], ...] = ()
    ) -> None:
        step.results = [Buffer(value.dtype, math.prod(value.shape), Role.RESULT) for value in results]
        self.schedule.steps.append(step)
        for number, (value, buffer) in enumerate(zip(results, step.results, strict=True)):
            self._define(value, View.dense(buffer, value.shape, orders[number] if orders else None))

    def _tensor(self, item: Item, value: Value, dense: bool = False, private: bool = False) -> View:
        """`item` as torch can take it: in its declared type, with ordinary strides."""
        out = allocate(value.dtype, value.shape)
        view = item.view if isinstance(item, Deferred) else item
        if isinstance(view, View) and not private and view.plain and view.buffer.role is not Role.LITERAL:
            laid_out = not dense or (view.dims == out.dims and view.offset == 0)
            if laid_out and view.buffer.dtype is value.dtype:
                return self.schedule.realize(item)
        if not private:
            return self.schedule.dense(item, dtype=value.dtype)
        self.schedule.store(item, out)
        return out

    def _build(self, op: Op, operands: list[Item], index: int) -> Item:
        schedule, attrs, (_, dtype, shape) = self.schedule, op.attrs, op.results[0]
        variant, integers = self.choices.get(index, 0), self.precision.integers.get(index)
        match op.kind:
            case "constant":
                return filled(attrs["value"], dtype, shape)
            case "literal":
                return literal(attrs["values"], dtype, shape)
            case "iota":
                counter = View.dense(Buffer(torch.int64, shape[0], Role.COUNTER), shape)
                return elementwise.cast(schedule, counter, torch.int64, dtype)
            case "cast":
                return elementwise.cast(schedule, operands[0], op.operands[0].dtype, dtype)
            case kind if kind in ELEMENTWISE:
                return elementwise.elementwise(schedule, kind, operands, dtype, shape)
            case kind if kind in VIEWS or kind == "upsample_nearest":
                return self._view(op, operands[0])
            case "layer_norm" | "rms_norm":
                return elementwise.along_rows(schedule, op.kind, operands[0], attrs["eps"])
            case "softmax":
                return elementwise.softmax(schedule, operands[0], attrs["dim"])
            case "rope":
                return elementwise.rope(schedule, operands, attrs["interleaved"])
            case "reduce":
                return elementwise.reduce(schedule, operands[0], attrs, dtype, shape)
            case "cumsum":
                return elementwise.cumsum(schedule, operands[0], attrs["dim"], dtype)
            case "matmul":
                return matmul.matmul(schedule, operands[0], operands[1], op, variant, integers)
            case "grouped_matmul":
                return matmul.grouped_matmul(schedule, operands, op, integers)
            case "unpack":
                return packed.unpack(schedule, operands, op)
            case "resample":
                return resampling.resample(operands, op)
            case "argsort":
                return elementwise.argsort(schedule, operands[0], op)
            case "conv" if elementwise.is_small_depthwise(op) and not conv.suits_planar(operands[0], op):
                return elementwise.depthwise(schedule, operands, attrs, shape)
            case "conv":
                return conv.conv(schedule, operands, op, variant)
            case "attention":
                return layers.attention(schedule, operands, op, index in self.precision.in_bfloat16)
            case "group_norm":
                output = next(iter(self.outputs.get(op.results[0].id, ())), None)
                return layers.group_norm(schedule, operands, attrs, shape, output)
            case "cat":
                largest = max(operands, key=lambda part: part.shape[attrs["dim"]])
                return defer(Cat(operands, attrs["dim"]), dtype, shape, memory_order(largest))
            case "pad":
                pad = Pad(operands[0], dtype, tuple(attrs["low"]), tuple(attrs["high"]), attrs["value"])
                return defer(pad, dtype, shape, memory_order(operands[0]))
            case "index":
                return defer(Gather(operands[0], operands[1:], attrs), dtype, shape)
            case "index_put" | "update_slice":
                overwrite = Overwrite(op.kind, operands[0], operands[1:], attrs)
                return defer(overwrite, dtype, shape, memory_order(operands[0]))
        raise AssertionError(f"ops.py has no op {op.kind!r}")

    def _view(self, op: Op, x: Item) -> Item:
        schedule, attrs, shape = self.schedule, op.attrs, op.results[0].shape
        last = len(shape) - 1
        if op.kind == "permute":
            return schedule.permute(x, attrs["dims"])
        if op.kind == "flip":
            dims = attrs["dims"]
            return schedule.move(x, lambda view: view.flip(dims), keeps_rows=last not in dims, keeps_all=False)
        if shape == op.operands[0].shape:
            return x
        if op.kind == "reshape":
            return schedule.reshape(x, shape)
        if op.kind == "slice":
            cut = (attrs["dim"], attrs["start"], shape[attrs["dim"]], attrs["step"])
            return schedule.move(x, lambda view: view.slice(*cut), keeps_rows=cut[0] != last, keeps_all=False)
        # What is repeated is computed first, so that the work is not repeated with it.
        counts = [after // before for after, before in zip(shape, op.operands[0].shape, strict=True)]
        return schedule.realize(x).repeat(counts)
