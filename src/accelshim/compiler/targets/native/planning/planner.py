"""Turns a program into steps, in one pass over its ops."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Op, Program, Value
from accelshim.compiler.program.ops import ELEMENTWISE, VIEWS
from accelshim.compiler.program.polynomial import is_symbolic, typical
from accelshim.compiler.targets.base import Arithmetic, NeedsSizesError
from accelshim.compiler.targets.native import cpu
from accelshim.compiler.targets.native.ir.cases import at_most, every_case
from accelshim.compiler.targets.native.ir.expressions import filled, literal
from accelshim.compiler.targets.native.ir.schedule import Deferred, Item, Schedule, allocate, defer, memory_order
from accelshim.compiler.targets.native.ir.steps import DTYPE_CODES, Plan, TorchStep
from accelshim.compiler.targets.native.ir.views import Buffer, Role, View
from accelshim.compiler.targets.native.ops import conv, elementwise, layers, matmul, packed, resampling, torch_matmul
from accelshim.compiler.targets.native.ops.assembly import Cat, Gather, Overwrite, Pad
from accelshim.compiler.targets.native.ops.support import has_kernel
from accelshim.compiler.targets.native.planning import updates
from accelshim.compiler.targets.native.planning.pairs import pair_up
from accelshim.compiler.targets.native.planning.precision import Precision
from accelshim.compiler.targets.native.planning.siblings import merge_siblings
from accelshim.compiler.targets.native.planning.trials import LIBRARY_ROWS, rows_of

_MOST_PLANS = 64
Winners = Mapping[int, torch_matmul.Route]


def make_plan(
    program: Program, disabled: Collection[str] = (), torch_faster: Winners | None = None, precision: str = "full"
) -> Plan:
    """`torch_faster` has, by op number, the route on which torch's kernel won a race."""
    return _Planner(program, disabled, torch_faster or {}, Precision(program, precision)).plan()


