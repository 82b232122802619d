"""What builders and runners take and return. Times are in seconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.target import Target, host_target

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tilewright.kernels.expr.workload import Workload
    from tilewright.kernels.schedule.schedule import Schedule
    from tilewright.kernels.schedule.trace import Trace
    from tilewright.tasks.measure.device import Device

FAILED_COST = 1e10


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, eq=False)
class MeasureTask:
    """A workload, the conditions to time it under, and what counts as its right answer.

    By default the inputs are random, and NumPy derives the answer and its tolerance from the expression. `reference`
    is the expected outputs, or a function from the inputs to them.
    """

    workload: Workload
    target: Target = field(default_factory=host_target)
    threads: int = field(default_factory=usable_cores)
    _: KW_ONLY
    inputs: Sequence[NDArray[Any]] | None = None
    reference: Callable[..., Any] | Sequence[NDArray[Any]] | None = None
    rtol: float | None = None
    atol: float | None = None

    @property
    def workload_key(self) -> str:
        return self.workload.key

    @property
    def flop_count(self) -> float:
        return self.workload.flops

    @cached_property
    def expression(self) -> str:
        """The workload as JSON, which is how it travels."""
        return self.workload.to_json()

    @cached_property
    def args(self) -> tuple[TensorInfo, ...]:
        """The kernel's tensors: inputs, then outputs."""
        tensors = (*self.workload.inputs, *self.workload.outputs)
        return tuple(TensorInfo(t.name, tuple(self.workload.shape_of(t)), str(t.dtype)) for t in tensors)


@dataclass(frozen=True, slots=True)
class MeasureInput:
    """One candidate. A trace may stand in for its schedule: the builder replays it."""

    task: MeasureTask
    state: Schedule | Trace

    def copy(self) -> Self:
        return replace(self)


@dataclass(frozen=True, slots=True)
class BuildResult:
    """`filename` is empty after a failure. Running the candidate deletes the file."""

    filename: str
    args: Sequence[TensorInfo]
    error_no: int
    error_msg: str
    time_cost: float


@dataclass(frozen=True, slots=True)
class MeasureResult:
    """`costs` holds the time of one call in each repeat, as measured, or `[1e10]` after any error."""

    costs: list[float]
    error_no: int
    error_msg: str
    all_cost: float  # the wall time of building and running
    timestamp: float
    _: KW_ONLY
    device: Device | None = None  # the machine that timed it; None if it reached none
    drift: float = 1.0  # the control kernel's time just then, relative to its usual time
    noisy: bool = False  # other processes kept taking the kernel's cores

    @classmethod
    def failure(cls, error_no: int, error_msg: str, all_cost: float, device: Device | None = None) -> Self:
        return cls([FAILED_COST], MeasureErrorNo(error_no), error_msg, all_cost, time.time(), device=device)

    @property
    def ok(self) -> bool:
        return self.error_no == MeasureErrorNo.NO_ERROR

    @property
    def seconds(self) -> float | None:
        """The figure to rank and store: the median repeat, corrected for drift. None after an error."""
        return statistics.median(self.costs) / self.drift if self.ok else None

    @property
    def spread(self) -> float:
        """How much the repeats scatter, as a share of their median: a standard deviation that outliers do not move."""
        middle = statistics.median(self.costs)
        return 1.4826 * statistics.median(abs(cost - middle) for cost in self.costs) / middle

    def copy(self) -> Self:
        return replace(self)


class CandidateError(Exception):
    """Ends one candidate's measurement. Builders and runners turn it into a result."""

    def __init__(self, error_no: MeasureErrorNo, message: str) -> None:
        super().__init__(error_no, message)
        self.error_no, self.message = error_no, message


@contextmanager
def blamed_on(error_no: MeasureErrorNo, what_failed: str) -> Iterator[None]:
    """Turns whatever the block raises into a `CandidateError`, unless it is one already."""
    try:
        yield
    except CandidateError:
        raise
    except Exception as error:
        raise CandidateError(error_no, f"{what_failed}: {type(error).__name__}: {error}") from error
