"""Dynamo's front end, and what guards need."""

from accelshim._torch_private import lazy

NAMES = {
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
}

__getattr__ = lazy(globals(), NAMES)
