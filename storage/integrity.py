"""Finds what is wrong with a store: damaged files, rows that refer to nothing, winners that cannot be rebuilt."""

import warnings
from collections.abc import Iterator

from tilewright.storage.files import StoreWarning, find_damage
from tilewright.storage.records import TASK_SQL
from tilewright.storage.replay import replay
from tilewright.storage.store import Store
from tilewright.storage.tables import CHAMPIONS, TABLES


def find_problems(store: Store) -> list[str]:
    """One line for each problem. The store is only read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StoreWarning)  # the damage is in the result
        return [*_damaged_files(store), *_repeated_trials(store), *_broken_winners(store)]


def _damaged_files(store: Store) -> Iterator[str]:
    directory = Store(store).directory  # afresh, for `store` leaves out the files that it already knows to be damaged
    for table in TABLES:
        for path in directory.files(table):
            if damage := find_damage(table, path):
                store.directory.set_aside_if_damaged(table, path)
                yield f"{path} is damaged: {damage}"


def _repeated_trials(store: Store) -> Iterator[str]:
    query = f"""
        SELECT run, any_value(workload) AS name, count(*) - count(DISTINCT trial) AS repeats FROM trials
        GROUP BY run, {TASK_SQL} HAVING repeats > 0 ORDER BY ALL
    """
    for row in store.rows(query):
        yield f"run {row['run']} repeats {row['repeats']} trial numbers of {row['name']}: was it started twice at once?"


def _broken_winners(store: Store) -> Iterator[str]:
    described = {(row["machine"], row["target"]) for row in store.rows("SELECT machine, target FROM machines")}
    for champion in map(CHAMPIONS.decode, store.rows("FROM best ORDER BY workload, threads")):
        task = champion.task
        winner = f"the winner of {task.workload} (threads={task.threads}, {task.target})"
        if (task.machine, task.target) not in described:
            yield f"{winner} lacks the description of its machine"
        try:
            replay(store, champion)
        except ValueError as error:
            yield f"{winner} cannot be rebuilt: {str(error).splitlines()[0]}"
