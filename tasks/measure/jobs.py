"""A build as it travels to a worker and back: plain data, with nothing of the search in it."""

import json
import zlib
from dataclasses import dataclass, fields
from typing import Any, Self

from tilewright.kernels.codegen.compiled import Compiled
from tilewright.kernels.schedule.trace import Trace
from tilewright.kernels.target import Target
from tilewright.tasks.measure.records import MeasureInput


@dataclass(frozen=True, slots=True)
class BuildJob:
    workload: str  # JSON
    trace: Any  # JSON data
    target: Target
    timeout: float

    @classmethod
    def of(cls, candidate: MeasureInput, timeout: float | None) -> Self:
        task, state = candidate.task, candidate.state
        trace = state if isinstance(state, Trace) else state.trace
        if timeout is None:
            timeout = 20.0 + len(task.workload.tensors)  # code size follows the stages, not the extents
        return cls(task.expression, trace.as_json(), task.target, timeout)


@dataclass(frozen=True, slots=True)
class Built:
    """A `BuildResult` before it has a file."""

    content: bytes
    error_no: int
    error_msg: str
    time_cost: float


def pack(compiled: Compiled) -> bytes:
    """The content of a built file: one line of JSON on how to call the kernel, then its object code."""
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
