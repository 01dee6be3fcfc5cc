"""Choosing the next token on the CPU, with stock's scores, tokens and random numbers.

transformers' loop still runs. `shortcuts.py` hands it quicker lists of processors (`processors.py`) and of stopping
criteria, and a quicker `argmax` and `multinomial` (`picking.py`).
"""
