"""Matrix products."""

import numpy as np

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import reduce_axis
from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.onnx.operators.arithmetic import add, multiply
from tilewright.kernels.onnx.operators.node import Node, Unsupported, converts
from tilewright.kernels.onnx.values import Index, Reader, Value, broadcast, constant, reshape, transpose


def product(a: Value, b: Value) -> Value:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of the shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def element(read: Reader, index: Index) -> Term:
        *batch, i, j = index
        k = reduce_axis(a.shape[-1])
        left, right = (*broadcast(a.shape[:-2], batch), i, k), (*broadcast(b.shape[:-2], batch), k, j)
        return f.sum(read(a, left) * read(b, right), k)

    return Value("anchor", "matmul", shape, a.dtype, (a, b), element, rows=len(shape) - 1 if b.ndim == 2 else 0)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if not is_float(x.dtype) and factor % 1:
        raise Unsupported("integers and a fractional factor")
    return multiply(x, constant(factor, x.dtype)) if x.array is None else constant(x.array * factor, x.dtype)


def _unscaled(x: Value) -> tuple[Value, float]:
    """Exporters scale attention's queries and keys after a transposition, where it would take a kernel each."""
    if x.name == "mul" and is_float(x.dtype):
        source, factor = x.operands
        if source.kind == "view" and source.shape == x.shape and 2**-10 < abs(factor.scalar or 0) < 2**10:
            return source, factor.scalar
    return x, 1


def _softmax_parts(x: Value) -> tuple[Value, ...] | None:
    """The exponentials and each row's factor, if `x` is a softmax of the rows of matrices."""
    is_softmax = x.origin is not None and x.origin.operator == "Softmax" and x.name == "mul"
    return x.operands if is_softmax and x.ndim > 1 and x.operands[1].shape[-1] == 1 else None


@converts("MatMul")
def matmul(node: Node) -> Value:
    if node.only_reader and (parts := _softmax_parts(node[0])) and node[0].shape[:-1] == node.shape()[:-1]:
        return multiply(product(parts[0], node[1]), parts[1])  # attention has fewer results to normalise than weights
    (a, first), (b, second) = _unscaled(node[0]), _unscaled(node[1])
    a, b = reshape(a, (1, a.size)) if a.ndim == 1 else a, reshape(b, (b.size, 1)) if b.ndim == 1 else b
    return reshape(_scaled(product(a, b), first * second), node.shape())


@converts("Gemm")
def gemm(node: Node) -> Value:
    a, b = node[0], node[1]
    if a.ndim == 1:
        a = reshape(a, (1, a.size))
    elif node.attributes["transA"]:
        a = transpose(a, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))
    b = transpose(b, (1, 0)) if node.attributes["transB"] else b
    result, bias, beta = _scaled(product(a, b), node.attributes["alpha"]), node.optional(2), node.attributes["beta"]
    return reshape(result if bias is None or beta == 0 else add(result, _scaled(bias, beta)), node.shape())
