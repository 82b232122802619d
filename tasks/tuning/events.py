"""What a run tells its listener. `task` is a job's position in the run; jobs on different devices interleave."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tilewright.tasks.tuning.result import RunResult, TuneResult

if TYPE_CHECKING:
    from tilewright.tasks.search.budget import Budget
    from tilewright.tasks.search.context import TuneContext


@dataclass(frozen=True)
class RunStarted:
    run: str
    workloads: tuple[str, ...]
    trials: tuple[int | None, ...]  # each job's limit
    seconds_left: float | None
    resumed: bool


@dataclass(frozen=True)
class Progress:
    """A job's standing, sent after each round is stored."""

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


class Reporter:
    """Turns a run's state into events, one at a time, whichever thread they come from."""

    def __init__(self, listener: Listener | None, budget: Budget, limits: Sequence[int | None]) -> None:
        self.listener, self.budget = listener, budget
        self._trials_left = [math.inf if limit is None else limit for limit in limits]
        self._measured, self._began = 0, budget.elapsed
        self._noisy: set[str] = set()  # the bands of one workload share its name, and one warning
        self._lock = threading.RLock()

    def send(self, event: Event) -> None:
        with self._lock:
            if self.listener is not None:
                self.listener(event)

    def progress(self, task: int, context: TuneContext, measured: int) -> None:
        self._measured += measured
        self._trials_left[task] = (
            math.inf if context.max_trials is None else max(0, context.max_trials - context.trials)
        )
        best, flops = context.best_seconds, context.task.flops
        gflops = flops / best / 1e9 if best and flops else None
        failures = sum(record.ours and not record.run_secs for record in context.history())
        elapsed = self.budget.elapsed
        self.send(Progress(task, context.task_name, context.trials, failures, best, gflops, elapsed, self._time_left()))

    def finished(self, task: int, result: TuneResult) -> None:
        self._trials_left[task] = 0
        name = result.workload.name
        if result.noisy and result.champion and result.champion.run == result.run and name not in self._noisy:
            self._noisy.add(name)
            self.send(Notice(f"{name} was timed on a noisy machine: `tilewright doctor` may say why"))
        if result.ending != "unreached":
            self.send(JobFinished(task, result))

    def _time_left(self) -> float | None:
        left = self.budget.seconds_left
        if self._measured:
            trials = min(sum(self._trials_left), self.budget.trials_left)
            left = min(left, trials * (self.budget.elapsed - self._began) / self._measured)
        return max(0.0, left) if left < math.inf else None
