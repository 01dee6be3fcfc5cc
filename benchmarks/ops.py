"""Ops timed alone against eager, as kernels and as a whole model. `python -m benchmarks.ops [WORD ...]`

It rewrites its table in docs/benchmarks.md. With words, it runs the rows whose names have one of them.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import diffusers
import torch
import torch.nn.functional as F

from accelshim import accel_report, enable_accel
from accelshim.base.compare import relative_error
from accelshim.cli.contest import Samples, interleave
from accelshim.compiler.targets import native
from benchmarks import record
from benchmarks.publish import spread_of

_IMAGE, _TOKENS, _VIDEO, _AUDIO = (1, 128, 192, 192), (2, 2048, 1152), (1, 96, 5, 96, 96), (1, 256, 4096)
_CALLS = 3  # in a turn


def _indices(*shape: int, below: int) -> Callable[[], torch.Tensor]:
    return lambda: torch.randint(below, shape)


def _add_to_a_slice(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x[:, : y.shape[1]] += y
    return x[:, 0] + x[:, -1]


# The function, and for each of its arguments the shape or what makes it.
ROWS: dict[str, tuple[Any, ...]] = {
    "bilinear, 2x": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), _IMAGE),
    "bilinear, smaller": (lambda x: F.interpolate(x, (224, 224), mode="bilinear"), (4, 3, 1024, 1024)),
    "bicubic": (lambda x: F.interpolate(x, (300, 260), mode="bicubic"), _IMAGE),
    "trilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"), _VIDEO),
    "nearest, 2x": (lambda x: F.interpolate(x, scale_factor=2), _IMAGE),
    "nearest, to a size": (lambda x: F.interpolate(x, (300, 260)), _IMAGE),
    "gather": (lambda x, i: x.gather(2, i), _TOKENS, _indices(*_TOKENS, below=1152)),
    "gather of rows": (lambda x, i: x.gather(1, i.expand(-1, -1, 1152)), _TOKENS, _indices(2, 700, 1, below=1024)),
    "index_select of columns": (lambda x, i: x.index_select(2, i), _TOKENS, _indices(900, below=1152)),
    "embedding": (F.embedding, _indices(2, 2048, below=8000), (8000, 1152)),
    "scatter_add": (lambda x, i: x.scatter_add(2, i, x), _TOKENS, _indices(*_TOKENS, below=1152)),
    "reflection padding": (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), _IMAGE),
    "replication padding": (lambda x: F.pad(x, (1, 1, 1, 1, 2, 0), "replicate"), _VIDEO),
    "zero padding": (lambda x: F.pad(x, (1, 1, 1, 1)), _IMAGE),
    "cumsum": (lambda x: x.cumsum(-1), _TOKENS),
    "cumsum over tokens": (lambda x: x.cumsum(1), _TOKENS),
    "mean over channels": (lambda x: x.mean(1), _IMAGE),
    "maximum over channels": (lambda x: x.amax(1), _IMAGE),
    "normalize over channels": (lambda x: F.normalize(x, dim=1), _VIDEO),
    "softmax over channels": (lambda x: x.softmax(1), _IMAGE),
    "cast from int8": (lambda x: x.float(), lambda: torch.randint(-99, 99, _TOKENS, dtype=torch.int8)),
    "softmax": (lambda x: x.softmax(-1), _TOKENS),
    "layer norm": (lambda x: F.layer_norm(x, x.shape[-1:]), _TOKENS),
    "group norm": (lambda x: F.group_norm(x, 32), _IMAGE),
    "gelu": (F.gelu, _TOKENS),
    "transposing": (lambda x: x.mT.contiguous(), _TOKENS),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), _IMAGE),
    "max pooling": (lambda x: F.max_pool2d(x, 3, 2, 1), _IMAGE),
    "average pooling": (lambda x: F.avg_pool2d(x, 2), _IMAGE),
    "a write to a slice": (_add_to_a_slice, _TOKENS, (2, 1024, 1152)),
    "convolution, stride 2": (lambda x, w: F.conv2d(x, w, None, 2, 1), (1, 320, 64, 64), (320, 320, 3, 3)),
    "convolution, 1-d": (lambda x, w: F.conv1d(x, w, None, 1, 9, 3), _AUDIO, (256, 256, 7)),
    "convolution, 3-d": (lambda x, w: F.conv3d(x, w, None, 1, 1), _VIDEO, (96, 96, 3, 3, 3)),
    "convolution, 4 groups": (lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 4), _IMAGE, (128, 32, 3, 3)),
    "convolution, depthwise 7 x 7": (lambda x, w: F.conv2d(x, w, None, 1, 3, 1, 128), _IMAGE, (128, 1, 7, 7)),
    "convolution, depthwise 3 x 3": (lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 128), _IMAGE, (128, 1, 3, 3)),
    "convolution, transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), _IMAGE, (128, 64, 4, 4)),
    "convolution, transposed 1-d": (lambda x, w: F.conv_transpose1d(x, w, None, 4, 2), _AUDIO, (256, 128, 8)),
}


class _Op(torch.nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.zeros(1))

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(*tensors)


class Alone(diffusers.ModelMixin):
    """A model whose one region is that function."""

    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.blocks = torch.nn.ModuleList([_Op(function), _Op(function)])

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.blocks[0](*tensors)


@torch.no_grad()
def measure(name: str, rounds: int) -> dict[str, list[float]]:
    function, *makers = ROWS[name]
    tensors = [make() if callable(make) else torch.randn(make) for make in makers]
    ours = enable_accel(Alone(function), strict=True)
    got, expected = (each(*(tensor.clone() for tensor in tensors)) for each in (ours, function))
    assert relative_error(got, expected) < 1e-5

    def turn(each: Callable[..., torch.Tensor]) -> None:
        for _ in range(_CALLS):
            each(*tensors)

    in_kernels: list[float] = []

    def profiled_turn() -> None:
        with native.profile() as profile:
            turn(ours)
        in_kernels.append(sum(profile.seconds.values()))

    steps = {"eager": functools.partial(turn, function), "accelshim": functools.partial(turn, ours)}
    for step in steps.values():  # past the first calls, which set up watches and count arithmetic
        step()
    found = interleave({**steps, "kernels": profiled_turn}, rounds)
    assert not accel_report(ours).to_dict()["eager_calls"]
    seconds = [each / _CALLS for each in found["eager"].rounds]
    speed_ups = {"speed_ups": found["accelshim"], "kernel_speed_ups": Samples(in_kernels)}
    return {"eager_seconds": seconds, **{key: each.speed_ups(found["eager"]) for key, each in speed_ups.items()}}


def _cells(found: dict[str, list[float]]) -> list[str]:
    return [
        f"{median(found['eager_seconds']) * 1e3:.1f}",
        *map(spread_of, (found["kernel_speed_ups"], found["speed_ups"])),
    ]


def write_page(folder: Path) -> Path:
    lines = [[label, name, *_cells(found)] for label, name, found in record.rows_of(folder, "ops", ROWS)]
    header = ["Machine", "Op", "Eager, ms", "Its kernels", "As a whole model"]
    return record.rewrite_page(folder, {"ops": record.table(header, lines)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", default=[""])
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=record.RESULTS, help="default: benchmarks/results/")
    args = parser.parse_args()
    here = record.Record(args.out, "ops", ["torch"])
    for name in (name for name in ROWS if any(word in name for word in args.words)):
        here.rows[name] = measure(name, args.rounds)
        here.save()
        print(f"{name:32}", *_cells(here.rows[name]), flush=True)
    print(f"Wrote {here.path} and {write_page(args.out)}")


if __name__ == "__main__":
    main()
