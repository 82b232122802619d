"""Reductions of whole tensors, with NumPy's `axis` and `keepdims`. They shadow Python's names on purpose."""

from collections.abc import Callable
from math import prod
from typing import Any

from tilewright.kernels.expr import functions
from tilewright.kernels.expr.define import compute, reduce_axis
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.ops.arguments import Ints, axes_of, check_float
from tilewright.kernels.ops.elementwise import elementwise


def sum(x: Tensor, axis: Ints | None = None, keepdims: bool = False, name: str = "sum") -> Tensor:
    """The sum in the type of `x`: unlike NumPy's, it does not widen integers."""
    return _reduce(functions.sum, x, axis, keepdims, name)


def max(x: Tensor, axis: Ints | None = None, keepdims: bool = False, name: str = "max") -> Tensor:
    return _reduce(functions.max, x, axis, keepdims, name)


def min(x: Tensor, axis: Ints | None = None, keepdims: bool = False, name: str = "min") -> Tensor:
    return _reduce(functions.min, x, axis, keepdims, name)


def mean(x: Tensor, axis: Ints | None = None, keepdims: bool = False, name: str = "mean") -> Tensor:
    check_float("mean", x)
    count = prod(x.shape[each] for each in axes_of(x, axis))
    return elementwise(lambda total: total / count, sum(x, axis, keepdims, f"{name}_sum"), name=name)


def _reduce(reduction: Callable[[Any, Any], Term], x: Tensor, axis: Ints | None, keepdims: bool, name: str) -> Tensor:
    axes = sorted(axes_of(x, axis))
    reduced = {each: reduce_axis(x.shape[each], f"k{each}" if len(axes) > 1 else "k") for each in axes}
    kept = [each for each in range(x.ndim) if keepdims or each not in reduced]

    def element(*index: Term) -> Term:
        source = dict(zip(kept, index, strict=True)) | reduced
        return reduction(x[tuple(source[each] for each in range(x.ndim))], list(reduced.values()))

    return compute([1 if each in reduced else x.shape[each] for each in kept], element, name)
