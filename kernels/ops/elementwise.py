"""Operators that work element by element, with NumPy's broadcasting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr import functions
from tilewright.kernels.expr.define import compute
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term, extent_term
from tilewright.kernels.index.affine import ONE
from tilewright.kernels.ops.arguments import axes_of, check_float, check_rank, check_same_extent


def elementwise(function: Callable[..., Any], *tensors: Tensor, name: str = "elementwise") -> Tensor:
    """`function` of the tensors' corresponding elements, as in `elementwise(lambda a, b: a * tw.exp(b), A, B)`."""
    shape = broadcast_shape(name, tensors)
    return compute(shape, lambda *index: function(*(x[broadcast_index(x, index)] for x in tensors)), name)


def broadcast_shape(operator: str, tensors: Sequence[Tensor], skip: int = 0) -> list[Any]:
    """The shape that the tensors broadcast to, leaving out their last `skip` dimensions."""
    shape = []
    for axis in range(-max((tensor.ndim for tensor in tensors), default=0), -skip):
        extents = {tensor.extents[axis] for tensor in tensors if tensor.ndim >= -axis} - {ONE}
        if len(extents) > 1:
            raise DefinitionError(f"{operator} cannot broadcast {' with '.join(map(repr, tensors))}")
        shape.append(extent_term(extents.pop() if extents else ONE))
    return shape


def broadcast_index(tensor: Tensor, index: Sequence[Any], skip: int = 0) -> tuple[Any, ...]:
    """Where `tensor`, without its last `skip` dimensions, is read for the axes `index` of the broadcast shape."""
    extents = tensor.extents[: tensor.ndim - skip]
    axes = index[len(index) - len(extents) :]
    return tuple(axis if axis.node.extent == extent else 0 for axis, extent in zip(axes, extents, strict=True))


def along(function: Callable[[Term, Term], Term], x: Tensor, vector: Tensor, axis: int, name: str) -> Tensor:
    """`function` of each element of `x` and the entry of `vector` for its position on `axis`."""
    (axis,) = axes_of(x, axis)
    check_rank(name, 1, vector)
    check_same_extent(name, x, axis, vector, 0)
    return compute(x.shape, lambda *index: function(x[index], vector[index[axis]]), name)


def bias_add(x: Tensor, bias: Tensor, axis: int = -1, name: str = "bias_add") -> Tensor:
    return along(lambda value, entry: value + entry, x, bias, axis, name)


def add(a: Tensor, b: Tensor, name: str = "add") -> Tensor:
    return elementwise(lambda left, right: left + right, a, b, name=name)


def multiply(a: Tensor, b: Tensor, name: str = "multiply") -> Tensor:
    return elementwise(lambda left, right: left * right, a, b, name=name)


def cast(x: Tensor, dtype: Any, name: str = "cast") -> Tensor:
    return elementwise(lambda value: value.astype(dtype), x, name=name)


def relu(x: Tensor, name: str = "relu") -> Tensor:
    return elementwise(lambda value: functions.maximum(value, 0), x, name=name)


def gelu(x: Tensor, name: str = "gelu") -> Tensor:
    """The exact form, by `erf`."""
    check_float("gelu", x)
    return elementwise(lambda value: 0.5 * value * (1 + functions.erf(value * math.sqrt(0.5))), x, name=name)


def sigmoid(x: Tensor, name: str = "sigmoid") -> Tensor:
    return elementwise(lambda value: 1 / (1 + functions.exp(-value)), x, name=name)


def silu(x: Tensor, name: str = "silu") -> Tensor:
    return elementwise(lambda value: value / (1 + functions.exp(-value)), x, name=name)
