"""Convolution and pooling, in any number of dimensions.

Results are kept channels-last: vectors then run over channels, whatever the image's width, and the constant weights
are the operand that is packed.
"""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import reduce_axis
from tilewright.kernels.expr.dtypes import identity
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.onnx.operators.arithmetic import add, divide
from tilewright.kernels.onnx.operators.movement import padded
from tilewright.kernels.onnx.operators.node import Node, converts
from tilewright.kernels.onnx.values import Index, Reader, Shape, Value, constant, reshape, transpose
from tilewright.kernels.runtime.arrays import Array


@dataclass(frozen=True)
class _Slide:
    """How a window moves along one dimension of an image."""

    extent: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    positions: int

    @property
    def margins(self) -> tuple[int, int]:
        """The padding that is read. `ceil_mode` may reach beyond `after`, and a stride may stop short of it."""
        reach = (self.positions - 1) * self.stride + (self.size - 1) * self.dilation + 1
        return self.before, max(0, reach - self.before - self.extent)

    def counts(self, with_padding: bool) -> Array:
        """How many elements the window covers at each position. One that covers none averages to 0."""
        taps = np.arange(self.positions)[:, None] * self.stride + np.arange(self.size) * self.dilation - self.before
        covered = taps < self.extent + self.after if with_padding else (taps >= 0) & (taps < self.extent)
        return np.asarray(np.maximum(covered.sum(axis=1), 1))


def _slides(node: Node, kernel: Shape) -> list[_Slide]:
    rank, given = len(kernel), node.attributes
    strides, dilations = given.get("strides", [1] * rank), given.get("dilations", [1] * rank)
    pads, automatic = given.get("pads", [0] * 2 * rank), given["auto_pad"]
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("a window's size, strides and dilations must be positive, and its pads not negative")
    slides = []
    for extent, size, stride, dilation, before, after in zip(
        node[0].shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        span = (size - 1) * dilation + 1
        if automatic.startswith("SAME"):
            total = max(0, (extent - 1) // stride * stride + span - extent)
            before = total // 2 if automatic == "SAME_UPPER" else total - total // 2
            after = total - before
        room = before + extent + after - span
        positions = room // stride + 1
        if given.get("ceil_mode") and room % stride and positions * stride < before + extent:
            positions += 1
        if positions < 1:
            raise ValueError(f"a window {span} wide does not fit an image {before + extent + after} wide")
        slides.append(_Slide(extent, size, stride, dilation, before, after, positions))
    return slides


def _image(x: Value, slides: list[_Slide], fill: float) -> Value:
    return padded(x, [(0, 0), (0, 0), *(slide.margins for slide in slides)], constant(fill, x.dtype))


def _axis(extent: int, name: str) -> Any:
    return reduce_axis(extent, name) if extent > 1 else 0


def _window(slides: list[_Slide], position: Index) -> tuple[list[Any], list[Any]]:
    """The window's axes, and where they lie in the padded image."""
    taps = [_axis(slide.size, f"k{place}") for place, slide in enumerate(slides)]
    return taps, [at * s.stride + tap * s.dilation for at, tap, s in zip(position, taps, slides, strict=True)]


def _anchor(name: str, channels: int, slides: list[_Slide], operands: tuple[Value, ...], element: Any) -> Value:
    shape = (operands[0].shape[0], channels, *(slide.positions for slide in slides))
    pointwise = all(slide.size == slide.stride == 1 for slide in slides)  # a plain matrix product
    order, rows = (0, *range(2, len(shape)), 1), len(shape) - 1 if pointwise else 0
    return Value("anchor", name, shape, operands[0].dtype, operands, element, order=order, rows=rows)


def _convolve(x: Value, weights: Value, bias: Value | None, slides: list[_Slide], groups: int) -> Value:
    filters, depth = weights.shape[:2]
    image, by_tap = _image(x, slides, 0), transpose(weights, (*range(2, x.ndim), 1, 0))

    def element(read: Reader, index: Index) -> Term:
        n, out, *position = index
        (taps, places), c = _window(slides, position), _axis(depth, "c")
        term = read(image, (n, out // (filters // groups) * depth + c, *places)) * read(by_tap, (*taps, c, out))
        return f.sum(term, [axis for axis in (*taps, c) if isinstance(axis, Term)])

    result = _anchor("conv", filters, slides, (image, by_tap), element)
    return result if bias is None else add(result, reshape(bias, (filters, *[1] * len(slides))))


@converts("Conv")
def conv(node: Node) -> Value:
    x, weights, bias, groups = node[0], node[1], node.optional(2), node.attributes["group"]
    if weights.ndim != x.ndim or weights.shape[1] * groups != x.shape[1] or weights.shape[0] % groups:
        raise ValueError(f"weights {list(weights.shape)} in {groups} groups do not fit the image {list(x.shape)}")
    slides = _slides(node, weights.shape[2:])
    result = _convolve(x, weights, bias, slides, groups)
    known_weights, known_bias = weights.array, 0 if bias is None else bias.array
    if known_weights is not None and known_bias is not None:

        def rescaled(scale: Array, offset: Array) -> Value:
            scaled = constant(known_weights * scale.reshape(-1, *[1] * (x.ndim - 1)), x.dtype)
            return _convolve(x, scaled, constant(known_bias * scale + offset, x.dtype), slides, groups)

        result.rescaled = rescaled
    return result


def _pool(x: Value, slides: list[_Slide], reducer: str) -> Value:
    image = _image(x, slides, identity(reducer, x.dtype))

    def element(read: Reader, index: Index) -> Term:
        taps, places = _window(slides, index[2:])
        reduction = f.max if reducer == "max" else f.sum
        return reduction(read(image, (*index[:2], *places)), [tap for tap in taps if isinstance(tap, Term)])

    return _anchor("pool", x.shape[1], slides, (image,), element)


@converts("MaxPool")
def max_pool(node: Node) -> Value:
    return _pool(node[0], _slides(node, node.attributes["kernel_shape"]), "max")


@converts("AveragePool")
def average_pool(node: Node) -> Value:
    slides = _slides(node, node.attributes["kernel_shape"])
    counts = [slide.counts(node.attributes["count_include_pad"]) for slide in slides]
    uniform = all(each.min() == each.max() for each in counts)
    area = prod(each[0] for each in counts) if uniform else reduce(np.multiply.outer, counts)
    return divide(_pool(node[0], slides, "sum"), constant(area, node.dtype))
