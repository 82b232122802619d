"""A model's graph, in a few kinds of value. Shapes and indices are ONNX's own; layouts are chosen later."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tilewright.kernels.expr.terms import Term
from tilewright.kernels.runtime.arrays import Array

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = Sequence[Any]  # a term or an integer for each dimension
Reader: TypeAlias = Callable[["Value", Index], Term]
Element: TypeAlias = Callable[[Reader, Index], Term]

Kind: TypeAlias = Literal[
    "input",  # of the model, or the result of an unsupported operator
    "constant",
    "view",  # only changes indices, so it becomes part of each reader's index expressions
    "map",  # element by element, with broadcasting
    "move",  # picks each element from memory by a condition or an index: padding, concatenation, gathers
    "reduce",
    "anchor",  # a convolution, matrix product or pooling: each has a kernel built round it
    "output",
]

_numbers = count()


class Origin(NamedTuple):
    """The ONNX node that a value came from."""

    operator: str
    node: str


@dataclass(eq=False)
class Value:
    """`element(read, index)` is its expression, in terms of `read(operand, index)`."""

    kind: Kind
    name: str
    shape: Shape
    dtype: str
    operands: tuple[Value, ...] = field(default=(), repr=False)
    element: Element | None = None
    array: Array | None = None  # of a constant
    rearrange: Callable[[Array], Array] | None = None  # a view's effect on an array, if it keeps every element
    order: Shape | None = None  # an anchor's axes in memory, outermost first; by default row-major
    rows: int = 0  # how many of those, from the outermost, an anchor runs through as one axis
    rescaled: Callable[[Array, Array], Value] | None = None  # times a scale plus an offset by channel, at no cost
    origin: Origin | None = None
    number: int = field(default_factory=lambda: next(_numbers))  # operands have lower ones

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def scalar(self) -> Any:
        """The number, if this is a constant of one element."""
        return self.array.item() if self.array is not None and self.size == 1 else None


def in_order(results: Iterable[Value], follow: Callable[[Value], bool] = lambda _: True) -> list[Value]:
    """`results` and all that they depend on through values to `follow`, operands first."""
    found: set[Value] = set()
    pending = list(results)
    while pending:
        if (value := pending.pop()) not in found and follow(value):
            found.add(value)
            pending += value.operands
    return sorted(found, key=lambda value: value.number)


def constant(array: Any, dtype: str | None = None) -> Value:
    data = np.asarray(array, dtype)
    return Value("constant", "constant", data.shape, data.dtype.name, array=data)


def elementwise(name: str, function: Callable[..., Any], *operands: Value, dtype: str | None = None) -> Value:
    """The result has the first operand's type, unless given another."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))

    def element(read: Reader, index: Index) -> Term:
        term: Term = function(*(read(operand, broadcast(operand.shape, index)) for operand in operands))
        return term

    return Value("map", name, shape, dtype or operands[0].dtype, operands, element)


def broadcast(shape: Shape, index: Index) -> Index:
    """Where a tensor of `shape` is read for an `index` of the shape that it is broadcast to."""
    return [at if extent > 1 else 0 for at, extent in zip(index[len(index) - len(shape) :], shape, strict=True)]


def view(
    name: str,
    x: Value,
    shape: Shape,
    source: Callable[[Index], Index],
    rearrange: Callable[[Array], Array] | None = None,
) -> Value:
    return Value("view", name, shape, x.dtype, (x,), lambda read, index: read(x, source(index)), rearrange=rearrange)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if prod(shape) != x.size:
        raise ValueError(f"the shape {list(x.shape)} cannot become {list(shape)}")
    if x.array is not None:
        return constant(x.array.reshape(shape))
    if shape == x.shape:
        return x
    return view(
        "reshape", x, shape, lambda i: unravel(ravel(i, shape), x.shape), lambda a: a.reshape(shape, copy=False)
    )


def transpose(x: Value, axes: Sequence[int]) -> Value:
    if x.array is not None:
        return constant(x.array.transpose(axes))
    places = [list(axes).index(axis) for axis in range(x.ndim)]
    shape = tuple(x.shape[axis] for axis in axes)
    return view("transpose", x, shape, lambda index: [index[at] for at in places], lambda a: a.transpose(axes))


def copy(x: Value, kind: Kind = "move") -> Value:
    return Value(kind, "copy", x.shape, x.dtype, (x,), lambda read, index: read(x, index))


def ravel(index: Index, shape: Sequence[int]) -> Any:
    return sum(at * prod(shape[place + 1 :]) for place, at in enumerate(index))


def unravel(flat: Any, shape: Sequence[int]) -> Index:
    return [flat // prod(shape[place + 1 :]) % extent for place, extent in enumerate(shape)]
