"""Re-times stored winners against their stored times. It writes nothing, so a failed check fails again."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar

from tilewright.storage.records import Champion, Regression, Task, current_versions
from tilewright.storage.replay import replay
from tilewright.storage.store import Store
from tilewright.storage.wording import duration
from tilewright.tasks.measure.measurer import ProgramMeasurer
from tilewright.tasks.measure.records import MeasureResult
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.parts import Parts
from tilewright.tasks.tuning.plan import plan
from tilewright.tasks.tuning.run import Connect, on_each_device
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


def check_winners(jobs: Sequence[Job], settings: TuneSettings, tolerance: float) -> list[Checkup]:
    store, parts = Store(settings.store), Parts(settings, len(jobs))

    def check(job: Job, connect: Connect) -> Checkup:
        context = plan(job, parts, connect().runner.device)
        return examine(context, connect(), store.champion(context.task), store, "check", tolerance)

    return for_each_job(jobs, settings, check)


def examine(
    context: TuneContext, measurer: ProgramMeasurer, champion: Champion | None, store: Store, run: str, tolerance: float
) -> Checkup:
    """Rebuilds `champion` from its trace, checks its answer and times it. `tolerance` is a share of its stored time."""
    task = context.task
    if champion is None:
        return Checkup(task, "missing", f"no winner for {context.target.name} on this machine class")
    stored = champion.seconds
    try:
        schedule = replay(store, champion, context.workload)
    except ValueError as error:
        return Checkup(task, "broken", f"its trace no longer replays: {str(error).splitlines()[0]}", stored)
    timings: list[Champion] = []
    for _ in range(ATTEMPTS):
        (result,) = measurer.compare(context.measure_task, [schedule])
        if not result.ok:
            return Checkup(task, "broken", result.first_line, stored)
        timings.append(_retimed(champion, context, result, run))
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


def for_each_job(jobs: Sequence[Job], settings: TuneSettings, visit: Callable[[Job, Connect], T]) -> list[T]:
    """Visits the jobs of one device in order, and different devices at the same time."""
    results: dict[int, T] = {}
    stopping = threading.Event()

    def work(group: dict[int, Job], connect: Connect) -> None:
        results.update((position, visit(job, connect)) for position, job in group.items() if not stopping.is_set())

    on_each_device(jobs, settings, work, stopping)
    return [results[position] for position in range(len(jobs))]


def _retimed(champion: Champion, context: TuneContext, result: MeasureResult, run: str) -> Champion:
    return replace(
        champion,
        task=context.task,
        run=run,
        seconds=result.seconds or 0.0,
        spread=result.spread,
        noisy=result.noisy,
        host=context.device.host,
        measured_at=result.timestamp,
        versions=current_versions(),
    )
