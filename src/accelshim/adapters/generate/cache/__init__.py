"""The cache of a compiled language model. A new kind of layer is a class in each of the two `_layers` files."""
