import dataclasses
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from accelshim import enable_accel
from accelshim.base.errors import AccelError, CompileError, UnavailableError
from tests.core.twins import pixart
from tests.lowering.harness import CPU, check, load, lowered
from tests.targets.support import agree, compiled

NARROW = dataclasses.replace(CPU, name="narrow", int64=False, float64=False)


def text_of(case, device):
    files = {}
    load("stablehlo", case.program, device, dump=files.__setitem__)
    return files["stablehlo.mlir"]


def shifted(x):
    return x.tanh() + 1


def lookup(table, ids):
    return table[ids // 2 + 1], ids.cumsum(0), table.argmax(1)


def test_int64_is_narrowed_only_where_the_device_asks():
    case = check("stablehlo", lookup, torch.randn(5, 3), torch.tensor([0, 7, 3]), device=NARROW)
    assert "i64" not in re.sub(r"array<i64.*?>|\w+ = dense<.*?> : tensor<.*?>", "", text_of(case, NARROW))  # attributes
    assert "tensor<3xi64>" in text_of(case, CPU)


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1])
def test_an_input_that_does_not_fit_int32_is_refused(value):
    run = load("stablehlo", lowered(lambda x: x - 1, torch.tensor([1, 2])).program, NARROW).run
    with pytest.raises(AccelError, match=f"holds {value}, which does not fit the int32 that narrow computes in"):
        run([torch.tensor([1, value])])
    assert run([torch.tensor([1, 2**31 - 1])])[0].tolist() == [0, 2**31 - 2]


def test_a_constant_that_does_not_fit_int32_is_refused():
    with pytest.raises(CompileError, match="does not fit the int32"):
        load("stablehlo", lowered(lambda x: x + 2**40, torch.tensor([1])).program, NARROW)


@pytest.mark.parametrize(("multiple", "length", "whole"), [(8, 16, True), (8, 12, False), (0, 16, False)])
def test_attention_stays_whole_where_the_device_has_a_kernel_for_it(multiple, length, whole):
    device = dataclasses.replace(CPU, flash_attention_multiple=multiple)
    tensors = [torch.randn(1, 2, length, 4) for _ in range(3)]
    case = check("stablehlo", F.scaled_dot_product_attention, *tensors, device=device)
    assert ('stablehlo.composite "accelshim.attention"' in text_of(case, device)) == whole


def test_no_torch_kernel_computes():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    tensors, seen = [torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3)], []
    run = load("stablehlo", lowered(lambda x, w: F.conv2d(x, w).softmax(1).topk(2, 1), *tensors).program).run
    with Watch():
        run(tensors)
    assert seen and all(op.is_view for op in seen), seen


def test_the_binary_is_cached(tmp_path, monkeypatch):
    x = torch.randn(3, 5)
    compiled(shifted, "stablehlo", cache_dir=tmp_path)(x)
    torch.compiler.reset()
    monkeypatch.delattr("accelshim.compiler.targets.stablehlo.runtime.build")
    agree(compiled(shifted, "stablehlo", cache_dir=tmp_path)(x), shifted(x))


def test_the_saved_text_is_a_module_that_a_compiler_takes(tmp_path):
    from accelshim.compiler.targets.stablehlo import runtime

    compiled(shifted, "stablehlo", dump_dir=tmp_path)(torch.randn(3, 5))
    text = next(tmp_path.rglob("*.mlir")).read_text()
    assert "stablehlo.tanh" in text and "custom_call" not in text
    assert runtime.build(text)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.delitem(sys.modules, "accelshim.compiler.targets.stablehlo.runtime", raising=False)
    with pytest.raises(UnavailableError, match=r"pip install 'accelshim\[xla\]'"):
        enable_accel(pixart(), target="stablehlo")
