"""Writing an input's new value over its old one, with as little copying as is safe."""

from __future__ import annotations

from collections.abc import Collection

from accelshim.compiler.targets.native.ir.expressions import Expression, leaves
from accelshim.compiler.targets.native.ir.schedule import Deferred, Item, Schedule
from accelshim.compiler.targets.native.ir.views import Buffer, View
from accelshim.compiler.targets.native.ops.assembly import Overwrite, part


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


def may_read(items: Collection[Item], target: View) -> bool:
    """Whether any of these reads the buffer of `target` when it comes to be computed. A deferred one does not say."""
    return any(
        isinstance(item, Deferred) or any(view.buffer is target.buffer for view in leaves(item)) for item in items
    )
