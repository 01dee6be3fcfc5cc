"""The kernels that Python code has registered with torch's dispatcher."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

import torch

from accelshim._torch_private import lazy

NAMES = {"dump": "torch._C:_dispatch_dump", "registered": "torch.library:_impls"}  # each as "namespace/operator/key"
__getattr__ = lazy(globals(), NAMES)

_COMPOSITE = "CompositeImplicitAutograd"  # which a kernel with no key is too
# A kernel under another key computes nothing, or is the only one that its device has.
_OVERRIDE = re.compile(r"aten/(.+)/((?:Autograd|Autocast)?(?:CPU|CUDA|MPS|XPU|)|Composite\w+)")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_PERMANENT = re.compile(r"(aten/.+/Meta|prims/.+)")  # torch's own, which are most of them, and never go

_last: tuple[int, frozenset[str], tuple[str, ...]] = 0, frozenset(), ()  # the count, those that may go, the answer


def replaced() -> tuple[str, ...]:
    """The ATen operators for which code outside torch has registered a kernel. The same tuple until that changes."""
    global _last
    registered, (count, removable, answer) = __getattr__("registered"), _last
    if len(registered) != count or not removable <= registered:
        seen = registered.copy()
        matches = filter(None, map(_OVERRIDE.fullmatch, sorted(seen)))
        found = tuple(f"aten::{match[1]}" for match in matches if not _is_torchs(*match.groups()))
        answer = answer if found == answer else found
        _last = len(seen), frozenset(itertools.filterfalse(_PERMANENT.fullmatch, seen)), answer
    return answer


def is_composite(op: Any) -> bool:
    """Whether a tracer sees the operators that it calls, and not the operator itself."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), getattr(torch._C.DispatchKey, _COMPOSITE))


def is_composite_in_python(op: Any) -> bool:
    stem = op.name().replace("::", "/")
    return not __getattr__("registered").isdisjoint([f"{stem}/{_COMPOSITE}", f"{stem}/"])


def _is_torchs(name: str, key: str) -> bool:
    """The decorators of `torch.library` give their own file as the place, whoever uses them."""
    dump = __getattr__("dump")(f"aten::{name}")
    place = re.search(rf"^{key or _COMPOSITE}(?:\[alias\])?: registered at (.+?):\d+ ::", dump, re.MULTILINE)
    return place is None or (place[1].startswith(_TORCH_FOLDER) and place[1] != torch.library.__file__)
