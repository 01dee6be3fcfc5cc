"""What precision="int8" does to real weights, beside what bfloat16 does. `python -m benchmarks.quality`

The reference is float32 eager. The inputs are made here: SmolLM2's own answers, the photographs that come with
scikit-image, and speech from espeak-ng, which must be installed.
"""

from __future__ import annotations

import copy
import difflib
import functools
import io
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

import torch
import transformers

from accelshim import accel_report, enable_accel
from accelshim.base.compare import relative_error
from accelshim.cli.contest import twin
from accelshim.cli.quality import mean_kl
from benchmarks import smollm2
from benchmarks.markdown import table

SMOLLM2, GPT2 = smollm2.checkpoint(), "openai-community/gpt2"
_QUESTIONS = (
    "What does a lighthouse keeper do?",
    "Explain how bread rises.",
    "Write a short story about a lost key.",
    "Why is the sky blue?",
    "Give me advice on learning the piano.",
    "Write a Python function that reverses a list.",
    "Describe the water cycle.",
    "How do trains stay on their rails?",
    "What should I pack for a week in the mountains?",
    "Compare cats and dogs as pets.",
)
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "moon", "brick", "grass", "clock")


@functools.cache
def _chat() -> tuple[Any, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt", padding=True)
    rows = model.generate(**inputs, max_new_tokens=96, min_new_tokens=96, do_sample=False)
    return tokenizer, rows[torch.nn.functional.pad(inputs["attention_mask"], (0, 96), value=1).bool()]


def chat_text(count: int | None = None) -> torch.Tensor:
    """Some chats with SmolLM2, one after another, or their first tokens."""
    return _chat()[1][None, :count]


def _answers() -> list[str]:
    return [text.strip() for text in _chat()[0].decode(_chat()[1], skip_special_tokens=True).split("assistant")[1:]]


def _compare(model: Any, run: Callable[[Any], Any], measure: Callable[[Any, Any], str]) -> list[str]:
    with torch.no_grad():
        expected, int8 = run(model), enable_accel(twin(model), strict=True, precision="int8")
        results = run(int8), run(enable_accel(copy.deepcopy(model).bfloat16(), strict=True))
    assert accel_report(int8).to_dict()["fusions"]["int8_matmul"]
    return [measure(result, expected) for result in results]


def _agreement(result: torch.Tensor, expected: torch.Tensor) -> str:
    same = result.argmax(-1) == expected.argmax(-1)
    return f"{int(same.sum())} of {same.numel()}"


def language_model(name: str) -> list[str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = chat_text(1000)
    if name != SMOLLM2:
        ids = transformers.AutoTokenizer.from_pretrained(name)("\n\n".join(_answers()), return_tensors="pt").input_ids
    return _compare(
        model,
        lambda model: model(ids[:, :1000], use_cache=False).logits,
        lambda result, expected: (
            f"KL {mean_kl(result, expected):.4f}; the same next token in {_agreement(result, expected)}"
        ),
    )


def text_encoder(name: str) -> list[str]:
    inputs = transformers.AutoTokenizer.from_pretrained(name)(_answers(), return_tensors="pt", padding=True)

    def measure(result: torch.Tensor, expected: torch.Tensor) -> str:
        nearest = _agreement(-torch.cdist(result.float(), expected), torch.eye(len(expected)))
        return f"error {relative_error(result, expected):.1e}; nearest to its own token's state in {nearest}"

    model = transformers.T5EncoderModel.from_pretrained(name)
    return _compare(model, lambda model: model(**inputs).last_hidden_state[inputs.attention_mask.bool()], measure)


def classifier(name: str) -> list[str]:
    from PIL import Image
    from skimage import data

    pictures = [Image.fromarray(getattr(data, each)()).convert("RGB").resize((224, 224)) for each in _PHOTOGRAPHS]
    pixels = torch.stack([torch.tensor(bytearray(each.tobytes())).view(224, 224, 3) for each in pictures])
    pixels = pixels.permute(0, 3, 1, 2) / 127.5 - 1
    pixels = torch.cat([pixels, pixels.flip(3)])
    return _compare(
        transformers.AutoModelForImageClassification.from_pretrained(name),
        lambda model: model(pixels.to(model.dtype)).logits,
        lambda result, expected: (
            f"error {relative_error(result, expected):.1e}; the same class in {_agreement(result, expected)}"
        ),
    )


def transcriber(name: str) -> list[str]:
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    def spoken(text: str) -> Any:
        wave = subprocess.run(
            ["espeak-ng", "--stdout", "--stdin"], input=text.encode(), capture_output=True, check=True
        )
        rate, samples = wavfile.read(io.BytesIO(wave.stdout))
        return resample_poly(samples / 32768, 16000, rate)

    processor = transformers.AutoProcessor.from_pretrained(name)
    speech = [spoken(" ".join(text.split()[:30])) for text in _answers()[:5]]
    features = processor(speech, sampling_rate=16000, return_tensors="pt").input_features

    def run(model: Any) -> list[str]:
        tokens = model.generate(features.to(model.dtype), language="en", max_new_tokens=64)
        return " ".join(processor.batch_decode(tokens, skip_special_tokens=True)).split()

    def measure(result: list[str], expected: list[str]) -> str:
        same = sum(block.size for block in difflib.SequenceMatcher(None, result, expected, False).get_matching_blocks())
        return f"{same} of {len(expected)} words the same"

    return _compare(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), run, measure)


MODELS = {
    SMOLLM2: language_model,
    GPT2: language_model,
    "google/flan-t5-base": text_encoder,
    "google/vit-base-patch16-224": classifier,
    "openai/whisper-base": transcriber,
}

if __name__ == "__main__":
    if not shutil.which("espeak-ng"):
        raise SystemExit("espeak-ng is not installed. It speaks the text that Whisper transcribes.")
    print(table(["Model", "int8", "bfloat16"], [[name, *measure(name)] for name, measure in MODELS.items()]))
