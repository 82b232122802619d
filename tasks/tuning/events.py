"""What a run tells its listener. `task` is a job's position in the run; jobs on different devices interleave."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.tasks.tuning.result import RunResult, TuneResult


@dataclass(frozen=True)
class RunStarted:
    run: str
    workloads: tuple[str, ...]
    trials: tuple[int | None, ...]  # each job's limit
    seconds_left: float | None
    resumed: bool


@dataclass(frozen=True)
class Progress:
    """A job's standing, sent once it is planned and after each round is stored."""

    task: int
    workload: str
    trials: int
    failures: int
    best_seconds: float | None
    best_gflops: float | None
    elapsed: float
    seconds_left: float | None  # for the whole run: its time budget, or an estimate from the trials that remain


@dataclass(frozen=True)
class Notice:
    """A warning for the user."""

    message: str


@dataclass(frozen=True)
class JobFinished:
    task: int
    result: TuneResult


@dataclass(frozen=True)
class RunFinished:
    """The last event, also of a run that failed or was interrupted."""

    result: RunResult


Event: TypeAlias = RunStarted | Progress | Notice | JobFinished | RunFinished
Listener: TypeAlias = Callable[[Event], None]
