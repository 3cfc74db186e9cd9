"""Rules against ONNX Runtime, on seeded attributes and opsets that ONNX's own tests lack."""

import zlib

import numpy as np
import pytest
from onnx.helper import make_node

import fissile
from fissile.errors import UnsupportedError
from tests.support.onnx_files import assert_as_peer, make_model, one_node, run, run_peer
from tests.support.ops import between, flip, pick

COUNT = 25
NODES = []
MICROSOFT = {"domain": "com.microsoft"}


def node(generate):
    NODES.append(generate)
    return generate


def normal(rng, *shape):
    return rng.standard_normal(shape).astype("float32")


def maybe(rng, value):
    return value if flip(rng) else None


def several(rng, count, low, high):
    return [between(rng, low, high) for _ in range(count)]


def window(rng, rank, dilated=True):
    kernel = several(rng, rank, 1, 3)
    found = {"kernel_shape": kernel, "strides": several(rng, rank, 1, 3)}
    if flip(rng, 0.4):
        found["strides"] = [min(pair) for pair in zip(kernel, found["strides"], strict=True)]
        return found | {"auto_pad": pick(rng, ["SAME_UPPER", "SAME_LOWER", "VALID"])}
    found["pads"] = [between(rng, 0, size - 1) for size in kernel * 2]
    return found | ({"dilations": several(rng, rank, 1, 2)} if dilated else {})


@node
def conv(rng):
    rank, groups = between(rng, 1, 3), between(rng, 1, 2)
    shape = window(rng, rank)
    x, w = (
        normal(rng, 2, 2 * groups, *several(rng, rank, 5, 8)),
        normal(rng, 6, 2, *shape["kernel_shape"]),
    )
    return one_node("Conv", x, w, maybe(rng, normal(rng, 6)), group=groups, **shape)


@node
def conv_transpose(rng):
    rank, groups = between(rng, 1, 2), between(rng, 1, 2)
    shape, extents = window(rng, rank), several(rng, rank, 4, 7)
    if "pads" in shape and flip(rng):
        shape["output_padding"] = [between(rng, 0, stride - 1) for stride in shape["strides"]]
    elif "pads" in shape:
        del shape["pads"], shape["dilations"]
        axes = zip(extents, shape["strides"], shape["kernel_shape"], strict=True)
        shape["output_shape"] = [(n - 1) * s + k - between(rng, 0, 3) for n, s, k in axes]
    x, w = normal(rng, 2, 4, *extents), normal(rng, 4, 3, *shape["kernel_shape"])
    return one_node("ConvTranspose", x, w, normal(rng, 3 * groups), group=groups, **shape)


@node
def max_pool(rng):
    rank = between(rng, 1, 3)
    x = rng.integers(-3, 3, (2, 2, *several(rng, rank, 5, 8))).astype("float32")
    flags = {"ceil_mode": between(rng, 0, 1), "storage_order": between(rng, 0, 1)}
    return one_node(
        "MaxPool", x, outputs=between(rng, 1, 2), opset=22, **flags, **window(rng, rank)
    )


@node
def average_pool(rng):
    rank = between(rng, 1, 2)
    flags = {"ceil_mode": between(rng, 0, 1), "count_include_pad": between(rng, 0, 1)}
    x = normal(rng, 1, 2, *several(rng, rank, 5, 9))
    return one_node("AveragePool", x, opset=22, **flags, **window(rng, rank, dilated=False))


