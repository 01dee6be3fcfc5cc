"""The requests that every contender in serving is given."""

from __future__ import annotations

import dataclasses
import itertools
import random
import re
from typing import Any

SLOTS, SLOT_TOKENS = 16, 512  # what a peer makes room for
Prompts = list[list[int]]


@dataclasses.dataclass(frozen=True)
class Load:
    lengths: tuple[int, ...]  # of the prompts
    new_tokens: int

    def prompts(self, tokenizer: Any, seed: int) -> Prompts:
        """Random whole words, so that no two share a prefix and their text gives the same tokens again."""
        words = sorted(index for word, index in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]{3,}", word))
        draw = random.Random(seed)
        return [draw.choices(words[:2000], k=length) for length in self.lengths]

    def arrivals(self, mean_gap: float, seed: int) -> list[float]:
        """Seconds from the start: a Poisson process, scaled so that every seed gives the same rate."""
        draw = random.Random(seed)
        times = [0.0, *itertools.accumulate(draw.expovariate(1) for _ in self.lengths[1:])]
        return [time / times[-1] * mean_gap * (len(times) - 1) for time in times]


FULL = Load((212, 30, 345, 96, 158, 400, 54, 263, 120, 189, 41, 310, 75, 237, 138, 227), 48)
WARM_UP = Load((24,) * SLOTS, 3)
TINY = Load((12, 5, 9), 4)
