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
from accelshim.compiler import parallel, progress
from accelshim.compiler.backend import strict_error
from accelshim.compiler.capture.finder import Shared
from accelshim.compiler.capture.intercept import compiled_by_user, intercept
from accelshim.compiler.capture.meter import Meter
from accelshim.compiler.capture.region import Region
from accelshim.compiler.capture.step import current, model_call

_LISTS = (nn.ModuleList, nn.ModuleDict)
_lock = threading.RLock()  # for changing the regions of any tree


class Tree:
    """The regions under one module, kept in step with it as modules are replaced. It holds none of them strongly."""

    def __init__(self, where: str, shared: Shared) -> None:
        self.where = where
        self.shared = shared
        self._glue: list[tuple[weakref.ref[nn.Module], list[Any]]] = []
        self._regions: weakref.WeakKeyDictionary[nn.Module, tuple[Callable[[], None], Tree]] = (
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
                    parts = Tree(where, self.shared)
                    undo = intercept(module, Region(where, self.shared, parts.update), innermost=True)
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
                self.shared.compiler.ledger.note(path, "left alone: it has been through torch.compile")
            elif isinstance(child, _LISTS) or any(map(_is_stack, child.modules())):
                yield from self._walk(child, path, found)
            elif _has_weights(child):
                yield child, path


class Model:
    """Stands in for the calls of a whole model: keeps its regions current, and speaks for all of them."""

    def __init__(self, where: str, shared: Shared) -> None:
        self.shared = shared
        self.tree = Tree(where, shared)

    def __call__(self, proceed: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if current.eager:
            return proceed(*args, **kwargs)
        self.tree.update(module)
        return as_model_call(self.shared, lambda: proceed(*args, **kwargs))


def compile_regions(root: nn.Module, where: str, shared: Shared) -> Callable[[], None]:
    """Compile the regions of `root` as they are called. Only `root` keeps what this makes alive; the undo does not."""
    model = Model(where, shared)
    model.tree.update(root)
    release, tree = intercept(root, model, innermost=True), weakref.ref(model.tree)

    def undo() -> None:
        if (alive := tree()) is not None:
            alive.remove()
        release()

    return undo


def as_model_call(shared: Shared, call: Callable[[], Any]) -> Any:
    """Count `call` as one of the model, show the progress of its compiles, and raise once for all its fallbacks."""
    ledger = shared.compiler.ledger
    with model_call() as step, progress.showing(), parallel.gathering():
        if shared.changed:
            shared.changed = False
            with Meter() as meter:
                result = call()
            ledger.arithmetic = step.arithmetic, meter.eager
        else:
            result = call()
    if step.refused:
        raise strict_error(step.refused)
    ledger.add("model_calls")
    return result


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
