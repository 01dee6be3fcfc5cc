"""A transformers model from a GGUF file, by undoing what llama.cpp's converter did.

transformers' own loader is not used: it drops keys and tensors that it does not know, and so gives another model.
"""
