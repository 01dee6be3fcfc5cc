"""The program itself: its text, its verifier and its stored form."""

import dataclasses
import json
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from accelshim.base.errors import CompileError
from accelshim.compiler import arithmetic
from accelshim.compiler.program import Input, Op, Origin, Output, Program, Sym, Value, serialize
from accelshim.compiler.program.builder import Builder
from accelshim.compiler.program.ops import SIGNATURES
from accelshim.compiler.program.verify import verify
from tests.lowering.harness import lowered

F32, I64 = torch.float32, torch.int64


def step(x, weight, cache, position):
    keys = F.linear(F.rms_norm(x, (4,), eps=1e-6), weight)
    cache.index_copy_(0, position, keys)
    return F.silu(keys) * 0.5


def example():
    return lowered(step, torch.randn(1, 4), torch.randn(3, 4), torch.zeros(8, 3), torch.tensor([2])).program


def test_golden_text():
    assert example().text == (
        """\
input %0: float32[1, 4] strides [4, 1]
input %1: float32[3, 4] strides [4, 1]
input %2: float32[8, 3] strides [3, 1]
input %3: int64[1] strides [1]
%4: float32[1, 4] = rms_norm(%0, eps=1e-06)
%5: float32[4, 3] = permute(%1, dims=(1, 0))
%6: float32[1, 3] = matmul(%4, %5)
%7: float32[8, 3] = index_put(%2, %6, %3, accumulate=False, axis=0, wrap=False)
%8: float32[1, 3] = silu(%6)
%9: float32[] = constant(value=0.5)
%10: float32[1, 3] = mul(%8, %9)
update %2 <- %7
output %10 strides [3, 1]
"""
    )
    assert arithmetic.of_program(example()) == 2 * 4 * 3


def test_the_text_tells_apart_what_computes_differently():
    functions = [lambda x: x * 0.0, lambda x: x * -0.0, lambda x: x * 0.1, lambda x: x * math.nextafter(0.1, 1)]
    assert len({lowered(function, torch.ones(3)).program.digest for function in functions}) == len(functions)


def test_the_builder_shares_repeats_and_drops_dead_ops():
    b = Builder()
    x = b.input(F32, (2, 3))
    b.unary("sin", x)
    total = b.add(b.unary("exp", x), b.unary("exp", b.transpose(b.transpose(x))))
    assert [op.kind for op in b.finish([total]).ops] == ["exp", "add"]


def single(kind, operands, result, **attrs):
    """A program of one op. A type is a shape, for float32, or a dtype and a shape."""
    types = [item if item and isinstance(item[0], torch.dtype) else (F32, item) for item in (*operands, result)]
    *values, made = (Value(number, *pair) for number, pair in enumerate(types))
    inputs = tuple(Input(value, (1,) * len(value.shape)) for value in values)
    return Program(inputs, (Op(kind, tuple(values), attrs, (made,), Origin("blocks.0", "model.py:7")),), ())


CONV = {"stride": (1,), "padding": (0,), "dilation": (1,), "groups": 1, "transposed": False, "output_padding": (0,)}
PLACE = {"dim": 0, "start": 2, "step": 1}
WRONG = [
    (single("frobnicate", [(2,)], (2,)), "no such op"),
    (single("add", [(2,)], (2,)), "its operands are"),
    (single("softmax", [(2,)], (2,)), "its attributes are"),
    (single("add", [(2,), (3,)], (2,)), "result's shape"),
    (single("add", [(2,), (I64, (2,))], (2,)), "dtypes differ"),
    (single("exp", [(I64, (2,))], (I64, (2,))), "floats only"),
    (single("where", [(2,), (2,), (2,)], (2,)), "must be bool"),
    (single("neg", [(torch.complex64, (2,))], (torch.complex64, (2,))), "pairs of reals"),
    (single("literal", [], (3,), values=(1.0, 2.0)), "number of values"),
    (single("reshape", [(2, 3)], (7,)), "sizes differ"),
    (single("permute", [(2, 3)], (2, 2), dims=(0, 0)), "no permutation"),
    (single("broadcast", [(2, 3)], (4, 3)), "shape should be"),
    (single("slice", [(4,)], (3,), **PLACE), "out of bounds"),
    (single("update_slice", [(4,), (3,)], (4,), **PLACE), "out of bounds"),
    (single("cat", [(2, 3), (2, 4)], (4, 3), dim=0), "a part is unlike"),
    (single("cat", [(2,), (2,)], (5,), dim=0), "shape should be"),
    (single("pad", [(4,)], (3,), low=(-1,), high=(0,), value=0), "negative"),
    (single("reduce", [(0,)], (1,), how="max", dims=(0,)), "nothing to choose from"),
    (single("cumsum", [(2,)], (2,), dim=1), "dimension is wrong"),
    (single("argsort", [(2,)], (I64, (3,)), dim=0, descending=False), "out of bounds"),
    (single("index", [(4,), (2,)], (2,), axis=0, wrap=False), "int32 or int64"),
    (single("index_put", [(4,), (3,), (I64, (2,))], (4,), axis=0, wrap=False, accumulate=False), "do not fit"),
    (single("matmul", [(2, 3), (4, 5)], (2, 5)), "do not fit"),
    (single("grouped_matmul", [(2, 3), (4, 3, 5), (I64, (3,))], (2, 5)), "do not fit"),
    (single("conv", [(1, 2, 8), (4, 3, 3)], (1, 4, 6), **CONV), "channels do not fit"),
    (single("conv", [(1, 2, 8), (4, 2, 3)], (1, 4, 8), **CONV), "shape should be"),
    (single("attention", [(1, 3, 2, 4), *[(1, 2, 5, 4)] * 2], (1, 3, 2, 4), scale=1.0, causal=False), "do not divide"),
    (single("group_norm", [(1, 3, 2), (3,), (3,)], (1, 3, 2), groups=2, eps=0.1), "do not divide"),
    (single("rope", [(3,)] * 3, (3,), interleaved=True), "must be even"),
]


