import json
from pathlib import Path

import pytest
from PIL import Image

from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from tests.cli.support import levels_apart, python, stock


def test_a_saved_folder_runs_compiled_and_gives_the_stock_picture(accelshim):
    tiny_pipeline("flux").save_pretrained("my model é")
    result = accelshim(
        *("run", "my model é", "--prompt", "fog", "--steps", 3, "--size", "16x16", "--seed", 7, "--strict"),
        *("--set", "max_sequence_length=20", "--out", "new/folder/fog.png"),
    )
    assert result.status == 0
    assert "native" in result.out
    assert levels_apart("new/folder/fog.png", stock("flux", 7, prompt="fog", num_inference_steps=3)) <= 1
    assert levels_apart("new/folder/fog.png", stock("flux", 8, prompt="fog", num_inference_steps=3)) > 20


def test_size_is_width_by_height(accelshim):
    assert accelshim("run", "tiny:sdxl", "--size", "24x16", "--no-compile", "--quiet").out == "out.png\n"
    assert levels_apart("out.png", stock("sdxl", width=24, height=16)) == 0


def test_an_unconditional_pipeline_saves_each_picture_of_a_batch(accelshim):
    result = accelshim("run", "tiny:ddpm", "--set", "batch_size=2", "--no-compile", "--quiet")
    assert result.out.split() == ["out.png", "out-2.png"]
    assert levels_apart("out.png", stock("ddpm", batch_size=2)) == 0


def test_a_video_is_saved_with_all_its_frames(accelshim):
    assert accelshim("run", "tiny:wan", "--no-compile").status == 0
    with Image.open("out.gif") as video:
        assert video.n_frames == tiny_inputs("wan")["num_frames"]


def test_a_starting_picture_and_a_mask_are_used(accelshim):
    (start := Image.new("RGB", (16, 16), "red")).save("start.png")
    (mask := Image.linear_gradient("L").resize((16, 16))).save("mask.png")
    accelshim("run", "tiny:sdxl-inpaint", "--image", "start.png", "--mask", "mask.png", "--no-compile")
    assert levels_apart("out.png", stock("sdxl-inpaint", image=start, mask_image=mask)) == 0


def test_a_named_attention_kernel_is_no_fallback(accelshim):
    result = accelshim("run", "tiny:pixart-sigma", "--attention", "math", "--strict")
    assert "accelshim.attention_kernel" in result.out
    assert levels_apart("out.png", stock("pixart-sigma")) <= 1


def test_dtype_and_attention_are_passed_on(accelshim):
    result = accelshim("run", "tiny:sd3", "--dtype", "bfloat16", "--attention", "math", "--no-compile")
    assert "attention" in result.out
    assert levels_apart("out.png", stock("sd3")) > 0


def test_prompts_are_numbered_and_never_become_paths(accelshim, tmp_path):
    prompts = ["../../escape", "/etc/x", "CON", "灯台 $(x) {0}"]
    Path("prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    assert accelshim("run", "tiny:flux", "--prompts", "prompts.txt", "--out", "a/b/c", "--no-compile").status == 0
    names = [f"000{number}.png" for number in range(1, 5)]
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file())
    assert files == [*(f"a/b/c/{name}" for name in [*names, "prompts.json"]), "prompts.txt"]
    assert json.loads(Path("a/b/c/prompts.json").read_bytes()) == dict(zip(names, prompts, strict=True))
    assert levels_apart("a/b/c/0004.png", stock("flux", prompt=prompts[3])) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["./absent"], "does not exist. Valid choices"),
        (["absent"], "does not exist. Valid choices"),
        (["a-file"], "is a file"),
        (["."], "has no model_index.json"),
        (["broken"], "The pipeline in broken cannot be loaded"),
        (["tiny:flax"], "Did you mean 'flux'?"),
        (["tiny:flux", "--device", "gpu"], "Valid choices: auto, cpu"),
        (["tiny:flux", "--target", "nativ"], "Did you mean 'native'?"),
        (["tiny:flux", "--attention", "flash"], "math"),
        (["tiny:flux", "--attention", "mindie"], "mindiesd"),
        (["tiny:flux", "--dtype", "int8"], "bfloat16"),
        (["tiny:flux", "--steps", "0"], "above 0"),
        (["tiny:flux", "--seed", "-1"], "whole number"),
        (["tiny:flux", "--size", "16,16"], "768x512"),
        (["tiny:flux", "--size", "16", "--width", "8"], "not both"),
        (["tiny:flux", "--set", "guidance=1"], "guidance_scale"),
        (["tiny:flux", "--set", "guidance_scale=high"], "takes a value such as 3.5"),
        (["tiny:flux", "--out", "x.doc"], ".png"),
        (["tiny:flux", "--out", "broken"], "is a folder"),
        (["tiny:flux", "--out", "a-file/x.png"], "Nothing can be saved in a-file"),
        (["tiny:flux", "--prompt", "a", "--prompts", "a-file"], "not both"),
        (["tiny:flux", "--prompts", "absent"], "cannot be read"),
        (["tiny:flux", "--prompts", "a-file", "--out", "x.png"], "names a folder"),
        (["tiny:sdxl-img2img", "--image", "a-file"], "cannot be read as a picture"),
        (["tiny:sdxl-img2img", "--steps", "1"], "Raise --steps"),
        (["tiny:flux", "--prompt", "caf\udce9"], "not valid UTF-8"),
        (["tiny:sdxl", "--size", "17"], "divisible by 8"),
        (["tiny:wan", "--out", "x.jpg"], ".gif"),
        (["tiny:ddpm", "--prompt", "a"], "takes no prompt"),
        (["tiny:ddpm", "--prompts", "a-file"], "leave out --prompts"),
        (["tiny:ddpm", "--size", "8"], "leave out --size"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(accelshim, tmp_path, words, message):
    Path("a-file").write_text("text")
    Path("broken").mkdir()
    Path("broken/model_index.json").write_text("{")
    before = sorted(tmp_path.rglob("*"))
    result = accelshim("run", *words)
    assert (result.status, sorted(tmp_path.rglob("*"))) == (2, before)
    assert message in result.err


def test_a_pipeline_asks_for_what_it_needs(accelshim):
    tiny_pipeline("sdxl-inpaint").save_pretrained("model")
    Image.new("RGB", (16, 16)).save("start.png")
    assert "add --prompt" in accelshim("run", "model").err
    assert "add --image" in accelshim("run", "model", "--prompt", "fog").err
    assert "add --mask" in accelshim("run", "model", "--prompt", "fog", "--image", "start.png").err


def test_help_loads_no_heavy_library(tmp_path):
    script = """
import contextlib, sys
from accelshim.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print("loaded:", [name for name in ("torch", "diffusers", "transformers") if name in sys.modules])
"""
    out = python("-c", script, cwd=tmp_path)
    assert "--attention" in out
    assert out.endswith("loaded: []\n")
