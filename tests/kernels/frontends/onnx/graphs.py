"""Small models, written as exporters write the real ones."""

import os
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilewright as tw

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class GraphWriter:
    """`g.Relu(x)` adds a node and gives its output's name. A number, list or array among its inputs is a constant."""

    def __init__(self, opset=17):
        self.opset, self.rng = opset, np.random.default_rng(0)
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, name, shape, dtype="float32"):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def weights(self, *shape, scale=0.3):
        return self.rng.normal(0, scale, shape).astype("float32")

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{operator}{len(self.nodes)}_{place}" for place in range(outputs)]
            self.nodes.append(helper.make_node(operator, list(map(self.name, inputs)), names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def name(self, given):
        if isinstance(given, str):
            return given
        array = np.float32(given) if isinstance(given, float) else np.asarray(given)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, *outputs):
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(f"com.{name}", 1) for name in ("example", "microsoft")),
        ]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def save(self, path, *outputs, **options):
        onnx.save_model(self.model(*outputs), path, **options)
        return path


def conv_bn(g, x, channels, filters, kernel, stride=1, group=1):
    weights = g.weights(filters, channels // group, kernel, kernel)
    y = g.Conv(x, weights, strides=[stride] * 2, pads=[kernel // 2] * 4, group=group)
    return g.BatchNormalization(y, *(g.weights(filters) for _ in range(3)), 1 + g.weights(filters) ** 2)


def resnet(batch=1):
    g = GraphWriter()
    x = g.Relu(conv_bn(g, g.input("image", [batch, 3, 18, 22]), 3, 8, 5, stride=2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        x = g.Relu(g.Add(conv_bn(g, g.Relu(conv_bn(g, x, 8, 8, 3)), 8, 8, 3), x))
    x = g.Relu(g.Add(conv_bn(g, x, 8, 20, 3, stride=2), conv_bn(g, x, 8, 20, 1, stride=2)))
    return g.model(g.Gemm(g.Flatten(g.GlobalAveragePool(x)), g.weights(10, 20), g.weights(10), transB=1))


def mobilenet():
    """An inverted residual with squeeze and excitation."""
    g = GraphWriter()
    x = g.HardSwish(conv_bn(g, g.input("image", [2, 3, 9, 9]), 3, 6, 3))
    y = g.Clip(conv_bn(g, x, 6, 18, 1), 0.0, 6.0)
    y = conv_bn(g, y, 18, 18, 3, group=18)
    y = g.Mul(y, g.Sigmoid(y))
    gate = g.HardSigmoid(g.Conv(g.ReduceMean(y, axes=[2, 3]), g.weights(18, 18, 1, 1), g.weights(18)))
    return g.model(g.Add(x, conv_bn(g, g.Mul(gate, y), 18, 6, 1)))


def bert(layers=2, width=24, heads=3):
    """With dynamic shapes, and layer norm and GELU spelt out."""
    g = GraphWriter(opset=13)
    ids, mask = (g.input(name, ["batch", "sequence"], "int64") for name in ("ids", "mask"))
    penalty = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=1)), float(np.finfo("float32").min))

    def norm(x):
        centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
        deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-12))
        return g.Add(g.Mul(g.Div(centred, deviation), 1 + g.weights(width)), g.weights(width))

    def dense(x, inputs=width, outputs=width):
        return g.Add(g.weights(outputs), g.MatMul(x, g.weights(inputs, outputs)))

    def reshape(x, *rest):
        return g.Reshape(x, g.Concat(*(g.Unsqueeze(g.Gather(g.Shape(x), d), [0]) for d in (0, 1)), rest, axis=0))

    positions = g.Slice(np.arange(32), [0], g.Gather(g.Shape(ids), [1]))
    x = norm(g.Add(g.Gather(g.weights(50, width), ids), g.Gather(g.weights(32, width), positions)))
    for _ in range(layers):
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        q, k, v = (g.Transpose(reshape(dense(x), heads, -1), perm=order) for order in orders)
        weights = g.Softmax(g.Add(g.Div(g.MatMul(q, k), (width / heads) ** 0.5), penalty), axis=3)
        x = norm(g.Add(dense(reshape(g.Transpose(g.MatMul(weights, v), perm=[0, 2, 1, 3]), width)), x))
        y = dense(x, outputs=40)
        x = norm(g.Add(dense(g.Mul(g.Mul(y, g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)), 0.5), inputs=40), x))
    return g.model(x)


def loaded(model, shapes=None, threads=1):
    with warnings.catch_warnings(action="ignore", category=tw.UntunedWarning):
        return tw.load_model(_given(model), threads, shapes=shapes)


def planned(model, shapes=None):
    """The plan for the last of the sizes."""
    from tilewright.kernels.frontends.onnx.source import OnnxSource  # so that the generator runs on any release
    from tilewright.kernels.graph.source import plans_for

    return plans_for(OnnxSource(_given(model)), shapes)[-1][0]


def _given(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def assert_matches_onnx_runtime(model, outputs, inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    for output, wanted in zip(outputs if isinstance(outputs, tuple) else [outputs], expected, strict=True):
        scale = np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(output, wanted, 0, 1e-5 * scale, strict=True)
