"""Operators that only move elements."""

import operator
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.define import compute, placeholder
from tilewright.kernels.expr.functions import where
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.index.affine import Affine, Atom, Var, product
from tilewright.kernels.ops.arguments import Ints, axes_of, pair


def transpose(x: Tensor, axes: Sequence[int] | None = None, name: str = "transpose") -> Tensor:
    """Dimension `d` of the result is dimension `axes[d]` of `x`; by default they are reversed."""
    order = axes_of(x, range(x.ndim)[::-1] if axes is None else axes)
    if len(order) != x.ndim:
        raise DefinitionError(f"transpose needs an order for all {x.ndim} axes of {x!r}, not {axes!r}")
    places = [order.index(axis) for axis in range(x.ndim)]
    return compute([x.shape[axis] for axis in order], lambda *index: x[tuple(index[at] for at in places)], name)


def reshape(x: Tensor, shape: Sequence[Any], name: str = "reshape") -> Tensor:
    """The same elements in row-major order, in another shape."""
    if any(_multiplied_out(product(placeholder(shape, name=name).extents) - product(x.extents)).values()):
        raise DefinitionError(f"cannot reshape {x!r} to {tuple(shape)}: the number of elements differs")

    def element(*index: Term) -> Term:
        flat = sum(axis * prod(shape[place + 1 :]) for place, axis in enumerate(index))
        return x[tuple(flat // prod(x.shape[place + 1 :]) % extent for place, extent in enumerate(x.shape))]

    return compute(shape, element, name)


def pad(x: Tensor, widths: Sequence[Ints], value: float = 0, name: str = "pad") -> Tensor:
    """Surrounds `x` with `value`. Each dimension has a width, or a pair (before, after). No padding gives `x`."""
    if len(widths) != x.ndim:
        raise DefinitionError(f"pad needs a width for each of the {x.ndim} dimensions of {x!r}, not {widths!r}")
    margins = [pair("a width of pad", width, least=0) for width in widths]
    if not any(map(any, margins)):
        return x

    def element(*index: Term) -> Term:
        inside, source = [], []
        for axis, extent, (before, after) in zip(index, x.shape, margins, strict=True):
            inside += [axis >= before] if before else []
            inside += [axis < extent + before] if after else []
            source.append(axis - before if before else axis)
        return where(reduce(operator.and_, inside), x[tuple(source)], value)

    return compute([extent + sum(margin) for extent, margin in zip(x.shape, margins, strict=True)], element, name)


def take(x: Tensor, indices: Tensor, axis: int = 0, name: str = "take") -> Tensor:
    """The slices of `x` along `axis` that the integer tensor `indices` picks, as `numpy.take` gives them."""
    (first,) = axes_of(x, axis)
    last = first + indices.ndim
    shape = (*x.shape[:first], *indices.shape, *x.shape[first + 1 :])
    return compute(shape, lambda *index: x[(*index[:first], indices[index[first:last]], *index[last:])], name)


def _multiplied_out(value: Affine) -> Counter[frozenset[tuple[Var | Atom, int]]]:
    """The weight of each product of powers, so that `(a * b) * c` and `a * (b * c)` cancel."""
    weights = Counter({frozenset[tuple[Var | Atom, int]](): value.offset})
    for atom, weight in value.terms.items():
        weights[frozenset(Counter(_factors(atom)).items())] += weight
    return weights


def _factors(atom: Var | Atom) -> list[Var | Atom]:
    if isinstance(atom, Atom) and atom.op == "*" and (left := atom.left.as_atom()) and (right := atom.right.as_atom()):
        return _factors(left) + _factors(right)
    return [atom]
