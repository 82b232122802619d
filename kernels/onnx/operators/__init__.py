"""A converter for each supported ONNX operator: a function from a `Node` to the values of its outputs."""

from tilewright.kernels.onnx.operators import arithmetic, linear, movement, reductions, windows
from tilewright.kernels.onnx.operators.node import CONVERTERS

__all__ = ["CONVERTERS", "arithmetic", "linear", "movement", "reductions", "windows"]
