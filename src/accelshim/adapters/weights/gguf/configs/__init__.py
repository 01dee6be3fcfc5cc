"""For each architecture, the arguments of its transformers config.

What no key states is what llama.cpp's loader assumes, and is left out where the config class has the same default.
"""
