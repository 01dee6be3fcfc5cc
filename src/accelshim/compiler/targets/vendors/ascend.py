"""The compilers that come with torch_npu, on request only. Tested against the documented contract, not on hardware."""

from __future__ import annotations

import os
from typing import Any

from torch.fx import GraphModule

from accelshim.compiler.targets.base import Context
from accelshim.compiler.targets.vendors.base import VendorTarget

_GENERATORS = ("default", "mlir", "dvm", "ascendc", "triton_experimental")


class TorchairTarget(VendorTarget):
    name = "torchair"
    library = "torch_npu"

    def arguments(self, graph: GraphModule, context: Context) -> dict[str, Any]:
        return {"backend": "npu"}


class NpuInductorTarget(VendorTarget):
    name = "npu_inductor"
    library = "torch_npu"

    def unavailable(self, context: Context) -> str | None:
        if (generator := os.environ.get("TORCHINDUCTOR_NPU_BACKEND") or "default") not in _GENERATORS:
            return f"TORCHINDUCTOR_NPU_BACKEND={generator!r} names no code generator; use {', '.join(_GENERATORS)}"
        return super().unavailable(context)

    def arguments(self, graph: GraphModule, context: Context) -> dict[str, Any]:
        return {"backend": "inductor", "options": {"freezing": False}}
