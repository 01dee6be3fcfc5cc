"""Making sizes symbolic, and sparing them needless guards, each of which can cost a recompile."""

import contextlib
import functools
import inspect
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
    "is_dynamic_source": "torch._dynamo.variables.builder:is_dynamic_source",
    "is_contiguous": "torch._prims_common:is_contiguous_or_false",
    "reshape": "torch._refs:_reshape_view_helper_core_alg",
    "row_major": "torch._prims_common:make_contiguous_strides_for",
}

__getattr__ = lazy(globals(), NAMES)


@contextlib.contextmanager
def dynamic_sizes(patterns: Sequence[str]) -> Iterator[None]:
    """Each pattern matches the names of inputs; with `:n` at its end, only their dimension n. Hold Dynamo's lock."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.config.patch(dynamic_sources=",".join(patterns)))  # type: ignore[attr-defined]
        if "dim" not in inspect.signature(__getattr__("is_dynamic_source")).parameters:  # it does not know the `:n`
            dims = [(found[1], int(found[2])) for each in patterns if (found := re.fullmatch(r"(.*):(\d+)", each))]
            choose = functools.partial(_choose_dynamic, __getattr__("choose_dynamic"), dims)
            stack.enter_context(mock.patch(NAMES["choose_dynamic"].replace(":", "."), choose))
        yield


def _choose_dynamic(
    original: Callable[..., Any],
    dims: list[tuple[str, int]],
    tensor: Any,
    tx: Any,
    source: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    context = original(tensor, tx, source, *args, **kwargs)
    for pattern, dim in dims:
        if dim < tensor.dim() and re.match(pattern, source.name):
            context.dynamic_sizes[dim] = __getattr__("DimDynamic").DYNAMIC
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
