"""Writing an input's new value over its old one, with as little copying as is safe."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping

from accelshim.compiler.program import Op, Program, Value
from accelshim.compiler.targets.native.ir.expressions import Expression, leaves
from accelshim.compiler.targets.native.ir.schedule import Deferred, Item, Schedule
from accelshim.compiler.targets.native.ir.views import Buffer, View
from accelshim.compiler.targets.native.ops.assembly import Overwrite, part


class InPlace:
    """Which ops may write straight into an input that the program updates. `readers` counts those of each value.

    `results` are those that may overwrite their first operand: nothing else reads it, and they lead to its update.
    """

    def __init__(self, program: Program, readers: Mapping[int, int], enabled: bool) -> None:
        self._readers = readers
        self._updates = {target.id: value.id for target, value in program.updates} if enabled else {}
        self._producers = {result.id: op for op in program.ops for result in op.results}
        self._last_use = {value.id: index for index, op in enumerate(program.ops) for value in op.operands}
        self._last_use.update((value.id, len(program.ops)) for _, value in program.updates)
        self._inputs: dict[Buffer, int] = {}
        self._reads: dict[int, set[int]] = {}  # by value, the updated inputs that its item may read
        self._read_until: dict[int, int] = collections.defaultdict(int)  # by updated input
        self.results = self._chains(program) if self._updates else set()

    def _chains(self, program: Program) -> set[int]:
        overwritten: dict[int, int] = {}
        for op in program.ops:
            for x, result in _overwrites(op):
                if self._readers[x.id] == 1 and op.operands.count(x) == 1:
                    overwritten[result.id] = x.id
        found: set[int] = set()
        for target, value in self._updates.items():
            chain = []
            while value in overwritten:
                chain.append(value)
                value = overwritten[value]
            if value == target:
                found.update(chain)
        return found

    def note(self, value: Value, item: Item) -> None:
        """Call it for each value as it is defined. What is not yet computed may read all that its operands may."""
        if not self._updates:
            return
        if not isinstance(item, View):
            reads = {target for operand in self._producers[value.id].operands for target in self._reads[operand.id]}
        else:
            if value.id in self._updates:
                self._inputs[item.buffer] = value.id
            reads = {self._inputs[item.buffer]} if item.buffer in self._inputs else set()
        self._reads[value.id] = reads
        for target in reads:
            self._read_until[target] = max(self._read_until[target], self._last_use.get(value.id, 0))

    def may_write_now(self, op: Op, index: int) -> bool:
        """Whether this op gives an input's new value, later ops read that, and nothing later reads the old one."""
        target, result = op.operands[0].id, op.results[0].id
        return self._updates.get(target) == result and self._readers[result] > 1 and self._read_until[target] <= index


def _overwrites(op: Op) -> list[tuple[Value, Value]]:
    """Each operand that the op mutates or scatters into, with the result that holds its new value."""
    numbers = op.attrs["mutates"] if op.kind == "call" else (0,) if op.kind in ("index_put", "update_slice") else ()
    return [(op.operands[n], op.results[at - len(numbers)]) for at, n in enumerate(numbers)]


def writes(
    schedule: Schedule, target: View, new: Item, changing: Collection[Buffer], in_place: bool
) -> list[tuple[Item, View]]:
    """What to store where, so that `target` holds `new`. Nothing that is returned depends on the order of the stores.

    The buffers in `changing` are about to be written to, so what reads one is computed now. With `in_place`, only the
    slice that changes is written, and an elementwise change needs no copy.
    """
    change = new.producer if in_place and isinstance(new, Deferred) and new.view == new.home else None
    if isinstance(change, Overwrite) and change.kind == "update_slice" and change.x == target:
        (source,), (dim, start, step) = change.operands, (change.attrs[name] for name in ("dim", "start", "step"))
        if 0 in source.shape:
            return []
        return writes(schedule, part(target, dim, start, source.shape[dim], step), source, changing, in_place)
    if isinstance(new, Deferred):
        return [(schedule.realize(new), target)]
    at_risk = {view for view in leaves(new) if view.buffer in changing}
    is_elementwise = in_place and isinstance(new, Expression) and not new.by_rows and at_risk == {target}
    return [(schedule.dense(new, target.order) if at_risk and not is_elementwise else new, target)]
