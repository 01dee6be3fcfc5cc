"""Each library's quantized layers, traced as ops on their packed weights. None of those libraries is imported here."""

from __future__ import annotations

from accelshim.adapters.weights import (
    bitsandbytes,
    compressed_tensors,
    diffusers_gguf,
    layerwise_casting,
    library_kernel,
    torchao,
)
from accelshim.compiler.capture.stand_ins import FINDERS

# The first that knows a layer is taken, and `library_kernel` takes any that is left.
FINDERS["forward"] = [
    bitsandbytes.find,
    compressed_tensors.find,
    diffusers_gguf.find,
    torchao.find,
    library_kernel.find,
]
FINDERS["pre_forward"] = FINDERS["post_forward"] = [layerwise_casting.find]
FINDERS["__getitem__"] = FINDERS["onload"] = [compressed_tensors.find]
