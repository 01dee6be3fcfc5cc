"""How a compiled block uses transformers' own cache.

A program cannot assign to a Python object. So a trace runs transformers' code on copies of the block's cache layers
(`traced.py`), and returns what that code assigned, which is then assigned to the real layers (`layers.py`).
"""
