import runpy
import sys
from pathlib import Path

import torch

from tests.generate.models import report, tiny, tokenizer


def test_the_example_streams_the_answer_and_prints_its_speed(tmp_path, monkeypatch, capsys):
    for part in (twin := tiny("llama"), words := tokenizer()):
        part.save_pretrained(tmp_path)
    options = ["--model", str(tmp_path), "--dtype", "float32", "--device", "cpu", "--tokens", "5"]
    monkeypatch.setattr(sys, "argv", ["generate.py", "w5 w9 w30", *options])
    model = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"), run_name="__main__")["model"]
    answer = twin.generate(torch.tensor([[5, 9, 30]]), max_new_tokens=5)[0, 3:]
    printed = capsys.readouterr().out
    assert printed.startswith(words.decode(answer, skip_special_tokens=True) + "\n")
    assert "5 tokens in" in printed and "tokens a second" in printed
    assert report(model)["compiled_calls"] > 5 and report(model)["eager_calls"] == 0
