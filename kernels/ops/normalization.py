"""Softmax, layer norm and batch norm."""

from collections.abc import Callable

from tilewright.kernels.expr import functions
from tilewright.kernels.expr.define import compute, reduce_axis
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.ops import reductions
from tilewright.kernels.ops.arguments import axes_of, check_float, check_rank, check_same_extent
from tilewright.kernels.ops.elementwise import along, bias_add, elementwise


def softmax(x: Tensor, axis: int = -1, name: str = "softmax") -> Tensor:
    powers, scale = softmax_parts(x, axis, name)
    return compute(x.shape, lambda *index: powers[index] * scale(index), name)


def softmax_parts(x: Tensor, axis: int, name: str) -> tuple[Tensor, Callable[[tuple[Term, ...]], Term]]:
    """The exponentials, and for an element's index, the factor that normalises its row."""
    check_float("softmax", x)
    (axis,) = axes_of(x, axis)

    def row(index: tuple[Term, ...]) -> tuple[Term, ...]:
        return index[:axis] + index[axis + 1 :]

    largest = reductions.max(x, axis, name=f"{name}_max")
    powers = compute(x.shape, lambda *index: functions.exp(x[index] - largest[row(index)]), f"{name}_exp")
    total = reductions.sum(powers, axis, name=f"{name}_sum")
    scale = elementwise(lambda value: 1 / value, total, name=f"{name}_scale")  # safe, as the sum is at least 1
    return powers, lambda index: scale[row(index)]


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, eps: float = 1e-5, name: str = "layer_norm") -> Tensor:
    """Normalises the last axis. The variance is taken about the mean, so a large mean costs no accuracy."""
    check_float("layer_norm", x)
    check_rank("layer_norm", 1, gamma, beta)
    mean = reductions.mean(x, -1, name=f"{name}_mean")
    for vector in (gamma, beta):
        check_same_extent("layer_norm", x, -1, vector, 0)
    cols = x.shape[-1]
    k = reduce_axis(cols)
    squares = compute(mean.shape, lambda *row: functions.sum((x[(*row, k)] - mean[row]) ** 2, k), f"{name}_squares")
    scale = elementwise(lambda total: 1 / functions.sqrt(total / cols + eps), squares, name=f"{name}_scale")
    return compute(x.shape, lambda *i: (x[i] - mean[i[:-1]]) * scale[i[:-1]] * gamma[i[-1]] + beta[i[-1]], name)


def batch_norm(x: Tensor, scale: Tensor, offset: Tensor, axis: int = 1, name: str = "bn") -> Tensor:
    """Batch norm at inference, with the statistics already folded in: `x * scale + offset` along `axis`."""
    scaled = along(lambda value, factor: value * factor, x, scale, axis, f"{name}_mul")
    return bias_add(scaled, offset, axis, f"{name}_add")
