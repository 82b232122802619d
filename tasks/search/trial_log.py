"""One task's trials in the store: what earlier runs left, and what this run adds."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.storage.records import AUTOMATIC_SPACE, Origin, Task, Trial
from tilewright.storage.store import Store
from tilewright.tasks.measure.records import MeasureResult
from tilewright.tasks.search.database import Observation, TuningRecord

_EARLIER = 512  # other runs' trials that are read in full, so that a night costs the same however old the store is
_LEADERS = 40  # as many as a run's heats can take
LASTING = frozenset({MeasureErrorNo.NO_ERROR, MeasureErrorNo.INSTANTIATION_ERROR, MeasureErrorNo.WRONG_ANSWER})


@dataclass(frozen=True, kw_only=True)
class Author:
    """Who adds the trials."""

    run: str
    strategy: str = "custom"
    space: str = AUTOMATIC_SPACE
    seed: int = 0
    began: float = field(default_factory=time.time)  # when the run would have begun, had it never paused
    lasting: frozenset[int] = LASTING  # outcomes that measuring again would not change


class TrialLog:
    """`trials` are this run's and `earlier` a sample of the others'; of all those, only `leaders` keep their traces."""

    def __init__(self, store: Store, task: Task, author: Author) -> None:
        self.store, self.task, self.author = store, task, author
        self.reload()

    def reload(self) -> None:
        store, task, author = self.store, self.task, self.author
        stored = store.trials(task, run=author.run, earlier=_EARLIER)
        self.trials: list[Trial] = []
        self.leaders: list[Trial] = []
        self.observations: list[Observation] = []
        self.earlier = [trial for trial in stored if trial.run != author.run]
        if len(self.earlier) == _EARLIER:
            unread = {mark for mark, code in store.fingerprints(task) if code in author.lasting}
            unread -= {trial.fingerprint for trial in stored}
            self.observations += [Observation(mark, None, None) for mark in sorted(unread)]
        self.observations += map(self._observation, self.earlier)
        self._remember(sorted((trial for trial in stored if trial.run == author.run), key=lambda t: t.trial), True)

    @property
    def rounds(self) -> int:
        return self.trials[-1].round + 1 if self.trials else 0

    def add(self, records: Sequence[TuningRecord]) -> None:
        """Stores one round."""
        first = self.trials[-1].trial + 1 if self.trials else 0
        trials = [self._trial(record, number) for number, record in enumerate(records, first)]
        self.store.add_trials(trials)
        self._remember(trials, False)

    def _remember(self, trials: Sequence[Trial], resumed: bool) -> None:
        self.trials += [replace(trial, trace="") for trial in trials]
        self.observations += [self._observation(trial, resumed and trial.origin == "search") for trial in trials]
        timed = [trial for trial in (*self.leaders, *trials) if trial.seconds]
        self.leaders = sorted(timed, key=lambda trial: trial.seconds or 0)[:_LEADERS]

    def _observation(self, trial: Trial, resumed: bool = False) -> Observation:
        settled = trial.run == self.author.run or (trial.is_current and trial.error_no in self.author.lasting)
        decisions = trial.decisions if trial.space == self.author.space else None
        return Observation(trial.fingerprint, decisions, trial.seconds, settled, resumed)

    def _trial(self, record: TuningRecord, number: int) -> Trial:
        author, now = self.author, time.time()
        result = record.measurement or _bare_result(record)
        trial = Trial(
            task=self.task,
            run=author.run,
            space=author.space,
            strategy=author.strategy,
            seed=author.seed,
            round=self.rounds,
            trial=number,
            elapsed=now - author.began,
            origin=cast(Origin, record.origin),
            decisions=dict(record.decisions or {}),
            trace=json.dumps(record.trace.as_json(), separators=(",", ":")),
            fingerprint=record.fingerprint,
            error_no=int(result.error_no),
            error_msg=result.error_msg or "",
            run_secs=tuple(record.run_secs or ()),
            seconds=record.seconds,
            drift=result.drift,
            noisy=result.noisy,
            cost=result.all_cost,
            measured_at=now,
        )
        return replace(trial, host=result.device.host) if result.device else trial


def _bare_result(record: TuningRecord) -> MeasureResult:
    """For a record that a user made."""
    if record.run_secs:
        return MeasureResult(list(record.run_secs), MeasureErrorNo.NO_ERROR, "", 0.0, time.time())
    return MeasureResult.failure(MeasureErrorNo.UNKNOWN_ERROR, "committed without timings", 0.0)
