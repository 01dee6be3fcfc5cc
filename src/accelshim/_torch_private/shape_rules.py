"""Quicker ways to the answers that torch gives on fake tensors of symbolic sizes. They halve a symbolic trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses.fake_impls import get_fast_op_impls
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

aten = torch.ops.aten

_ARITHMETIC = ("add", "sub", "mul", "int_floordiv", "mod", "sym_max", "sym_min")
_LOGIC = ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")
_QUESTIONS = ("guard_bool", "guard_or_false", "guard_or_true", "expect_true", "statically_known_true")


@contextlib.contextmanager
def quick_shapes() -> Iterator[None]:
    """Hold Dynamo's lock."""
    methods: dict[str, Any] = {name: _remembered(getattr(SymNode, name)) for name in (*_ARITHMETIC, *_LOGIC)}
    methods |= {name: _unless_settled(getattr(SymNode, name)) for name in _QUESTIONS}
    dispatch = _uncached(FakeTensorMode._cached_dispatch_impl)
    rules = {aten.native_group_norm.default: _group_norm, aten.native_layer_norm.default: _layer_norm}
    with (
        mock.patch.multiple(SymNode, wrap_int=_interned(SymNode.wrap_int), **methods),
        mock.patch.object(FakeTensorMode, "_cached_dispatch_impl", dispatch),
        mock.patch.dict(get_fast_op_impls(), rules),
    ):
        yield


def _remembered(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Each op works out the same few products and comparisons of sizes again."""
    results: dict[tuple[Any, ...], Any] = {}

    def remembered(a: Any, b: Any) -> Any:
        if a._hint is None or getattr(b, "_hint", None) is None or get_proxy_mode():
            return operation(a, b)
        key = a.shape_env, a.expr, b.expr, a.pytype, b.pytype
        if (result := results.get(key)) is None:
            result = results[key] = operation(a, b)
        return result

    return remembered


def _interned(wrap: Callable[..., Any]) -> Callable[..., Any]:
    nodes: dict[tuple[Any, int], Any] = {}

    def interned(like: Any, number: int) -> Any:
        if (node := nodes.get(key := (like.shape_env, number))) is None:
            node = nodes[key] = wrap(like, number)
        return node

    return interned


def _unless_settled(question: Callable[..., bool]) -> Callable[..., bool]:
    def answer(node: Any, *place: Any) -> bool:
        return node._expr is sympy.true or (node._expr is not sympy.false and question(node, *place))

    return answer


def _uncached(cached: Callable[..., Any]) -> Callable[..., Any]:
    """With symbolic sizes, an entry in the fake tensors' cache costs more to make than its hits save."""

    def dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return (
            mode._dispatch_impl(op, types, args, kwargs) if _symbolic(args) else cached(mode, op, types, args, kwargs)
        )

    return dispatch


def _symbolic(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item._has_symbolic_sizes_strides
    return any(map(_symbolic, item)) if isinstance(item, tuple | list) else isinstance(item, torch.SymInt)


def _group_norm(mode: Any, x: Any, weight: Any, bias: Any, batch: Any, channels: Any, *rest: Any) -> Any:
    """torch's rule is the whole formula, op by op. `group_norm` has checked the sizes, and made `x` dense."""
    with mode:
        if not ((x.is_cpu and weight is not None) or x.is_contiguous()):  # its layout would not be that of `x`
            return torch._refs.native_group_norm(x, weight, bias, batch, channels, *rest)
        return x.new_empty_strided(x.shape, x.stride()), *(x.new_empty(batch, rest[1]) for _ in range(2))


def _layer_norm(mode: Any, x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    lead = x.dim() - len(shape)
    with mode:
        fits = 0 <= lead < x.dim() and all(t is None or t.shape == tuple(shape) for t in (weight, bias))
        if not (fits and x.shape[lead:] == tuple(shape) and x.is_cpu and x.is_floating_point()):
            return torch._refs.native_layer_norm(x, shape, weight, bias, eps)
        return x.new_empty(x.shape), *(x.new_empty(*x.shape[:lead], *[1] * len(shape)) for _ in range(2))
