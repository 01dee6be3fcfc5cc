"""Runs a program with symbolic sizes at a few fixed ones, for a device or a target that builds anew for each shape.

`buckets` chooses the fixed sizes, `rewrite` makes the program for them by `rules`, and `loader` runs it.

Each tensor holds its true elements first along each dimension. The rest may hold anything, NaN included. The true sizes
come in as one more small input, and a second one holds any that are used as floats. On a padded dimension:

- Elementwise ops, `permute`, `broadcast`, `iota`, `rope` and the rows of a matmul stay as they are. An integer division
  gets ones in its padding.
- `reduce`, `cumsum`, `softmax`, the norms and `argsort` get padding of a value that changes nothing.
- A `matmul` over it and a `conv` along it get zeros in the padding.
- `attention` hides the padded keys, and zeroes them and their values.
- `slice`, `update_slice`, `cat`, `pad` and `flip` become a read or a select at offsets from the true sizes.
- `reshape` stays one if the padding stays behind the elements, and otherwise becomes a gather.
- In `index` and `index_put`, a padded index reads element 0, and a padded write adds nothing or repeats the last true
  one. A true index into the padding is put out of bounds.

To add a rule, write a function and list it in `rewrite.RULES`.

`Compiler.adopt_padded` gives the runnable form, whose outputs are views of the bucket's tensors. An input on the host
is padded there, and then moved. A view that lies as the bucket wants, as the keys from the step before do, is widened
with no copy. Any other input is copied through the host, so that the device meets no new shape.
"""
