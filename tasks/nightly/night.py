"""One night's work on a suite, apart from the tuning itself."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar

from tilewright.kernels.errors import InputError
from tilewright.storage.records import Champion, Task
from tilewright.storage.store import Store
from tilewright.tasks.bench.baseline import measure_baseline
from tilewright.tasks.measure.health import MeasurementError
from tilewright.tasks.nightly.agenda import agenda
from tilewright.tasks.nightly.checkup import Checkup, examine, for_each_job
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.parts import Parts
from tilewright.tasks.tuning.plan import plan
from tilewright.tasks.tuning.result import TuneResult
from tilewright.tasks.tuning.run import Connect
from tilewright.tasks.tuning.settings import TuneSettings

T = TypeVar("T")

_RETIMING_SHARE = 0.5  # of the night's time, at most
_BASELINE_LIFE = 7 * 86400.0
_BASELINE_SHARE = 0.05  # of the night's time, on top of it


class StepRunner(Protocol):
    def __call__(self, name: str, label: str, work: Callable[[], T], /) -> T: ...


@dataclass
class Night:
    """`settings.run` names it. A step that fails adds a line to `failures`, and the night goes on."""

    suite: str
    settings: TuneSettings
    tolerance: float
    run_step: StepRunner
    started_at: float
    failures: list[str] = field(default_factory=list)
    checkups: list[Checkup] = field(default_factory=list)

    def __post_init__(self) -> None:
        assert self.settings.run and self.settings.time
        self.store, self.run, self._seconds = Store(self.settings.store), self.settings.run, self.settings.time
        self._changed: set[Task] = set()

    def step(self, name: str, subject: str, work: Callable[[], T]) -> T | None:
        try:
            return self.run_step(name, f"{name} {subject}", work)
        except Exception as error:
            kind = "" if isinstance(error, InputError | MeasurementError) else f"{type(error).__name__}: "
            self.failures.append(f"{name} of {subject}: {kind}{error}")
            return None

    def prepare(self, jobs: Sequence[Job]) -> list[Job]:
        """Re-times the champions, records the regressions, and returns the jobs as tonight should tune them."""
        parts = Parts(self.settings, len(jobs))

        def visit(job: Job, connect: Connect) -> Task | None:
            return self.step("retime", job.workload.name, partial(self._retime, job, parts, connect))

        visited = zip(jobs, for_each_job(jobs, self.settings, visit), strict=True)
        tasks = {job: task for job, task in visited if task}
        ordered = self.step("prioritise", self.suite, partial(agenda, tasks, self._changed, self.store, self.run))
        return list(tasks) if ordered is None else ordered

    def refresh_baselines(self, results: Sequence[TuneResult]) -> None:
        """NumPy's time and the machine's peak, for the report. What is left over waits for the next night."""
        deadline = time.time() + max(5.0, _BASELINE_SHARE * self._seconds)
        for result in results:
            if result.champion and time.time() < deadline:
                known = self.store.baseline(result.champion.task)
                fresh = known and known.measured_at > time.time() - _BASELINE_LIFE
                if not (known and fresh and known.fingerprint == result.champion.fingerprint):
                    baseline = measure_baseline(self.store, result.champion)
                    if baseline.peak_gflops or baseline.peak_gbps:  # there is none for another machine's kernel
                        self.store.add_baseline(baseline)

    def record_failures(self) -> None:
        """The tuning has marked the run by its own outcome; the night's includes the steps around it."""
        run = self.store.run(self.run) or self.store.start_run(self.run, {})
        self.store.finish_run(run, "failed", "\n".join(self.failures))

    def _retime(self, job: Job, parts: Parts, connect: Connect) -> Task:
        context = plan(job, parts, connect().runner.device)
        task = context.task
        champion = self.store.champion(task) or self._predecessor(job, context)
        if champion is None or champion.run == self.run:  # nothing to re-time, or an earlier attempt has done it
            return task
        if not champion.is_current:
            self._changed.add(task)
        if time.time() - self.started_at < _RETIMING_SHARE * self._seconds:
            checkup = examine(context, connect(), champion, self.store, self.run, self.tolerance)
            if checkup.regression:
                self.store.add_regression(checkup.regression)
            if checkup.verdict in ("regression", "broken"):
                self._changed.add(task)
            self.checkups.append(checkup)
        return task

    def _predecessor(self, job: Job, context: TuneContext) -> Champion | None:
        """Where the CPU has changed under the suite, the winner on the one before."""
        for champion in self.store.champions(context.task.workload_key):
            same_kernel = replace(champion.task, machine=context.task.machine, target=context.task.target)
            # A cloud machine gets a new name along with its new CPU; but a device's winner is never this machine's.
            ours = champion.host == context.device.host or (not job.device and self._timed_here(champion))
            if same_kernel == context.task and champion.task.machine != context.task.machine and ours:
                return champion
        return None

    def _timed_here(self, champion: Champion) -> bool:
        """Whether a night of this suite timed it on the machine that ran that night."""
        run = self.store.run(champion.run)
        return run is not None and run.run.startswith(f"{self.suite}-") and run.host == champion.host
