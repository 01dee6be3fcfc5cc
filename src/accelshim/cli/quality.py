"""How far a lossy precision moves a model's result: KL divergence for text, and PSNR for pictures."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from PIL import Image


def mean_kl(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """KL(reference || logits) in nats, over the last dimension, as a mean over the tokens."""
    ours, theirs = (x.cpu().double().log_softmax(-1) for x in (logits, reference))
    return float(torch.where(theirs > -math.inf, theirs.exp() * (theirs - ours), 0).sum(-1).mean())


def psnr(picture: Any, reference: Any) -> float:
    """In dB, of two pictures or two lists of frames."""
    squared = np.mean((np.asarray(picture, np.float64) - np.asarray(reference, np.float64)) ** 2)
    return 10 * math.log10(255**2 / squared) if squared else math.inf


def side_by_side(left: Any, right: Any) -> Any:
    """Two pictures as one, or two lists of frames as one list."""
    if isinstance(left, list):
        return list(map(side_by_side, left, right))
    return Image.fromarray(np.concatenate([np.asarray(left), np.asarray(right)], 1))
