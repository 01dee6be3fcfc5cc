"""Whether an object runs only its library's code. What any other code reads or changes is not known."""

from __future__ import annotations

from typing import Any


def is_stock(obj: Any, method: str, packages: tuple[str, ...]) -> bool:
    """Whether its class, and the method as it is now, come from those packages, each named with a final dot."""
    function = getattr(type(obj), method, None)
    homes = type(obj).__module__, getattr(function, "__globals__", {}).get("__name__", "")
    return all(home.startswith(packages) for home in homes)
