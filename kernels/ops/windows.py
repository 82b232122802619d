"""Operators that slide a window over NCHW images. Each setting is one integer, or a pair for height and width."""

from collections.abc import Callable
from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr import functions
from tilewright.kernels.expr.define import compute, reduce_axis
from tilewright.kernels.expr.dtypes import identity
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.ops import layout
from tilewright.kernels.ops.arguments import Ints, check_float, check_rank, pair
from tilewright.kernels.ops.elementwise import elementwise


def conv2d(
    x: Tensor,
    weights: Tensor,
    stride: Ints = 1,
    pad: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    name: str = "conv",
) -> Tensor:
    """The cross-correlation of `x[n, c, h, w]`, padded with zeros, with `weights[f, c / groups, kh, kw]`."""
    check_rank("conv2d", 4, x, weights)
    filters, depth, *kernel = weights.shape
    check_groups(x.shape[1], filters, groups)
    if weights.extents[1] * groups != x.extents[1]:
        raise DefinitionError(f"conv2d of {x!r} needs weights with {x.shape[1] // groups} channels, not {weights!r}")
    window = _Window(x, kernel, stride, pad, dilation, 0)
    c = reduce_axis(depth, "c")
    depthwise = groups > 1 and depth == 1

    def element(n: Term, f: Term, h: Term, w: Term) -> Term:
        group = f if groups == 1 or groups == filters else f // (filters // groups)
        channel = c if groups == 1 else group if depthwise else group * depth + c
        term = window.read(n, channel, h, w) * weights[(f, 0 if depthwise else c, *window.axes)]
        return functions.sum(term, window.axes if depthwise else [c, *window.axes])

    return compute((x.shape[0], filters, *window.positions), element, name)


def max_pool2d(x: Tensor, kernel: Ints, stride: Ints = 1, pad: Ints = 0, name: str = "max_pool") -> Tensor:
    """The padding never wins: it is minus infinity, or the type's least integer."""
    return _pool(functions.max, identity("max", x.dtype), x, kernel, stride, pad, name)


def avg_pool2d(x: Tensor, kernel: Ints, stride: Ints = 1, pad: Ints = 0, name: str = "avg_pool") -> Tensor:
    """The padding counts as zeros: every sum is divided by the whole window's area."""
    check_float("avg_pool2d", x)
    height, width = pair("kernel", kernel, least=1)
    total = _pool(functions.sum, 0, x, kernel, stride, pad, f"{name}_sum")
    return elementwise(lambda value: value * (1 / (height * width)), total, name=name)


def check_groups(channels: Any, filters: Any, groups: int) -> None:
    if groups != 1 and (groups < 1 or not all(isinstance(n, int) and n % groups == 0 for n in (channels, filters))):
        raise DefinitionError(f"groups={groups} must divide both the {channels} channels and the {filters} filters")


def _pool(
    reduction: Callable[[Any, Any], Term], fill: float, x: Tensor, kernel: Ints, stride: Ints, pad: Ints, name: str
) -> Tensor:
    check_rank(name, 4, x)
    window = _Window(x, pair("kernel", kernel, least=1), stride, pad, 1, fill)
    shape = (*x.shape[:2], *window.positions)
    return compute(shape, lambda n, c, h, w: reduction(window.read(n, c, h, w), window.axes), name)


class _Window:
    """The padded image, the window's two axes, and how many positions it takes down and across."""

    def __init__(self, x: Tensor, kernel: Any, stride: Ints, pad: Ints, dilation: Ints, fill: float) -> None:
        self.strides, self.dilations = pair("stride", stride, least=1), pair("dilation", dilation, least=1)
        self.image = layout.pad(x, (0, 0, *pair("pad", pad, least=0)), fill)
        self.axes = [reduce_axis(size, name) for size, name in zip(kernel, ("kh", "kw"), strict=True)]
        self.positions = []
        for extent, size, step, spacing in zip(self.image.shape[2:], kernel, self.strides, self.dilations, strict=True):
            span = (size - 1) * spacing + 1
            if isinstance(extent - span, int) and extent < span:
                raise DefinitionError(
                    f"a window {span} wide does not fit an image {extent} wide: shrink it, or pad more"
                )
            self.positions.append((extent - span) // step + 1)

    def read(self, n: Term, c: Term, *position: Term) -> Term:
        settings = zip(position, self.strides, self.axes, self.dilations, strict=True)
        return self.image[(n, c, *(_times(at, step) + _times(axis, spacing) for at, step, axis, spacing in settings))]


def _times(axis: Term, factor: int) -> Term:
    return axis if factor == 1 else axis * factor
