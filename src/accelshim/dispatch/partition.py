"""Which modules of a model are regions, from the shape of the module tree alone.

A block is a module made of several layers, and a stack is a list of blocks. Whatever holds a stack is glue: it runs as
Python, so tracing does not grow with depth. Every other child of glue that has weights is a region: the blocks, and
beside them the embedders, the samplers and the output head.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from accelshim._torch_private import modules as private
from accelshim.dispatch.intercept import compiled_by_user, handler_of, intercept
from accelshim.dispatch.model_call import ALL_EAGER, as_model_call
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import Region

_LISTS = (nn.ModuleList, nn.ModuleDict)
_lock = threading.RLock()  # for changing the regions of any tree


class Partition:
    """The regions under one module, kept in step with it as modules are replaced. It holds none of them strongly."""

    def __init__(self, where: str, state: ModelState) -> None:
        self.where = where
        self.state = state
        self._glue: list[tuple[weakref.ref[nn.Module], list[Any]]] = []
        self._regions: weakref.WeakKeyDictionary[nn.Module, tuple[Callable[[], None], Partition]] = (
            weakref.WeakKeyDictionary()
        )

    def update(self, root: nn.Module) -> bool:
        """Make the regions those of `root` as it is now. Returns whether there are any."""
        if self._glue and all((glue := ref()) is not None and _children(glue) == known for ref, known in self._glue):
            return bool(self._regions)
        with _lock:
            found: list[tuple[weakref.ref[nn.Module], list[Any]]] = []
            wanted = dict(self._walk(root, self.where, found))
            for module in [module for module in self._regions if module not in wanted]:
                self._drop(module)
            for module, where in wanted.items():
                if module not in self._regions:
                    parts = Partition(where, self.state)
                    undo = intercept(module, Region(where, self.state, parts.update), innermost=True)
                    self._regions[module] = undo, parts
            self._glue = found
        return bool(self._regions)

    def remove(self) -> None:
        with _lock:
            for module in list(self._regions):
                self._drop(module)
            self._glue = []

    def _drop(self, module: nn.Module) -> None:
        undo, parts = self._regions.pop(module)
        undo()
        parts.remove()

    def _walk(self, glue: nn.Module, where: str, found: list[Any]) -> Iterator[tuple[nn.Module, str]]:
        found.append((weakref.ref(glue), _children(glue)))
        for name, child in glue.named_children():
            path = f"{where}.{name}"
            if compiled_by_user(child):
                self.state.compiler.ledger.note(path, "left alone: it has been through torch.compile")
            elif isinstance(child, _LISTS) or any(map(_is_stack, child.modules())):
                yield from self._walk(child, path, found)
            elif _has_weights(child):
                yield child, path


class Model:
    """Intercepts the calls of a whole model: keeps its partition current, and makes each call a `ModelCall`."""

    def __init__(self, where: str, state: ModelState) -> None:
        self.state = state
        self.partition = Partition(where, state)

    def __call__(self, proceed: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not ALL_EAGER.value:
            self.partition.update(module)
        return as_model_call(self.state, lambda: proceed(*args, **kwargs), args, kwargs)


def compile_regions(root: nn.Module, where: str, state: ModelState) -> Callable[[], None]:
    """Compile the regions of `root` as they are called. Only `root` keeps what this makes alive; the undo does not."""
    model = Model(where, state)
    model.partition.update(root)
    release, partition = intercept(root, model, innermost=True), weakref.ref(model.partition)

    def undo() -> None:
        if (alive := partition()) is not None:
            alive.remove()
        release()

    return undo


def split_block(block: nn.Module) -> bool:
    """Make the parts of one of a model's regions into regions. Returns whether it has any.

    This is the `split` for a `Region` that runs the same block another way, such as with a cache.
    """
    region = handler_of(block, Region)
    return region is not None and region.split is not None and region.split(block)


def _children(module: nn.Module) -> list[Any]:
    """Weak references compare equal while what they refer to is the same, and alive."""
    return [weakref.ref(child) for child in private.children(module).values() if child is not None]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_block(module: nn.Module) -> bool:
    if isinstance(getattr(module, "weight", None), torch.Tensor):  # a layer, even with an adapter wrapped around it
        return False
    layers = (part for child in module.children() for part in (child if isinstance(child, nn.Sequential) else [child]))
    return sum(map(_has_weights, layers)) > 1


def _is_stack(module: nn.Module) -> bool:
    least = 1 if isinstance(module, nn.ModuleList) else 2
    return isinstance(module, nn.ModuleList | nn.Sequential) and sum(map(_is_block, module)) >= least
