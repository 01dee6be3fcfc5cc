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
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import TRIAL_CALLS, Region

_LISTS = (nn.ModuleList, nn.ModuleDict)
_FEW_LAYERS = 4
_FEW_WEIGHTS = 2**18
_lock = threading.RLock()  # for changing the regions of any tree


class Partition:
    """The regions under one module, kept in step with it as modules are replaced. It holds none of them strongly."""

    def __init__(self, where: str, state: ModelState, region: type[Region]) -> None:
        self.where = where
        self._region = region
        self.state = state
        self._pruned_at: int | None = None  # `Failures.changes`, when regions were last dropped
        self._has_parts = False
        self._glue: list[tuple[weakref.ref[nn.Module], list[Any]]] = []
        self._regions: weakref.WeakKeyDictionary[nn.Module, tuple[Callable[[], None], Partition]] = (
            weakref.WeakKeyDictionary()
        )

    def update(self, root: nn.Module) -> bool:
        """Make the regions those of `root` as it is now. Returns whether anything had changed."""
        if self._pruned_at is not None and self._pruned_at != self.state.failures.changes:
            self._glue, self._pruned_at = [], None
        for ref, known in self._glue:
            if (glue := ref()) is None or _children(glue) != known:
                break
        else:
            if self._glue:
                return False
        with _lock:
            found: list[tuple[weakref.ref[nn.Module], list[Any]]] = []
            wanted = dict(self._walk(root, self.where, found))
            for module in [module for module in self._regions if module not in wanted]:
                self._drop(module)
            for module, where in wanted.items():
                if module not in self._regions:
                    parts = Partition(where, self.state, self._region)
                    region = self._region(where, self.state, parts.split)
                    region.may_split = any(map(_is_stack, module.modules()))
                    undo = intercept(module, region, innermost=True)
                    self._regions[module] = undo, parts
            self._glue, self._has_parts = found, bool(wanted)
        return True

    def split(self, root: nn.Module) -> bool:
        """For a region that has failed: make regions of its parts, and return whether it has any."""
        if not self.update(root) and not getattr(handler_of(root, Region), "loops", False):
            self.prune(of_failed_region=True)
        return self._has_parts

    def prune(self, of_failed_region: bool) -> None:
        """Stop intercepting the regions that gain nothing, until a region of the model fails anew or recovers.

        Small regions pay for themselves only beside compiled blocks. A failed part need not be watched, since the
        region around it notices any change in it.
        """
        if self.state.compiler.options.strict:
            return
        with _lock:
            for module, (_, parts) in list(self._regions.items()):
                if (region := handler_of(module, Region)) is None:
                    continue
                if region.failure is not None and of_failed_region:
                    parts.prune(of_failed_region)
                    useless = not parts._regions
                else:
                    in_stack = not of_failed_region and region.where[-1].isdecimal()
                    tried = region.small_calls >= (TRIAL_CALLS if private.children(module) else 1)
                    if useless := tried and not in_stack and not region.failure and _has_few_weights(module):
                        region.ledger.note(region.where, "left eager: beside eager code, it is too small to gain")
                if useless:
                    self._drop(module)
                    self._pruned_at = self.state.failures.changes
                    self.state.dropped += 1

    def has_failed_region(self) -> bool:
        """A long loop does not count: dropping regions for it would change the bits of the next call."""
        regions = (handler_of(module, Region) for module in list(self._regions))
        return any(region is not None and region.failure is not None and not region.loops for region in regions)

    def remove(self) -> None:
        with _lock:
            for module in list(self._regions):
                self._drop(module)
            self._glue, self._pruned_at = [], None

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
            elif isinstance(child, _LISTS) or (self._is_glue(child) and not self._region.is_one_block(child)):
                yield from self._walk(child, path, found)
            elif _has_weights(child):
                yield child, path

    def _is_glue(self, module: nn.Module) -> bool:
        """A block around a mere chain of layers is a region, except under a package that has its layers instead."""
        stacks = list(filter(_is_stack, module.modules()))
        return bool(stacks) and (not all(map(_is_chain, stacks)) or self.state.traces.lacks_in_package(module))


def _children(module: nn.Module) -> list[Any]:
    """Weak references compare equal while what they refer to is the same, and alive."""
    return [weakref.ref(child) for child in private.children(module).values() if child is not None]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_inner_model(module: nn.Module) -> bool:
    return not isinstance(module, _LISTS) and not compiled_by_user(module) and any(map(_is_stack, module.modules()))


def _has_few_weights(module: nn.Module) -> bool:
    return sum(weight.numel() for weight in module.parameters()) < _FEW_WEIGHTS


def _is_block(module: nn.Module) -> bool:
    if isinstance(getattr(module, "weight", None), torch.Tensor):  # a layer, even with an adapter wrapped around it
        return False
    layers = (part for child in module.children() for part in (child if isinstance(child, nn.Sequential) else [child]))
    return sum(map(_has_weights, layers)) > 1


def _is_chain(stack: nn.Module) -> bool:
    """Whether it is a few layers in sequence, each with its norm, as inside a ResNet's block."""
    matrices = (sum(weight.ndim > 1 for weight in member.parameters()) for member in stack.children())
    return isinstance(stack, nn.Sequential) and len(stack) <= _FEW_LAYERS and all(count <= 1 for count in matrices)


def _is_stack(module: nn.Module) -> bool:
    least = 1 if isinstance(module, nn.ModuleList) else 2
    members = module if isinstance(module, nn.ModuleList | nn.Sequential) else ()
    return sum(_is_block(member) for member in members if member is not None) >= least
