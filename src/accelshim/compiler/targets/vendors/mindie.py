"""The `mindie` target: MindIE-SD's compiler for Ascend. Tested against the documented contract, not on hardware."""

from __future__ import annotations

import warnings
from typing import Any

from torch.fx import GraphModule

from accelshim.base.errors import AccelWarning
from accelshim.compiler.targets.base import Context
from accelshim.compiler.targets.vendors.base import VendorTarget

# The name under which `disable=` turns one of our fusions off, and MindIE's switch for the same one.
_FUSIONS = {
    "rms_norm": "enable_rms_norm",
    "rope": "enable_rope",
    "ada_layer_norm": "enable_adalayernorm",
    "mul_add": "enable_mul_add",
}


class MindieTarget(VendorTarget):
    name = "mindie"
    library = "mindiesd.compilation"

    def arguments(self, graph: GraphModule, context: Context) -> dict[str, Any]:
        from mindiesd.compilation import CompilationConfig, MindieSDBackend

        disabled = context.options.disable
        off = frozenset(name for name in _FUSIONS if name in disabled or "fusions" in disabled)
        if (first := _first_off.setdefault(CompilationConfig, off)) != off:
            warnings.warn(
                "MindIE reads its fusion switches once, at a process's first compile, so the change to "
                f"{', '.join(sorted(first ^ off))} has no effect. Start a new process for it.",
                AccelWarning,
                stacklevel=2,
            )
        for name in first:
            setattr(CompilationConfig.fusion_patterns, _FUSIONS[name], False)
        CompilationConfig.fusion_patterns.enable_fast_gelu = False  # it is another function, up to 0.02 away
        CompilationConfig.enable_freezing = False  # frozen weights would go stale
        return {"backend": MindieSDBackend()}  # an instance, and it takes no `mode` or `options`


_first_off: dict[type, frozenset[str]] = {}