def make_plans(program: Program, disabled: Collection[str], torch_faster: Winners, precision: str) -> list[Plan]:
    """For a program whose sizes may be polynomials: a plan for each case. Raises NeedsSizesError."""
    cases = every_case(lambda: make_plan(program, disabled, torch_faster, precision))
    try:
        plans = [dataclasses.replace(plan, conditions=when) for when, plan in itertools.islice(cases, _MOST_PLANS + 1)]
    except TypeError as error:  # as from `range` or `<`
        if not program.symbols:
            raise
        raise NeedsSizesError(f"a size varies that a kernel needs as a number, such as a window's ({error})") from error
    if len(plans) > _MOST_PLANS:
        raise NeedsSizesError(f"it would need more than {_MOST_PLANS} plans")
    return plans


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
        self, program: Program, disabled: Collection[str], torch_faster: Winners, precision: Precision
    ) -> None:
        self.program = program
        self.torch_faster = torch_faster
        self.precision = precision
        self.schedule = Schedule(disabled)
        self.items: dict[int, Item] = {}
        self.readers = collections.Counter(value.id for op in program.ops for value in set(op.operands))
        self.readers.update(value.id for _, value in program.updates)
        self.narrow = _only_multiplied_in_pairs(program)
        self.outputs: dict[int, list[View]] = collections.defaultdict(list)
        self.in_place = updates.InPlace(program, self.readers, "native_in_place" not in disabled)

    def plan(self) -> Plan:
        inputs, outputs = [], []
        for value, strides in self.program.outputs:
            outputs.append(Buffer(value.dtype, math.prod(value.shape), Role.OUTPUT))
            self.outputs[value.id].append(View.strided(outputs[-1], value.shape, strides))
        updated = {target.id for target, _ in self.program.updates}
        for value, strides, _ in self.program.inputs:
            inputs.append(Buffer(value.dtype, math.prod(value.shape), Role.INPUT))
            self.schedule.read_only.update([] if value.id in updated else inputs[-1:])
            self._define(value, View.strided(inputs[-1], value.shape, strides))
        for index, op in enumerate(self.program.ops):
            operands = self._operands(op)
            if op.kind != "call" and 0 in op.results[0].shape:
                self._define(op.results[0], allocate(op.results[0].dtype, op.results[0].shape))
            elif op.kind == "call":
                self._call(index, op, operands)
            elif self._library_won(index, op) and self.torch_faster[index] is torch_matmul.Route.INTEGERS:
                (a, b), integers = operands, self.precision.integers[index]
                self._define(op.results[0], torch_matmul.in_integers(self.schedule, a, b, index, integers))
            elif self._library_won(index, op) or not has_kernel(op):
                self._on_torch(index, op, operands, fallback=False)
            elif packed.is_widening(op) or op.results[0] in self.precision.byte_weights:
                self._define(op.results[0], packed.widen(self.schedule, operands[0]))
            elif not _knows_types(op):
                self._on_torch(index, op, operands, fallback=True)
            elif op.results[0].id in self.in_place.results and isinstance(target := operands[0], View):
                Overwrite(op.kind, target, operands[1:], op.attrs).assemble(self.schedule, target)
                self._define(op.results[0], target)
            else:
                self._define(op.results[0], self._updated_now(op, self._build(op, operands, index), index))
        self._update()
        steps = self.schedule.steps
        if "native_siblings" not in self.schedule.disabled:
            steps = merge_siblings(steps, self.schedule.overwritten)
        pair_up(steps)
        dot = cpu.integer_dot() if self.precision.integers else None
        copies = list(self.schedule.copies.values())
        return Plan(inputs, outputs, steps, [dot] if dot else [], self._arithmetic(), self.precision.kept, (), copies)

    def _library_won(self, index: int, op: Op) -> bool:
        """A race says nothing of the few rows that a symbolic op may get."""
        if index not in self.torch_faster:
            return False
        return not (is_symbolic(rows := rows_of(op)) and at_most(rows, LIBRARY_ROWS - 1))

    def _arithmetic(self) -> Arithmetic:
        on_torch = {step.index for step in self.schedule.steps if isinstance(step, TorchStep)}
        shares = dict.fromkeys(Arithmetic._fields, 0)
        for index, op in enumerate(self.program.ops):
            if op.kind in arithmetic.COUNTED:
                whose = "ours" if index not in on_torch else "torch_faster" if has_kernel(op) else "torch_only"
                shares[whose] += arithmetic.of_op(op)
        return Arithmetic(**shares)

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
        self.in_place.note(value, item)

    def _updated_now(self, op: Op, item: Item, index: int) -> Item:
        """An input's new slice is written at once if later ops read the result, and none needs the old values."""
        target = self.items[op.operands[0].id] if op.kind == "update_slice" else None
        if not isinstance(target, View) or not self.in_place.may_write_now(op, index):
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
        if op.kind == "matmul" and index in self.torch_faster:
            operands[1] = torch_matmul.unpacked(self.schedule, operands[1], op.operands[1].dtype)
        views = [self._tensor(item, value) for item, value in zip(operands, op.operands, strict=True)]
        self._emit_torch(TorchStep(index, views, [], f"torch {op.kind}", fallback), op.results)

    def _call(self, index: int, op: Op, operands: list[Item]) -> None:
        """An operand that the operator mutates is copied first, unless the input may be updated in place."""
        mutates = op.attrs["mutates"]
        own = len(op.results) - len(mutates)
        changed = dict(zip(mutates, op.results[own:], strict=True))
        views = []
        for number, (item, value) in enumerate(zip(operands, op.operands, strict=True)):
            dense = number in op.attrs["contiguous"] or number in op.attrs["complex"]
            private = number in changed and changed[number].id not in self.in_place.results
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
        integers = self.precision.integers.get(index)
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
                return matmul.matmul(schedule, operands[0], operands[1], op, integers)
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
                return conv.conv(schedule, operands, op)
            case "attention":
                return layers.attention(schedule, operands, op, index in self.precision.in_bfloat16)
            case "paged_attention":
                return layers.paged_attention(schedule, operands, op)
            case "group_norm":
                output = next(iter(self.outputs.get(op.results[0].id, ())), None)
                return layers.group_norm(schedule, operands, attrs, shape, output)
            case "cat":
                largest = max(operands, key=lambda part: typical(part.shape[attrs["dim"]]))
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
            x = schedule.move(x, lambda view: view.flip(dims), keeps_rows=last not in dims, keeps_all=False)
            # The sign of a symbolic stride cannot be seen, so none may stay negative.
            return schedule.dense(x, memory_order(x)) if self.program.symbols else x
        if shape == op.operands[0].shape:
            return x
        if op.kind == "reshape":
            return schedule.reshape(x, shape)
        if op.kind == "slice":
            cut = (attrs["dim"], attrs["start"], shape[attrs["dim"]], attrs["step"])
            return schedule.move(x, lambda view: view.slice(*cut), keeps_rows=cut[0] != last, keeps_all=False)
        # What is repeated is computed first, so that the work is not repeated with it.
        if op.kind == "broadcast":
            counts = [after if before == 1 else 1 for after, before in zip(shape, op.operands[0].shape, strict=True)]
        else:
            counts = [1] * (len(shape) - len(attrs["factors"])) + list(attrs["factors"])
        return schedule.realize(x).repeat(counts)
