"""Confirms the best trials of runs that ended before they could: killed, cancelled, or failed on the way."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tilewright.kernels.target import Target
from tilewright.storage import tables
from tilewright.storage.records import TASK_COLUMNS, TASK_SQL, Run, Task, current_versions
from tilewright.storage.store import Store
from tilewright.storage.wording import count
from tilewright.tasks.measure.device import gpu_of
from tilewright.tasks.measure.health import MeasurementError
from tilewright.tasks.measure.measurer import ProgramMeasurer
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.databases import StoreDatabase
from tilewright.tasks.search.spaces import RuleSpace
from tilewright.tasks.search.stages import StageWrapper, TuningStage
from tilewright.tasks.tuning.confirmation import FINALISTS, FinalComparison
from tilewright.tasks.tuning.events import Notice, Reporter

_DEAD_RUNS = "FROM runs WHERE status <> 'running' AND run <> ? AND (settings ->> 'unconfirmed') = 'true'"
_UNCONFIRMED = f"""
    SELECT {TASK_SQL}, any_value(workload) AS workload, any_value(flops) AS flops,
        any_value(target_description)::VARCHAR AS description
    FROM trials
    JOIN machines USING (machine, target)
    LEFT JOIN (SELECT {TASK_SQL}, max(measured_at) AS confirmed_at FROM history GROUP BY ALL) USING ({TASK_SQL})
    WHERE run = ? AND error_no = 0 AND codegen_version = ? AND llvm_version = ?
        AND (confirmed_at IS NULL OR measured_at > confirmed_at)
    GROUP BY {TASK_SQL} ORDER BY count(*) DESC
"""


def task_key(task: Task) -> str:
    """What a run's settings call it."""
    return " ".join(map(str, task.identity))


def recover(
    store: Store,
    own_run: str,
    measurer: ProgramMeasurer,
    cold: bool,
    deadline: float,
    stage: StageWrapper,
    reporter: Reporter,
) -> bool:
    """Does what `measurer` can time before `deadline`, and leaves the rest to later runs. Says whether it did any."""
    versions, recovered = current_versions(), False
    for run in map(tables.RUNS.decode, store.rows(_DEAD_RUNS, own_run)):
        rows = store.rows(_UNCONFIRMED, run.run, versions.codegen_version, versions.llvm_version)
        done = 0
        for row in rows:
            task = Task(**{name: row[name] for name in (*TASK_COLUMNS, "workload", "flops")})
            if task.cold == cold and time.time() < deadline and (context := _context(store, row, task, measurer)):
                # A task that cannot be confirmed is no fault of this run, and is not tried again.
                with suppress(MeasurementError, ValueError):
                    stage(TuningStage("confirm", task.workload), partial(_confirm, store, run, context, measurer))
                done += 1
        if done:
            reporter.send(
                Notice(f"run {run.run} ended early: confirmed its best kernels for {count(done, 'workload')}")
            )
        if done == len(rows) and store.run(run.run) == run:  # unless it has been resumed meanwhile
            store.add_run(replace(run, settings=run.settings | {"unconfirmed": False}))
        recovered |= done > 0
    return recovered


def _context(store: Store, row: dict[str, str], task: Task, measurer: ProgramMeasurer) -> TuneContext | None:
    """None if the task is another machine's."""
    with suppress(ValueError):  # no GPU, or a lost expression
        device = measurer.runner.device
        device = gpu_of(device) if task.target.startswith("cuda") else device
        if device.machine.key == task.machine and task.threads <= device.cores:
            target, space = Target.from_json(row["description"]), RuleSpace(rewrites=bool(task.rewrites))
            context = TuneContext(store.workload(task), target=target, space_generator=space, num_threads=task.threads)
            context.device, context.task = device, task
            context.initialize()
            return context
    return None


def _confirm(store: Store, run: Run, context: TuneContext, measurer: ProgramMeasurer) -> None:
    context.database = database = StoreDatabase(store, run=run)
    is_layer = task_key(context.task) in run.settings.get("layers", ())  # its model's next run decides
    FinalComparison(context, database, measurer, hurried=True).decide(
        store.is_pinned(context.task), FINALISTS, is_layer
    )
