"""Fixes the shapes of a model's inputs, from what the file declares and what the user gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.kernels.errors import InputError
from tilewright.kernels.onnx.values import Shape

if TYPE_CHECKING:
    import onnx

Shapes: TypeAlias = Mapping[str, int | Sequence[int]]  # the size of a named dimension, or the shape of an input


def fixed_inputs(graph: onnx.GraphProto, shapes: Shapes) -> tuple[dict[str, Shape], dict[str, int]]:
    """The shape of each input, and the size of each named dimension. An input that has an initializer is a constant."""
    stored = {tensor.name for tensor in graph.initializer}
    declared = {each.name: declared_dimensions(each.type) for each in graph.input if each.name not in stored}
    named = dict.fromkeys(d for dimensions in declared.values() for d in dimensions or () if isinstance(d, str))
    sizes: dict[str, int] = {}
    whole: dict[str, Shape] = {}
    for name, given in shapes.items():
        extents = _extents(name, given)
        if name in named and len(extents) == 1:
            sizes[name] = extents[0]
        elif name in declared:
            whole[name] = extents
        else:
            known = f"the dynamic dimensions are {', '.join(named)}, and " if named else ""
            raise InputError(f"{name}={_text(extents)} fixes nothing: {known}the inputs are {', '.join(declared)}")
    for name, shape in whole.items():
        _match(name, declared[name], shape, sizes)
    shapes_found = {name: whole.get(name) or resolved(dimensions, sizes) for name, dimensions in declared.items()}
    fixed = {name: shape for name, shape in shapes_found.items() if shape is not None}
    if unfixed := [name for name in declared if name not in fixed]:
        settings = [setting for name in unfixed for setting in _suggested(name, declared[name], sizes)]
        raise InputError(
            f"the shape of {', '.join(unfixed)} is dynamic: fix it with --shape {','.join(dict.fromkeys(settings))} "
            "(in Python, shapes={...})"
        )
    return fixed, sizes


def declared_dimensions(kind: onnx.TypeProto) -> list[int | str | None] | None:
    """Each as a size, a name or neither. None if not even the rank is known."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in kind.tensor_type.shape.dim
    ]


def resolved(dimensions: Sequence[int | str | None] | None, sizes: Mapping[str, int]) -> Shape | None:
    extents = [sizes.get(d) if isinstance(d, str) else d for d in dimensions or ()]
    return None if dimensions is None or None in extents else tuple(e for e in extents if e is not None)


def _extents(name: str, given: Any) -> Shape:
    extents = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(e, Integral) and not isinstance(e, bool) and 1 <= int(e) < 2**48 for e in extents):
        raise InputError(f"{name} must be a whole number of at least 1, or a shape of them, not {given!r}")
    return tuple(map(int, extents))


def _match(name: str, dimensions: Sequence[int | str | None] | None, shape: Shape, sizes: dict[str, int]) -> None:
    """Checks a given shape, and learns from it the sizes of the dimensions that it names."""
    if dimensions is None:
        return
    wanted = [sizes.setdefault(d, e) if isinstance(d, str) else d or e for d, e in zip(dimensions, shape, strict=False)]
    if len(dimensions) != len(shape) or tuple(wanted) != shape:
        known = [sizes.get(d, d) if isinstance(d, str) and len(dimensions) == len(shape) else d for d in dimensions]
        raise InputError(f"the input {name} has the shape {_text(known)}, so it cannot be {_text(shape)}")


def _suggested(name: str, dimensions: Sequence[int | str | None] | None, sizes: Mapping[str, int]) -> list[str]:
    if dimensions is None or None in dimensions:
        return [f"{name}={_text([d if isinstance(d, int) else None for d in dimensions or (None, None)])}"]
    return [f"{d}=N" for d in dimensions if isinstance(d, str) and d not in sizes]


def _text(dimensions: Sequence[int | str | None]) -> str:
    return "x".join("N" if each is None else str(each) for each in dimensions)
