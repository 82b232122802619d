"""What is fused, and that whole models compute what ONNX Runtime does."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

from tests.kernels.onnx.graphs import Graph, assert_matches_onnx_runtime, bert, compiled, conv_bn, mobilenet, resnet
from tilewright.kernels.onnx.network import network_of, read_network
from tilewright.kernels.space.rewrites import possible_rewrites


def titles(network):
    return [(workload.name.partition("(")[0], count) for workload, count in network.workloads()]


def checked(model, shapes=None, threads=1, **inputs):
    network = network_of(model, shapes or {})
    assert not network.gaps
    rng = np.random.default_rng(1)
    inputs = {name: rng.standard_normal(x.shape).astype(x.dtype) for name, x in network.inputs.items()} | inputs
    assert_matches_onnx_runtime(model, compiled(network, threads)(**inputs), inputs)
    return network


def test_a_resnet_has_a_kernel_for_each_convolution_and_no_batch_norms():
    assert titles(checked(resnet(), threads=2)) == [
        ("Conv+Relu", 1),
        ("MaxPool", 1),
        ("Conv+Relu", 2),
        ("Conv+Add+Relu", 2),
        ("Conv", 1),
        ("Conv+Add+Relu", 1),
        ("GlobalAveragePool", 1),
        ("Gemm", 1),
    ]


def test_the_search_may_rewrite_a_3x3_convolution():
    workloads = [workload for workload, _ in network_of(resnet(), {}).workloads()]
    assert [possible_rewrites(each) for each in workloads if "3x3x8x8" in each.name] == [("winograd",)] * 2


def test_a_mobilenet_fuses_its_activations():
    assert [title for title, _ in titles(checked(mobilenet()))] == [
        "Conv+HardSwish",
        "Conv+Clip",
        "Conv+Sigmoid+Mul",
        "ReduceMean",
        "Conv+HardSigmoid",
        "Mul",
        "Conv+Add",
        "Copy",  # back from channels-last
    ]


def test_an_encoder_runs_no_kernel_for_shapes_or_heads():
    ids, mask = np.arange(-3, 19).reshape(2, 11), np.int64(np.arange(11) < [[11], [6]])

    network = checked(bert(), {"batch": 2, "sequence": 11}, ids=ids, mask=mask)

    assert titles(network) == [
        ("Cast+Sub+Mul", 1),
        ("Gather+Add+LayerNormalization", 1),
        ("MatMul+Add", 6),
        ("Attention", 2),
        ("MatMul+Add+Add", 2),
        ("LayerNormalization", 4),
        ("MatMul+Add+Gelu", 2),
        ("MatMul+Add+Add", 2),
    ]
    for workload, _ in network.workloads():
        if workload.name.startswith("MatMul"):
            assert workload.outputs[0].shape[:-1] == (22,) and len(workload.constants) == 2


def test_a_vision_transformer_block_with_joint_projections():
    g = Graph(opset=20)
    patches = g.Conv(g.input("image", [1, 3, 8, 12]), g.weights(16, 3, 4, 4), strides=[4, 4])
    x = g.Concat(g.weights(1, 1, 16), g.Transpose(g.Reshape(patches, [1, 16, -1]), perm=[0, 2, 1]), axis=1)
    joint = g.MatMul(g.LayerNormalization(x, g.weights(16), g.weights(16)), g.weights(16, 48))
    heads = g.Transpose(g.Reshape(joint, [1, 7, 3, 2, 8]), perm=[2, 0, 3, 1, 4])
    q, k, v = (g.Gather(heads, part) for part in range(3))
    weights = g.Softmax(g.MatMul(g.Mul(q, 0.6), g.Mul(g.Transpose(k, perm=[0, 1, 3, 2]), 0.6)))
    mixed = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), v)
    x = g.Add(x, g.Gelu(g.MatMul(g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [1, 7, 16]), g.weights(16, 16))))

    names = [title for title, _ in titles(checked(g.model(g.Gather(x, 0, axis=1))))]

    assert names == ["Conv", "Concat", "LayerNormalization", "MatMul", "Attention", "MatMul+Gelu+Add", "Copy"]


def test_channels_last_maps_are_flattened_joined_and_shuffled_in_onnx_order():
    g = Graph()
    x = g.input("x", [2, 4, 5, 6])
    left, right = g.Split(conv_bn(g, x, 4, 6, 3, group=2), axis=1, outputs=2)
    joined = g.Concat(g.AveragePool(left, kernel_shape=[3, 3], pads=[1] * 4), x, g.Relu(right), axis=1)
    shuffled = g.Reshape(g.Transpose(g.Reshape(joined, [2, 2, 5, 5, 6]), perm=[0, 2, 1, 3, 4]), [2, 10, 5, 6])
    y = g.Conv(g.Pad(shuffled, [0, 0, 1, -1, 0, 0, 0, 2]), g.weights(3, 10, 2, 2), dilations=[2, 1])
    checked(g.model(g.Gemm(g.Flatten(y), g.weights(3 * 4 * 6, 5))))


def test_a_value_that_is_needed_elsewhere_is_neither_folded_nor_fused_away():
    g = Graph()
    conv = g.Conv(g.input("x", [1, 2, 4, 4]), g.weights(3, 2, 1, 1))
    normal = g.BatchNormalization(conv, *(1 + g.weights(3) ** 2 for _ in range(4)))
    network = checked(g.model(conv, normal, g.Relu(normal)))
    assert sum(count for title, count in titles(network) if "Conv" in title) == 1


def test_outputs_may_be_inputs_constants_and_views_of_each_other():
    g = Graph()
    x, y = g.input("x", [2, 3]), g.Neg("x")
    g.input("unused", [4])
    network = checked(g.model(g.Identity(x), y, g.Flatten(y, axis=0), g.Transpose(y), g.Shape(y), g.Less(x, y)))
    assert [title for title, _ in titles(network)] == ["Neg", "Less", "Copy"]


def test_an_average_leaves_out_what_overhangs_the_padding():
    g = Graph(opset=22)
    window = {"kernel_shape": [5, 5], "strides": [3, 4], "dilations": [2, 1], "pads": [0, 1, 0, 1]}
    checked(g.model(g.AveragePool(g.input("x", [1, 2, 14, 12]), ceil_mode=1, count_include_pad=1, **window)))


@pytest.mark.parametrize("pool", ["AveragePool", "MaxPool"])
def test_ceil_mode_adds_a_window_to_valid_padding(pool):
    g = Graph(opset=19)
    window = {"kernel_shape": [4, 3], "strides": [3, 2], "auto_pad": "VALID", "ceil_mode": 1}
    checked(g.model(getattr(g, pool)(g.input("x", [1, 2, 9, 2]), **window)))


def test_an_average_of_padding_alone_is_zero():
    g = Graph(opset=19)
    checked(g.model(g.AveragePool(g.input("x", [1, 2, 2]), kernel_shape=[2], dilations=[3], pads=[1, 1])))


def test_an_empty_attribute_squeezes_every_axis_of_one():
    g = Graph(opset=11)
    squeezed = g.Squeeze(g.input("x", [1, 3, 1]))
    g.nodes[0].attribute.append(helper.make_attribute("axes", [], attr_type=AttributeProto.INTS))
    checked(g.model(g.Neg(squeezed)))


def test_a_long_chain_is_cut_into_kernels():
    g = Graph()
    x = g.input("x", [5])
    for _ in range(300):
        x = g.Mul(g.Add(x, x), 0.5)
    assert len(checked(g.model(x)).workloads()) <= 2


def test_local_functions_are_inlined_and_unused_nodes_ignored(tmp_path):
    g = Graph()
    g.Hardmax(g.input("x", [3]))
    model = g.model(g.Twice("x", domain="com.example"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("com.example", "Twice", ["a"], ["b"], body, model.opset_import[:1]))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())

    assert compiled(read_network(tmp_path / "m.onnx"))(np.float32([1, 2, 3])).tolist() == [2, 4, 6]


@pytest.mark.parametrize("opset", [9, 11])
def test_early_opsets_keep_their_own_meanings(opset):
    g = Graph(opset)
    x = g.input("x", [2, 3, 4])
    if opset == 9:
        x = g.Slice(g.Pad(g.Clip(x, min=-0.5), pads=[0, 1, 0, 0, 0, 0], value=2.0), starts=[1], ends=[99], axes=[2])
    checked(g.model(g.ReduceSum(g.Mul(g.Softmax(g.Unsqueeze(x, axes=[0]), axis=2), x), axes=[1], keepdims=0)))


@pytest.mark.parametrize(
    "write",
    [
        lambda g, w: g.Softmax(w),
        lambda g, w: g.LogSoftmax(w, axis=0),
        lambda g, w: g.BatchNormalization(w, *(1 + g.weights(3) ** 2 for _ in range(4))),
    ],
    ids=["Softmax", "LogSoftmax", "BatchNormalization"],
)
def test_an_operator_on_constants_keeps_the_meaning_of_its_opset(write):
    g = Graph(opset=11)
    checked(g.model(g.Add(g.input("x", [2, 3, 4]), write(g, g.weights(2, 3, 4)))))
