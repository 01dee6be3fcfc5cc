"""The `mindie` target: MindIE-SD's compiler for Ascend. Tested against the documented contract, not on hardware."""

from __future__ import annotations

import warnings
from typing import Any

from torch.fx import GraphModule

from accelshim.base.errors import AccelWarning
from accelshim.compiler.targets.base import Context
from accelshim.compiler.targets.vendors.base import VendorTarget

# The patterns that we leave on, by their name in `disable=`. Any other may be lossy: fast GELU is up to 0.02 from GELU,
# and some of the model-specific ones cast a float32 operand down.
_FUSIONS = {
    "rms_norm": "enable_rms_norm",
    "rope": "enable_rope",
    "ada_layer_norm": "enable_adalayernorm",
    "mul_add": "enable_mul_add",
}


class MindieTarget(VendorTarget):
    name = "mindie"
    library = "mindiesd.compilation"
    switches = ("ada_layer_norm", "mul_add")  # the other two are the names of our own passes too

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
        patterns = CompilationConfig.fusion_patterns
        kept = {switch for name, switch in _FUSIONS.items() if name not in first}
        for switch in dir(patterns):
            if switch.startswith("enable_") and switch not in kept:
                setattr(patterns, switch, False)
        CompilationConfig.enable_freezing = False  # frozen weights would go stale
        return {"backend": MindieSDBackend()}  # an instance, and it takes no `mode` or `options`


_first_off: dict[type, frozenset[str]] = {}
