"""Choosing the next token on the CPU, with stock's scores, tokens and random numbers.

transformers' loop still runs. `lists.py` hands it quicker lists of processors and stopping criteria. `processors.py` has
the shortcuts for the processors, and `picking.py` those for the loop's own `argmax` and `multinomial`.
"""
