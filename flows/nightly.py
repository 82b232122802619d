"""The nightly flow, `tilewright.flows.nightly.nightly`."""

import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prefect import Flow, flow, get_client, runtime
from prefect.client.schemas.objects import FlowRun, State
from prefect.events import emit_event
from prefect.logging import get_run_logger
from prefect.states import Completed, Failed

from tilewright.flows.artifacts import Publisher
from tilewright.flows.environment import NIGHT_ENDED, TAG
from tilewright.flows.stages import StageTasks, run_task
from tilewright.kernels.errors import InputError
from tilewright.kernels.platform.timing_lock import between_timings
from tilewright.kernels.version import __version__
from tilewright.storage.maintenance import compact
from tilewright.storage.store import Store
from tilewright.storage.wording import count
from tilewright.tasks.nightly.night import Night
from tilewright.tasks.suite.suite import Suite, read_suite
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.result import RunResult
from tilewright.tasks.tuning.run import tune_jobs
from tilewright.tasks.tuning.settings import TuneSettings


@flow(name="nightly", version=__version__, persist_result=False)
def nightly(suite: str) -> State[Any]:
    """Re-times a suite's winners, flags regressions, tunes where gains are likeliest and publishes the report.

    Args:
        suite: The path of the suite's file, which each run reads afresh.
    """
    started_at = time.time()
    broken: list[InputError] = []
    try:
        tonight = run_task("read", f"read {Path(suite).name}", partial(read_suite, suite, broken))
        jobs = tonight.jobs
        settings = _settings(tonight)
    except InputError as error:
        return Failed(message=f"read of {error}")
    name = tonight.settings.name
    night = Night(name, settings, tonight.settings.tolerance, run_task, started_at)
    night.failures += [f"read of {error}" for error in broken]
    publisher = Publisher(name)

    jobs = night.prepare(jobs)
    _publish_checkups(night, publisher)
    result = _tune(night, jobs, publisher)
    if result is not None:
        night.step("baseline", name, partial(night.refresh_baselines, result.results))
    night.step("compact", name, partial(_compact, night.store))
    if night.failures:
        night.step("record", name, night.record_failures)
    night.step("report", name, partial(_report, tonight, night.store, result, publisher))

    if night.failures:
        return Failed(message="\n".join(night.failures))
    assert result is not None
    facts = [
        count(sum(each.trials for each in result.results), "trial"),
        count(sum(each.promoted for each in result.results), "new winner"),
        count(sum(checkup.verdict == "regression" for checkup in night.checkups), "regression"),
    ]
    return Completed(message=", ".join(facts), data=result.as_json())


@nightly.on_completion
@nightly.on_failure
def _call_off_the_watch(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """Tells the automation for lost runs that no more heartbeats are due, or it would crash a prompt Retry.

    Prefect holds its own events back from automations, for 15 minutes, if a night began soon after it was scheduled.
    """
    tag = {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"}
    emit_event(NIGHT_ENDED, {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"}, related=[tag])


def _settings(suite: Suite) -> TuneSettings:
    """The run's name is the same in every attempt, so that a retry resumes. Prefect's UI shows it too."""
    name = f"{suite.settings.name}-{runtime.flow_run.scheduled_start_time:%Y%m%d}-{runtime.flow_run.id[:6]}"
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(runtime.flow_run.id, name)
    given = suite.settings.for_tuning()
    given.update(time=suite.settings.time, run=name)
    return TuneSettings(**given)


def _publish_checkups(night: Night, publisher: Publisher) -> None:
    for checkup in night.checkups:
        if checkup.verdict != "ok":
            get_run_logger().warning("%s: %s: %s", checkup.task.workload, checkup.verdict, checkup.note)
    if night.checkups:
        publisher.table("retimed", "The stored winners, re-timed", [checkup.summary() for checkup in night.checkups])


def _tune(night: Night, jobs: Sequence[Job], publisher: Publisher) -> RunResult | None:
    if not jobs:
        return None
    try:
        result = tune_jobs(jobs, night.settings, stage=StageTasks(), listener=publisher, started_at=night.started_at)
    except (InputError, OSError) as error:
        night.failures.append(f"plan of {night.suite}: {error}")
        return None
    night.failures += [each.error for each in result.results if each.error]
    return result


def _compact(store: Store) -> None:
    with between_timings():
        compact(store)


def _report(suite: Suite, store: Store, result: RunResult | None, publisher: Publisher) -> None:
    if suite.settings.report is None and find_spec("matplotlib") is None:
        get_run_logger().warning("No report: pip install 'tilewright[report]'")
        return
    from tilewright.storage.report.page import write_report

    path = suite.settings.report or store.path / "report.html"
    with between_timings():
        write_report(store, path)
    get_run_logger().info("The report is at %s", path)
    if result is not None:
        publisher.curves(store, result)
