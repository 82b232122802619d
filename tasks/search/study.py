"""A stored run as an Optuna study, for its plots and parameter importances."""

import json
import os
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.storage.store import Store
from tilewright.tasks.search.samplers import quietly

_TASK = ("workload", "threads", "workload_key", "sizes", "target", "cold")


def open_study(
    run: str,
    workload: Workload | str | None = None,
    *,
    threads: int | None = None,
    store: Store | str | os.PathLike[str] | None = None,
) -> optuna.Study:
    """An in-memory study that minimises seconds, with a parameter for each decision, whichever strategy ran.

    `workload` (an object or its stored name) and `threads` pick one task of a run that has several.
    """
    query = """
        SELECT workload, workload_key, sizes, target, threads, cold, decisions::VARCHAR AS decisions, seconds, origin
        FROM trials WHERE run = ? AND threads = coalesce(?, threads) ORDER BY trial
    """
    wanted = workload.key if isinstance(workload, Workload) else workload
    rows = Store(store).rows(query, run, threads)
    rows = [row for row in rows if wanted in (None, row["workload"], row["workload_key"])]
    tasks = {tuple(row[column] for column in _TASK) for row in rows}
    if not tasks:
        raise InputError(f"run {run!r} has no such trials: `SELECT run, workload FROM trials` lists what is stored")
    if len(tasks) > 1:
        listed = "; ".join(sorted({f"{task[0]} on {task[1]} threads" for task in tasks}))
        raise InputError(f"run {run!r} tuned several tasks, so name a workload and threads: {listed}")

    points = [json.loads(row["decisions"]) for row in rows]
    values = defaultdict(list)
    for point in points:
        for name, value in point.items():
            values[name].append(value)
    ranges = {name: _distribution(dict.fromkeys(seen)) for name, seen in values.items()}
    with quietly():
        study = optuna.create_study(study_name=f"{run} {rows[0]['workload']}", direction="minimize")
        study.add_trials(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if row["seconds"] else TrialState.FAIL,
                value=row["seconds"],
                params=point,
                distributions={name: ranges[name] for name in point},
                user_attrs={"origin": row["origin"]},
            )
            for row, point in zip(rows, points, strict=True)
        )
    return study


def _distribution(values: Collection[Any]) -> BaseDistribution:
    if all(type(value) is int for value in values):
        return IntDistribution(min(values), max(values), log=min(values) > 0)
    if all(type(value) in (int, float) for value in values):
        return FloatDistribution(min(values), max(values))
    return CategoricalDistribution(list(values))
