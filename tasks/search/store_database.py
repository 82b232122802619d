"""The Parquet store in the database's role."""

import os
import secrets
import time
from collections.abc import Sequence
from typing import Any

from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.machine import MachineClass, machine_class
from tilewright.kernels.schedule.trace import Trace
from tilewright.kernels.target import Target, resolve_target
from tilewright.storage.records import Task
from tilewright.storage.store import Store, task_of
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.database import Database, Observation, TuningRecord, identity
from tilewright.tasks.search.trial_log import Author, TrialLog


class StoreDatabase(Database):
    """Records become rows of `trials`. A look-up or record that names no target or thread count means this one's."""

    def __init__(
        self,
        store: Store | str | os.PathLike[str] | None = None,
        *,
        target: Target | str | None = None,
        threads: int | None = None,
        cold: bool = False,
        rewrites: Sequence[str] = (),
        machine: MachineClass | None = None,
        author: Author | None = None,
    ) -> None:
        self.store, self.target, self.threads = Store(store), resolve_target(target), threads or usable_cores()
        self._conditions: dict[str, Any] = {"cold": cold, "rewrites": rewrites}
        self.machine, self.author = machine or machine_class(), author or Author(run=new_run_name())
        self._workloads: dict[tuple[str, str], Workload] = {}
        self._logs: dict[Task, TrialLog] = {}

    def log(self, workload: Workload, target: Target | None = None, threads: int | None = None) -> TrialLog:
        task = self._task(workload, target, threads)
        if task not in self._logs:
            self.store.register(workload, target or self.target, self.machine, task.threads, **self._conditions)
            self._logs[task] = TrialLog(self.store, task, self.author)
        return self._logs[task]

    def commit_workload(self, mod: Workload) -> Workload:
        self.log(mod)
        return self._workloads.setdefault(identity(mod), mod)

    def has_workload(self, mod: Workload) -> bool:
        return bool(self.store.rows("SELECT 1 FROM workloads WHERE workload_key = ?", mod.key))

    def commit_tuning_records(self, records: Sequence[TuningRecord]) -> None:
        if records:
            first = records[0]
            self.log(first.workload, resolve_target(first.target or self.target), first.threads).add(records)

    def fastest(self, workload: Workload, k: int, target: Target | None, threads: int | None) -> list[TuningRecord]:
        return [
            TuningRecord(
                Trace.from_json(trial.trace),
                list(trial.run_secs),
                workload,
                target or self.target,
                threads=trial.task.threads,
                decisions=trial.decisions if trial.space == self.author.space else None,
                fingerprint=trial.fingerprint,
                origin=trial.origin,
            )
            for trial in self.store.fastest(self._task(workload, target, threads), k)
        ]

    def observations(self, context: TuneContext) -> Sequence[Observation]:
        return self.log(context.workload, context.target, context.num_threads).observations

    def __len__(self) -> int:
        return int(self.store.rows("SELECT count(*) AS records FROM trials")[0]["records"])

    def _task(self, workload: Workload, target: Target | None, threads: int | None) -> Task:
        return task_of(workload, target or self.target, self.machine, threads or self.threads, **self._conditions)


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
