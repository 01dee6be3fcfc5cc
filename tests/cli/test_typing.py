"""Paths and settings as people type them."""

import argparse
import importlib
import io
from pathlib import Path

import pytest
from PIL import Image

from accelshim.base.errors import OptionError
from accelshim.cli import COMMANDS, main, settings


def test_a_quoted_tilde_is_the_home_folder(accelshim, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    Image.new("RGB", (16, 16), "white").save(home / "start.png")
    (home / "prompts.txt").write_text("fog")
    run = ("run", "tiny:sdxl-inpaint", "--no-compile", "--image", "~/start.png", "--mask=~/start.png")
    assert accelshim(*run, "--out", "~/a.png").status == 0
    assert accelshim(*run, "--prompts", "~/prompts.txt", "--out", "~/many").status == 0
    assert (home / "a.png").exists() and (home / "many/0001.png").exists()
    assert str(home / "cache") in accelshim("cache", "--cache-dir", "~/cache").out.replace("\n", "")
    assert not Path("~").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_no_flag_takes_a_path_without_expanding_it(command):
    importlib.import_module(f"accelshim.cli.{command}").add_arguments(parser := argparse.ArgumentParser())
    assert [action.dest for action in parser._actions if action.type is Path] == []


@pytest.mark.parametrize(
    ("text", "default", "annotation", "value"),
    [
        ("3.5", 7.0, float, 3.5),
        ("FALSE", True, bool, False),
        ("None", 7.0, float, None),
        ("64,32", None, "tuple[int, int] | None", (64, 32)),
        ("0.5,0.8", 1.0, float | list[float], (0.5, 0.8)),
        ("[0,5]", 1.0, float | list[float], [0, 5]),
        ("1984", None, str | list[str], "1984"),
        ("1,2", None, "Optional[str]", "1,2"),
        ("auto", 1, "int | Literal['auto']", "auto"),
        ("{'scale': 0.5}", None, dict, {"scale": 0.5}),
    ],
)
def test_a_setting_gets_the_type_that_its_keyword_takes(text, default, annotation, value):
    assert settings.value_of("x", text, default, annotation) == value


@pytest.mark.parametrize(
    ("text", "default", "annotation"),
    [
        ("3,5", 7.0, float),
        ("3,5", 7.0, None),
        ("-0,5", None, "float | None"),
        ("0,5", 1.0, float | list[float]),
        ("1,000", 50, int),
        ("3, 5", 7.0, float),
        ("50%", None, float | None),
        ("no", True, bool),
        ("", 7.0, float),
    ],
)
def test_a_number_that_is_not_one_is_refused(text, default, annotation):
    with pytest.raises(OptionError, match="is not valid"):
        settings.value_of("x", text, default, annotation)


def test_a_decimal_comma_gets_a_message(accelshim):
    result = accelshim("run", "tiny:flux", "--set", "guidance_scale=3,5")
    assert result.status == 2 and "no comma, such as 3.5" in result.err


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["cache", "verify", "--cache-dir", str(tmp_path / "café")]) == 0
    assert rb"caf\xe9" in terminal.buffer.getvalue()
