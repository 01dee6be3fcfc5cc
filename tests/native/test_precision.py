"""In bfloat16, the paired instruction must cost no accuracy that eager keeps."""

import pytest
import torch
import torch.nn.functional as F

from accelshim.cli.contest import relative_error

SHAPES = {
    "flash": [(1, 4, 64, 64), (1, 4, 128, 64), (1, 4, 128, 64)],
    "narrow values": [(1, 4, 64, 96), (1, 4, 128, 96), (1, 4, 128, 64)],
    "no batch": [(4, 64, 64), (4, 128, 64), (4, 128, 64)],
    "two batches": [(2, 2, 2, 64, 64), (2, 2, 2, 128, 64), (2, 2, 2, 128, 64)],
    "shared keys": [(2, 4, 64, 64), (1, 4, 128, 64), (1, 4, 128, 64)],
    "transposed": [(1, 4, 64, 64)] * 3,
}


@pytest.mark.parametrize("name", SHAPES)
@torch.no_grad()
def test_attention_is_as_exact_as_the_kernel_that_eager_picks(name):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).bfloat16() for shape in SHAPES[name]]
    inputs = [x.mT for x in inputs] if name == "transposed" else inputs

    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors)

    torch.compiler.reset()
    ours = torch.compile(attend, backend="accelshim", options={"target": "native", "strict": True})(*inputs)
    exact = attend(*(x.double() for x in inputs))
    assert ours.dtype is torch.bfloat16
    # Two equally good roundings differ by a percent or so. A needless one adds 30%.
    assert relative_error(ours, exact) < 1.03 * relative_error(attend(*inputs), exact)
