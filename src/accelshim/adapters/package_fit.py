"""Whether a package was exported from a model like the one that it is given to."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from accelshim.store.package import Package


def fits(package: Package, models: Iterable[torch.nn.Module]) -> bool:
    """Whether it has a trace for one of the models as a whole, or for one of their blocks.

    Embedders and heads do not count, since unrelated models have the same ones. A LoRA does not make another model.
    """
    # A key is "1 <class> <the shapes of its weights>". A class of ours is a wrapper around the model's own module.
    families = (key.split(" ", 2)[1:] for kind, key in package.entries if kind == "regions")
    held = {("" if name.startswith("accelshim.") else name, shapes) for name, shapes in families}
    for model in models:
        numbered = [part for path, part in model.named_modules() if any(map(str.isdecimal, path.split(".")))]
        blocks = [part for part in numbered if next(part.children(), None) is not None]
        for part in (model, *blocks) if blocks else model.modules():
            weights = [(name, tuple(weight.shape)) for name, weight in part.named_parameters()]
            spellings = [shape for _, shape in weights], [shape for name, shape in weights if "lora_" not in name]
            names = "", f"{type(part).__module__}.{type(part).__qualname__}"
            if any((name, str(shapes)) in held for name in names for shapes in spellings):
                return True
    return False
