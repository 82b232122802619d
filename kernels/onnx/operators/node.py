"""What a converter is given, and the table of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.kernels.onnx.values import Origin, Shape, Value
from tilewright.kernels.runtime.arrays import Array


class Unsupported(Exception):
    """A valid use of an operator that we have no kernel for. The message completes "Conv with ..."."""


@dataclass
class Node:
    """An ONNX node that ONNX's own shape inference has accepted."""

    origin: Origin
    opset: int
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]  # with the schema's defaults
    shapes: Sequence[Shape | None]  # of the outputs, where they could be inferred
    dtype: str  # of the first output
    only_reader: bool  # of its first input

    def __getitem__(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ValueError(f"input {position} is missing")
        return value

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def shape(self, position: int = 0) -> Shape:
        shape = self.shapes[position]
        if shape is None:
            raise Unsupported("a shape that depends on the model's inputs")
        return shape

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def array(self, position: int, role: str) -> Array:
        array = self[position].array
        if array is None:
            raise Unsupported(f"{role} computed from the model's inputs")
        return array

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """A list of integers that was an attribute in early opsets, and is a constant input in later ones."""
        if self.optional(position) is None:
            return self.attributes.get(name, default)
        array = self.array(position, name)
        if array.ndim > 1 or array.dtype.kind != "i":
            raise ValueError(f"its {name} must be a list of integers, not {array.dtype}{list(array.shape)}")
        return array.ravel().tolist()


Converter: TypeAlias = Callable[[Node], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def axis_of(x: Value, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"a tensor of shape {list(x.shape)} has no axis {axis}")
    return axis % x.ndim
