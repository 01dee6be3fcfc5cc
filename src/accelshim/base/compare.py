"""How far a compiled call's tensors are from eager's."""

from __future__ import annotations

import math
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

# Relative L2 error. Eager rounds half-precision values after every op and compiled code does not, so there the two
# differ by a few roundings however right both are.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3}
_DEFAULT_TOLERANCE = 1e-4


class Difference(NamedTuple):
    """`what` names the tensor. `error` is infinite if shapes, dtypes, integers or non-finite values differ."""

    what: str
    error: float
    tolerance: float

    @property
    def excess(self) -> float:
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0

    def __str__(self) -> str:
        if math.isinf(self.error):
            return f"{self.what} differs in shape, dtype, an integer, or where it is not finite"
        return f"{self.what} has a relative error of {self.error:.3g}, and {self.tolerance:.3g} is allowed"


def tensors_in(item: Any, path: str, seen: frozenset[int] = frozenset()) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in containers and plain objects, such as a key-value cache, with its path."""
    if isinstance(item, torch.Tensor):
        yield path, item
    elif id(item) not in seen and not isinstance(item, torch.nn.Module | type | types.ModuleType):
        if isinstance(item, Mapping):
            children = [(f"{path}[{key!r}]", child) for key, child in item.items()]
        elif isinstance(item, list | tuple):
            children = [(f"{path}[{i}]", child) for i, child in enumerate(item)]
        else:
            children = [(f"{path}.{name}", child) for name, child in getattr(item, "__dict__", {}).items()]
        for way, child in children:
            yield from tensors_in(child, way, seen | {id(item)})


def worst_difference(compiled: Mapping[str, Any], eager: Mapping[str, Any], tolerance: float | None) -> Difference:
    """Compare the tensors under each name, and return the one that is furthest past its tolerance."""
    ours, theirs = (
        dict(pair for name, item in side.items() for pair in tensors_in(item, name)) for side in (compiled, eager)
    )
    if tolerance is None:  # a float32 result may have come through half precision
        tolerance = max([_DEFAULT_TOLERANCE, *(_TOLERANCES.get(t.dtype, 0.0) for t in theirs.values())])
    differences = [Difference(what, _error(ours.get(what), theirs.get(what)), tolerance) for what in theirs | ours]
    return max(differences, key=lambda difference: difference.excess, default=Difference("nothing", 0.0, tolerance))


def _error(got: torch.Tensor | None, wanted: torch.Tensor | None) -> float:
    if got is None or wanted is None or got.dtype != wanted.dtype:
        return math.inf
    if not (got.is_floating_point() or got.is_complex()):
        return 0.0 if torch.equal(got.cpu(), wanted.cpu()) else math.inf
    return relative_error(got, wanted)


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """The L2 distance over the norm of `wanted`, or the plain distance from zeros. Devices and dtypes may differ.

    It is infinite if the shapes differ, or the values that are not finite.
    """
    got, wanted = got.detach().cpu(), wanted.detach().cpu()
    got, wanted = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (got, wanted))
    if got.shape != wanted.shape:
        return math.inf
    if got.dtype == wanted.dtype and torch.equal(got, wanted):
        return 0.0
    got, wanted, finite = got.double(), wanted.double(), wanted.isfinite()
    if not torch.allclose(got[~finite], wanted[~finite], equal_nan=True) or not got[finite].isfinite().all():
        return math.inf
    distance, size = (got - wanted)[finite].norm().item(), wanted[finite].norm().item()
    return distance / size if size else distance
