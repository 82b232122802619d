"""A build as it travels to a worker and back: plain data, with nothing of the search in it."""

from dataclasses import dataclass
from typing import Any, Self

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
