"""Between floats and the integers that stand for them: a level `q` means `(q - zero) * scale`."""

from collections.abc import Sequence
from typing import Any

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import compute, elementwise
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.ranges import type_range
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.ops import reductions
from tilewright.kernels.ops.arguments import replaced
from tilewright.kernels.ops.elementwise import pointwise


@pointwise
def quantize(x: Term, scale: Term, zero: Term) -> Any:
    """To the type of `zero`: rounds halves to even, and saturates. NaN gives the lowest level."""
    return _level(x.astype("float32") / scale, zero)


@pointwise
def nearest_level(steps: Term, zero: Term) -> Any:
    """`quantize` with a scale of 1."""
    return _level(steps, zero)


@pointwise
def round_trip(steps: Term, zero: Term, scale: Term) -> Any:
    """`dequantize` of `nearest_level`, without leaving floats."""
    return _rounded(steps, zero) * scale


@pointwise
def dequantize(x: Term, scale: Term, zero: Term) -> Any:
    return (x.astype("int32") - zero.astype("int32")).astype("float32") * scale


@pointwise
def centre(x: Term, zero: Term) -> Any:
    """As int32, in which products are summed."""
    return x.astype("int32") - zero.astype("int32")


@pointwise
def rescale(sums: Term, scale: Term) -> Any:
    return sums.astype("float32") * scale


def by_blocks(parameter: Tensor, shape: Sequence[Any], axis: int, block: int) -> Tensor:
    """For each element of `shape`, the scale or zero point of its block along `axis`."""
    return compute(shape, lambda *index: parameter[replaced(index, axis, index[axis] // block)], "spread")


def calibrate(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the uint8 zero point that cover `x` and 0. If all of `x` is 0, the scale is 1."""

    def step(least: Term, most: Term) -> Term:
        width = f.maximum(most, 0) - f.minimum(least, 0)
        return f.where(width == 0, 1, width / 255)

    def zero(least: Term, scale: Term) -> Term:
        return f.round(f.minimum(-f.minimum(least, 0) / scale, 255)).astype("uint8")

    least = reductions.min(x)
    scale = elementwise(step, least, reductions.max(x), name="scale")
    return scale, elementwise(zero, least, scale, name="zero")


def _level(steps: Term, zero: Term) -> Term:
    return (_rounded(steps, zero).astype("int32") + zero.astype("int32")).astype(zero.dtype)


def _rounded(steps: Term, zero: Term) -> Term:
    """The nearest level's distance from `zero`."""
    least, most = (limit - zero.astype("float32") for limit in type_range(zero.dtype))
    raised = f.where(steps > least, steps, least)
    return f.round(f.where(raised < most, raised, most))
