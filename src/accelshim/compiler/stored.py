"""A compiled graph in the cache: our program, or what a delegate has built."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from accelshim.base.ledger import LOG
from accelshim.compiler.backend import Compiler
from accelshim.compiler.capture.binding import Binding
from accelshim.compiler.executor import Compiled, Delegated
from accelshim.compiler.program import serialize
from accelshim.compiler.targets.base import StoringDelegate


def store(compiler: Compiler, compiled: Compiled) -> dict[str, Any] | None:
    """Put it in the cache. Returns the JSON from which `revive` makes it again, or None if a delegate cannot."""
    record = {"binding": dataclasses.asdict(compiled.binding), "fusions": compiled.fusions}
    if compiled.program is not None:
        compiler.cache.put("program", compiled.program.digest, serialize.dumps(compiled.program).encode())
        return record | {"program": compiled.program.digest}
    (target, context), built = compiler.target(compiled.place), compiled.loader
    assert isinstance(target, StoringDelegate) and isinstance(built, Delegated)
    try:
        artifact = target.store(built.function, context)
    except Exception as error:  # another compiler's errors are of any class
        LOG.debug("%s could not store a graph: %r", target.name, error)
        return None
    if artifact is None:
        return None
    compiler.cache.put("artifact", key := hashlib.sha256(artifact).hexdigest(), artifact)
    return record | {"artifact": key, "graph": built.digest, "flops": built.flops}


def revive(compiler: Compiler, record: Mapping[str, Any], place: torch.device) -> Compiled | None:
    """None if it has left the cache, or no longer loads."""
    (target, context), binding = compiler.target(place), Binding(**record["binding"])
    if "program" in record:
        text = compiler.cache.get("program", record["program"])
        return (
            None
            if text is None
            else compiler.adopt(binding, serialize.loads(text.decode()), record["fusions"], context)
        )
    assert isinstance(target, StoringDelegate)
    if (artifact := compiler.cache.get("artifact", record["artifact"])) is None:
        return None
    try:
        function = target.load(artifact, context)
    except Exception as error:
        LOG.info("What %s has stored does not load, and is built again: %r", target.name, error)
        return None
    compiler.ledger.add("cache_hits")
    compiler.ledger.tally(compiler.ledger.fusions, record["fusions"])
    return Compiled(binding, None, record["fusions"], place, Delegated.of(function, record["flops"], record["graph"]))
