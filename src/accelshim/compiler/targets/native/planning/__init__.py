"""Turns a program into a plan: walks its ops, merges sibling matmuls, and chooses kernels by timing them."""
