"""What the report shows, read from the views. Each query returns a bounded number of rows for each task."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.storage.records import TASK_SQL, Champion, task_identity
from tilewright.storage.store import Store
from tilewright.storage.tables import CHAMPIONS
from tilewright.storage.wording import conditions, count

Row = dict[str, Any]

TRIALS_SHOWN = 1000
NIGHTS_SHOWN = 90
DAYS_OF_TRIALS = 30  # so that an old store takes no longer than a young one


@dataclass(frozen=True)
class Winner:
    """A task's champion, with its yardsticks and its past. Rates are GFLOP/s, or GB/s where there is no arithmetic."""

    champion: Champion
    row: Row  # of `best`, with the columns of `baselines` and the workload's bytes
    trials: list[Row]  # the latest, oldest first
    nights: list[Row]  # the last confirmation of each day
    regressions: list[Row]

    @property
    def name(self) -> str:
        return self.champion.task.workload

    @property
    def setting(self) -> str:
        return ", ".join([count(self.champion.task.threads, "thread"), *self.conditions])

    @property
    def conditions(self) -> list[str]:
        return conditions(self.row)

    @property
    def unit(self) -> str:
        return "GFLOP/s" if self.row["flops"] else "GB/s"

    def rate(self, seconds: float) -> float:
        return float(self.row["flops"] or self.row["bytes"] or 0) / seconds / 1e9

    @property
    def against_default(self) -> float | None:
        return self._speedup(self.champion.default_seconds)

    @property
    def against_numpy(self) -> float | None:
        return self.row["over_numpy"]  # type: ignore[no-any-return]

    @property
    def share_of_peak(self) -> tuple[float, str] | None:
        """The share of whichever limit is nearer, arithmetic or memory, and that limit's name."""
        limits = (("flops", "peak_gflops", "FMA"), ("bytes", "peak_gbps", "memory"))
        shares = [
            (min(1.0, self.row[work] / self.row["raced_seconds"] / 1e9 / self.row[peak]), name)
            for work, peak, name in limits
            if self.row[work] and self.row[peak] and self.row["raced_seconds"]
        ]
        return max(shares, default=None)

    @property
    def open_regression(self) -> Row | None:
        return next((row for row in self.regressions[:1] if not self.has_recovered(row)), None)

    def has_recovered(self, regression: Row) -> bool:
        """Whether the champion has since won back half of the loss."""
        return bool(self.champion.seconds <= (regression["before_seconds"] + regression["after_seconds"]) / 2)

    def _speedup(self, seconds: float | None) -> float | None:
        return seconds / self.champion.seconds if seconds else None


def winners(store: Store, run: str | None = None) -> list[Winner]:
    """Every task's winner, machine by machine. With `run`, only the tasks that it tuned, with its trials."""
    best = store.rows(f"""
        SELECT best.*, numpy_seconds, raced_seconds, over_numpy, peak_gflops, peak_gbps, bytes,
            machine_description ->> 'cpu' AS cpu
        FROM best LEFT JOIN (SELECT *, raced_fingerprint AS fingerprint FROM baselines) USING ({TASK_SQL}, fingerprint)
        LEFT JOIN workloads USING (workload_key, sizes)
        LEFT JOIN machines USING (machine, target)
        ORDER BY machine, target, best.workload, threads, sizes, cold
    """)
    trials = _by_task(
        store,
        f"""
        SELECT {TASK_SQL}, seconds, row_number() OVER (PARTITION BY {TASK_SQL} ORDER BY measured_at, trial) AS number
        FROM trials JOIN (
            SELECT {TASK_SQL}, max(measured_at) - INTERVAL {DAYS_OF_TRIALS} DAY AS since FROM trials GROUP BY {TASK_SQL}
        ) USING ({TASK_SQL})
        WHERE run = coalesce(?, run) AND measured_at > since
        QUALIFY number > count(*) OVER (PARTITION BY {TASK_SQL}) - {TRIALS_SHOWN} ORDER BY number
        """,
        run,
    )
    nights = _by_task(
        store,
        f"""
        SELECT {TASK_SQL}, measured_at::DATE AS night, arg_max(seconds, revision) AS seconds,
            bool_or(outcome = 'promoted') AS promoted
        FROM history GROUP BY {TASK_SQL}, night
        QUALIFY row_number() OVER (PARTITION BY {TASK_SQL} ORDER BY night DESC) <= {NIGHTS_SHOWN} ORDER BY night
        """,
    )
    slowdowns = _by_task(
        store,
        f"""
        FROM regressions QUALIFY row_number() OVER (PARTITION BY {TASK_SQL} ORDER BY measured_at DESC) <= 10
        ORDER BY measured_at DESC
        """,
    )
    return [
        Winner(CHAMPIONS.decode(row), row, trials[task], nights[task], slowdowns[task])
        for task, row in zip(map(task_identity, best), best, strict=True)
        if run is None or trials[task]
    ]


def recent_runs(store: Store, limit: int = 14) -> list[Row]:
    return store.rows(f"""
        WITH latest AS (FROM runs ORDER BY started_at DESC LIMIT {limit}),
        tried AS (
            SELECT run, count(*) AS trials, count_if(error_no <> 0) AS failed
            FROM trials SEMI JOIN latest USING (run) GROUP BY run
        ),
        won AS (SELECT run, count_if(outcome <> 'kept') AS promoted FROM history GROUP BY run)
        SELECT latest.*, epoch(finished_at - started_at) AS seconds,
            coalesce(trials, 0) AS trials, coalesce(failed, 0) AS failed, coalesce(promoted, 0) AS promoted
        FROM latest LEFT JOIN tried USING (run) LEFT JOIN won USING (run) ORDER BY started_at DESC
    """)


def outcomes(store: Store) -> list[Row]:
    """The latest month's trials by error code, success included, each with its commonest workload and message."""
    return store.rows(f"""
        SELECT error_no, any_value(error) AS error, count(*) AS trials, count(*) / sum(count(*)) OVER () AS share,
            mode(workload) AS workload, mode(left(error_msg, 240)) AS message
        FROM trials WHERE measured_at > (SELECT max(measured_at) FROM trials) - INTERVAL {DAYS_OF_TRIALS} DAY
        GROUP BY error_no ORDER BY 3 DESC, error_no
    """)


def _by_task(store: Store, query: str, *parameters: object) -> Mapping[tuple[object, ...], list[Row]]:
    groups = defaultdict(list)
    for row in store.rows(query, *parameters):
        groups[task_identity(row)].append(row)
    return groups
