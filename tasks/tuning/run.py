"""A whole tuning run. `tw.tune`, `--direct` and the flows all call `tune_jobs`; a flow only wraps its stages."""

import contextvars
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Literal

from tilewright.kernels.errors import InputError
from tilewright.kernels.target import resolve_target
from tilewright.storage.maintenance import compact
from tilewright.storage.records import Run
from tilewright.storage.store import Store
from tilewright.tasks.measure.device import local_device
from tilewright.tasks.search.stages import StageWrapper, call_directly
from tilewright.tasks.search.store_database import new_run_name
from tilewright.tasks.tuning.budget import Budget
from tilewright.tasks.tuning.events import Listener, RunFinished, RunStarted
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.lane import Lane, Roster, Workers, unplanned_result
from tilewright.tasks.tuning.parts import Parts
from tilewright.tasks.tuning.plan import Shared, check_runnable, trial_limit
from tilewright.tasks.tuning.progress import Reporter
from tilewright.tasks.tuning.result import Ending, RunResult
from tilewright.tasks.tuning.settings import TuneSettings

# Changing one of these reopens a finished run.
_LIMITS = ("total_trials", "time", "early_stopping", "strategy", "space", "rewrites")
_UNTIDY = 64  # files, from which a run compacts the store


def tune_jobs(
    jobs: Sequence[Job],
    settings: TuneSettings,
    *,
    strategy: object = None,
    cost_model: object = None,
    stage: StageWrapper = call_directly,
    listener: Listener | None = None,
    started_at: float | None = None,
) -> RunResult:
    """Tunes each job, and returns also when some have failed: see `RunResult.raise_on_failure`.

    `strategy` and `cost_model` are objects that replace those which the settings name. `started_at` is the Unix time
    from which `settings.time` counts. An interruption is raised again once the best kernels so far are stored.
    """
    started_at = started_at or time.time()
    parts = Parts(settings, len(jobs), strategy, cost_model)
    _check(jobs, settings, parts)
    by_device: dict[tuple[str | None, bool], dict[int, Job]] = {}
    for task, job in enumerate(jobs):
        cold = settings.cold if job.cold is None else job.cold
        by_device.setdefault((job.device or settings.device, cold), {})[task] = job

    with ExitStack() as stack:
        workers = {key: Workers(settings, *key) for key in by_device}
        for each in workers.values():
            stack.callback(each.close)
        limits = tuple(trial_limit(job, settings) for job in jobs)
        shared, roster = _begin(settings, parts, limits, started_at)
        reporter = Reporter(listener, shared.budget, limits)
        seconds_left = None if settings.time is None else max(0.0, shared.budget.seconds_left)
        names = tuple(job.workload.name for job in jobs)
        try:
            reporter.send(RunStarted(shared.run.run, names, limits, seconds_left, shared.resumed))
            _drive([Lane(by_device[key], workers[key], shared, roster, stage, reporter) for key in by_device], shared)
        except BaseException as error:
            with suppress(Exception):  # the first cause matters, and may well be that the store is full
                _end(jobs, shared, roster, reporter, error)
            raise
        return _end(jobs, shared, roster, reporter)


def _check(jobs: Sequence[Job], settings: TuneSettings, parts: Parts) -> None:
    if not jobs:
        raise InputError("there is nothing to tune: give at least one workload")
    for job in jobs:
        parts.spaces.of(job)
        resolve_target(job.target or settings.target)
    if len(jobs) == 1 and not (jobs[0].device or settings.device):
        check_runnable(jobs[0], settings, local_device())


def _begin(settings: TuneSettings, parts: Parts, limits: Sequence[int | None], began: float) -> tuple[Shared, Roster]:
    """Opens the run, or resumes it with the time that it has left and the jobs that it has finished."""
    store = Store(settings.store)
    earlier = store.run(settings.run) if settings.run else None
    recorded = settings.model_dump() | {"strategy": parts.strategy_name, "limits": list(limits)}
    endings: dict[str, Ending] = {}
    spent = owed = 0.0
    if earlier is not None:
        query = "SELECT coalesce(max(elapsed), 0) AS spent FROM trials WHERE run = ?"
        spent = store.rows(query, earlier.run)[0]["spent"]
        if all(earlier.settings.get(name) == recorded[name] for name in (*_LIMITS, "limits")):
            endings = earlier.settings.get("endings", {})
        if earlier.status == "failed" and settings.time:  # the others have used up the failed jobs' share
            owed = settings.time * max(0, 1 - len(endings) / len(limits))
    run = store.start_run(settings.run or new_run_name(), recorded | {"endings": endings})
    budget = Budget(settings, began, spent, owed)
    return Shared(settings, parts, store, run, earlier is not None, budget), Roster(endings)


def _drive(lanes: Sequence[Lane], shared: Shared) -> None:
    """Devices work at the same time. Only the main thread hears an interrupt, so it passes the word on."""
    if len(lanes) == 1:
        return lanes[0].run()
    with ThreadPoolExecutor(len(lanes), "tilewright-device") as pool:
        try:
            for running in [pool.submit(contextvars.copy_context().run, lane.run) for lane in lanes]:
                running.result()
        except BaseException:
            shared.budget.stopping.set()
            raise


def _end(
    jobs: Sequence[Job], shared: Shared, roster: Roster, reporter: Reporter, error: BaseException | None = None
) -> RunResult:
    results = []
    for task, job in enumerate(jobs):
        owner = roster.twins.get(task, task)
        result = roster.results.get(owner)
        if result is None:
            planned = roster.planned.get(owner)
            result = planned.unconfirmed("interrupted") if planned else unplanned_result(job, shared, "interrupted")
        results.append(result if owner == task else replace(result, workload=job.workload))
        if owner != task:
            reporter.finished(task, results[-1])

    errors = [result.error for result in results if result.error] + [str(error)] * isinstance(error, Exception)
    status: Literal["completed", "failed", "interrupted"] = "failed" if errors else "completed"
    if error is not None and not isinstance(error, Exception):
        status = "interrupted"
    outcome = RunResult(shared.run.run, status, shared.budget.elapsed, results)
    try:
        shared.store.finish_run(_with_endings(shared.run, roster), status, "\n".join(errors))
        if status == "completed" and shared.budget.seconds_left + shared.budget.grace > 1:
            compact(shared.store, min_files=_UNTIDY)
    except (OSError, InputError) as failure:
        reporter.notice(f"could not close the run in the store: {failure}")
    reporter.send(RunFinished(outcome))
    return outcome


def _with_endings(run: Run, roster: Roster) -> Run:
    """Notes which jobs need nothing more. That the time ran out, or the space, cannot be told from their trials."""
    endings: dict[str, Any] = dict(roster.finished_before)
    for task, result in roster.results.items():
        if result.ending not in ("failed", "interrupted"):
            endings[roster.planned[task].key] = result.ending
    return replace(run, settings=run.settings | {"endings": endings})
