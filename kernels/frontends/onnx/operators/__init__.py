"""A converter for each ONNX operator: it maps the node's inputs and attributes to operators of the library."""

from tilewright.kernels.frontends.onnx.operators import (
    arithmetic,
    control,
    decoding,
    movement,
    quantization,
    recurrent,
    reductions,
    windows,
)
from tilewright.kernels.frontends.onnx.operators.node import CONVERTERS

__all__ = [
    "CONVERTERS",
    "arithmetic",
    "control",
    "decoding",
    "movement",
    "quantization",
    "recurrent",
    "reductions",
    "windows",
]
