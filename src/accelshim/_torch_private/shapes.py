"""Making sizes symbolic, and sparing them needless guards, each of which can cost a recompile."""

import contextlib
import functools
import math
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from accelshim._torch_private import lazy

NAMES = {
    "choose_conv": "torch._C:_select_conv_backend",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "choose_dynamic": "torch._dynamo.variables.builder:_automatic_dynamic",
    "duck_sizing": "torch.fx.experimental._config:use_duck_shape",
    "is_contiguous": "torch._prims_common:is_contiguous_or_false",
    "reshape": "torch._refs:_reshape_view_helper_core_alg",
    "row_major": "torch._prims_common:make_contiguous_strides_for",
}

__getattr__ = lazy(globals(), NAMES)


@contextlib.contextmanager
def dynamic_sizes(patterns: Sequence[str], tensors: Sequence[str]) -> Iterator[None]:
    """Give each size of the inputs that match a symbol of its own; see `Variables`. Hold Dynamo's lock."""
    choose = functools.partial(_choose_dynamic, __getattr__("choose_dynamic"), patterns, tensors)
    with (
        torch.compiler.config.patch(dynamic_sources=",".join(patterns)),  # type: ignore[attr-defined]
        pkgutil.resolve_name(NAMES["duck_sizing"].partition(":")[0]).patch(use_duck_shape=False),
        mock.patch(NAMES["choose_dynamic"].replace(":", "."), choose),
    ):
        yield


def _choose_dynamic(
    original: Callable[..., Any],
    patterns: Sequence[str],
    tensors: Sequence[str],
    tensor: Any,
    tx: Any,
    source: Any,
    is_weight: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    import sympy

    context = original(tensor, tx, source, is_weight, *args, **kwargs)
    if tensor.layout != torch.strided or tensor.is_nested:
        return context
    dims = set(range(tensor.dim())) if not is_weight and any(re.match(p, source.name) for p in tensors) else set()
    for pattern in patterns:  # torch 2.11 does not know the `:n`
        if (found := re.fullmatch(r"(.*):(\d+)", pattern)) and re.match(found[1], source.name):
            dims.add(int(found[2]))
    for dim in dims.intersection(range(tensor.dim())):
        context.dynamic_sizes[dim] = __getattr__("DimDynamic").DYNAMIC
    # A program takes a tensor wherever it starts, so the offset needs no symbol.
    symbols = context.shape_env_to_source_to_symbol_cache.setdefault(id(tx.output.shape_env), {})
    symbols[f"{source.name}.storage_offset()"] = sympy.Integer(tensor.storage_offset())
    return context


@contextlib.contextmanager
def fewer_guards() -> Iterator[None]:
    """Replaces two of torch's shape rules by ones that give the same answers. Hold Dynamo's lock."""
    with contextlib.ExitStack() as stack:
        for name, replacement in (("choose_conv", _choose_conv), ("reshape", _reshape)):
            module, _, attribute = NAMES[name].partition(":")
            owner = pkgutil.resolve_name(module)
            stack.callback(setattr, owner, attribute, original := getattr(owner, attribute))
            setattr(owner, attribute, functools.partial(replacement, original))
        yield


def _choose_conv(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The choice of eager's backend depends on the image size but only affects strides, so it needs no guard."""
    x = args[0] if args else kwargs["input"]
    shapes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
    with shapes.suppress_guards() if shapes else contextlib.nullcontext():
        return original(*args, **kwargs)


def _reshape(original: Callable[..., Any], x: torch.Tensor, shape: Sequence[Any], allow_copy: bool) -> Any:
    """torch compares old and new sizes, and so guards on height == width. A contiguous tensor can skip that."""
    counts: list[Any] = [math.prod(x.shape), math.prod(shape)]
    symbolic = all(isinstance(count, torch.SymInt) for count in counts)
    if symbolic and counts[0].node.expr == counts[1].node.expr and __getattr__("is_contiguous")(x):
        return x.as_strided(shape, __getattr__("row_major")(tuple(shape)))
    return original(x, shape, allow_copy)
