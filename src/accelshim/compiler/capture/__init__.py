"""Dynamo captures a region. What it read becomes guards, which we check ourselves in any process.

Dynamo trusts much that it sets no guard on, so `coverage.py` guards all that a trace touched:

- Of a function: its code, defaults and closure, and the globals and builtins that it reads.
- Of a class: its bases, and along them its special methods and each member that traced code names. Of a class of the
  user's, every member.
- Of a module, or an object of the user's: its hooks, every attribute that was read, and every public flag, dtype, enum,
  function and class, read or not.
- Of a `functools.cache` of the user's, called with constants: what it returns.
- Of a function of torch's that is one node of the graph, a tensor's method, or a quantized layer's `forward`: its code
  and all that its bytecode names, down to the builtins (`callees.py`).
- Of the environment and torch's switches: the answers that the trace got. Autocast, gradient mode, the defaults,
  `sdpa_kernel` and deterministic algorithms are always guarded.
- Of a Python module: its package's version. Outside Python, torch and versioned installed packages, also its file.
"""
