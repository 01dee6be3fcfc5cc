"""A user's passes, decompositions and switches take effect, and never meet what was cached without them."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from accelshim import AccelWarning, StrictError, accel_report, enable_accel
from accelshim.base.errors import OptionError
from accelshim.compiler import targets
from accelshim.compiler.passes import FUSIONS, PASS_NAMES
from tests.passes.graphs import optimized, tensors
from tests.passes.models import Stack, gelu_becomes_relu, rows, written_gelu
from tests.passes.test_fusions import FUSED

aten = torch.ops.aten


def run(between=F.gelu, **options):
    """On the cache that all tests share, so each call meets what the ones before it stored."""
    model = enable_accel(Stack(between), **{"strict": True, **options})
    return model(rows()), accel_report(model).to_dict()


def test_passes_run_before_and_after_ours():
    seen = {}

    def look(when):
        def counts_fused(graph, device):
            seen[when] = device.name, len(graph.graph.find_nodes(op="call_function", target=aten.gelu.default))
            return 0

        return counts_fused

    run(written_gelu, passes_before=[look("before")], passes_after=[look("after")])
    assert seen == {"before": ("cpu", 0), "after": ("cpu", 1)}


@pytest.mark.parametrize("when", ["passes_before", "passes_after"])
def test_a_pass_and_an_edit_to_it_take_effect_on_a_warm_cache(when):
    def scale_gelu(graph, device):
        (node,) = graph.graph.find_nodes(op="call_function", target=aten.gelu.default)
        with graph.graph.inserting_after(node):
            scaled = graph.graph.call_function(torch.mul, (node, factor))  # not ATen, and with no `meta`
        node.replace_all_uses_with(scaled, lambda user: user is not scaled)
        return 1

    run()
    for factor in (2.0, 3.0):
        result, report = run(**{when: [scale_gelu]})
        torch.testing.assert_close(result, Stack(lambda x, factor=factor: F.gelu(x) * factor)(rows()))
        assert report["fusions"]["scale_gelu"] == 1
    torch.testing.assert_close(run()[0], Stack()(rows()))


def test_a_list_that_is_edited_and_passed_again_takes_effect():
    model, passes = Stack(), []
    enable_accel(model, passes_before=passes)(rows())
    passes.append(gelu_becomes_relu)
    torch.testing.assert_close(enable_accel(model, passes_before=passes)(rows()), Stack(F.relu)(rows()))


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda graph, device: 1 / 0, "ZeroDivisionError"), (lambda graph, device: graph, "return how often it fired")],
)
def test_a_pass_that_fails_is_named_and_the_result_is_eager_s(function, message):
    with pytest.warns(AccelWarning, match=f"The pass <lambda> failed: .*{message}"):
        result, _ = run(passes_after=[function], strict=False)
    torch.testing.assert_close(result, Stack()(rows()))
    with pytest.raises(StrictError, match=message):
        run(passes_after=[function])


def test_a_decomposition_replaces_the_op_on_a_warm_cache():
    run(F.silu)
    for function in (torch.tanh, torch.sin):
        result, _ = run(F.silu, decompositions={aten.silu.default: function})
        torch.testing.assert_close(result, Stack(function)(rows()))


def test_a_dropped_decomposition_leaves_the_op_whole():
    assert run(torch.frac)[1]["fallbacks"] == []
    with pytest.raises(StrictError, match=r"aten\.frac"):
        run(torch.frac, decompositions={aten.frac.default: None})


@pytest.mark.parametrize("op", [aten.gelu.default, aten.gelu, "aten.gelu"], ids=repr)
def test_an_op_left_on_aten_is_a_library_kernel_and_no_fallback(op):
    assert "aten.gelu.default" not in run()[1]["library_kernels"]
    result, report = run(leave_on_aten=[op])
    assert report["library_kernels"]["aten.gelu.default"] == 1
    torch.testing.assert_close(result, Stack()(rows()))


@pytest.mark.parametrize("op", [aten.erf.default, aten.mul.Tensor])
def test_no_fusion_takes_an_op_that_is_left_on_aten(op):
    assert run(written_gelu)[1]["fusions"]["gelu"] == 1
    result, report = run(written_gelu, leave_on_aten=[op])
    assert str(op) in report["library_kernels"]
    assert "gelu" not in report["fusions"]
    torch.testing.assert_close(result, Stack(written_gelu)(rows()))


@pytest.mark.parametrize("name", [fusion.__name__ for fusion in FUSIONS])
def test_each_fusion_has_a_switch(name):
    function, *shapes = next(iter(FUSED[name].values()))
    assert name not in optimized(function, tensors(*shapes), disable=[name])[1]
    assert optimized(function, tensors(*shapes), disable=["fusions"])[1] == {}


def test_a_switch_takes_effect_on_a_warm_cache(tmp_path):
    first = run(written_gelu, cache_dir=tmp_path, target="torch")[1]
    second = run(written_gelu, cache_dir=tmp_path, target="torch", disable=["gelu"])[1]
    assert ("gelu" in first["fusions"], "gelu" in second["fusions"]) == (True, False)
    assert run(written_gelu, cache_dir=tmp_path, target="torch", disable=["gelu"])[1]["traces"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable": ["rmsnorm"]}, "Did you mean 'rms_norm'"),
        ({"disable": "rope"}, "a list of names"),
        ({"passes_before": gelu_becomes_relu}, "a list of functions"),
        ({"passes_after": ["rope"]}, "a list of functions"),
        ({"decompositions": {aten.silu.default: 1}}, "pass a function"),
        ({"decompositions": {F.silu: torch.tanh}}, "decompositions"),
        ({"leave_on_aten": ["aten.gleu"]}, "leave_on_aten"),
    ],
)
def test_a_bad_option_is_refused_by_enable_accel(options, message):
    with pytest.raises(OptionError, match=message):
        enable_accel(Stack(), **options)


def test_the_manual_lists_every_switch_and_no_other():
    page = (Path(__file__).parents[2] / "docs/control.md").read_text(encoding="utf-8")
    table = page.partition("## Off-switches")[2].partition("\n## ")[0]
    of_targets = [switch for name in targets.names() for switch in targets.find(name).switches]
    assert set(re.findall(r'^\| `"(\w+)"`', table, re.MULTILINE)) == {*PASS_NAMES, *of_targets, "warm_start"}
