"""In bfloat16, the paired instruction must cost no accuracy that eager keeps."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from accelshim.base.compare import relative_error
from tests.core.twins import Twins, report, step

SHAPES = {
    "flash": [(1, 4, 64, 64), (1, 4, 128, 64), (1, 4, 128, 64)],
    "narrow values": [(1, 4, 64, 96), (1, 4, 128, 96), (1, 4, 128, 64)],
    "no batch": [(4, 64, 64), (4, 128, 64), (4, 128, 64)],
    "two batches": [(2, 2, 2, 64, 64), (2, 2, 2, 128, 64), (2, 2, 2, 128, 64)],
    "shared keys": [(2, 4, 64, 64), (1, 4, 128, 64), (1, 4, 128, 64)],
    "transposed": [(1, 4, 64, 64)] * 3,
}


def plain(*tensors):
    return F.scaled_dot_product_attention(*tensors)


def without_flash(*tensors):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*tensors)


@pytest.mark.parametrize(("name", "attend"), [*((name, plain) for name in SHAPES), ("flash", without_flash)])
@torch.no_grad()
def test_attention_is_as_exact_as_the_kernel_that_eager_picks(name, attend):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).bfloat16() for shape in SHAPES[name]]
    inputs = [x.mT for x in inputs] if name == "transposed" else inputs
    torch.compiler.reset()
    ours = torch.compile(attend, backend="accelshim", options={"target": "native", "strict": True})(*inputs)
    exact = attend(*(x.double() for x in inputs))
    assert ours.dtype is torch.bfloat16
    # Two equally good roundings differ by a percent or so. A needless one adds 30%.
    assert relative_error(ours, exact) < 1.03 * relative_error(attend(*inputs), exact)


@pytest.mark.parametrize("rows", [2, 12, 40])
@torch.no_grad()
def test_layers_whose_rows_vary_are_as_exact_as_eager(rows):
    def layers(x, up, down):
        return F.linear(F.silu(F.linear(F.rms_norm(x, (256,)), up)), down) + x

    generator = torch.Generator().manual_seed(0)
    inputs = [(torch.randn(size, 256, generator=generator) / 16).bfloat16() for size in (rows, 256, 256)]
    torch.compiler.reset()
    torch._dynamo.mark_dynamic(inputs[0], 0)
    ours = torch.compile(layers, backend="accelshim", options={"target": "native", "strict": True})(*inputs)
    exact = layers(*(x.double() for x in inputs))
    assert relative_error(ours, exact) <= relative_error(layers(*inputs), exact)


def test_turning_flash_attention_off_around_a_call_traces_again():
    twins = Twins.of_model()
    with torch.autocast("cpu", torch.bfloat16):
        step(twins.ours)
        with sdpa_kernel(SDPBackend.MATH):
            ours, eager = step(twins.ours), step(twins.twin)
    assert "flash attention was as by default and is off" in str(report(twins.ours)["notes"])
    assert relative_error(ours, twins.last) <= relative_error(eager, twins.last)
    assert twins.check() == 0