@node
def resize(rng):
    x, mode = normal(rng, 1, 2, *several(rng, 2, 2, 9)), pick(rng, ["nearest", "linear", "cubic"])
    where = pick(rng, ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
    nearest = pick(rng, ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    scales = np.float32([1, 1, *(pick(rng, [0.5, 0.6, 1, 1.5, 2, 3]) for _ in range(2))])
    target = (scales,) if flip(rng) else (None, np.array([1, 2, *several(rng, 2, 1, 14)]))
    how = {"mode": mode, "coordinate_transformation_mode": where, "nearest_mode": nearest}
    return one_node("Resize", x, None, *target, **how)


@node
def early_resize(rng):
    x, mode = normal(rng, 1, 2, 5, 7), pick(rng, ["nearest", "linear"])
    opset = pick(rng, [7, 9, 10])
    scales = [1.0, 1.0, *(pick(rng, [1.0, 1.5, 2.0, 0.6 if opset == 10 else 3.0]) for _ in "hw")]
    if opset == 7:
        return one_node("Upsample", x, opset=7, mode=mode, scales=scales)
    op_type = "Upsample" if opset == 9 else "Resize"
    return one_node(op_type, x, np.float32(scales), opset=opset, mode=mode)


@node
def strided_slice(rng):
    starts, ends = (np.array(several(rng, 2, -8, 8)) for _ in range(2))
    steps = np.array([pick(rng, [1, 2, -1, -3]) for _ in range(2)])
    return one_node("Slice", normal(rng, 5, 2, 4), starts, ends, np.array([-1, 0]), steps)


@node
def pad(rng):
    pads = np.array(several(rng, 4, -1, 2))
    mode = pick(rng, ["constant", "edge", "reflect", "wrap"])
    return one_node("Pad", normal(rng, 6, 7), pads, np.float32(3), mode=mode)


@node
def recurrent(rng):
    op_type, gates = pick(rng, [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction = pick(rng, ["forward", "reverse", "bidirectional"])
    sides, steps, rows = (
        1 + (direction == "bidirectional"),
        pick(rng, [1, 4, 4, 4, 4, 260]),
        gates * 5,
    )
    lengths = rng.permutation([between(rng, 0, steps), between(rng, 1, steps)]).astype("int32")
    inputs = [
        normal(rng, steps, 2, 3),
        normal(rng, sides, rows, 3),
        normal(rng, sides, rows, 5) / 5,
    ]
    optional = [normal(rng, sides, 2 * rows), lengths, normal(rng, sides, 2, 5)]
    flags = {"clip": 1.5} if flip(rng) else {}
    if op_type == "LSTM":
        optional += [normal(rng, sides, 2, 5), normal(rng, sides, 15) / 5]
        flags["input_forget"] = between(rng, 0, 1)
    if op_type == "GRU":
        flags["linear_before_reset"] = between(rng, 0, 1)
        if flip(rng):
            flags["activations"] = ["HardSigmoid", "Softsign"] * sides
            flags["activation_alpha"], flags["activation_beta"] = [0.3, 0.1], [0.4, 0.6]
    inputs += [maybe(rng, x) for x in optional]
    outputs = 2 + (op_type == "LSTM")
    return one_node(op_type, *inputs, outputs=outputs, hidden_size=5, direction=direction, **flags)


@node
def einsum(rng):
    equations = ["bij,bjk->bik", "ij,jk,kl->li", "iij->ji", "...ij,...j", "ab,cd->dabc", "ij,ij->"]
    equation = pick(rng, [*equations, "bhid,bjd->bhij", "ijk,jl->i"])
    sizes = {letter: between(rng, 1, 4) for letter in "abcdhijkl"}
    terms = equation.split("->")[0].replace("...", "ab").split(",")
    inputs = [normal(rng, *map(sizes.get, term)) for term in terms]
    return one_node("Einsum", *inputs, equation=equation, fed=3)


@node
def scatter_of_slices(rng):
    starts = several(rng, 2, 0, 2)
    rows, columns = (
        np.arange(at, at + between(rng, 1, 2) * 2, between(rng, 1, 2)) for at in starts
    )
    indices = np.stack(np.meshgrid(rows, columns, indexing="ij"), -1)
    indices = indices[::-1] if flip(rng, 0.2) else indices
    updates = normal(rng, *indices.shape[:2], 3)
    return one_node("ScatterND", normal(rng, 6, 7, 3), indices, updates, fed=pick(rng, [1, 1, 3]))


@node
def top_k(rng):
    x = rng.integers(0, 4, (3, 6, 5)).astype("float32")
    flags = {"axis": between(rng, -2, 1), "largest": between(rng, 0, 1)}
    return one_node("TopK", x, np.array([between(rng, 1, 3)]), outputs=2, **flags)


@node
def suppression(rng):
    boxes, scores = rng.random((2, 30, 4), "float32"), rng.random((2, 3, 30), "float32")
    limits = np.array([between(rng, 0, 40)]), np.float32([0.3]), maybe(rng, np.float32([0.5]))
    centred = between(rng, 0, 1)
    return one_node("NonMaxSuppression", boxes, scores, *limits, fed=2, center_point_box=centred)


@node
def grid_sample(rng):
    mode = pick(rng, ["nearest", "linear", "cubic"])
    rank = 2 if mode == "cubic" else between(rng, 2, 3)
    x, grid = normal(rng, 2, 3, *several(rng, rank, 2, 6)), normal(rng, 2, *[3] * rank, rank)
    padding, corners = pick(rng, ["zeros", "border", "reflection"]), between(rng, 0, 1)
    return one_node(
        "GridSample", x, grid, fed=2, mode=mode, padding_mode=padding, align_corners=corners
    )


@node
def roi_align(rng):
    corners = np.sort(rng.random((4, 2, 2), "float32") * 14 - 2, 1).reshape(4, 4)
    how = pick(rng, ["half_pixel", "output_half_pixel"])
    flags = {"mode": pick(rng, ["avg", "max"]), "sampling_ratio": between(rng, 0, 2)}
    flags |= {"output_height": 3, "output_width": 4, "coordinate_transformation_mode": how}
    return one_node(
        "RoiAlign", normal(rng, 2, 3, 8, 9), corners, rng.integers(0, 2, 4), fed=3, **flags
    )


@node
def fused_products(rng):
    if flip(rng):
        name, parameters = pick(
            rng, [("Clip", [0.0, 1.0]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])]
        )
        inputs = (
            normal(rng, 1, 2, 5, 5),
            normal(rng, 3, 2, 3, 3),
            normal(rng, 3),
            maybe(rng, normal(rng, 1, 3, 3, 3)),
        )
        return one_node(
            "FusedConv", *inputs, activation=name, activation_params=parameters, **MICROSOFT
        )
    if flip(rng):
        inputs = normal(rng, 2, 3), normal(rng, 4, 3), normal(rng, 4)
        return one_node(
            "FusedGemm",
            *inputs,
            transB=1,
            activation="LeakyRelu",
            activation_alpha=0.3,
            **MICROSOFT,
        )
    flags = {
        name: between(rng, 0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")
    }
    inputs = normal(rng, 3, 3, 3, 3), normal(rng, 3, 3, 3, 3)
    return one_node("FusedMatMul", *inputs, alpha=0.5, **flags, **MICROSOFT)


@node
def fused_elementwise(rng):
    x, row = normal(rng, 2, 3, 8), normal(rng, 8)
    op_type, *rest = pick(
        rng,
        [
            ("Gelu",),
            ("QuickGelu",),
            ("BiasGelu", row),
            ("FastGelu", maybe(rng, row)),
            ("SkipLayerNormalization", x[::-1], row, row * 2, maybe(rng, -row)),
            ("SkipSimplifiedLayerNormalization", x[::-1], row, maybe(rng, -row)),
        ],
    )
    return one_node(op_type, x, *rest, **MICROSOFT)


def padding_mask(rng, tokens):
    return (np.arange(tokens) < rng.integers(1, tokens + 1, (2, 1))).astype("int32")


@node
def embedding(rng):
    tokens, segments, places = (rng.integers(0, n, (2, 5), "int32") for n in (9, 2, 7))
    tables = (normal(rng, n, 8) for n in (9, 7, 2))
    rest = normal(rng, 8), normal(rng, 8), padding_mask(rng, 5), maybe(rng, places)
    return one_node(
        "EmbedLayerNormalization", tokens, segments, *tables, *rest, outputs=2, **MICROSOFT
    )


@node
def attention(rng):
    past = between(rng, 0, 1) * 3
    mask = padding_mask(rng, 5 + past)
    mask = pick(rng, [None, mask, mask.sum(1, "int32")])
    offsets = maybe(rng, normal(rng, 2, 2, 5, 5 + past))
    flags = {"num_heads": 2, "unidirectional": between(rng, 0, 1), **MICROSOFT}
    cache = normal(rng, 2, 2, 2, past, 4) if past else None
    if flip(rng):
        inputs = normal(rng, 2, 5, 6), normal(rng, 6, 24) / 2, normal(rng, 24), mask
        inputs += (cache, None) if past else (None, offsets)
        return one_node("Attention", *inputs, outputs=2 if past else 1, **flags)
    inputs = *normal(rng, 3, 2, 5, 8), maybe(rng, normal(rng, 24)), mask, offsets
    return one_node(
        "MultiHeadAttention", *inputs, *(cache if past else ()), outputs=3 if past else 1, **flags
    )


@node
def rotary_embedding(rng):
    x = pick(rng, [normal(rng, 2, 3, 16), normal(rng, 2, 2, 3, 8)])
    places = pick(rng, [np.array([2]), rng.integers(0, 6, (2, 3))])
    flags = pick(rng, [{}, {"num_heads": 2, "rotary_embedding_dim": 4}])
    tables = normal(rng, 2, 6, 2 if flags else 4)
    return one_node(
        "RotaryEmbedding", x, places, *tables, interleaved=between(rng, 0, 1), **flags, **MICROSOFT
    )


@node
def packed_weights(rng):
    bits, depth = pick(rng, [4, 8]), pick(rng, [32, 40])
    blocks = -(-depth // 16)
    packed = rng.integers(0, 256, (5, blocks, 2 * bits), "uint8")
    zeros = maybe(rng, rng.integers(0, 256, (5, -(-blocks * bits // 8)), "uint8"))
    inputs = normal(rng, 2, 3, depth), packed, normal(rng, 5, blocks), zeros
    return one_node("MatMulNBits", *inputs, K=depth, N=5, bits=bits, block_size=16, **MICROSOFT)


@node
def eight_bit_weights(rng):
    w, w_scale = (
        rng.integers(-60, 60, (8, 24), "int8"),
        rng.random(pick(rng, [1, 24]), "float32") / 50,
    )
    w_zero, bias = np.zeros(w_scale.shape, "int8"), normal(rng, 24)
    x, x_scale, x_zero = rng.integers(0, 256, (2, 5, 8), "uint8"), np.float32(0.01), np.uint8(120)
    arguments = pick(
        rng,
        [
            ("DynamicQuantizeMatMul", normal(rng, 2, 5, 8), w, w_scale, w_zero, maybe(rng, bias)),
            ("MatMulIntegerToFloat", x, w, x_scale, w_scale, x_zero, w_zero, maybe(rng, bias)),
            ("QAttention", x, w, bias, x_scale, w_scale, padding_mask(rng, 5), x_zero, w_zero),
        ],
    )
    heads = {"num_heads": 2} if arguments[0] == "QAttention" else {}
    return one_node(*arguments, **heads, **MICROSOFT)


def test_causal_attention_needs_one_query_or_one_for_each_key():
    rng = np.random.default_rng(0)
    keys, flags = normal(rng, 2, 2, 5, 8), {"num_heads": 2, "unidirectional": 1, **MICROSOFT}
    assert_as_peer(*one_node("MultiHeadAttention", normal(rng, 2, 1, 8), *keys, **flags))
    with pytest.raises(UnsupportedError, match="differ in number"):
        run(*one_node("MultiHeadAttention", normal(rng, 2, 3, 8), *keys, **flags))


def test_a_mask_of_one_column_hides_nothing():
    rng = np.random.default_rng(0)
    inputs = normal(rng, 2, 4, 6), normal(rng, 6, 24) / 2, normal(rng, 24), np.int32([[1], [0]])
    assert_as_peer(*one_node("Attention", *inputs, num_heads=2, **MICROSOFT))


@pytest.mark.parametrize(
    ("op_type", "expected"), [("ReduceMean", 2**30 - 1), ("ReduceL2", 2**31 - 2)]
)
def test_an_integer_result_that_fits_is_right_although_its_sum_does_not(op_type, expected):
    assert run(*one_node(op_type, np.int32([2**30 - 1] * 4)))["y0"] == expected


def test_an_antialiased_blend_of_integers_is_rounded():
    x = np.random.default_rng(0).integers(0, 256, (1, 1, 9, 9), "uint8")
    exact, found = (
        run(*one_node("Resize", v, None, np.float32([1, 1, 0.6, 0.6]), mode="linear", antialias=1))
        for v in (x.astype("float32"), x)
    )
    np.testing.assert_array_equal(found["y0"], exact["y0"].round())


def test_an_early_prelu_has_a_slope_for_each_channel():
    x, slopes = np.full((1, 3, 3, 3), -1, "float32"), np.float32([1, 2, 3])
    found = run(*one_node("PRelu", x, slopes, opset=6))["y0"]
    np.testing.assert_array_equal(found, x * slopes[:, None, None])


def test_identity_passes_a_whole_sequence():
    nodes = [
        make_node("SplitToSequence", ["x"], ["rows"]),
        make_node("Identity", ["rows"], ["same"]),
        make_node("ConcatFromSequence", ["same"], ["y"], axis=1),
    ]
    feeds = {"x": np.float32([[1, 2], [3, 4]])}
    assert_as_peer(make_model(nodes, feeds), feeds)


def test_a_dynamically_quantised_lstm_is_as_near_as_its_8_bit_states_allow():
    rng = np.random.default_rng(0)
    w, r = (rng.integers(-60, 60, (2, depth, 20), "int8") for depth in (3, 5))
    scales = rng.random((2, 20), "float32") / 80, np.zeros((2, 20), "int8")
    inputs = normal(rng, 4, 2, 3), w, r, normal(rng, 2, 40), None, None, None, None, *scales * 2
    flags = {"hidden_size": 5, "direction": "bidirectional", **MICROSOFT}
    model, feeds = one_node("DynamicQuantizeLSTM", *inputs, **flags)
    np.testing.assert_allclose(run(model, feeds)["y0"], run_peer(model, feeds)["y0"], atol=1 / 128)


@pytest.mark.parametrize("generate", NODES, ids=lambda generate: generate.__name__)
def test_a_node_answers_as_onnx_runtime_does(generate):
    for seed in range(COUNT):
        rng = np.random.default_rng([zlib.crc32(generate.__name__.encode()), seed])
        model, feeds = generate(rng)
        try:
            assert_as_peer(model, feeds)
        except Exception as error:
            error.add_note(f"seed {seed}: {model.opset_import[0]} {model.graph.node[0]}")
            raise


def test_softplus_keeps_its_digits_far_below_zero():
    model, feeds = one_node("Softplus", np.linspace(-60, 20, 200, dtype="f"))
    expected = np.logaddexp(0, feeds["x0"].astype("d"))
    for results in (run(model, feeds), fissile.compile(model, threads=1).run(feeds)):
        np.testing.assert_allclose(results["y0"], expected, rtol=1e-5)
