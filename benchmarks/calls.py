"""The ways in which people call a transformers model, each beside eager's same call. `python -m benchmarks.calls`

It rewrites its table in docs/benchmarks.md. Rows that are not run keep their earlier figures.
"""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

from accelshim import accel_report, enable_accel
from accelshim.cli.contest import interleave, twin
from benchmarks import against, arguments, ctranslate2_peer, record
from benchmarks.generate import SMOLLM2, speed_up
from benchmarks.processes import in_fresh_process

_COUNT = 48
TOKENS = {"max_new_tokens": _COUNT, "min_new_tokens": _COUNT, "do_sample": False}
_STORY = (
    "The keeper climbed the stairs of the lighthouse every evening. He trimmed the wick, cleaned the lens and wrote "
    "the weather in his book. Ships passed in the night, and none of them ever saw his face. "
)
_WIDE = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 4}
_WIDE |= {"head_dim": 64, "intermediate_size": 1536, "vocab_size": 32000, "pad_token_id": 0}
_DELTA_RULE = {"linear_num_key_heads": 8, "linear_num_value_heads": 8, "linear_key_head_dim": 64}
_DELTA_RULE |= {"linear_value_head_dim": 64}
_NOISE = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0)) / 4
_T5, _TO_SUMMARIZE = "google/flan-t5-small", f"summarize: {_STORY}"
Call = Callable[[Any], torch.Tensor]


class Row(NamedTuple):
    what: str
    make: Callable[[], tuple[Any, Call]]
    peer: Callable[[Path], Callable[[], Any]] | None = None  # CTranslate2's same call, given a folder for its model


def _text(name: str, text: str, **settings: Any) -> tuple[Any, Call]:
    config, words = transformers.AutoConfig.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    inputs = words(text, return_tensors="pt")
    settings |= {"tokenizer": words} if "stop_strings" in settings else {}
    return auto.from_pretrained(name, dtype="float32"), lambda model: model.generate(**inputs, **TOKENS, **settings)


def _chat() -> tuple[Any, Call]:
    turn = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(_STORY[:62], return_tensors="pt")["input_ids"]

    def call(model: Any) -> torch.Tensor:
        cache, ids = transformers.DynamicCache(config=model.config), turn[:, :0]
        for _ in range(3):
            ids = torch.cat([ids, turn], 1)
            settings = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False}
            ids = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **settings)
        return ids

    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32"), call


def _speech(size: str, **settings: Any) -> tuple[Any, Call]:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(f"openai/whisper-{size}", dtype="float32")
    return model, lambda model: model.generate(_NOISE, language="en", task="transcribe", **TOKENS, **settings)


def _from_config(kind: str, **settings: Any) -> tuple[Any, Call]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_WIDE, **settings)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(1, 32000, (1, 12))
    return model, lambda model: model.generate(ids, **TOKENS)


ROWS = {
    "plain": Row("SmolLM2, plain `generate`", lambda: _text(SMOLLM2, _STORY[:62])),
    "static": Row("The same with a static cache", lambda: _text(SMOLLM2, _STORY[:62], cache_implementation="static")),
    "stop": Row("The same with `stop_strings`", lambda: _text(SMOLLM2, _STORY[:62], stop_strings=["User:"])),
    "chat": Row("Three turns of 24 tokens on one `DynamicCache`", _chat),
    "lookup": Row("Prompt lookup", lambda: _text(SMOLLM2, _STORY + _STORY[:40], prompt_lookup_num_tokens=5)),
    "t5": Row(
        "flan-t5-small, 4 beams",
        lambda: _text(_T5, _TO_SUMMARIZE, num_beams=4),
        partial(ctranslate2_peer.translator, _T5, _TO_SUMMARIZE, 4, _COUNT),
    ),
    "whisper": Row(
        "whisper-base, greedy, on 30 s of noise",
        lambda: _speech("base"),
        partial(ctranslate2_peer.transcriber, "openai/whisper-base", _NOISE, 1, _COUNT),
    ),
    "whisper-beams": Row(
        "whisper-tiny, 5 beams, on 30 s of noise",
        lambda: _speech("tiny", num_beams=5),
        partial(ctranslate2_peer.transcriber, "openai/whisper-tiny", _NOISE, 5, _COUNT),
    ),
    "hybrid": Row("Qwen3.5, 8 layers of 512, random weights", lambda: _from_config("qwen3_5_text", **_DELTA_RULE)),
    "experts": Row("Mixtral, 8 layers of 512, random weights", lambda: _from_config("mixtral", num_local_experts=8)),
}


def model_and_call(name: str) -> tuple[Any, Callable[[], Any]]:
    transformers.logging.set_verbosity_error()
    model, call = ROWS[name].make()
    return model, partial(call, model)


def contest(name: str, cache: Path, rounds: int) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, call = ROWS[name].make()
    ours = enable_accel(twin(model), strict=True, cache_dir=cache / "accelshim")
    same = torch.equal(call(ours), call(model))
    calls = {"eager": lambda: call(model), "accelshim": lambda: call(ours)}
    if (peer := ROWS[name].peer) and importlib.util.find_spec("ctranslate2"):
        calls["CTranslate2"] = peer(cache / "ctranslate2" / name)
    timings = interleave(calls, rounds)
    report = accel_report(ours).to_dict()
    seconds = {who: timing.rounds for who, timing in timings.items()}
    return {"seconds": seconds, "same_tokens": same, "compiled": not (report["eager_calls"] or report["fallbacks"])}


def _line(found: dict[str, Any]) -> list[str]:
    eager, ours = (found["seconds"][who] for who in ("eager", "accelshim"))
    speed_ups = [speed_up(found["seconds"], who) for who in ("CTranslate2", "accelshim")]
    answers = ["yes" if found[name] else "no" for name in ("same_tokens", "compiled")]
    return [f"{median(eager):.2f}", f"{median(ours):.2f}", *speed_ups, *answers]


def write_page(folder: Path) -> Path:
    lines = [[label, ROWS[name].what, *_line(found)] for label, name, found in record.rows_of(folder, "calls", ROWS)]
    header = ["Machine", "Call", "Eager, s", "accelshim, s", "CTranslate2", "accelshim", "Eager's tokens", "Compiled"]
    return record.rewrite_page(folder, {"calls": record.table(header, lines)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against", type=Path, metavar="CHECKOUT", help="time accelshim beside that one's; nothing is stored"
    )
    args = arguments.parse(parser, ROWS, rounds=5)
    if args.against:
        for name in args.rows or ROWS:
            print(against.compare(f"calls:{name}", args.against, args.cache, args.rounds), flush=True)
        return
    here = record.Record(args.out, "calls", ["torch", "transformers"])
    for name in args.rows or ROWS:
        here.rows[name] = in_fresh_process(contest, name, args.cache, args.rounds)
        print(name, *_line(here.rows[name]), flush=True)
        here.save()
    print(f"Wrote {here.path} and {write_page(args.out)}")


if __name__ == "__main__":
    main()
