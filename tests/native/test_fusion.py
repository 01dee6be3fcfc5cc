"""How programs are mapped onto the kernels: each fusion fires, a near miss is still right, and so is each switch."""

import math

import pytest
import torch

from accelshim.compiler.program import Output
from accelshim.compiler.targets.base import Arithmetic
from accelshim.compiler.targets.native import NativeTarget
from accelshim.compiler.targets.native.cpu import instruction_set
from tests.native.harness import FLOATS, check, kinds, load, sample, trace

HAS_PAIRS = instruction_set().pairs is not None


def linear(b, x, weight, bias=None):
    product = b.matmul(x, b.transpose(weight))
    return product if bias is None else b.add(product, bias)


def conv(b, x, weight, *bias, stride=1, padding=0, dilation=1, groups=1):
    rank = len(x.shape) - 2
    windows = zip(x.shape[2:], weight.shape[2:], strict=True)
    sizes = [(size + 2 * padding - dilation * (window - 1) - 1) // stride + 1 for size, window in windows]
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": 0}
    attrs = {name: (value,) * rank for name, value in attrs.items()}
    shape = (x.shape[0], weight.shape[0], *sizes)
    return b.emit("conv", [x, weight, *bias], x.dtype, shape, groups=groups, transposed=False, **attrs)


def group_norm(b, x, weight, bias, groups=2):
    return b.emit("group_norm", [x, weight, bias], x.dtype, x.shape, groups=groups, eps=1e-5)


def heads(b, x, count):
    return b.permute(b.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def block(b, x, gate, wq, wk, wv, wo, bias, w1, w2, w3):
    """A transformer block with AdaLN and a gated feed-forward."""
    normed = b.add(b.mul(b.emit("layer_norm", [x], x.dtype, x.shape, eps=1e-6), gate), gate)
    q, k, v = (heads(b, linear(b, normed, weight, bias), 3) for weight in (wq, wk, wv))
    mixed = b.reshape(b.permute(b.attention(q, k, v, None, 0.3, False), (0, 2, 1, 3)), x.shape)
    x = b.add(x, b.mul(gate, linear(b, mixed, wo, bias)))
    return b.add(linear(b, b.mul(b.unary("silu", linear(b, x, w1)), linear(b, x, w2)), w3), x)


def block_inputs(dtype):
    shapes = [(2, 1, 24), *[(24, 24)] * 4, (24,), (50, 24), (50, 24), (24, 50)]
    return [sample(2, 17, 24, dtype=dtype), *(sample(*s, dtype=dtype, seed=n) / 4 for n, s in enumerate(shapes))]


def resnet(b, x, scale, shift, w1, w2, shortcut, time):
    hidden = conv(b, b.unary("silu", group_norm(b, x, scale, shift)), w1, shift, padding=1)
    hidden = b.unary("silu", group_norm(b, b.add(hidden, time), scale, shift))
    return b.div(b.add(conv(b, x, shortcut), conv(b, hidden, w2, padding=1)), 2.0)


def resnet_inputs(dtype):
    shapes = [(2, 6, 9, 7), (6,), (6,), (6, 6, 3, 3), (5, 6, 3, 3), (5, 6, 1, 1), (2, 6, 1, 1)]
    return [sample(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_transformer_block_is_seven_steps(dtype):
    labels = check(block, *block_inputs(dtype), counts=(1, 3))
    if dtype is torch.bfloat16 and HAS_PAIRS:
        assert labels.pop(4).startswith("copy")  # the residual stays in float32, and products read a rounded copy
        assert labels[2].endswith("paired")
    else:
        assert "paired" not in labels[2]
    assert kinds(labels) == ["rows", "matmul", "attention", "matmul", "matmul", "matmul", "matmul"]
    assert labels[1].count(" and ") == 2
    assert labels[3].endswith("+add +mul +add")


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_resnet_block_has_no_loop(dtype):
    labels = check(resnet, *resnet_inputs(dtype), counts=(1, 3))
    copies = ["copy"] * (dtype is torch.bfloat16 and HAS_PAIRS)  # for the pointwise convolution
    assert sorted(kinds(labels)) == ["conv"] * 3 + copies + ["group_norm"] * 2
    assert sum("group_norm silu" in label for label in labels) == 2


def decode(b, q, new, cache, position):
    cache = b.index_put(cache, new, [position], 2, False)
    repeated = b.reshape(b.broadcast(b.reshape(cache, (1, 2, 1, 11, 8)), (1, 2, 3, 11, 8)), (1, 6, 11, 8))
    return [b.attention(q, repeated, repeated, b.binary("le", b.iota(11), position), 0.4, False), cache]


def decode_inputs(dtype):
    return [
        sample(1, 6, 1, 8, dtype=dtype),
        sample(1, 2, 1, 8, dtype=dtype),
        sample(1, 2, 11, 8, dtype=dtype),
        torch.tensor([4]),
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_cache_is_updated_and_read_in_place(dtype):
    labels = check(decode, *decode_inputs(dtype), updates={2: 1})
    assert kinds(labels) == ["index", "elementwise", "attention"]
    assert "x [1, 2, 11, 8]" in labels[2]


@pytest.mark.parametrize("switch", [name for name in NativeTarget.switches if name != "native_autotune"])
def test_each_switch_changes_the_plan_and_not_the_result(switch):
    def plans(**options):
        cached = check(decode, *decode_inputs(torch.float32), updates={2: 1}, **options)
        return [
            cached,
            *(
                check(f, *inputs(torch.float32), **options)
                for f, inputs in [(block, block_inputs), (resnet, resnet_inputs)]
            ),
        ]

    assert plans(disable=[switch]) != plans()


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 33, 7), (5, 1, 9), (19, 37, 1), (45, 70, 53), (3, 0, 4), (0, 3, 4)]
)
def test_matmul_layouts(m, k, n):
    def write(b, a, turned, right, batched):
        by_columns = Output(b.matmul(turned, right), (m * n, 1, m))
        stretched = b.broadcast(b.slice(a, 1, 0, min(m, 1)), a.shape)
        others = [b.matmul(b.flip(a, [1]), b.flip(right, [0])), b.matmul(stretched, b.broadcast(right, batched.shape))]
        return [
            b.matmul(a, right),
            by_columns,
            b.matmul(a, batched),
            b.transpose(b.matmul(turned, batched), 0, 1),
            *others,
        ]

    check(write, sample(2, m, k), sample(k, 2, m).permute(1, 2, 0), sample(k, 2 * n)[:, ::2], sample(2, n, k).mT)


def test_epilogues_reach_through_reshapes_and_stop_where_they_must():
    def through(b, x, weight, image):
        return b.add(b.reshape(b.transpose(linear(b, x, weight)), image.shape), image)

    def too_long(b, x, weight, image):
        product = linear(b, x, weight)
        for op in ("relu", "silu", "gelu", "gelu_tanh") * 2:
            product = b.unary(op, product)
        return product

    def near_misses(b, x, weight, image):
        first, second, third, fourth = (linear(b, b.mul(x, n), weight) for n in (2, 3, 4, 5))
        scrambled = b.add(b.reshape(third, image.shape), b.flip(image, [3]))
        return [b.div(2.0, first), b.mul(second, second), scrambled, b.div(fourth, 0.0)]

    inputs = sample(2, 12, 7), sample(5, 7), sample(2, 5, 3, 4)
    assert kinds(check(through, *inputs)) == ["matmul"]
    assert kinds(check(too_long, *inputs)) == ["matmul", "elementwise"]
    check(near_misses, *inputs)


def test_a_sibling_waits_for_what_its_epilogue_reads():
    def write(b, x, first, second):
        product = linear(b, x, first)
        return [product, b.add(linear(b, x, second), b.unary("exp", product))]

    assert kinds(check(write, sample(9, 7), sample(5, 7) / 4, sample(5, 7, seed=1))) == [
        "matmul",
        "elementwise",
        "matmul",
    ]


def test_siblings_merge_into_a_concatenation_and_not_ahead_of_what_they_overwrite():
    def joint(b, x, y, first, second):
        queries = [b.unary("exp", linear(b, item, first)) for item in (x, y)]
        return [*queries, b.cat([linear(b, y, second), linear(b, x, second)], 0)]

    def overwrite(b, x, y, first, second):
        early = b.unary("exp", linear(b, x, first))
        return [early, b.update_slice(b.unary("neg", b.cat([early, early], 0)), linear(b, x, second), 0, 1)]

    inputs = sample(9, 7), sample(9, 7, seed=1), sample(5, 7) / 4, sample(5, 7, seed=1)
    assert kinds(check(joint, *inputs)).count("matmul") == 2
    assert kinds(check(overwrite, *inputs)).count("matmul") == 2


def test_producers_write_into_a_concatenation():
    def write(b, x, y, weight):
        return b.cat([linear(b, x, weight), b.unary("exp", y)], 1)

    assert kinds(check(write, sample(2, 9, 7), sample(2, 3, 5), sample(5, 7))) == ["matmul", "elementwise"]


def test_rms_norm_and_rope_share_a_loop():
    def write(b, x, weight, cos, sin):
        x = b.reshape(x, (2, 5, 3, 8))
        normed = b.permute(b.mul(b.emit("rms_norm", [x], x.dtype, x.shape, eps=1e-6), weight), (0, 2, 1, 3))
        tables = [b.broadcast(table, normed.shape) for table in (cos, sin)]
        return b.emit("rope", [normed, *tables], x.dtype, normed.shape, interleaved=True)

    assert kinds(check(write, sample(2, 5, 24), sample(8), sample(5, 8), sample(5, 8, seed=1))) == ["rows"]


def test_upsampling_and_zero_padding_are_read_by_the_convolution():
    def write(factors, value):
        def program(b, x, weight):
            shape = (2, 3, 5 * factors[0], 4 * factors[1])
            larger = b.emit("upsample_nearest", [x], x.dtype, shape, factors=factors)
            return conv(b, b.pad(larger, (0, 0, 1, 0), (0, 0, 2, 1), value), weight, stride=2, padding=1)

        return program

    inputs = sample(2, 3, 5, 4), sample(7, 3, 3, 3)
    (label,) = check(write((2, 2), 0), *inputs)
    assert "pad upsample" in label
    assert len(check(write((2, 3), 0), *inputs)) == 2
    assert len(check(write((2, 2), 1.5), *inputs)) > 2


@pytest.mark.parametrize(
    ("x", "weight", "attrs"),
    [
        ((2, 4, 8, 6), (9, 4, 2, 2), {"stride": 2}),
        ((2, 17, 7, 6), (5, 17, 3, 3), {"stride": 2, "padding": 1}),
        ((1, 1, 1, 1), (1, 1, 1, 1), {}),
        ((1, 5, 1, 9), (3, 5, 3, 3), {"padding": 2, "dilation": 2}),
        ((2, 3, 11), (4, 3, 3), {"padding": 1}),
        ((0, 3, 4, 4), (4, 3, 3, 3), {}),
    ],
)
def test_convolutions(x, weight, attrs):
    check(lambda b, *inputs: conv(b, *inputs, **attrs), sample(*x), sample(*weight), sample(weight[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("window", "attrs"),
    [((3, 3), {"padding": 1}), ((2, 3), {"stride": 2, "dilation": 2}), ((1, 1), {}), ((5, 5), {})],
)
def test_depthwise_convolutions(window, attrs, dtype):
    def write(b, x, weight, bias):
        return b.unary("relu", conv(b, b.unary("neg", x), weight, bias, groups=19, **attrs))

    labels = check(write, *(sample(*shape, dtype=dtype) for shape in [(2, 19, 7, 6), (19, 1, *window), (19,)]))
    assert "torch" not in kinds(labels)


@pytest.mark.parametrize(
    ("image", "window", "attrs"),
    [
        ((9, 37), (7, 7), {"padding": 3}),
        ((90, 100), (3, 2), {"dilation": 2}),
        ((1, 12), (3, 3), {"padding": 2}),
        ((50,), (4,), {"padding": 3}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_depthwise_convolutions_of_planes_need_no_change_of_layout(image, window, attrs, dtype):
    def write(b, x, weight, bias):
        return b.unary("relu", conv(b, x, weight, bias, groups=3, **attrs))

    labels = check(write, *(sample(*shape, dtype=dtype) for shape in [(2, 3, *image), (3, 1, *window), (3,)]))
    assert labels[-1].startswith("conv") and labels[-1].endswith("+add +relu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pieces_of_the_same_rows_are_joined_in_one_pass(dtype):
    def write(b, x):
        return b.cat([b.flip(b.slice(x, 2, 1, 3), [2]), x, b.broadcast(b.slice(x, 2, 36, 1), (5, 77, 2))], 2)

    assert check(write, sample(5, 77, 37, dtype=dtype)) == ["index read [16170]"]


@pytest.mark.parametrize("shape", [(2, 6, 5, 7), (1, 6, 2, 40, 33)])
def test_a_group_norm_that_is_returned_is_written_by_its_statistics(shape):
    x, weight, bias = sample(*shape).contiguous() + 3, sample(6), sample(6, seed=1)
    assert check(group_norm, x, weight, bias) == [f"group_norm {list(shape)}"]
    check(lambda b, *inputs: [(y := group_norm(b, *inputs)), b.unary("silu", y), y], x, weight, bias)


def test_a_table_that_all_heads_share_is_unpacked_once():
    def write(b, x, pairs):
        cos = b.reshape(b.broadcast(b.slice(pairs, 2, 0, 1), (5, 4, 2)), (1, 5, 8))
        return b.emit("rope", [x, b.broadcast(cos, x.shape), x], x.dtype, x.shape, interleaved=True)

    assert check(write, sample(7, 5, 8), sample(5, 4, 2))[0] == "copy [40]"


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 5), (1, 6, 2, 3, 5)])
def test_group_norm_of_any_rank(shape):
    def write(b, x, weight, bias):
        return group_norm(b, x, weight, b.unary("neg", bias))

    check(write, *(sample(*size, dtype=torch.bfloat16) for size in (shape, (6,), (6,))))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 1, 1), (7, 13, 5), (3, 0, 4)])
def test_attention_layouts_and_masked_rows(queries, keys, depth, causal):
    mask = sample(queries, keys, dtype=torch.bool).clone()
    mask[0] = False

    def write(b, q, k, v, mask):
        masks = [None, mask, b.where(mask, b.constant(0.5, q.dtype), -math.inf), b.cast(mask, q.dtype)]
        return [b.transpose(b.attention(q, k, v, m, 0.5, causal)) for m in masks]

    check(
        write,
        sample(2, 4, depth, queries).mT,
        sample(2, 2, keys, depth),
        sample(1, 2, keys, 3).expand(2, -1, -1, -1),
        mask,
    )


def test_library_kernels_split_the_plan_and_are_counted():
    def write(b, x, weight, wide):
        grouped = conv(b, b.unary("exp", x), weight, groups=65)
        return [b.add(grouped, x), b.matmul(b.unary("neg", wide), wide)]

    inputs = sample(1, 130, 5, 5), sample(130, 2, 1, 1), sample(3, 3, dtype=torch.float64)
    assert kinds(check(write, *inputs)).count("torch") == 2
    assert load(trace(write, *inputs)).library_kernels == {"conv": 1, "matmul": 1}


def test_the_fusions_are_counted_by_name():
    found = load(trace(block, *block_inputs(torch.float32))).fusions
    epilogues = {"epilogue_bias": 4, "epilogue_gate": 2, "epilogue_residual": 2, "epilogue_activation": 1}
    assert found == {**epilogues, "merged_matmuls": 2}
    assert load(trace(resnet, *resnet_inputs(torch.float32))).fusions == {
        **{"conv_input_group_norm": 2, "conv_input_silu": 2},
        **{"epilogue_bias": 2, "epilogue_residual": 1, "epilogue_scale": 1},
    }
    assert not load(trace(block, *block_inputs(torch.float32)), disable=["native_epilogues", "native_siblings"]).fusions


def test_a_kernel_that_we_lack_is_counted_apart():
    def write(b, image, weight, x):
        return [conv(b, image, weight, groups=65), b.matmul(x, x)]

    executable = load(trace(write, sample(1, 130, 3, 3), sample(65, 2, 2, 2), sample(7, 7)))
    assert executable.arithmetic == Arithmetic(ours=2 * 7**3, torch_only=2 * (65 * 4) * (2 * 4))
    assert not executable.fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("length", "attrs"), [(5, {}), (23, {"padding": 3}), (12, {"stride": 2, "dilation": 2})])
def test_a_short_causal_convolution_is_a_loop(length, attrs, dtype):
    def write(b, x, weight, bias):
        return b.unary("silu", conv(b, x, weight, bias, groups=19, **attrs))

    x = sample(2, length, 19, dtype=dtype).mT
    assert "torch" not in kinds(check(write, x, sample(19, 1, 4, dtype=dtype), sample(19, dtype=dtype)))


@pytest.mark.parametrize("shape", [(2, 3, 40, 21), (1, 1, 300, 16), (1, 2, 10, 1500)])
def test_a_recurrent_state_is_read_with_no_transposing(shape):
    def write(b, state, key, value):
        new = b.add(state, b.mul(key, b.sub(value, b.reduce("sum", b.mul(state, key), [2]))))
        return [b.reduce("sum", new, [2]), new]

    inputs = sample(*shape), sample(*shape[:3], 1), sample(*shape[:2], 1, shape[3])
    labels = check(write, *inputs, updates={0: 1}, counts=(1, 3))
    assert sum("sum_rows" in label for label in labels) == 2


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", ["linear", "gpt2"])
@pytest.mark.parametrize(
    "ends", [[0, 1, 1, 2], [3, 3, 40, 150], [0, 0, 0, 0], [600, 600, 601, 630], [5, 9, 9, 9999]], ids=str
)
def test_grouped_matmul_reads_only_the_chosen_experts(ends, order, dtype):
    def write(b, x, weights, ends, bias):
        product = b.emit("grouped_matmul", [x, weights, ends], x.dtype, (x.shape[0], 21))
        return b.unary("relu", b.add(product, bias))

    rows = max(2, min(ends[-1], 630)) + 3 * (ends[0] > 0)
    weights = sample(4, 21, 38, dtype=dtype).mT if order == "linear" else sample(4, 38, 21, dtype=dtype)
    weights[[end == start for start, end in zip([0, *ends], ends, strict=False)]] = math.nan
    inputs = (
        sample(rows, 38, dtype=dtype),
        weights,
        torch.tensor(ends, dtype=torch.int32),
        sample(rows, 21, dtype=dtype),
    )
    assert check(write, *inputs, counts=(1, 3))[-1].endswith("in 4 groups +add +relu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8], ids=str)
@pytest.mark.parametrize(("length", "count"), [(1, 1), (3, 2), (8, 2), (60, 1), (128, 8), (512, 16), (333, 333)])
def test_sorting_and_top_k_pick_what_torch_picks_among_equals(length, count, dtype):
    def write(b, x):
        shape = (3, count, 20)
        return [b.emit("argsort", [x], torch.int64, shape, dim=1, descending=down) for down in (False, True)]

    x = (sample(3, length, 20) * 3).round()  # with many ties, and zeros of both signs
    if dtype.is_floating_point:
        x[0, ::5], x[1, ::3], x[2, ::7] = math.nan, math.inf, -math.inf
    assert kinds(check(write, x.to(dtype) if dtype.is_floating_point else x.long().to(dtype))).count("sort") == 2


@pytest.mark.parametrize("reads_old", [False, True])
def test_a_write_to_a_slice_copies_the_rest_only_if_its_old_values_are_needed(reads_old):
    def write(b, x, y):
        old = b.unary("neg", b.slice(x, 0, 2, 3))
        new = (
            b.update_slice(x, b.add(old, y), 0, 2)
            if reads_old
            else b.update_slice(x, b.add(b.slice(x, 0, 2, 3), y), 0, 2)
        )
        return [b.add(b.slice(new, 0, 3, 3), b.slice(x, 0, 3, 3) if reads_old else y), new]

    labels = check(write, sample(100, 7), sample(3, 7), updates={0: 1})
    assert any("[700]" in label for label in labels) == reads_old


def test_a_copy_from_before_a_write_in_place_is_not_read_after_it():
    def write(b, x, y, weight):
        before = b.reduce("sum", conv(b, x, weight, padding=2), [1])
        new = b.update_slice(x, y, 2, 0)
        return [before, conv(b, new, weight, padding=2), new]

    check(write, sample(1, 16, 16, 16), sample(1, 16, 4, 16), sample(16, 16, 5, 5), updates={0: 2})


@pytest.mark.parametrize("channels", [1, 2, 40])
def test_softmax_over_the_channels_of_a_cropped_image(channels):
    check(lambda b, x: b.emit("softmax", [x], x.dtype, x.shape, dim=1), sample(2, channels, 8, 32)[..., :16])
