"""Writes each group of fused values as a workload."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tilewright.kernels.expr.define import compute, placeholder
from tilewright.kernels.expr.dtypes import BOOL, INDEX
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.normal import as_affine, as_expr
from tilewright.kernels.expr.terms import Term, as_term
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.index.affine import Affine, Atom, recombine
from tilewright.kernels.onnx.fusion import Group
from tilewright.kernels.onnx.layouts import Layout
from tilewright.kernels.onnx.values import Index, Shape, Value, ravel, unravel
from tilewright.kernels.runtime.arrays import Array

Place = Affine | Term  # an index: a term only where it is gathered

# Only for names. Fusion knows none of these patterns.
_IDIOMS = {
    r"MatMul\+.*Softmax.*\+MatMul": "Attention",
    r"ReduceMean\+Sub\+(Pow|Mul)\+ReduceMean\+Add\+Sqrt\+Div(\+Mul\+Add)?": "LayerNormalization",
    r"(Div|Mul)\+Erf\+Add\+Mul\+Mul": "Gelu",
}
_MOST_NAMED = 6


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of a kernel."""

    name: str  # of its first ONNX node
    workload: Workload
    inputs: tuple[Value, ...]  # the buffers for the workload's other inputs, in order
    constants: tuple[Array, ...]
    output: Value


def layer_of(group: Group, layouts: dict[Value, Layout]) -> Layer:
    writer = _Writer(group, layouts)
    *_, output = [writer.stage(value) for value in writer.stages]  # producers first, so that their inputs lead
    members = sorted(group.members, key=lambda value: value.number)
    origins = list(dict.fromkeys(value.origin for value in members if value.origin))
    variables = {tensor: value for (value, _), tensor in writer.placeholders.items() if value.array is None}
    arrays = {
        tensor: np.asarray(value.array, tensor.dtype).reshape(shape)
        for (value, shape), tensor in writer.placeholders.items()
        if value.array is not None
    }
    name = _name([origin.operator for origin in origins], [*variables, *arrays], output)
    workload = Workload([*variables, *arrays], [output], name, constants=arrays)
    first = origins[0].node if origins else "output"
    return Layer(first, workload, tuple(variables.values()), tuple(arrays.values()), group.result)


def _name(operators: Sequence[str], inputs: Sequence[Tensor], output: Tensor) -> str:
    """Such as `Conv+Relu(56x56x64,3x3x64x128)->28x28x128`: the first input, the largest weights and the result."""
    title = "+".join(operators) or "Copy"
    for pattern, idiom in _IDIOMS.items():
        title = re.sub(pattern, idiom, title)
    parts = title.split("+")
    title = "+".join(parts if len(parts) <= _MOST_NAMED else [*parts[: _MOST_NAMED - 1], "..."])
    weights = sorted((x for x in inputs[1:] if x.name[0] == "w" and x.ndim > 1), key=lambda x: -prod(x.shape))
    *shown, result = ("x".join(map(str, tensor.shape)) for tensor in (*inputs[:1], *weights[:1], output))
    return f"{title}({','.join(shown)})->{result}"


def stored_type(value: Value) -> str:
    return "uint8" if value.dtype == BOOL else value.dtype


class _Writer:
    def __init__(self, group: Group, layouts: dict[Value, Layout]) -> None:
        self.group, self.layouts = group, layouts
        self.stages = sorted(group.stages, key=lambda value: value.number)
        self.placeholders: dict[tuple[Value, Shape], Tensor] = {}
        self._tensors: dict[Value, Tensor] = {}
        self._terms: dict[tuple[Value, tuple[Any, ...]], Term] = {}

    def stage(self, value: Value) -> Tensor:
        if value not in self._tensors:
            dimensions = self.layouts[value].dimensions(value.shape)
            extents = [[value.shape[axis] for axis in axes] for axes in dimensions]

            def element(*at: Term) -> Term:
                index: dict[int, Any] = {}
                for axes, sizes, flat in zip(dimensions, extents, at, strict=True):
                    index |= zip(axes, unravel(flat, sizes), strict=True)
                term = self._computed(value, [_place(index.get(axis, 0)) for axis in range(value.ndim)])
                return term.astype("uint8") if value.dtype == BOOL else term

            self._tensors[value] = compute(list(map(prod, extents)), element, f"{value.name}{self.stages.index(value)}")
        return self._tensors[value]

    def read(self, value: Value, index: Index) -> Term:
        places = list(map(_place, index))
        key = value, tuple(place if isinstance(place, Affine) else place.node for place in places)
        if key not in self._terms:
            self._terms[key] = _typed(self._read(value, places), value.dtype)
        return self._terms[key]

    def _read(self, value: Value, places: list[Place]) -> Term:
        layout = self.layouts[value]
        if value.scalar is not None and all(isinstance(place, Affine) for place in places):
            return as_term(value.scalar)
        if value in self.group.stages:
            at = [
                ravel([_term(places[axis]) for axis in axes], [value.shape[axis] for axis in axes])
                for axes in layout.dimensions(value.shape)
            ]
            return self.stage(value)[tuple(_term(_place(each)) for each in at)]
        buffer = layout.base if value.kind == "view" else value
        if buffer is None or buffer in self.group.members:
            return self._computed(value, places)
        dimensions = _merged([(places[axis], value.shape[axis]) for axis in layout.order])
        shape = tuple(extent for _, extent in dimensions)
        if (buffer, shape) not in self.placeholders:
            name = f"{'x' if buffer.array is None else 'w'}{len(self.placeholders)}"
            self.placeholders[buffer, shape] = placeholder(shape, stored_type(buffer), name)
        return self.placeholders[buffer, shape][tuple(_term(place) for place, _ in dimensions)]

    def _computed(self, value: Value, places: Sequence[Place]) -> Term:
        assert value.element is not None
        return _typed(value.element(self.read, list(map(_term, places))), value.dtype)


def _merged(dimensions: Sequence[tuple[Place, int]]) -> list[tuple[Place, int]]:
    """The shape in which a kernel takes a buffer: `x[i // n, i % n]` becomes `x[i]`, and extents of 1 go."""
    merged: list[tuple[Place, int]] = []
    for place, extent in dimensions:
        if isinstance(place, Affine) and extent == 1:
            continue
        if merged and isinstance(place, Affine) and isinstance(outer := merged[-1][0], Affine):
            joined = recombine(outer * extent + place)
            if _divisions(joined) < _divisions(outer) + _divisions(place):
                merged[-1] = joined, merged[-1][1] * extent
                continue
        merged.append((place, extent))
    return merged or [(_place(0), 1)]


def _divisions(index: Affine) -> int:
    return sum(isinstance(atom, Atom) for atom in index.terms)


def _place(index: Any) -> Place:
    term = as_term(index)
    simple = as_affine(term.node) if term.node.dtype == INDEX else None
    return term if simple is None else recombine(simple)


def _term(place: Place) -> Term:
    return Term(as_expr(place), weak=True) if isinstance(place, Affine) else place


def _typed(term: Term, dtype: str) -> Term:
    if term.dtype == dtype and not term.weak:
        return term
    condition: Term = term != 0
    return condition if dtype == BOOL else term.astype(dtype)
