"""Quantized denoisers, each loaded by its library's ordinary call, beside their eager twins."""

import pytest
import torch
from diffusers import Flux2Transformer2DModel

from accelshim import StrictError, enable_accel, export
from accelshim.compiler.targets import native
from accelshim.testing.pipelines import tiny_pipeline
from tests.core.edits import Host
from tests.core.twins import Twins, error, finish, picture, report, start
from tests.weights import quantized
from tests.weights.denoisers import add_lora, inputs, load, saved, step

ONE_OF_EACH = ["q4_k", "torchao", "e4m3", "nf4-nested"]


def twins(format, **options):
    return Twins(lambda: load(format), step, **options)


def change_in_place(model):
    """Reverses the rows of one weight, in the memory that it has."""
    weight = model.single_transformer_blocks[0].attn.to_out.weight
    data = getattr(weight, "qdata", weight).as_subclass(torch.Tensor).view(torch.uint8)
    data.copy_(data.flip(0))


def replace_weight(model):
    attention = model.transformer_blocks[0].attn
    attention.to_k.weight, attention.to_v.weight = attention.to_v.weight, attention.to_k.weight


def assert_packed(model, run=step):
    """Our kernels did the arithmetic, and made no dense copy of a matrix."""
    with native.profile() as profile:
        run(model)
    copies = [each.label for each in profile.steps if each.kind in ("unpack", "torch")]
    assert all(label.startswith("unpack") and int(label.split("[")[1][:-1]) <= 4096 for label in copies), copies
    found = report(model)
    assert max(shares["ours"] for shares in found["shares"].values() if shares) > 0.95
    assert found["fusions"]["packed_weight"] > 0


@pytest.mark.parametrize("format", [name for name in (*quantized.GGUF, *quantized.OTHERS) if "dynamic" not in name])
def test_each_format_matches_its_twin_after_changes_and_with_a_lora(format):
    pair = twins(format)
    if format != "bf16":
        assert_packed(pair.ours)
    assert pair.after(change_in_place) == 0
    if format in ONE_OF_EACH:
        assert pair.after(replace_weight) == 0
        pair.after(add_lora)
        assert_packed(pair.ours)


def test_dynamic_activations_are_multiplied_as_the_integers_that_they_are():
    """A number that lies between two steps may round the other way, which is a thousand times float32's error."""
    ours, twin = enable_accel(load("torchao-dynamic"), strict=True), load("torchao-dynamic")
    for change in (lambda model: None, change_in_place, add_lora):
        for model in (ours, twin):
            torch.manual_seed(0)
            change(model)
        assert error(step(ours), step(twin)) < 5e-3
    assert_packed(ours)
    assert report(ours)["fusions"]["int8_operands"] > 0
    layer, x = twin.context_embedder, torch.randn(40, 256)
    with torch.no_grad():
        assert error(torch.compile(layer, backend="accelshim")(x), layer(x)) < 1e-6


@pytest.mark.parametrize("format", ONE_OF_EACH)
def test_in_bfloat16_it_is_no_further_from_float32_than_eager_is(format):
    def run(model):
        return step(model, torch.bfloat16)

    ours, twin = enable_accel(load(format, torch.bfloat16), strict=True), load(format, torch.bfloat16)
    exact = step(load(format))
    assert error(run(ours), exact) < 1.1 * error(run(twin), exact)
    assert_packed(ours, run)


@pytest.mark.parametrize(("target", "format"), [("torch", "q5_k"), ("stablehlo", "q4_k"), ("stablehlo", "nf4")])
def test_other_targets_unpack_with_ordinary_ops(target, format):
    assert not report(twins(format, target=target).ours)["library_kernels"]


def test_a_format_that_we_cannot_read_stays_on_its_own_kernel():
    pair = twins("fp4")
    assert pair.after(change_in_place) == 0
    found = report(pair.ours)
    assert found["library_kernels"]["accelshim.library_linear.default"] > 10
    assert found["shares"]["Flux2Transformer2DModel"]["torch_lacking"] > 0.9


