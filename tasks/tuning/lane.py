"""The jobs of a run that are timed on one device, one round after another."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.tasks.measure.device import local_device
from tilewright.tasks.measure.health import MeasurementError
from tilewright.tasks.measure.measurer import ProgramMeasurer
from tilewright.tasks.measure.setup import open_measurer
from tilewright.tasks.search.callbacks import AddToDatabase, Builds, Candidates, MeasureCallback, Runs, UpdateCostModel
from tilewright.tasks.search.scheduler import GradientBased, RoundRobin, TaskScheduler
from tilewright.tasks.search.stages import Stage, StageWrapper, T
from tilewright.tasks.tuning.confirmation import expected_cost
from tilewright.tasks.tuning.interrupts import Interrupts
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.plan import PlannedJob, Shared, check_runnable, resolve
from tilewright.tasks.tuning.progress import Reporter
from tilewright.tasks.tuning.result import Ending, TuneResult
from tilewright.tasks.tuning.settings import TuneSettings

_SCHEDULERS: dict[str, type[TaskScheduler]] = {"gradient": GradientBased, "round-robin": RoundRobin}


@dataclass
class Roster:
    """The run's jobs by position, as far as they have come. A job that repeats an earlier one is its twin."""

    finished_before: Mapping[str, Ending]  # by key, for those that an earlier attempt saw to their end
    planned: dict[int, PlannedJob] = field(default_factory=dict)
    results: dict[int, TuneResult] = field(default_factory=dict)
    twins: dict[int, int] = field(default_factory=dict)
    owners: dict[str, int] = field(default_factory=dict)


class Workers:
    """A device's builder and runner. Local ones start at once, so that they load while the store is being read."""

    def __init__(self, settings: TuneSettings, device: str | None, cold: bool) -> None:
        names = ("scheduler", "build_device", "priority", "insecure", "build_timeout", "run_timeout")
        self._options: dict[str, Any] = {"device": device, "cold": cold} | {n: getattr(settings, n) for n in names}
        self._measurer: ProgramMeasurer | None = None
        if device is None and settings.build_device is None:
            self.open()

    def open(self) -> ProgramMeasurer:
        self._measurer = self._measurer or open_measurer(**self._options)
        return self._measurer

    def close(self) -> None:
        measurer, self._measurer = self._measurer, None
        if measurer is not None:
            measurer.close()


