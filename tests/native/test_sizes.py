"""One binary for a program with symbolic sizes, run at several of them."""

import dataclasses
import math

import pytest
import torch

from accelshim.compiler.program import Sym
from accelshim.compiler.targets.base import NeedsSizesError
from accelshim.compiler.targets.native import NativeTarget, cpu
from tests.native.harness import A, B, C, check_sizes, context, kinds, sample, symbolic_plans, trace_symbolic

SIZES = [(2, 5, 3), (1, 1, 1), (3, 40, 17), (1, 33, 2), (2, 0, 3), (0, 4, 1)]


def load_any_size(program):
    target, told = NativeTarget(), context()
    return target.load_any_size(target.build(program, told), program, told)


def linear(b, x, weight):
    return b.matmul(x, b.transpose(weight))


def heads(b, x, count):
    return b.transpose(b.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 1, 2)


def merged(b, x):
    return b.reshape(b.transpose(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def conv(b, x, weight, stride=1, padding=1, groups=1, transposed=False):
    reach = weight.shape[2] - 2 * padding
    sizes = [(size - 1) * stride + reach if transposed else (size - reach) // stride + 1 for size in x.shape[2:]]
    settings = {"stride": (stride,) * 2, "padding": (padding,) * 2, "dilation": (1, 1), "output_padding": (0, 0)}
    shape = (x.shape[0], weight.shape[transposed], *sizes)
    return b.emit("conv", [x, weight], x.dtype, shape, **settings, groups=groups, transposed=transposed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_block_has_one_plan_with_all_its_fusions(dtype):
    def block(b, x, text, gate, *weights):
        normed = b.mul(b.emit("layer_norm", [x], x.dtype, x.shape, eps=1e-5), gate)
        q, k, v = (heads(b, linear(b, normed, weight), 2) for weight in weights[:3])
        k, v = (b.cat([heads(b, text, 2), part], 2) for part in (k, v))
        mixed = linear(b, merged(b, b.attention(q, k, v, None, 0.25, False)), weights[3])
        return b.add(b.mul(b.unary("gelu", mixed), gate), x)

    program = trace_symbolic(block, (A, B, 32), (A, C, 32), (A, 1, 32), *[(32, 32)] * 4, dtype=dtype)
    labels = check_sizes(program, *SIZES)
    assert symbolic_plans(program) == [labels]
    assert labels[-1] == "matmul [s0*s1, 32] x 32 +gelu +mul +add"
    if dtype is torch.float32:
        assert kinds(labels) == ["rows", "matmul", "copy", "copy", "attention", "matmul"]


def test_a_norm_and_upsampling_are_done_as_a_convolution_reads():
    def block(b, x, scale, shift, weight):
        x = b.unary("silu", b.emit("group_norm", [x, scale, shift], x.dtype, x.shape, groups=4, eps=1e-5))
        return conv(
            b, b.emit("upsample_nearest", [conv(b, x, weight)], x.dtype, (A, 16, 2 * B, 2 * C), factors=(2, 2)), weight
        )

    labels = check_sizes(trace_symbolic(block, (A, 16, B, C), (16,), (16,), (16, 16, 3, 3)), *SIZES[:4], SIZES[-1])
    assert [label.split("]")[-1] for label in labels if label.startswith("conv")] == [" group_norm silu", " upsample"]


@pytest.mark.parametrize(
    ("weight", "settings", "plans"),
    [
        ((16, 16, 3, 3), {"stride": 2}, 2),  # the weight is laid out anew only for many pixels
        ((16, 1, 3, 3), {"groups": 16}, 2),  # the planar kernel needs long rows
        ((8, 8, 1, 1), {"groups": 2, "padding": 0}, 1),
        ((16, 8, 2, 2), {"stride": 2, "padding": 0, "transposed": True}, 1),
    ],
)
def test_convolutions(weight, settings, plans):
    program = trace_symbolic(lambda b, x, weight: conv(b, x, weight, **settings), (A, 16, B, C), weight)
    check_sizes(program, *SIZES[:4], SIZES[-1])
    assert len(symbolic_plans(program)) == plans


def test_a_grouped_convolution_with_symbolic_filters():
    check_sizes(trace_symbolic(lambda b, x, w: conv(b, x, w, groups=2), (1, 4, B, 5), (2 * A, 2, 3, 3)), *SIZES[:3])


def decoder(layers):
    """Each layer appends B tokens to the C in its cache, which has room for 64. The heads of a cache are repeated."""

    def write(b, x, *rest):
        changed = []
        for layer in range(layers):
            *weights, keys, values = rest[6 * layer : 6 * layer + 6]
            q, k, v = (heads(b, linear(b, x, w), w.shape[0] // 8) for w in weights[:3])
            changed += [b.update_slice(keys, k, 2, C), b.update_slice(values, v, 2, C)]
            k, v = (
                b.reshape(b.broadcast(b.reshape(y, (A, 2, 1, B + C, 8)), (A, 2, 2, B + C, 8)), (A, 4, B + C, 8))
                for y in changed[-2:]
            )
            x = b.add(x, linear(b, merged(b, b.attention(q, k, v, None, 0.3, False)), weights[3]))
        return [*changed, x]

    cache = (A, 2, B + C, 8), (1024, 512, 8, 1)
    layer = [(32, 32), (16, 32), (16, 32), (32, 32), cache, cache]
    updates = {5 + 6 * (n // 2) + n % 2: n for n in range(2 * layers)}
    return trace_symbolic(write, (A, B, 32), *layer * layers, updates=updates)


def test_a_cache_grows_in_place_and_attention_reads_it_there():
    labels = check_sizes(decoder(2), (2, 1, 7), (1, 1, 63), (3, 20, 0), (1, 1, 0))
    assert kinds(labels) == ["matmul", "copy", "copy", "attention", "matmul"] * 2
    assert {label for label in labels if label.startswith("copy")} == {"copy [16*s0*s1]"}
    assert "attention [s0, 4, s1, 8] x [s0, 2, s1 + s2, 8]" in labels


def test_a_cache_whose_old_part_is_read_first_is_still_written_in_place():
    def write(b, cache, x, weight):
        pending = linear(b, x, weight)
        changed = b.update_slice(cache, b.mul(x, b.reduce("sum", b.slice(cache, 0, 0, A), [0])), 0, A)
        return [changed, b.add(pending, b.reduce("max", changed, [0]))]

    labels = check_sizes(trace_symbolic(write, (A + B, 8), (B, 8), (8, 8), updates={0: 0}), *SIZES[:4])
    assert "copy" not in kinds(labels)


def test_later_ops_read_an_output_where_it_lies():
    def write(b, x, weight):
        keys = linear(b, x, weight)
        return [keys, b.attention(*(heads(b, part, 2) for part in (x, keys, keys)), None, 0.3, True)]

    assert kinds(check_sizes(trace_symbolic(write, (A, B, 16), (16, 16)), *SIZES)) == ["matmul", "attention"]


def test_sizes_that_are_equal_without_looking_it_cost_no_copy():
    def write(b, image, bias):
        patches = b.permute(b.reshape(image, (3, A // 2, 2, B // 2, 2)), (1, 3, 0, 2, 4))
        patches = b.reshape(patches, (A // 2 * (B // 2), 12))
        return b.emit("add", [b.unary("tanh", patches), bias], image.dtype, patches.shape)

    program = trace_symbolic(write, (3, A, B), (C + 1, 12))
    assert kinds(check_sizes(program, (2, 2, 0), (4, 6, 5), (10, 2, 4))) == ["elementwise"]
    at = load_any_size(program)
    assert at((4, 6, 4)) is None and at((5, 6, 5)) is None


def test_numbers_that_follow_from_sizes():
    def write(b, x):
        def constant(text, dtype):
            return b.cast(b.emit("constant", (), dtype, (), value=Sym(text)), x.dtype)

        scaled = b.mul(b.add(x, constant("s0 - 7", torch.int32)), constant("1 / sqrt(s1)", x.dtype))
        listed = b.emit("literal", (), x.dtype, (3,), values=(Sym("s2"), -math.inf, 0.5))
        mixed = b.attention(x, x, x, None, Sym("0.5 / s1"), False)
        padded = b.pad(x, (0, 0, C - 1, 0), (0, 0, A % 2, C - 1), Sym("s1 / 4"))
        positions = b.slice(b.iota(B + C), 0, C, B)
        return [b.mul(scaled, constant("s1 > 4", torch.bool)), listed, mixed, padded, positions]

    check_sizes(trace_symbolic(write, (A, 2, B, 8)), *SIZES[:4])


def test_torch_runs_between_stages_and_sorts_long_rows():
    def write(b, x):
        order = b.emit("argsort", [b.unary("tanh", x)], torch.int64, x.shape, dim=1, descending=False)
        wide = b.cast(b.slice(x, 1, B - 1, 1), torch.float64)
        return [b.add(order, 1), b.matmul(wide, b.transpose(wide))]

    program = trace_symbolic(write, (A, B))
    check_sizes(program, *SIZES[:4], (1, 17000, 1))
    assert [("torch argsort" in labels, "sort" in kinds(labels)) for labels in symbolic_plans(program)] == [
        (True, False),
        (False, True),
    ]


def q4_0(rows, columns):
    data = torch.randint(256, (rows, columns // 32, 18), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    data[..., :2] = torch.tensor([0.01], dtype=torch.float16).view(torch.uint8)
    return data.flatten(1)


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_packed_weights_take_the_kernel_that_a_build_for_those_rows_takes(precision):
    """The forms sum in different orders, so equal bits show that it is the same one."""
    if precision == "int8" and not cpu.integer_dot():
        pytest.skip("this CPU has no integer kernels")

    def write(b, x, data, cache):
        y = linear(b, x, b.emit("unpack", [data], x.dtype, (48, 128), format="q4_0", in_half=False))
        return [b.update_slice(cache, y, 0, 1), b.unary("tanh", y)]

    program = trace_symbolic(write, (A, 128), data := q4_0(48, 128), (A + 1, 48), updates={2: 0})
    assert len(symbolic_plans(program, precision)) == (2 if precision == "int8" else 1)
    target, told = NativeTarget(), dataclasses.replace(context(), precision=precision)
    at = target.load_any_size(target.build(program, told), program, told)
    for rows in (1, 2, 3, 8, 9, 32, 33):
        fixed = program.specialize((rows, 1, 1))
        executables = at((rows, 1, 1)), target.load(target.build(fixed, told), fixed, told)
        ours, theirs = (each.run([sample(rows, 128), data, sample(rows + 1, 48)])[0] for each in executables)
        assert torch.equal(ours, theirs) and ours.abs().mean() > 0.1, rows


def test_sizes_at_which_a_slice_is_out_of_bounds_are_refused():
    at = load_any_size(trace_symbolic(lambda b, x: b.unary("neg", b.slice(x, 0, A, B)), (16,)))
    assert at((6, 10, 0)) is not None
    assert at((7, 10, 0)) is None and at((-1, 4, 0)) is None


def test_a_window_of_symbolic_size_needs_a_build_for_each():
    program = trace_symbolic(lambda b, x, w: conv(b, x, w, 2, 0, transposed=True), (1, 4, 5, 5), (4, 4, A, A))
    with pytest.raises(NeedsSizesError, match="as a number"):
        load_any_size(program)
