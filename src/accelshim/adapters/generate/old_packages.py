"""Migrates the language-model traces of packages that release 0.1.0 exported.

A trace of a pass also covers the code of ours that surrounds the model, so its guards name classes and functions that
have since moved and changed. What that code computes from its arguments has not changed, so those guards are dropped.
The guards on the arguments, the model and the libraries all stay.
"""

from __future__ import annotations

import json
import re
from typing import Any

from accelshim.adapters.generate.blocks import BlockPass
from accelshim.adapters.generate.forward_pass import ForwardPass
from accelshim.compiler.capture.guards import PATH

_OLD_CLASSES = {
    "accelshim.adapters.generate.step.Step": ForwardPass,
    "accelshim.adapters.generate.blocks._BlockStep": BlockPass,
}
_OUR_MODULE = re.compile(r"modules\['accelshim\.adapters\.generate\.\w+'\]")
# The libraries' names that our modules had imported, through which guards reach those libraries.
_IMPORTS = {
    "torch": "modules['torch']",
    "create_masks_for_generate": "modules['transformers.masking_utils'].create_masks_for_generate",
    "BaseModelOutput": "modules['transformers.modeling_outputs'].BaseModelOutput",
    **{name: f"modules['transformers.cache_utils'].{name}" for name in ("Cache", "DummyLayer", "EncoderDecoderCache")},
}


def migrate(entries: dict[tuple[str, str], bytes]) -> None:
    """Edits a package's entries, in memory."""
    for kind, family in list(entries):
        for old, new in _OLD_CLASSES.items():
            if kind == "regions" and f" {old} " in family:
                records = map(json.loads, entries.pop((kind, family)).splitlines())
                lines = "\n".join(json.dumps(_without_our_code(record)) for record in records)
                entries[kind, family.replace(old, f"{new.__module__}.{new.__qualname__}")] = lines.encode()


def _without_our_code(record: dict[str, Any]) -> dict[str, Any]:
    modules = {name for name, expr in record["paths"].items() if _OUR_MODULE.fullmatch(expr)}
    ours: set[str] = set()
    paths = {}
    for name, expr in record["paths"].items():
        owner, _, attribute = expr.partition(".")
        if owner in modules and attribute in _IMPORTS:
            paths[name] = _IMPORTS[attribute]
        elif name in modules or expr == "type(module)" or not ours.isdisjoint(PATH.findall(expr)):
            ours.add(name)
        else:
            paths[name] = expr
    guards = [guard for guard in record["facts"] if ours.isdisjoint(PATH.findall(guard[0]))]
    # Any use of torch.compile wraps this constructor, which slicing a ModuleList calls.
    guards = [guard for guard in guards if not guard[1].startswith("Module.__init__#")]
    return {**record, "paths": paths, "facts": guards}
