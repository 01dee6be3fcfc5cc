"""Runs a program with symbolic sizes at a few fixed ones, for a device or a target that builds anew for each shape.

`buckets` chooses the fixed sizes, `rewrite` makes the program for them by `rules`, and `loader` runs it.
"""
