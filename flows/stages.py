"""Runs the stages of tuning as Prefect tasks.

Nothing is cached or persisted. The store is the only checkpoint, so a retried flow skips what it finds there.
"""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from tilewright.tasks.search.stages import TuningStage

T = TypeVar("T")

RETRY_DELAYS = [1.0, 4.0]
MAX_ROUND_TASKS = 4000  # beyond this the UI's run page becomes unusable


def run_task(name: str, label: str, work: Callable[[], T]) -> T:
    """Calls `work` in this thread, as a run of the task `name`."""
    results: list[T] = []  # kept from Prefect, which would walk through every candidate in a result
    _task(name)(label, lambda: results.append(work()))
    return results[-1]


class StageTasks:
    """The `StageWrapper` of one flow run. Late in a very long run, a round's stage gets a task only if it fails."""

    def __init__(self, max_round_tasks: int = MAX_ROUND_TASKS) -> None:
        self._remaining = itertools.count(max_round_tasks, -1)

    def __call__(self, stage: TuningStage, work: Callable[[], T], /) -> T:
        if stage.round is not None and next(self._remaining) <= 0:
            try:
                return work()
            except Exception:
                return run_task(stage.name, str(stage), work)
        return run_task(stage.name, str(stage), work)


@cache
def _task(name: str) -> Task[[str, Callable[[], None]], None]:
    @task(
        name=name,
        task_run_name="{label}",
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_may_pass,
    )
    def stage(label: str, work: Callable[[], None]) -> None:
        work()

    return stage


def _may_pass(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Disks, networks and processes recover by themselves; a wrong expression or a bug does not."""
    return isinstance(state.data, OSError)
