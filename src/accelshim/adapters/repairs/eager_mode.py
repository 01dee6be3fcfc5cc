"""The mode in which eager torch calls are repaired, outside compiled regions.

A cheap torch-function mode filters the calls. The few that may need repair run under a dispatch mode, which sees
ATen operators in place of their many Python spellings.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accelshim._torch_private import devices as private
from accelshim._torch_private.aten import schema
from accelshim.base.ledger import Ledger
from accelshim.devices.repair_mode import RepairMode, literals_on_host

CPU = torch.device("cpu")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Proceed = Callable[[Any, Args, Kwargs], Any]
# Gets `proceed`, which runs an operator through the rules after this one, and then the operator and its arguments.
Rule = Callable[[Proceed, Any, Args, Kwargs], Any]

# These take a 0-d host tensor beside device ones on every back end.
_TAKE_HOST_SCALARS = frozenset({"add", "sub", "mul", "div", "rsub", "rdiv", "pow", "truediv", "rtruediv"})


class EagerRepairs(RepairMode):
    """One for each call of an enabled object. Its repairs add their filters and rules to it.

    Attributes:
        replacements: Torch functions, and what runs in their place.
        rules: What the operators of a suspect call go through, first to last.
        functions: A call is suspect if its function has one of these names,
        dtypes: or if it names one of these dtypes, or has an operand of one,
        mixed: or, with this, if it has operands on both the host and the device,
        uploads: or, with this, if it names a device.
        names_device: Whether the running call names a device, as `to` does.
    """

    def __init__(self, place: torch.device, ledger: Ledger) -> None:
        super().__init__()
        self.place, self.ledger = place, ledger
        self.replacements: dict[Any, Callable[..., Any]] = {}
        self.rules: list[Rule] = []
        self.functions: set[str] = set()
        self.dtypes: set[Any] = set()
        self.mixed = self.uploads = self.names_device = False

    def has_work(self) -> bool:
        return bool(self.rules or self.replacements)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile
            return func(*args, **kwargs)
        if func in self.replacements:
            return self.replacements[func](*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__" or not self.rules:
            return func(*args, **kwargs)
        self.names_device = name in ("to", "type_as", "new_tensor", self.place.type) or "device" in kwargs
        if not self._is_suspect(name, args, kwargs):
            return func(*args, **kwargs)
        with literals_on_host(), _OperatorRepairs(self.rules):
            return func(*args, **kwargs)

    def _is_suspect(self, name: str, args: Args, kwargs: Kwargs) -> bool:
        if name in self.functions:
            return True
        on_device = on_host = wide = False
        for item in _leaves(args, kwargs):
            if isinstance(item, torch.Tensor):
                wide = wide or item.dtype in self.dtypes
                if not item.is_cpu:
                    on_device = True
                elif item.dim() or name.strip("_") not in _TAKE_HOST_SCALARS:
                    on_host = True
            elif isinstance(item, torch.dtype | type):
                wide = wide or item in self.dtypes
        if self.names_device and (wide or self.uploads or name in ("tensor", "as_tensor", "asarray")):
            return True
        return on_device and (wide or (on_host and self.mixed))

    def note(self, op: Any, reason: str) -> None:
        self.ledger.note(str(op), reason)


class _OperatorRepairs(private.TorchDispatchMode):
    def __init__(self, rules: list[Rule]) -> None:
        super().__init__()
        self.run: Proceed = lambda op, args, kwargs: op(*args, **kwargs)
        for rule in reversed(rules):
            self.run = functools.partial(rule, self.run)

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):  # under inference mode these arrive whole
            with self:
                return op.decompose(*args, **kwargs)
        return self.run(op, args, kwargs)


@functools.cache
def _is_composite(op: Any) -> bool:
    return op.namespace == "aten" and private.has_kernel(op.name(), "CompositeImplicitAutograd")


def _leaves(args: Args, kwargs: Kwargs) -> Iterator[Any]:
    for item in (*args, *kwargs.values()):
        if type(item) in (list, tuple):
            yield from item
        else:
            yield item


def tensors_of(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    return [item for item in _leaves(args, kwargs) if isinstance(item, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return private.tree_map_only(torch.Tensor, function, tree)


def place_of(args: Args, kwargs: Kwargs) -> torch.device | None:
    """The device that an operator reads or writes; None if it keeps to the host."""
    places = [kwargs.get("device") or CPU, *(tensor.device for tensor in tensors_of(args, kwargs))]
    return next((place for place in places if place.type not in ("cpu", "meta")), None)


def convert(proceed: Proceed, tensor: torch.Tensor, **to: Any) -> torch.Tensor:
    """`tensor.to(**to)`, as a copy, through the remaining rules."""
    return proceed(private.TO_COPY, (tensor,), to)


def run_converted(
    proceed: Proceed,
    op: Any,
    args: Args,
    kwargs: Kwargs,
    before: Callable[[torch.Tensor], torch.Tensor],
    after: Callable[[torch.Tensor], torch.Tensor],
) -> Any:
    """Run `op` on `before(operand)` and return `after(result)`. An operand that `op` writes gets its new value back."""
    originals: dict[int, torch.Tensor] = {}

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        made = before(tensor)
        originals[id(made)] = tensor
        return made

    def finish(result: torch.Tensor) -> torch.Tensor:
        if not schema(op).is_mutable or (original := originals.get(id(result))) is None:
            return after(result)
        if original is not result:
            if original.shape != result.shape:
                original.resize_(result.shape)
            proceed(torch.ops.aten.copy_.default, (original, result), {})
        return original

    args, kwargs = map_tensors(converted, (args, kwargs))
    return map_tensors(finish, proceed(op, args, kwargs))


def run_on_host(proceed: Proceed, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run `op` on the CPU and put its results where they belong. With operands on the device, this is a sync."""
    place = kwargs.get("device") or place_of(args, kwargs)
    return run_converted(
        proceed,
        op,
        args,
        {**kwargs, "device": CPU} if "device" in kwargs else kwargs,
        before=lambda tensor: tensor if tensor.is_cpu else convert(proceed, tensor, device=CPU),
        after=lambda tensor: convert(proceed, tensor, device=place),
    )
