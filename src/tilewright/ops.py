"""Operators that take tensors and return a tensor, so that they compose with each other and with `tw.compute`."""

from tilewright.kernels.expr.arrays import astype as cast
from tilewright.kernels.expr.define import elementwise
from tilewright.kernels.expr.einsum import contract as einsum
from tilewright.kernels.ops.activations import gelu, relu, sigmoid, silu
from tilewright.kernels.ops.elementwise import add, bias_add, multiply
from tilewright.kernels.ops.indexing import take
from tilewright.kernels.ops.layout import pad, reshape, transpose
from tilewright.kernels.ops.linear import attention, batch_matmul, dense, matmul
from tilewright.kernels.ops.normalization import batch_norm, layer_norm, softmax
from tilewright.kernels.ops.reductions import max, mean, min, sum
from tilewright.kernels.ops.windows import avg_pool2d, conv2d, max_pool2d

__all__ = [
    "add",
    "attention",
    "avg_pool2d",
    "batch_matmul",
    "batch_norm",
    "bias_add",
    "cast",
    "conv2d",
    "dense",
    "einsum",
    "elementwise",
    "gelu",
    "layer_norm",
    "matmul",
    "max",
    "max_pool2d",
    "mean",
    "min",
    "multiply",
    "pad",
    "relu",
    "reshape",
    "sigmoid",
    "silu",
    "softmax",
    "sum",
    "take",
    "transpose",
]
