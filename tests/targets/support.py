import torch
from torch.utils import _pytree as pytree


def compiled(function, target="torch", *, dynamic=None, **options):
    options = {"target": target, "strict": True, **options}
    return torch.compile(function, backend="accelshim", fullgraph=True, dynamic=dynamic, options=options)


def agree(got, expected, tolerance=2e-5):
    got, expected = ([x for x in pytree.tree_leaves(side) if x is not None] for side in (got, expected))
    assert expected
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