class Lane:
    def __init__(
        self,
        jobs: Mapping[int, Job],
        workers: Workers,
        shared: Shared,
        roster: Roster,
        stage: StageWrapper,
        reporter: Reporter,
    ) -> None:
        self.jobs, self.workers, self.shared = jobs, workers, shared
        self.roster, self.wrapper, self.reporter = roster, stage, reporter
        self._latest = Stage("plan", "")
        self._unreachable: Exception | None = None
        self._interrupts = Interrupts()

    def run(self) -> None:
        with self._interrupts:
            try:
                self._tune_all()
            except BaseException as interruption:
                if not isinstance(interruption, Exception):
                    self._keep_the_best()
                raise

    def _tune_all(self) -> None:
        for task in self.jobs:
            self._attempt(task, partial(self._plan, task))
        if self.shared.budget.is_shared or self.shared.settings.allocation == "round-robin":
            self._search(self._open_tasks())
        for task in self._open_tasks():  # with nothing to share, each can learn from those before it
            self._search([task])

    def _open_tasks(self) -> list[int]:
        return [task for task in self.jobs if task in self.roster.planned and task not in self.roster.results]

    def _plan(self, task: int) -> None:
        job, roster = self.jobs[task], self.roster
        planned = self._staged(Stage("plan", job.workload.name), partial(self._planned, job))
        owner = roster.owners.setdefault(planned.key, task)
        if owner != task:
            roster.twins[task] = owner
            if first := roster.planned.get(owner):
                first.context.weight += job.weight
            return
        roster.planned[task] = planned
        planned.campaign.ending = roster.finished_before.get(planned.key)
        self.shared.budget.spend(len(planned.log.trials))
        self.reporter.progress(task, planned)

    def _planned(self, job: Job) -> PlannedJob:
        if self._unreachable is not None:  # waiting for a missing device once is enough
            raise self._unreachable
        try:
            device = self.workers.open().runner.device
        except Exception as error:
            self._unreachable = error if job is not next(iter(self.jobs.values())) else None
            raise
        check_runnable(job, self.shared.settings, device)
        return PlannedJob(job, self.shared, device)

    def _search(self, tasks: list[int]) -> None:
        if not tasks:
            return
        measurer = self.workers.open()
        contexts = [self.roster.planned[task].context for task in tasks]
        callbacks = [AddToDatabase(), UpdateCostModel(), _AfterRound(lambda i, runs: self._after_round(tasks[i], runs))]
        scheduler = _SCHEDULERS[self.shared.settings.allocation](
            contexts, measurer.builder, measurer.runner, None, None, callbacks, stage=self._staged
        )
        scheduler.start()
        for task, standing in zip(tasks, scheduler.standings, strict=True):
            log = self.roster.planned[task].log
            standing.rounds, standing.trials = log.rounds, len(log.trials)
        while scheduler.active:
            turn = scheduler.next_task_id()
            if not self._attempt(tasks[turn], partial(self._visit, scheduler, turn, tasks[turn])):
                scheduler.active = [other for other in scheduler.active if other != turn]

    def _visit(self, scheduler: TaskScheduler, turn: int, task: int) -> None:
        planned = self.roster.planned[task]
        self._fresh: Runs = []
        scheduler.visit(turn)
        if turn in scheduler.active:
            self._latest = Stage("run", planned.name, planned.log.rounds - 1)
            planned.check([result.measurement for result in self._fresh if result.measurement])
        else:
            planned.campaign.post_tuning()
            self._confirm(task, planned.campaign.ending or "trials")

    def _after_round(self, task: int, results: Runs) -> None:
        planned, self._fresh = self.roster.planned[task], results
        self.shared.budget.reserve(task, expected_cost(planned.log, planned.campaign.first_trial_seconds))
        self.reporter.progress(task, planned)

    def _confirm(self, task: int, ending: Ending) -> None:
        planned = self.roster.planned[task]
        if ending == "interrupted" and not (planned.campaign.done and planned.log.leaders):
            self._finish(task, planned.unconfirmed(ending))
        else:
            work = partial(planned.confirm, self.workers.open(), ending)
            self._finish(task, self._staged(Stage("confirm", planned.name), work))

    def _keep_the_best(self) -> None:
        self._interrupts.forget()
        self.shared.budget.stopping.set()
        self.reporter.notice("interrupted: confirming the best kernels so far (interrupt again to skip that)")
        self.workers.close()  # they may be in the middle of a candidate
        for task in self._open_tasks():
            self._attempt(task, partial(self._confirm_interrupted, task))

    def _confirm_interrupted(self, task: int) -> None:
        self.roster.planned[task].log.reload()  # it may have come between storing a round and noting that
        self._confirm(task, "interrupted")

    def _staged(self, stage: Stage, work: Callable[[], T], /) -> T:
        self._latest = stage
        return self.wrapper(stage, work)

    def _attempt(self, task: int, work: Callable[[], None]) -> bool:
        """A failure ends this job and no other."""
        try:
            work()
        except Exception as error:
            self._interrupts.raise_if_lost()
            logging.getLogger("tilewright").debug("%s failed", self._latest, exc_info=True)
            kind = "" if isinstance(error, InputError | MeasurementError) else f"{type(error).__name__}: "
            self._finish(task, self._failed(task, f"{self._latest.name} of {self._latest.workload}: {kind}{error}"))
            return False
        self._interrupts.raise_if_lost()
        return True

    def _failed(self, task: int, error: str) -> TuneResult:
        if planned := self.roster.planned.get(task):
            return planned.result("failed", error=error)
        return unplanned_result(self.jobs[task], self.shared, "failed", error)

    def _finish(self, task: int, result: TuneResult) -> None:
        self.roster.results[task] = result
        self.shared.budget.reserve(task, 0)
        self.reporter.finished(task, result)


def unplanned_result(job: Job, shared: Shared, ending: Ending, error: str | None = None) -> TuneResult:
    target, threads = resolve(job, shared.settings, local_device())
    return TuneResult(
        workload=job.workload, target=target, threads=threads, run=shared.run.run, ending=ending, error=error
    )


class _AfterRound(MeasureCallback):
    def __init__(self, function: Callable[[int, Runs], None]) -> None:
        self.function = function

    def apply(
        self,
        scheduler: TaskScheduler,
        task_id: int,
        candidates: Candidates,
        builder_results: Builds,
        runner_results: Runs,
    ) -> None:
        self.function(task_id, runner_results)
