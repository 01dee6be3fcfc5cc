"""Each kind of model gives the tokens and the logits of an eager twin with a dynamic cache."""

import copy

import pytest
import torch
import transformers

from accelshim import enable_accel
from accelshim.adapters.compat.transformers import CACHE
from tests.generate import architectures
from tests.generate.models import agree, assert_same, calls_per_token, compiled, generate, pair, prompt, report, tiny
from tests.releases import needs

NAMED = ["llama", "qwen3", "phi3", "gpt2", "mistral", "gemma2"]
OTHERS = ["falcon", "mixtral", "t5", "bart"]
_WHISPER_STACK = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}


@pytest.mark.parametrize("kind", NAMED + OTHERS)
def test_greedy_and_sampled(kind):
    model, twin = pair(kind)
    agree(model, twin, prompt(11), max_new_tokens=12)
    agree(model, twin, prompt(11), max_new_tokens=12, do_sample=True, top_p=0.9, temperature=1.5)
    assert report(model)["target"] == "native"
    assert not [note for note in report(model)["notes"] if "each start" in note["reason"]]


@pytest.mark.parametrize("target", ["torch", "stablehlo"])
def test_other_targets(target):
    if target == "stablehlo":
        pytest.importorskip("jax")
    model, twin = pair("llama", {"target": target})
    agree(model, twin, prompt(11, 7))
    assert report(model)["target"] == target
    with pytest.raises(IndexError):
        generate(model, {"input_ids": torch.tensor([[3, 97]])}, cache_implementation="static")


def test_bfloat16_is_no_further_from_float32_than_eager_is():
    half = tiny("llama").to(torch.bfloat16)
    model, inputs = enable_accel(copy.deepcopy(half), strict=True), prompt(11)
    ours = generate(model, inputs, cache_implementation="static", max_new_tokens=24, do_sample=True)
    with torch.no_grad():
        eager, exact = (m(ours.sequences[:, :-1]).logits[:, 10:].float() for m in (half, copy.deepcopy(half).float()))
    assert (torch.stack(ours.logits, 1) - exact).norm() <= (eager - exact).norm()


def test_a_rope_that_follows_the_length_runs_block_by_block():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model, twin = pair("llama", max_position_embeddings=16, rope_parameters=rope)
    agree(model, twin, prompt(12), max_new_tokens=10)
    assert any("block by block" in note["reason"] for note in report(model)["notes"])


def test_a_model_that_drops_its_cache_midway():
    """Phi-3 starts again when the text outgrows its short RoPE."""
    model, twin = pair("phi3", original_max_position_embeddings=14)
    assert_same(generate(model, prompt(11), cache_implementation="static"), generate(twin, prompt(11)))


def test_a_plain_call_is_compiled_with_a_cache_and_without():
    model, twin = pair("llama")
    for use_cache in (True, False):
        with torch.no_grad(), compiled(model):
            torch.testing.assert_close(model(**prompt(9), use_cache=use_cache).logits, twin(**prompt(9)).logits)


has_qwen4 = needs("transformers", "5.27", "there is no Qwen4")
MAMBA2 = pytest.param("mamba2", marks=needs("transformers", "5.27", "Mamba's forward has arguments of its own"))
QWEN4 = pytest.param("qwen4_text", marks=has_qwen4)


@pytest.mark.parametrize("kind", ["lfm2", MAMBA2, "bloom", "gemma4_text", "gemma3", "moonshine", QWEN4, "mvp"])
def test_a_sample_of_the_architectures(kind):
    outcome, reason = architectures.verdict(kind, architectures.CALLS[3::2], strict=True)
    assert outcome == "compiles", reason


@pytest.mark.filterwarnings("ignore::accelshim.AccelWarning")
@pytest.mark.parametrize("kind", ["git", "xlm", "recurrent_gemma"])
def test_code_that_rereads_its_prompt_or_keeps_state_in_its_blocks_gives_stocks_result(kind):
    outcome, reason = architectures.verdict(kind, architectures.CALLS[4:5], target="torch")
    assert outcome in ("compiles", "partly", "eager"), reason


@has_qwen4
def test_indexed_attention_with_beams_leaves_stocks_cache():
    twin = architectures.build("qwen4_text")
    model = enable_accel(copy.deepcopy(twin), strict=True, target="torch")
    with compiled(model):
        ours, theirs = (generate(each, prompt(7), num_beams=2) for each in (model, twin))
    assert_same(ours, theirs)
    for name in ("compressed_states", "compression_tails"):
        mine, reference = ([getattr(layer, name, {}) for layer in each[CACHE].layers] for each in (ours, theirs))
        assert any(reference)
        torch.testing.assert_close(mine, reference, atol=1e-4, rtol=0)


def test_speech_to_text():
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 40, "d_model": 32}
    stacks = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in _WHISPER_STACK.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(
        vocab_size=97, begin_suppress_tokens=None, init_std=0.2, **sizes, **stacks, **ids
    )
    torch.manual_seed(0)
    twin, sound = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 8, 20)
    agree(enable_accel(copy.deepcopy(twin), strict=True), twin, {"input_features": sound})


def test_an_image_its_prompt_and_the_steps_after_it_are_compiled():
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "num_hidden_layers": 2}
    vision |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny("llama").config, image_token_index=96)
    torch.manual_seed(0)
    twin = transformers.LlavaForConditionalGeneration(config).eval()
    model = enable_accel(copy.deepcopy(twin), strict=True)
    inputs = {"input_ids": torch.tensor([[5, 96, 96, 96, 96, 7]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    assert_same(generate(model, inputs, cache_implementation="static"), generate(twin, inputs))
    assert report(model)["eager_calls"] == 0 and calls_per_token(model, inputs) == 1
