"""Reads an ONNX file, and fixes the shapes of its inputs."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

from tilewright.kernels.errors import InputError
from tilewright.kernels.onnx.values import Shape

try:
    import onnx
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError("models need the onnx package: pip install 'tilewright[onnx]'", name="onnx") from missing

from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, inliner

Shapes: TypeAlias = Mapping[str, int | Sequence[int]]  # the size of a named dimension, or the shape of an input

OLDEST_OPSET = 7  # earlier ones broadcast by other rules
MAX_FILE_BYTES = 2**31 - 1  # which is all that protobuf can parse


def read_model(file: str | os.PathLike[str]) -> onnx.ModelProto:
    """With its external data loaded and its local functions inlined."""
    path = Path(file).expanduser()
    damaged = f"{path} is truncated, or is not an ONNX model: download or export it again"
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(
                f"{path} has {size / 2**30:.1f} GiB, and an ONNX file can have 2: save its weights as external data"
            )
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise InputError(damaged) from None
    if not model.graph.output or not model.opset_import:  # a file cut between two fields still parses
        raise InputError(damaged)
    if not all(map(_names_are_text, (model.graph, *model.opset_import, *model.functions))):
        raise InputError(f"{path} is damaged, for a name in it is not UTF-8: download or export it again")
    if (opset := opsets_of(model).get("", OLDEST_OPSET)) < OLDEST_OPSET:
        raise InputError(f"{path} has opset {opset}: raise it to {OLDEST_OPSET} or later with onnx.version_converter")
    _load_external_data(model, path)
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"the functions of {path} cannot be inlined: {first_line(error)}") from None


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    opsets = {domain_of(each): each.version for each in model.opset_import}
    if not all(0 <= version < 2**31 for version in opsets.values()):
        raise InputError(f"the opsets {opsets} are damaged: download or export the model again")
    return opsets


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _names_are_text(message: Any) -> bool:
    """Protobuf gives bytes for a string that it cannot decode. `ListFields` would copy the weights."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in ("doc_string", "metadata_props"):
            continue
        value = getattr(message, field.name)
        if isinstance(value, Message):
            value = [value] if message.HasField(field.name) else []
        for each in [value] if isinstance(value, str | bytes) else value:
            if isinstance(each, bytes) or (isinstance(each, Message) and not _names_are_text(each)):
                return False
    return True


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    for tensor in filter(external_data_helper.uses_external_data, model.graph.initializer):
        location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
        if not os.path.lexists(path.parent / location):
            raise InputError(f"{path} keeps its weights in {location}, which is missing: put that file beside it")
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"cannot load the external data of {path}: {first_line(error)} Copy the whole file beside the model"
        ) from None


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
