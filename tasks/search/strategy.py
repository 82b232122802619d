"""The strategy protocol: ask for a batch, measure it, tell the results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Literal

from tilewright.kernels.schedule.schedule import Schedule
from tilewright.tasks.search.candidate import MeasureCandidate, RunnerResult
from tilewright.tasks.search.context import TuneContext

_Phase = Literal["new", "idle", "ready", "waiting"]
_EXPECTED: dict[_Phase, str] = {
    "new": "initialize_with_tune_context",
    "idle": "pre_tuning",
    "ready": "generate_measure_candidates or post_tuning",
    "waiting": "notify_runner_results",
}


class SearchStrategy(ABC):
    """Keeps the protocol's order and counts. A subclass implements `propose`, and may use `start` and `observe`.

    With `num_trials_per_iter` None, batches grow with the trials done; with `num_trials_total` None, there is no limit.
    """

    reads_design_spaces = True  # if not, the caller need not generate any
    _phase: _Phase = "new"
    done = 0  # results heard since `pre_tuning`
    num_trials_per_iter: int | None = None
    num_trials_total: int | None = None

    def __init__(self, num_trials_per_iter: int | None = None, num_trials_total: int | None = None) -> None:
        if num_trials_per_iter is not None and num_trials_per_iter < 1:
            raise ValueError(f"num_trials_per_iter must be 1 or more, not {num_trials_per_iter}")
        if num_trials_total is not None and num_trials_total < 0:
            raise ValueError(f"num_trials_total must be 0 or more, not {num_trials_total}")
        self.num_trials_per_iter, self.num_trials_total = num_trials_per_iter, num_trials_total

    @abstractmethod
    def propose(self, count: int) -> list[MeasureCandidate]:
        """Up to `count` candidates. None at all ends the search."""

    def start(self) -> None:  # noqa: B027
        """Called by `pre_tuning`, once `context`, `design_spaces` and `rng` are set."""

    def observe(self, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]) -> None:  # noqa: B027
        """Called with each batch's results."""

    def initialize_with_tune_context(self, context: TuneContext) -> None:
        self._expect("initialize_with_tune_context", "new", "idle")
        self.context, self._phase = context, "idle"

    def pre_tuning(self, design_spaces: Sequence[Schedule]) -> None:
        self._expect("pre_tuning", "idle")
        self.design_spaces = list(design_spaces)
        self.rng = Random(self.context.next_seed())
        self.done = 0
        self.start()
        self._phase = "ready"

    def generate_measure_candidates(self) -> list[MeasureCandidate] | None:
        self._expect("generate_measure_candidates", "ready")
        count = self.num_trials_per_iter or self.batch_size()
        if self.num_trials_total is not None:
            count = min(count, self.num_trials_total - self.done)
        batch = self.propose(count) if count > 0 else []
        if not batch:
            return None
        self._phase = "waiting"
        return batch

    def notify_runner_results(
        self, context: TuneContext, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]
    ) -> None:
        self._expect("notify_runner_results", "waiting")
        if len(candidates) != len(results):
            raise ValueError(f"there are {len(results)} results for {len(candidates)} candidates")
        self.observe(candidates, results)
        self.done += len(results)
        self._phase = "ready"

    def post_tuning(self) -> None:
        self._expect("post_tuning", "ready")
        self._phase = "idle"

    def batch_size(self) -> int:
        """Small while every result teaches much; large later, so that a long night is not a million rounds."""
        return min(max(8, self.done // 4), max(32, self.done // 16), 512)

    def _expect(self, call: str, *phases: _Phase) -> None:
        if self._phase not in phases:
            raise RuntimeError(f"{type(self).__name__}.{call} is out of order: call {_EXPECTED[self._phase]} next")
