"""Reads an ONNX file, or says what is wrong with it."""

import os
from pathlib import Path
from typing import Any

from tilewright.kernels.errors import InputError

try:
    import onnx
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError("models need the onnx package: pip install 'tilewright[onnx]'", name="onnx") from missing

from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, inliner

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
