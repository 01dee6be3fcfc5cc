"""The `neuron` target: AWS's compiler. Tested against the documented contract, not on hardware."""

from __future__ import annotations

import hashlib
from typing import Any

from torch.fx import GraphModule

from accelshim.compiler.targets.base import Context
from accelshim.compiler.targets.vendors.base import VendorTarget
from accelshim.compiler.targets.vendors.cache_folder import point_runtime_at_cache


class NeuronTarget(VendorTarget):
    name = "neuron"
    library = "torch_neuronx"

    def arguments(self, graph: GraphModule, context: Context) -> dict[str, Any]:
        from torch_neuronx.neuron_dynamo_backend import set_model_name

        point_runtime_at_cache(context.device, context.options)
        # The name labels the build's files and profiles. It comes from the graph, to be the same in every process.
        name = f"accelshim_{hashlib.sha256(graph.code.encode()).hexdigest()[:12]}"
        set_model_name(name)
        return {"backend": "neuron", "options": {"model_name": name}}
