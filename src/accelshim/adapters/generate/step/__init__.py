"""A whole forward of a language model as one program, with no trace of the model's whole depth.

The *glue*, which is the model's code with each block's call left opaque, is traced once (`glue.py`), and so is each
kind of block (`sites.py`). Their programs are joined into one (`join.py`), which `runner.py` finds and runs.
"""
