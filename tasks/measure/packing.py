"""The content of a built file: one line of JSON on how to call the kernel, then its object code."""

import json
import zlib
from dataclasses import fields

from tilewright.kernels.codegen.compiled import Compiled
from tilewright.kernels.target import Target


def pack(compiled: Compiled) -> bytes:
    header = {field.name: getattr(compiled, field.name) for field in fields(compiled)}
    header |= {"target": compiled.target.to_json(), "object_code": zlib.crc32(compiled.object_code)}
    return json.dumps(header).encode() + b"\n" + compiled.object_code


def unpack(content: bytes) -> Compiled:
    """Raises `ValueError` unless `content` is what `pack` made."""
    line, _, object_code = content.partition(b"\n")
    header = json.loads(line)
    if not isinstance(header, dict) or header.get("object_code") != zlib.crc32(object_code):
        raise ValueError("the file is damaged")
    header.update(
        target=Target.from_json(header["target"]), prepared=tuple(header["prepared"]), object_code=object_code
    )
    return Compiled(**header)
