"""The database's role, and one that lives in memory."""

from __future__ import annotations

import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.trace import Trace
from tilewright.kernels.target import Target, resolve_target
from tilewright.storage.store import example_sizes
from tilewright.tasks.measure.records import MeasureResult, TensorInfo
from tilewright.tasks.search.candidate import Decisions, MeasureCandidate, RunnerResult
from tilewright.tasks.search.context import TuneContext


@dataclass(frozen=True, slots=True)
class Observation:
    """What a strategy needs to know of one measured program."""

    fingerprint: str
    decisions: Decisions | None  # None if another space made it
    seconds: float | None  # None after a failure
    settled: bool = True  # if not, it only guides, and may be measured again: an old version's timing, a timeout
    resumed: bool = False  # whether this run's own search found it, before an interruption


@dataclass(eq=False)
class TuningRecord:
    """One measurement; `run_secs` is empty or None after a failure. A record without `threads` suits any count."""

    trace: Trace
    run_secs: Sequence[float] | None
    workload: Workload
    target: Target | str | None = None
    args_info: Sequence[TensorInfo] = ()
    _: KW_ONLY
    threads: int | None = None
    decisions: Decisions | None = None  # by default those that replaying the trace meets
    fingerprint: str = ""
    origin: str = "search"
    measurement: MeasureResult | None = None

    def __post_init__(self) -> None:
        if not self.fingerprint:
            sch = Schedule(self.workload)
            self.trace.apply_to_schedule(sch, False)
            self.fingerprint, self.decisions = sch.fingerprint(), self.decisions or sch.decisions

    @classmethod
    def of(cls, context: TuneContext, candidate: MeasureCandidate, result: RunnerResult) -> Self:
        return cls(
            candidate.sch.trace,
            result.run_secs,
            context.workload,
            context.target,
            candidate.args_info,
            threads=context.num_threads,
            decisions=candidate.decisions,
            fingerprint=candidate.fingerprint,
            origin=candidate.origin,
            measurement=result.measurement,
        )

    @property
    def seconds(self) -> float | None:
        if self.measurement is not None:
            return self.measurement.seconds
        return statistics.fmean(self.run_secs) if self.run_secs else None


def identity(workload: Workload) -> tuple[str, str]:
    """What records are kept under: the key, and the example sizes whatever their names."""
    return workload.key, example_sizes(workload)


class Database(ABC):
    @abstractmethod
    def commit_workload(self, mod: Workload) -> Workload:
        """The database's own object for the workload, the same for all of equal structure and example sizes."""

    @abstractmethod
    def has_workload(self, mod: Workload) -> bool: ...

    @abstractmethod
    def commit_tuning_records(self, records: Sequence[TuningRecord]) -> None:
        """Adds one task's batch, whole or not at all."""

    @abstractmethod
    def fastest(self, workload: Workload, k: int, target: Target | None, threads: int | None) -> list[TuningRecord]:
        """`get_top_k`, its arguments checked."""

    @abstractmethod
    def observations(self, context: TuneContext) -> Sequence[Observation]:
        """Everything known of the context's workload, target and thread count, failures too, oldest first."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of records."""

    def commit_tuning_record(self, record: TuningRecord) -> None:
        self.commit_tuning_records([record])

    def get_top_k(
        self, workload: Workload, k: int, target: Target | str | None = None, threads: int | None = None
    ) -> list[TuningRecord]:
        """The `k` successful records of that target and thread count, by rising mean time, ties in commit order."""
        if k < 0:
            raise ValueError(f"k must be 0 or more, not {k}")
        return self.fastest(workload, k, None if target is None else resolve_target(target), threads)


class MemoryDatabase(Database):
    """Forgets everything when the process ends. A look-up that names no target or thread count matches any."""

    def __init__(self) -> None:
        self._workloads: dict[tuple[str, str], Workload] = {}
        self._records: list[TuningRecord] = []

    def commit_workload(self, mod: Workload) -> Workload:
        return self._workloads.setdefault(identity(mod), mod)

    def has_workload(self, mod: Workload) -> bool:
        return any(key == mod.key for key, _ in self._workloads)

    def commit_tuning_records(self, records: Sequence[TuningRecord]) -> None:
        for record in records:
            self.commit_workload(record.workload)
        self._records += records

    def fastest(self, workload: Workload, k: int, target: Target | None, threads: int | None) -> list[TuningRecord]:
        timed = [record for record in self._matching(workload, target, threads) if record.run_secs]
        return sorted(timed, key=lambda record: statistics.fmean(record.run_secs or ()))[:k]

    def observations(self, context: TuneContext) -> Sequence[Observation]:
        records = self._matching(context.workload, context.target, context.num_threads)
        return [Observation(record.fingerprint, record.decisions, record.seconds) for record in records]

    def _matching(self, workload: Workload, target: Target | None, threads: int | None) -> list[TuningRecord]:
        return [
            record
            for record in self._records
            if identity(record.workload) == identity(workload)
            and (target is None or resolve_target(record.target).key == target.key)
            and (threads is None or record.threads in (None, threads))
        ]

    def __len__(self) -> int:
        return len(self._records)
