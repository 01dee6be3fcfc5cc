import pytest

from accelshim import enable_accel
from accelshim.testing.pipelines import tiny_pipeline
from tests.core.twins import error, picture, report


@pytest.mark.parametrize("target", ["torch", "stablehlo"])
@pytest.mark.parametrize("name", ["sdxl", "pixart-sigma", "flux2-klein", "qwen-image", "sd3"])
def test_a_pipeline_matches_eager_in_strict_mode(name, target):
    pipe = tiny_pipeline(name)
    expected = picture(pipe, name)
    assert error(picture(enable_accel(pipe, target=target, strict=True), name), expected) < 1e-4
    facts = report(pipe)
    assert (facts["target"], facts["fallbacks"], facts["library_kernels"]) == (target, [], {})
    assert facts["compiled_calls"] and not facts["eager_calls"]


def test_lengths_and_resolutions_cause_no_trace_after_the_first():
    name = "qwen-image"  # its rotary tables are cut to size by Python arithmetic, in complex numbers
    pipe, twin, traces = enable_accel(tiny_pipeline(name), target="torch", strict=True), tiny_pipeline(name), []
    for height, width, prompt in [
        (16, 16, "a cat"),
        (32, 24, "a red lighthouse"),
        (24, 40, "a harbour"),
        (48, 48, "a boat"),
    ]:
        changes = {"height": height, "width": width, "prompt": prompt}
        assert error(picture(pipe, name, **changes), picture(twin, name, **changes)) < 1e-4
        traces.append(report(pipe)["traces"])
    assert traces[0] == traces[-1]
