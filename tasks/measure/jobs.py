"""Work as it travels to a worker process or a remote device: plain data, with nothing of the search in it."""

import hashlib
import math
import pickle
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.kernels.backends import backend_of
from tilewright.kernels.platform.timing_lock import between_timings
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.schedule.trace import Trace
from tilewright.kernels.target import Target
from tilewright.tasks.measure.records import MeasureInput, MeasureTask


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


@dataclass(frozen=True, slots=True)
class Assignment:
    """What a device needs to know of a task. Equal tasks have equal tokens, in any process."""

    token: str
    name: str
    workload: str  # JSON
    threads: int
    flops: float
    tensor_bytes: int
    reference: bytes | None  # pickled, if the user had a say in it; else the worker makes it
    native: str = "native"  # names its back end


_assignments: WeakKeyDictionary[MeasureTask, Assignment] = WeakKeyDictionary()


def assignment_of(task: MeasureTask) -> Assignment:
    """Raises `InputError` if the user's inputs, reference or tolerance do not fit the workload."""
    if task not in _assignments:
        reference, native = _users_reference(task), backend_of(task.target).native
        token = hashlib.sha256(f"{task.expression} {task.threads} {native}".encode())
        token.update(reference or b"")
        size = sum(math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize for tensor in task.args)
        _assignments[task] = Assignment(
            token.hexdigest(),
            task.workload.name,
            task.expression,
            task.threads,
            task.flop_count,
            size,
            reference,
            native,
        )
    return _assignments[task]


def _users_reference(task: MeasureTask) -> bytes | None:
    """Made here, so that the user's function need not travel and its exceptions reach the user."""
    if task.inputs is None and task.reference is None and task.rtol is None and task.atol is None:
        return None
    with between_timings():
        return pickle.dumps(Reference(task.workload, task.inputs, task.reference, rtol=task.rtol, atol=task.atol))
