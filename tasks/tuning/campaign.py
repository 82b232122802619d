"""What a run wraps round any strategy: the default first, then transfer, no program twice, and an exact budget."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import islice

from tilewright.tasks.search.candidate import MeasureCandidate, RunnerResult
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.moves import unseen
from tilewright.tasks.search.scheduler import begin_search
from tilewright.tasks.search.strategy import SearchStrategy
from tilewright.tasks.search.trial_log import TrialLog
from tilewright.tasks.tuning.budget import Budget
from tilewright.tasks.tuning.result import Ending

_GAIN = 0.01  # a smaller improvement does not put off early stopping
_REPEATS = 64  # proposals in a row that a strategy has made before, after which it gets random programs for a round
_FILLERS = 16


class Campaign(SearchStrategy):
    """Hands the inner strategy's batches to the scheduler, in as many rounds as the budget suggests.

    The strategy hears of a batch once all of it is measured, and of programs that the store already holds at once. So
    what it proposes depends on its seed and the timings alone, and not on the clock, or on a pause in the run.
    """

    reads_design_spaces = False

    def __init__(
        self,
        strategy: SearchStrategy,
        log: TrialLog,
        openers: Callable[[], list[MeasureCandidate]],
        budget: Budget,
        trials: int | None,
        early_stopping: int | None,
    ) -> None:
        super().__init__()
        self.strategy, self.log, self.budget = strategy, log, budget
        self.trials, self.early_stopping = trials, early_stopping
        self.ending: Ending | None = None
        self._openers: Callable[[], list[MeasureCandidate]] | None = openers
        self._searching = False
        self._queue: list[MeasureCandidate] = []
        self._batch: list[MeasureCandidate] = []  # the strategy's, until it has been told
        self._results: dict[str, RunnerResult] = {}
        self._proposed: set[str] = set()
        self._repeats = 0
        self.first_trial_seconds = 0.0  # mostly setting up workers, inputs and the reference
        self._seconds_each: float | None = None  # the wall time of a trial, in the latest rounds

    def initialize_with_tune_context(self, context: TuneContext) -> None:
        super().initialize_with_tune_context(context)
        self.strategy.initialize_with_tune_context(context)

    def start(self) -> None:
        self._known = {each.fingerprint: each.seconds for each in self.log.observations if each.settled}
        self._seen = set(self._known)
        self._fillers = unseen(self.context, self._seen, self.rng)

    def propose(self, count: int) -> list[MeasureCandidate]:
        """`count` is ignored: the budget and the strategy's own batches size the round."""
        self._round_began = time.monotonic()
        while (room := self._room()) and not self._queue:
            self._refill()
        room = self.budget.claim(min(room, len(self._queue)))
        if not room:
            self.ending = self.ending or "trials"
        candidates, self._queue = self._queue[:room], self._queue[room:]
        return candidates

    def observe(self, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            self._results[candidate.fingerprint], self._known[candidate.fingerprint] = result, result.seconds
        if built := sum(candidate.error is None for candidate in candidates):
            latest = (time.monotonic() - self._round_began) / built
            self.first_trial_seconds = self.first_trial_seconds or latest
            self._seconds_each = (latest + min(self._seconds_each or latest, 2 * latest)) / 2

    def post_tuning(self) -> None:
        super().post_tuning()
        if self._searching:
            self._tell()
            self.strategy.post_tuning()

    def _room(self) -> int:
        """How many more trials the next round may hold. When none, `ending` says why."""
        done = len(self.log.trials)
        limits: dict[Ending, float] = {
            "interrupted": 0 if self.budget.stopping.is_set() else math.inf,
            "trials": min(math.inf if self.trials is None else self.trials - done, self.budget.trials_left),
            "early stopping": (self.early_stopping or math.inf) - self._trials_without_gain(),
            "time" if done else "unreached": self._affordable(),
        }
        self.ending = self.ending or next((ending for ending, room in limits.items() if room <= 0), None)
        return 0 if self.ending else int(min(limits.values()))

    def _affordable(self) -> int:
        budget = self.budget
        if not self.log.trials and budget.deadline < math.inf:  # the default alone, even late: all need a winner
            return int(budget.seconds_to_search > -budget.grace)
        if self._seconds_each is None:
            return 8 if budget.seconds_to_search > 0 else 0
        return budget.affordable(self._seconds_each)

    def _trials_without_gain(self) -> int:
        if self.early_stopping is None:
            return 0
        best, since = math.inf, 0
        for trial in self.log.trials:
            gained = trial.seconds is not None and trial.seconds < best * (1 - _GAIN)
            best, since = (trial.seconds or best, 0) if gained else (best, since + 1)
        return since

    def _refill(self) -> None:
        if self._openers is not None:
            for opener in self._openers():
                # Every run times the default: it shows what the machine does today, and what counts as slow.
                if opener.origin == "default" or opener.fingerprint not in self._seen:
                    self._enqueue(opener)
            self._openers = None
        elif self._repeats >= _REPEATS:
            self._queue, self._repeats = list(islice(self._fillers, _FILLERS)), 0
            self.ending = None if self._queue else "exhausted"
        else:
            self._ask()

    def _ask(self) -> None:
        if not self._searching:
            begin_search(self.strategy, self.context)
            self._searching = True
        self._tell()
        self._batch = list(self.strategy.generate_measure_candidates() or ())
        if not self._batch:
            self.ending = "exhausted"
        for candidate in self._batch:
            self._repeats = self._repeats + 1 if candidate.fingerprint in self._proposed else 0
            self._proposed.add(candidate.fingerprint)
            if candidate.fingerprint not in self._seen:
                self._enqueue(candidate)

    def _enqueue(self, candidate: MeasureCandidate) -> None:
        self._seen.add(candidate.fingerprint)
        self._queue.append(candidate)

    def _tell(self) -> None:
        """Reports the strategy's batch, less any candidates that the budget cut off."""
        if self._batch:
            measured = [candidate for candidate in self._batch if candidate.fingerprint in self._known]
            self.strategy.notify_runner_results(self.context, measured, [self._result(each) for each in measured])
        self._batch, self._results = [], {}

    def _result(self, candidate: MeasureCandidate) -> RunnerResult:
        if candidate.fingerprint in self._results:
            return self._results[candidate.fingerprint]
        seconds = self._known[candidate.fingerprint]
        return RunnerResult([seconds], None) if seconds else RunnerResult(None, "it failed in an earlier trial")
