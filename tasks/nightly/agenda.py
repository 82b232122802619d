"""Where a night's budget goes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from tilewright.storage.records import TASK_SQL, Task, task_identity
from tilewright.storage.store import Store
from tilewright.tasks.tuning.job import Job

_MIN_SHARE = 1 / 8

# Tonight's own rows are left out, so that a retry arrives at the same agenda.
_LAST_SEARCHED = f"SELECT {TASK_SQL}, epoch(max(measured_at)) AS value FROM trials WHERE run <> ? GROUP BY ALL"
_RUNS_WITHOUT_GAIN = f"""
    WITH marked AS (
        SELECT {TASK_SQL}, outcome, revision,
            max(revision) FILTER (outcome <> 'kept') OVER (PARTITION BY {TASK_SQL}) AS last_gain
        FROM history WHERE run <> ?
    )
    SELECT {TASK_SQL}, count(*) FILTER (revision > last_gain) AS value FROM marked GROUP BY ALL
"""


def agenda(tasks: Mapping[Job, Task], changed: Collection[Task], store: Store, run: str) -> list[Job]:
    """The jobs in the order of their turns, weighted by how likely a gain is.

    Whatever has waited longest goes first, so a workload that last night's budget did not reach is not starved. Each
    run that found nothing better lowers a weight, unless the winner has `changed`: slowed down, or been built by other
    versions. A pinned winner is only re-timed.
    """
    searched, fruitless = _by_task(store, _LAST_SEARCHED, run), _by_task(store, _RUNS_WITHOUT_GAIN, run)
    pinned = store.pinned()

    def tonight(job: Job) -> Job:
        if (task := tasks[job]) in pinned:
            return replace(job, trials=0)
        share = 1 if task in changed else max(_MIN_SHARE, 1 / (1 + fruitless.get(task.identity, 0)))
        return replace(job, weight=job.weight * share)

    return [tonight(job) for job in sorted(tasks, key=lambda job: searched.get(tasks[job].identity, 0))]


def _by_task(store: Store, query: str, run: str) -> dict[tuple[object, ...], float]:
    return {task_identity(row): row["value"] for row in store.rows(query, run)}
