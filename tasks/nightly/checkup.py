"""Re-times stored winners against their stored times. It writes nothing, so a failed check fails again."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar

from tilewright.kernels.target import Target
from tilewright.storage.records import Champion, Regression, Task, current_versions
from tilewright.storage.replay import replay
from tilewright.storage.store import Store, task_of
from tilewright.storage.wording import duration
from tilewright.tasks.measure.measurer import ProgramMeasurer
from tilewright.tasks.measure.records import MeasureInput, MeasureResult, MeasureTask
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.lane import Workers
from tilewright.tasks.tuning.parts import Spaces
from tilewright.tasks.tuning.plan import check_runnable, resolve, timing_device
from tilewright.tasks.tuning.settings import TuneSettings

T = TypeVar("T")
Verdict: TypeAlias = Literal["ok", "regression", "cannot tell", "missing", "broken"]

ATTEMPTS = 3  # a slowdown counts only if it shows every time


@dataclass(frozen=True)
class Checkup:
    task: Task
    verdict: Verdict
    note: str = ""
    stored_seconds: float | None = None
    seconds: float | None = None
    regression: Regression | None = None

    def as_json(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("verdict", "stored_seconds", "seconds", "note")}
        return {"workload": self.task.workload, "threads": self.task.threads, "target": self.task.target, **facts}

    def summary(self) -> dict[str, Any]:
        return {
            "workload": self.task.workload,
            "threads": self.task.threads,
            "stored": self.stored_seconds and duration(self.stored_seconds),
            "now": self.seconds and duration(self.seconds),
            "verdict": self.verdict,
            "note": self.note,
        }


@dataclass(frozen=True)
class Patient:
    """A job as its device sees it."""

    job: Job
    task: Task
    target: Target
    host: str
    measurer: ProgramMeasurer


def check_winners(jobs: Sequence[Job], settings: TuneSettings, tolerance: float) -> list[Checkup]:
    store = Store(settings.store)

    def check(job: Job, workers: Workers) -> Checkup:
        patient = admit(job, settings, workers)
        return examine(patient, store.champion(patient.task), store, "check", tolerance)

    return on_each_device(jobs, settings, check)


def admit(job: Job, settings: TuneSettings, workers: Workers) -> Patient:
    measurer = workers.open()
    device = measurer.runner.device
    check_runnable(job, settings, device)
    device = timing_device(job, settings, device)
    target, threads = resolve(job, settings, device)
    rewrites = Spaces(settings).of(job).possible_rewrites(job.workload)
    task = task_of(job.workload, target, device.machine, threads, cold=_is_cold(job, settings), rewrites=rewrites)
    return Patient(job, task, target, device.host, measurer)


def examine(patient: Patient, champion: Champion | None, store: Store, run: str, tolerance: float) -> Checkup:
    """Rebuilds `champion` from its trace, checks its answer and times it. `tolerance` is a share of its stored time."""
    task = patient.task
    if champion is None:
        return Checkup(task, "missing", f"no winner for {patient.target.name} on this machine class")
    stored = champion.seconds
    try:
        schedule = replay(store, champion, patient.job.workload)
    except ValueError as error:
        return Checkup(task, "broken", f"its trace no longer replays: {str(error).splitlines()[0]}", stored)
    inputs = [MeasureInput(MeasureTask(schedule.mod, patient.target, task.threads), schedule)]
    timings: list[Champion] = []
    for _ in range(ATTEMPTS):
        (result,) = patient.measurer.runner.compare(inputs, patient.measurer.builder.build(inputs, verbose=0))
        if not result.ok:
            return Checkup(task, "broken", result.first_line, stored)
        timings.append(_retimed(champion, patient, result, run))
        if timings[-1].seconds <= stored * (1 + tolerance) and not timings[-1].noisy:
            break
    return judge(champion, timings, tolerance)


def judge(champion: Champion, timings: Sequence[Champion], tolerance: float) -> Checkup:
    """Noise only ever slows a kernel, so one fast timing acquits it, and only quiet ones convict."""
    now, stored = min(timings, key=lambda timing: timing.seconds), champion.seconds
    if now.seconds <= stored * (1 + tolerance):
        return Checkup(now.task, "ok", "", stored, now.seconds)
    slower = f"{now.seconds / stored - 1:.0%} slower"
    if regression := Regression.between(champion, now):
        changed = regression.changed or "same CPU, LLVM and Tilewright"
        return Checkup(now.task, "regression", f"{slower}; {changed}", stored, now.seconds, regression)
    why = "other processes kept taking its cores" if now.noisy else "the timings scatter as much"
    return Checkup(now.task, "cannot tell", f"{slower}, but the machine is noisy: {why}", stored, now.seconds)


def on_each_device(jobs: Sequence[Job], settings: TuneSettings, visit: Callable[[Job, Workers], T]) -> list[T]:
    """Visits the jobs of one device in order, and different devices at the same time."""
    lanes: dict[tuple[str | None, bool], list[Job]] = {}
    for job in jobs:
        lanes.setdefault((job.device or settings.device, _is_cold(job, settings)), []).append(job)
    results: dict[Job, T] = {}

    def work_through(lane: tuple[str | None, bool]) -> None:
        with closing(Workers(settings, *lane)) as workers:
            while lanes[lane]:
                job = lanes[lane].pop(0)
                results[job] = visit(job, workers)

    with ThreadPoolExecutor(len(lanes) or 1) as pool:
        try:
            for running in [pool.submit(contextvars.copy_context().run, work_through, lane) for lane in lanes]:
                running.result()
        finally:  # after an interrupt, which only this thread hears, the others stop at their next job
            for waiting in lanes.values():
                waiting.clear()
    return [results[job] for job in jobs]


def _is_cold(job: Job, settings: TuneSettings) -> bool:
    return settings.cold if job.cold is None else job.cold


def _retimed(champion: Champion, patient: Patient, result: MeasureResult, run: str) -> Champion:
    return replace(
        champion,
        task=patient.task,
        run=run,
        seconds=result.seconds or 0.0,
        spread=result.spread,
        noisy=result.noisy,
        host=patient.host,
        measured_at=result.timestamp,
        versions=current_versions(),
    )