@pytest.mark.parametrize(("program", "complaint"), WRONG, ids=[program.ops[0].kind for program, _ in WRONG])
def test_the_verifier_refuses_a_wrong_op(program, complaint):
    with pytest.raises(CompileError, match=complaint):
        verify(program)


def test_the_verifier_refuses_wrong_wiring_and_says_where():
    good = example()
    (value, _), (target, new) = good.outputs[0], good.updates[0]
    for changes, complaint in [
        ({"ops": good.ops[::-1]}, "not defined before its use"),
        ({"ops": good.ops + good.ops[-1:]}, "defined twice"),
        ({"outputs": (Output(value, (6, 2)),)}, "not dense"),
        ({"updates": ((new, new),)}, "only an input"),
        ({"updates": ((target, value),)}, "type differs"),
        ({"ops": (), "inputs": single("neg", [(2,)], (3,)).inputs, "updates": ()}, "output %10"),
    ]:
        with pytest.raises(CompileError, match=complaint):
            verify(dataclasses.replace(good, **changes))
    with pytest.raises(CompileError, match=r"`%1: float32\[3\] = neg\(%0\)` \(blocks.0 model.py:7\)"):
        verify(single("neg", [(2,)], (3,)))


def test_symbolic_sizes_are_checked_once_they_are_numbers():
    program = dataclasses.replace(single("slice", [(Sym("s0"),)], (Sym("s0 // 2"),), **PLACE), symbols=("s0",))
    verify(program)
    verify(program.specialize([6]))
    assert "%1: float32[3] = slice(%0, dim=0, start=2, step=1)" in program.specialize([6]).text
    with pytest.raises(CompileError, match="out of bounds"):
        verify(program.specialize([2]))


def test_the_stored_form_keeps_every_kind_of_attribute():
    args = (
        ("%", 0),
        None,
        True,
        -0.0,
        math.inf,
        2**63,
        1j,
        "é",
        Sym("2*s0"),
        I64,
        torch.channels_last,
        torch.device("cpu"),
    )
    attrs = dict.fromkeys(SIGNATURES["call"].attrs.split(), ()) | {"args": args, "role": "library"}
    for program in (example(), single("call", [(Sym("s0"),)], (2,), **attrs)):
        again = serialize.loads(serialize.dumps(program))
        assert (again, again.text) == (program, program.text)
        assert [op.origin for op in again.ops] == [op.origin for op in program.ops]


def test_a_newer_format_is_refused():
    with pytest.raises(CompileError, match=r"has format 2.*Upgrade"):
        serialize.loads(json.dumps({**json.loads(serialize.dumps(example())), "format": 2}))


STORED = serialize.dumps(single("slice", [(Sym("s0"),)], (2,), **PLACE))


@pytest.mark.parametrize("text", ["", "[]", "{}", b"\xff\x00", STORED[:-9], STORED.replace("float32", "load")])
def test_damage_is_refused(text):
    with pytest.raises(CompileError, match="damaged"):
        serialize.loads(text)


@settings(max_examples=300)
@given(st.integers(0, len(STORED) - 1), st.sampled_from(["", "0", "-", '"', "[]", "null", "9", "]", ","]))
def test_a_changed_character_gives_our_error_or_a_program_that_can_be_stored(place, new):
    try:
        program = serialize.loads(STORED[:place] + new + STORED[place + 1 :])
        verify(program)
    except CompileError:
        return
    assert serialize.loads(serialize.dumps(program)) == program


def test_a_stored_size_is_arithmetic_and_nothing_else():
    program = serialize.loads(STORED.replace('"s0"', '"print(1)"').replace('"symbols":[]', '"symbols":["s0"]'))
    with pytest.raises(CompileError, match="not plain arithmetic"):
        program.specialize([4])