def test_changing_a_weights_format_is_noticed():
    def requantize(model):
        model.x_embedder.weight = load("q8_0").x_embedder.weight

    def relabel(model):  # the same bytes, read another way
        model.proj_out.weight.quant_type = load("iq4_nl").proj_out.weight.quant_type

    pair = twins("q4_0")
    pair.after(requantize)
    pair.after(relabel)


def test_a_replaced_forward_is_not_taken_for_the_librarys(monkeypatch):
    pair = twins("q4_0")
    cls = type(pair.ours.x_embedder)
    original = cls.forward_native
    monkeypatch.setattr(cls, "forward_native", lambda self, x: 0.5 * original(self, x))
    pair.after(lambda model: None)


def halved(function):
    return lambda *args, **kwargs: 0.5 * function(*args, **kwargs)


def patch_gguf(layer, patch):
    table, kind = type(layer).forward.__globals__["dequantize_functions"], layer.weight.quant_type
    patch.setitem(table, kind, halved(table[kind]))


def patch_nf4(layer, patch):
    library = type(layer).forward.__globals__["bnb"]
    patch.setattr(library, "matmul_4bit", halved(library.matmul_4bit))


def patch_torchao(layer, patch):
    table = layer.weight._TORCH_FN_TABLE[type(layer.weight)]
    patch.setitem(table, torch.nn.functional.linear, halved(table[torch.nn.functional.linear]))


@pytest.mark.parametrize(("format", "change"), [("q4_0", patch_gguf), ("nf4", patch_nf4), ("torchao", patch_torchao)])
def test_a_change_to_what_the_librarys_forward_calls_takes_effect(monkeypatch, format, change):
    x = inputs()["encoder_hidden_states"]
    pair = Twins(lambda: Host(load(format).context_embedder), torch.no_grad()(lambda model: model(x)[0]))
    assert [pair.check() for _ in range(4)] == [0] * 4 and report(pair.ours)["fusions"]["packed_weight"]
    change(pair.ours.blocks.b0, monkeypatch)
    pair.after(lambda model: None)
    assert pair.after(lambda model: monkeypatch.undo()) == 0


def test_layerwise_casting_of_convolutions_leaves_the_stored_weights_alone():
    def make():
        pipe = tiny_pipeline("sdxl")
        pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        return pipe

    pair = Twins(make, lambda pipe: picture(pipe, "sdxl"))
    assert_packed(pair.ours, pair.run)
    assert pair.ours.unet.conv_in.weight.dtype is torch.float8_e4m3fn and "weight" not in vars(pair.ours.unet.conv_in)


def test_layerwise_casting_of_a_model_that_has_a_lora():
    def make():
        torch.manual_seed(0)
        add_lora(model := Flux2Transformer2DModel.from_pretrained(saved("e4m3")))
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        return model

    assert_packed(Twins(make, step).ours)


def test_a_weight_that_the_casting_hook_would_round_is_left_to_it():
    model = enable_accel(load("e4m3"), strict=True)
    step(model)
    model.context_embedder.weight.data = model.context_embedder.weight.data.float()
    with pytest.raises(StrictError):
        step(model)


def test_blocks_that_are_offloaded():
    def offload(model):
        model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)

    pair = twins("q8_0", before=offload, compiled=False)  # the parts of a block compile
    assert pair.check(compiled=False) == 0
    assert_packed(pair.ours)


def test_a_new_process_starts_warm_and_a_package_needs_no_compiler(tmp_path):
    formats = ["q4_k", "torchao"]
    for format in formats:
        model = enable_accel(load(format), strict=True)
        torch.save(step(model), tmp_path / format)
        export(model, tmp_path / f"{format}.accelshim", inputs())
    code = f"""
        from tests.weights.denoisers import load, step
        work = []
        for format in {formats}:
            package = Path({str(tmp_path)!r}, format + ".accelshim")
            for options in ({{}}, {{"package": package, "cache_dir": package.with_name("empty")}}):
                model = enable_accel(load(format, folder=Path({str(saved("q4_k"))!r})), strict=True, **options)
                assert torch.equal(step(model), torch.load(package.with_suffix("")))
                work.append(report(model)["traces"] + report(model)["builds"])
        print(work)
    """
    assert finish(start(code)) == [0, 0, 0, 0]
