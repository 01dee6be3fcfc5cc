"""What an operator's schema and tags say about it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from accelshim._torch_private import aten as private
from accelshim.base.errors import OptionError

BOUNDARIES = "accelshim_boundary"
COLLECTIVES = "_c10d_functional"


def lookup(name: str) -> Any:
    """The operator or packet with a name such as "aten.sort.default" or "aten.sort"; None if there is none."""
    found: Any = torch.ops
    for part in name.removeprefix("torch.ops.").replace("::", ".").split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, private.OpOverload | private.OpOverloadPacket) else None


def overloads(op: Any, option: str) -> list[Any]:
    """The overloads that a user means by an overload, a packet or the name of either."""
    found = lookup(op) if isinstance(op, str) else op
    if isinstance(found, private.OpOverloadPacket):
        return [getattr(found, name) for name in found.overloads()]
    if isinstance(found, private.OpOverload):
        return [found]
    raise OptionError(f"{option} holds {op!r}, which is no operator. Name one like torch.ops.aten.sort or 'aten.sort'.")


def all_overloads(ops: Iterable[Any], option: str) -> set[Any]:
    return {overload for op in ops for overload in overloads(op, option)}


@functools.cache
def parameters(op: Any) -> tuple[tuple[str, Any], ...]:
    """Each parameter's name and default."""
    return tuple((argument.name, argument.default_value) for argument in private.schema(op).arguments)


def required(op: Any) -> list[str]:
    """The names of the parameters that have no default."""
    return [argument.name for argument in private.schema(op).arguments if not argument.has_default_value()]


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument in the schema's order, defaults included."""
    return [*args, *(kwargs.get(name, default) for name, default in parameters(op)[len(args) :])]


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item for (name, _), item in zip(parameters(op), bind(op, args, kwargs), strict=True)}


@functools.cache
def written(op: Any) -> tuple[str, ...]:
    """The names of the parameters that `op` writes to."""
    return tuple(a.name for a in private.schema(op).arguments if a.alias_info is not None and a.alias_info.is_write)


@functools.cache
def functional_variant(op: Any) -> Any:
    """For `add_` or `add.out`, the `add` that returns what they write; None if ATen has no such op."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not (name.endswith("_") or _outs(op)) or len(written(op)) > (len(_outs(op)) or 1):
        return None
    wanted = [(a.name, str(a.type)) for a in private.schema(op).arguments if not a.is_out]
    for packet in (name.removesuffix("_"), name + "functional"):
        for other in overloads(f"aten.{packet}", "") if lookup(f"aten.{packet}") else ():
            has = [(a.name, str(a.type)) for a in private.schema(other).arguments]
            if has == wanted and not written(other):
                return other
    return None


def _outs(op: Any) -> list[str]:
    return [argument.name for argument in private.schema(op).arguments if argument.is_out]


def has_effect(op: Any) -> bool:
    """Whether a call matters even when nothing reads its result."""
    if not isinstance(op, private.OpOverload):
        return op is private.auto_functionalized
    acts = torch.Tag.nondeterministic_seeded in op.tags or written(op) or not private.schema(op).returns
    return bool(acts) or op.namespace in (BOUNDARIES, COLLECTIVES)


def live_nodes(graph: Graph) -> set[Node]:
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op in ("placeholder", "output") or not live.isdisjoint(node.users) or has_effect(node.target):
            live.add(node)
    return live
