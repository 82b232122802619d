"""The operators as ONNX models, fused and unfused, for the runtimes that read those. Constants are initializers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tilewright.kernels.runtime.arrays import Array
from tilewright.tasks.bench.peers import Problem

_MIDDLE = np.array(128, np.uint8)


def variable_inputs(problem: Problem) -> dict[str, Array]:
    return {f"input{place}": array for place, array in enumerate(problem.inputs) if place not in problem.constants}


def models(problem: Problem) -> Iterator[Any]:
    def declare(name: str, array: Array) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    constants = [numpy_helper.from_array(problem.inputs[place], f"input{place}") for place in problem.constants]
    inputs = [declare(*each) for each in variable_inputs(problem).items()]
    for graph in _graphs(problem, [f"input{place}" for place in range(len(problem.inputs))]):
        outputs = [declare(graph.nodes[-1].output[0], problem.out)]
        opsets = [helper.make_opsetid("", graph.opset), helper.make_opsetid("com.microsoft", 1)]
        body = helper.make_graph(graph.nodes, problem.operator, inputs, outputs, [*graph.literals, *constants])
        yield helper.make_model(body, opset_imports=opsets, ir_version=10)


class _OnnxBuilder:
    """Builds one ONNX graph, whose output is the last node's. An array among a node's inputs is a literal."""

    def __init__(self, opset: int = 20) -> None:
        self.opset = opset
        self.nodes: list[Any] = []
        self.literals: list[Any] = []

    def node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._literal(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"node{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def _literal(self, array: Array) -> str:
        self.literals.append(numpy_helper.from_array(array, f"literal{len(self.literals)}"))
        return str(self.literals[-1].name)


def _graphs(problem: Problem, inputs: list[str]) -> Iterator[_OnnxBuilder]:
    p, x, graph = problem.parameters, inputs[0], _OnnxBuilder()
    match problem.operator:
        case "matmul" | "batch_matmul":
            graph.node("MatMul", *inputs)
        case "qmatmul":
            graph.node("MatMulInteger", *inputs)
            yield graph
            graph = _OnnxBuilder()  # without VNNI the first saturates, and two unsigned operands do not
            signed = graph.node("Cast", inputs[1], to=TensorProto.UINT8)
            graph.node("MatMulInteger", x, graph.node("BitwiseXor", signed, _MIDDLE), np.zeros_like(_MIDDLE), _MIDDLE)
        case "matmul_4bit":
            sizes = {"K": p["k"], "N": p["n"], "bits": 4, "block_size": p["block"]}
            level = 4 if p["activations"] == "int8" else 0
            graph.node("MatMulNBits", *inputs, domain="com.microsoft", accuracy_level=level, **sizes)
        case "dense":
            yield from _dense(p["activation"], *inputs)
            return
        case "conv2d":
            _convolve(graph, problem, *inputs)
        case "conv2d_bn_relu":
            yield from _conv2d_bn_relu(problem, *inputs)
            return
        case "max_pool2d":
            graph.node("MaxPool", x, **_window(problem))
        case "avg_pool2d":
            graph.node("AveragePool", x, count_include_pad=1, **_window(problem))
        case "softmax":
            graph.node("Softmax", x)
        case "row_sum":
            graph.node("ReduceSum", x, np.array([1]), keepdims=0)
        case "transpose":
            graph.node("Transpose", x)
        case "layer_norm":
            graph.node("LayerNormalization", *inputs, epsilon=float(p["eps"]))
        case "attention":
            yield from _attention(problem, *inputs)
            return
    yield graph


def _dense(activation: str, x: str, weights: str, bias: str) -> Iterator[_OnnxBuilder]:
    whole, split = _OnnxBuilder(), _OnnxBuilder()
    results = (
        whole.node("Gemm", x, weights, bias, transB=1),
        split.node("Add", split.node("MatMul", x, split.node("Transpose", weights)), bias),
    )
    for graph, result in zip((whole, split), results, strict=True):
        if activation != "none":
            graph.node(activation.capitalize(), result)
        yield graph
    if activation == "gelu":
        fused = _OnnxBuilder()
        fused.node("BiasGelu", fused.node("Gemm", x, weights, transB=1), bias, domain="com.microsoft")
        yield fused


def _window(problem: Problem) -> dict[str, list[int]]:
    p = problem.parameters
    return {"kernel_shape": [p["kernel"]] * 2, "strides": [p["stride"]] * 2, "pads": [p["pad"]] * 4}


def _convolve(graph: _OnnxBuilder, problem: Problem, *inputs: str) -> str:
    p = problem.parameters
    return graph.node("Conv", *inputs, group=p["groups"], dilations=[p["dilation"]] * 2, **_window(problem))


def _conv2d_bn_relu(
    problem: Problem, x: str, weights: str, bias: str, scale: str, offset: str
) -> Iterator[_OnnxBuilder]:
    folded = _OnnxBuilder()
    scaled = folded.node("Mul", weights, folded.node("Unsqueeze", scale, np.array([1, 2, 3])))
    shift = folded.node("Add", folded.node("Mul", bias, scale), offset)
    folded.node("Relu", _convolve(folded, problem, x, scaled, shift))
    yield folded
    plain = _OnnxBuilder()
    gain, shift = (plain.node("Unsqueeze", vector, np.array([1, 2])) for vector in (scale, offset))
    plain.node("Relu", plain.node("Add", plain.node("Mul", _convolve(plain, problem, x, weights, bias), gain), shift))
    yield plain


def _attention(problem: Problem, q: str, k: str, v: str) -> Iterator[_OnnxBuilder]:
    graph = _OnnxBuilder()
    scores = graph.node("MatMul", q, graph.node("Transpose", k, perm=[0, 2, 1]))
    scale = np.array(problem.parameters["dim"] ** -0.5, problem.out.dtype)
    graph.node("MatMul", graph.node("Softmax", graph.node("Mul", scores, scale)), v)
    yield graph
    fused, batch = _OnnxBuilder(opset=23), np.array([0])
    fused.node("Squeeze", fused.node("Attention", *(fused.node("Unsqueeze", each, batch) for each in (q, k, v))), batch)
    yield fused
