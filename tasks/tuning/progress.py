"""Turns a run's state into events, one at a time, whichever thread they come from."""

import math
import threading
from collections.abc import Sequence

from tilewright.tasks.tuning.budget import Budget
from tilewright.tasks.tuning.events import Event, JobFinished, Listener, Notice, Progress
from tilewright.tasks.tuning.plan import PlannedJob
from tilewright.tasks.tuning.result import TuneResult


class Reporter:
    def __init__(self, listener: Listener | None, budget: Budget, limits: Sequence[int | None]) -> None:
        self.listener, self.budget = listener, budget
        self._trials_left = [math.inf if limit is None else limit for limit in limits]
        self._measured = [0] * len(limits)
        self._began = budget.elapsed
        self._lock = threading.RLock()

    def send(self, event: Event) -> None:
        with self._lock:
            if self.listener is not None:
                self.listener(event)

    def notice(self, message: str) -> None:
        self.send(Notice(message))

    def progress(self, task: int, job: PlannedJob) -> None:
        trials, limit, flops = job.log.trials, job.campaign.trials, job.log.task.flops
        self._measured[task] = job.campaign.done
        self._trials_left[task] = math.inf if limit is None else max(0, limit - len(trials))
        best = job.log.leaders[0].seconds if job.log.leaders else None
        gflops = flops / best / 1e9 if best and flops else None
        failures = sum(trial.seconds is None for trial in trials)
        self.send(Progress(task, job.name, len(trials), failures, best, gflops, self.budget.elapsed, self._time_left()))

    def finished(self, task: int, result: TuneResult) -> None:
        self._trials_left[task] = 0
        if result.noisy and result.champion and result.champion.run == result.run:
            self.notice(f"{result.workload.name} was timed on a noisy machine: `tilewright doctor` may say why")
        self.send(JobFinished(task, result))

    def _time_left(self) -> float | None:
        measured, left = sum(self._measured), self.budget.seconds_left
        if measured:
            trials = min(sum(self._trials_left), self.budget.trials_left)
            left = min(left, trials * (self.budget.elapsed - self._began) / measured)
        return max(0.0, left) if left < math.inf else None
