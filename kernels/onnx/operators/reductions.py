"""Reductions, and the normalisations that are made of them."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import reduce_axis
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.onnx.operators.arithmetic import add, cast, divide, multiply, reciprocal
from tilewright.kernels.onnx.operators.node import Node, Unsupported, axis_of, converts
from tilewright.kernels.onnx.values import Index, Reader, Value, constant, elementwise, reshape


def _reduced(reduction: Callable[[Any, Any], Term], x: Value, axes: Iterable[int]) -> Value:
    """The reduced dimensions stay, with the extent 1."""
    long = sorted({axis for axis in axes if x.shape[axis] > 1})

    def element(read: Reader, index: Index) -> Term:
        over = {axis: reduce_axis(x.shape[axis], f"k{place}") for place, axis in enumerate(long)}
        return reduction(read(x, [over.get(axis, at) for axis, at in enumerate(index)]), list(over.values()))

    shape = tuple(1 if axis in long else extent for axis, extent in enumerate(x.shape))
    return Value("reduce", reduction.__name__, shape, x.dtype, (x,), element) if long else x


def _mean(x: Value, axes: Iterable[int]) -> Value:
    total = _reduced(f.sum, x, axes)
    return divide(total, constant(x.size // total.size, x.dtype))


def _squared(x: Value) -> Value:
    return elementwise("square", lambda term: term * term, x)


_REDUCTIONS: dict[str, Callable[[Value, Iterable[int]], Value]] = {
    "GlobalAveragePool": _mean,
    "GlobalMaxPool": lambda x, axes: _reduced(f.max, x, axes),
    "ReduceL2": lambda x, axes: elementwise("sqrt", f.sqrt, _reduced(f.sum, _squared(x), axes)),
    "ReduceMax": lambda x, axes: _reduced(f.max, x, axes),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: _reduced(f.min, x, axes),
    "ReduceSum": lambda x, axes: _reduced(f.sum, x, axes),
    "ReduceSumSquare": lambda x, axes: _reduced(f.sum, _squared(x), axes),
}


@converts(*_REDUCTIONS)
def reduction(node: Node) -> Value:
    x, name = node[0], node.origin.operator
    axes = range(2, x.ndim) if name.startswith("Global") else node.setting("axes", 1)
    if not axes:
        axes = () if node.attributes.get("noop_with_empty_axes") else range(x.ndim)
    return reshape(_REDUCTIONS[name](x, [axis_of(x, axis) for axis in axes]), node.shape())


@converts("LogSoftmax", "Softmax")
def softmax(node: Node) -> Value:
    x, axis = node[0], axis_of(node[0], node.attributes["axis"])
    axes = range(axis, axis + 1 if node.opset >= 13 else x.ndim)
    shifted = elementwise("sub", operator.sub, x, _reduced(f.max, x, axes))
    powers = elementwise("exp", f.exp, shifted)
    total = _reduced(f.sum, powers, axes)
    if node.origin.operator == "Softmax":
        return multiply(powers, reciprocal(total))
    return elementwise("sub", operator.sub, shifted, elementwise("log", f.log, total))


def _inverse_root(x: Value, epsilon: float) -> Value:
    return elementwise("scale", lambda term: 1 / f.sqrt(term + epsilon), x)


@converts("LayerNormalization")
def layer_norm(node: Node) -> list[Value]:
    x, bias = node[0], node.optional(2)
    axes = range(axis_of(x, node.attributes["axis"]), x.ndim)
    mean = _mean(x, axes)
    centred = elementwise("sub", operator.sub, x, mean)
    scale = _inverse_root(_mean(_squared(centred), axes), node.attributes["epsilon"])
    result = multiply(multiply(centred, scale), node[1])
    return [result if bias is None else add(result, bias), cast(mean, "float32"), cast(scale, "float32")]


@converts("RMSNormalization")
def rms_norm(node: Node) -> Value:
    x = node[0]
    mean_square = _mean(_squared(x), range(axis_of(x, node.attributes["axis"]), x.ndim))
    return cast(multiply(multiply(x, _inverse_root(mean_square, node.attributes["epsilon"])), node[1]), node.dtype)


@converts("BatchNormalization")
def batch_norm(node: Node) -> Value:
    if node.attributes.get("training_mode") or len(node.shapes) > 1:
        raise Unsupported("training mode")
    x = node[0]
    gamma, beta, mean, variance = (node.array(place, "statistics").astype(np.float64) for place in range(1, 5))
    scale = gamma / np.sqrt(variance + node.attributes["epsilon"])
    offset = beta - mean * scale
    if x.rescaled and x.origin and node.only_reader and scale.shape == x.shape[1:2]:
        node.origin = x.origin  # what is left is a convolution
        return x.rescaled(scale, offset)
    by_channel = (*scale.shape, *[1] * (x.ndim - 1 - scale.ndim))
    return add(multiply(x, constant(scale.reshape(by_channel), x.dtype)), constant(offset.reshape(by_channel), x.dtype))
