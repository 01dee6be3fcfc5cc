"""torch's own samples for every lowered op. CI takes a seeded few of each; TEST_ALL_SAMPLES=1, all in float32."""

import dataclasses
import functools
import re
from pathlib import Path

import pytest
import torch

from accelshim.base.errors import CompileError
from accelshim.compiler.lowering.complex_numbers import COMPLEX_RULES
from accelshim.compiler.lowering.registry import RULES
from tests.lowering.harness import EVERYTHING, mismatches
from tests.lowering.samples import OP_INFOS, lowered_sample, samples
from tests.releases import older_than

NAMES = [
    name if name in OP_INFOS else f"nn.functional.{name}"
    for name in Path(__file__).with_name("op_infos.txt").read_text().split()
    if name != "native_group_norm" or name in OP_INFOS  # torch 2.11 has no samples for it
]
BATCHES = 24 if EVERYTHING else 4  # each is one build

# A sample may stay uncompiled only with one of these in its reason, and the words say why that is no gap in a rule.
SKIPS = {
    "native_dropout": "attention with dropout draws random numbers, which only torch's kernel draws as eager does",
    "_with_indices": "pooling that also returns its indices is another op, with no lowering",
    "nll_loss2d_forward": "the loss over images is another op, with no lowering",
    "embedding_renorm": "max_norm rewrites the table with another op, with no lowering",
    "scatter.reduce|scatter.value_reduce": "the deprecated reduce= argument selects other overloads",
    "searchsorted.Scalar": "searching for a Python number is another overload",
    "not floats of one dtype": "convolution of integers",
    "depends on the data .aten.index.Tensor": "indexing with a mask gives a shape that depends on the data",
    "it takes its range from the data": "histc with min == max",
    "depends on how memory is laid out": "as_strided with an explicit offset may read outside its argument",
}

# Samples that compile, and are not compared on one target.
NOT_COMPARED = {
    "stablehlo topk torch.(int64|bool) ": "they hold equal values, and which of those topk picks is not specified",
    "torch .*scaled_dot_product_attention torch.float32 sample 21$": "at its large scores, two of torch's own kernels "
    "differ by 3e-5, and we reach the other one",
}

# Ops of which torch has no sample that reaches the rule. Their rows in rows.py are their only test.
WITHOUT_SAMPLES = {
    "accelshim": "our own fused ops",
    "_grouped_mm": "it has no OpInfo",
    "aten.norm$|_neg_view|_unsafe_index|__lshift__|__rshift__": "internal spellings, with no OpInfo",
    "bitwise_(left|right)_shift": "the samples shift by tensors, and only shifts by a number are lowered",
    "reshape|detach": "only a pass leaves them in a graph",
}
if older_than("torch", "2.13"):
    WITHOUT_SAMPLES["as_strided"] = "none of the samples that we take there is lowered"


def counts(name):
    """How many samples to take of each dtype. None means all."""
    if name in ("conj", "conj_physical", "view_as_real"):
        return {torch.complex64: None}
    if EVERYTHING:
        return {torch.float32: None, torch.int64: 3, torch.bool: 2}
    if re.search(r"pad\.(reflect|replicate)$|nearest", name):  # the rank of a sample decides which op it reaches
        return {torch.float32: None}
    if re.search(r"max_pool|scatter$", name):  # many of their samples are skipped
        return {torch.float32: 8}
    return {torch.float32 if OP_INFOS[name].supports_dtype(torch.float32, "cpu") else torch.int64: 2}


@functools.cache
def batch(number):
    """The cases that lowered whole, and the reason of each that did not."""
    cases, reasons = [], {}
    for name in NAMES[number::BATCHES]:
        for dtype, most in counts(name).items():
            for at, sample in samples(name, dtype, most):
                try:
                    case = lowered_sample(name, dtype, at, sample)
                except CompileError as error:
                    reasons[f"{name} {dtype} sample {at}"] = str(error)
                    continue
                if case.calls:
                    reasons[case.name] = ", ".join(case.calls)
                else:
                    cases.append(zeroed(case) if "empty" in name else case)
    return cases, reasons


def zeroed(case):
    """Eager leaves new memory as it finds it. We give zeros."""
    return dataclasses.replace(case, expected=[torch.zeros_like(case.expected[0]), *case.expected[1:]])


@pytest.mark.parametrize("number", range(BATCHES))
@pytest.mark.parametrize("target", ["native", "stablehlo", "torch"])
def test_samples_match_eager(target, number):
    cases = [case for case in batch(number)[0] if not re.match("|".join(NOT_COMPARED), f"{target} {case.name}")]
    if target == "stablehlo" and not EVERYTHING:
        cases = list({case.name.split()[0]: case for case in reversed(cases)}.values())
    assert not mismatches(target, cases)


def test_every_skip_has_a_reason():
    reasons = {name: reason for number in range(BATCHES) for name, reason in batch(number)[1].items()}
    assert not {name: reason for name, reason in reasons.items() if not re.search("|".join(SKIPS), reason)}


def test_every_lowered_op_has_samples():
    cases = [case for number in range(BATCHES) for case in batch(number)[0]]
    reached = {getattr(op, "overloadpacket", None) for case in cases for op in case.overloads}
    missed = {str(op.overloadpacket) for op in (*RULES, *COMPLEX_RULES) if not isinstance(op, str)} - set(
        map(str, reached)
    )
    assert not sorted(name for name in missed if not re.search("|".join(WITHOUT_SAMPLES), name))
