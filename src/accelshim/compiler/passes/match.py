"""Questions that passes ask about nodes. None of them changes the graph or adds a guard on a symbolic size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from accelshim._torch_private import aten as private

aten = torch.ops.aten

HIDDEN = "hidden_from_passes"  # a node with this key in its `meta` matches nothing
TO_COPY = private.TO_COPY
ADD = (aten.add.Tensor, aten.add.Scalar)
SUB = (aten.sub.Tensor, aten.sub.Scalar)
MUL = (aten.mul.Tensor, aten.mul.Scalar)
DIV = (aten.div.Tensor, aten.div.Scalar)
# Each of these keeps the elements in row-major order.
RESHAPES = (
    *(aten.view.default, private.UNSAFE_VIEW, aten.reshape.default, aten.alias.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.detach.default),
)


def is_aten(node: Node) -> bool:
    return isinstance(node.target, private.OpOverload) and node.target.namespace == "aten"


def nodes(graph: GraphModule, *targets: Any) -> Iterator[Node]:
    """The live calls of `targets`. The graph may be edited between one and the next."""
    for target in targets:
        for node in graph.graph.find_nodes(op="call_function", target=target):
            if node.users and HIDDEN not in node.meta:
                yield node


def is_op(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets and HIDDEN not in node.meta


def val(node: Any) -> Any:
    """What a node computes, as a fake tensor or a symbolic number. Anything else stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(val(node), torch.Tensor)


def shape(node: Any) -> tuple[Any, ...]:
    return tuple(val(node).shape)


def arguments(node: Any) -> dict[str, Any]:
    """The arguments of an ATen call by name, defaults included."""
    return {
        formal.name: node.args[i] if i < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(private.schema(node.target).arguments)
    }


def sole_user(node: Any) -> Any:
    """The one node that reads this one's elements, or None."""
    users = [user for user in node.users if user.target is not aten.sym_size.int]
    return users[0] if len(users) == 1 else None


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for every value of their symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(same(size, 1) or same(i, j) for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True))


def same_type(a: Any, b: Any) -> bool:
    """Whether both are tensors of one dtype on one device."""
    return is_tensor(a) and is_tensor(b) and val(a).dtype == val(b).dtype and val(a).device == val(b).device


def stretches_to(node: Any, sizes: Sequence[Any]) -> bool:
    """Whether `node` is a tensor that broadcasts to `sizes`."""
    if not is_tensor(node) or val(node).dim() > len(sizes):
        return False
    return all(same(own, 1) or same(own, size) for own, size in zip(shape(node)[::-1], sizes[::-1], strict=False))


def is_last(dim: int, node: Any) -> bool:
    return dim in (-1, val(node).dim() - 1)


def is_float(node: Any) -> bool:
    return is_tensor(node) and val(node).is_floating_point()


def is_cast(node: Any) -> bool:
    """Whether `node` takes one floating-point dtype to another, and does nothing else."""
    return (
        is_op(node, TO_COPY, torch.ops.prims.convert_element_type.default)
        and is_float(node)
        and is_float(node.args[0])
        and val(node).device == val(node.args[0]).device
    )


def is_widening(node: Any) -> bool:
    return is_cast(node) and torch.promote_types(val(node.args[0]).dtype, val(node).dtype) == val(node).dtype


def unwidened(node: Any) -> Any:
    """The same numbers as `node`, before any exact casts."""
    while is_widening(node):
        node = node.args[0]
    return node


def is_reshape(node: Any) -> bool:
    if is_op(node, aten.expand.default, aten.slice.Tensor):  # matmul expands and `x[:, None]` slices, to no effect
        return same_shape(shape(node), shape(node.args[0]))
    return is_op(node, *RESHAPES)


def unreshaped(node: Any) -> Any:
    """The same elements in the same order as `node`, before any reshapes."""
    while is_reshape(node):
        node = node.args[0]
    return node


def number(item: Any) -> float | None:
    """The constant that an argument stands for: a Python number, or a 0-d tensor made from one."""
    if is_op(item, aten.scalar_tensor.default):
        item = item.args[0]
    elif is_op(item, aten.full.default) and not item.args[0]:
        item = item.args[1]
    return item if isinstance(item, int | float) else None


def operands(node: Any, targets: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """The operands of a plain call of one of `targets`, in each order that means the same; empty for other nodes."""
    if not is_op(node, *targets) or len(node.args) != 2 or node.kwargs.get("alpha", 1) != 1:
        return []
    a, b = node.args
    return [(a, b), (b, a)] if targets in (ADD, MUL) else [(a, b)]


def with_number(node: Any, targets: tuple[Any, ...]) -> tuple[Any, float] | None:
    """`(x, c)` if `node` is `x op c` for a tensor and a constant."""
    for x, other in operands(node, targets):
        if is_tensor(x) and (constant := number(other)) is not None:
            return x, constant
    return None
