"""The base of the strategies that work from the task's whole history, and so resume from a database alone."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from tilewright.kernels.schedule.choice import Chooser
from tilewright.tasks.search.atlas import REJECTED, Atlas
from tilewright.tasks.search.candidate import MeasureCandidate, RunnerResult
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.database import Observation
from tilewright.tasks.search.moves import follow, is_new, unseen
from tilewright.tasks.search.strategy import SearchStrategy


def ranked(history: Iterable[Observation]) -> list[Observation]:
    """The latest timing of each program that this space made, fastest first."""
    latest = {observation.fingerprint: observation for observation in history}
    timed = (each for each in latest.values() if each.seconds and each.decisions is not None)
    return sorted(timed, key=lambda each: each.seconds or 0)


class Reviver:
    """Makes measured points again, so that their choices are known. It keeps those of the last call for the next."""

    def __init__(self, context: TuneContext) -> None:
        self.context = context
        self._revived: dict[str, MeasureCandidate | None] = {}

    def __call__(self, observations: Iterable[Observation]) -> Iterator[MeasureCandidate]:
        earlier, self._revived = self._revived, {}
        for observation in observations:
            candidate = earlier.get(observation.fingerprint) or follow(self.context, observation.decisions or {})
            self._revived[observation.fingerprint] = candidate
            if candidate is not None and candidate.error is None:
                yield candidate


class InformedSearch(SearchStrategy):
    """`history` holds what the database knew at the start and every result since; `seen`, what not to propose."""

    reads_design_spaces = False

    def start(self) -> None:
        self.history = list(self.context.observations())
        self.seen = {observation.fingerprint for observation in self.history if observation.settled}
        self._unseen = unseen(self.context, self.seen, self.rng)
        self.revive, self.atlas = Reviver(self.context), Atlas(self.context)

    def observe(self, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            self.history.append(Observation(candidate.fingerprint, candidate.decisions, result.seconds))

    def batch_size(self) -> int:
        return max(super().batch_size(), min(len(self.history) // 12, 32))

    def is_spent(self, chooser: Chooser) -> bool:
        """Whether its answers are known to lead to nothing new."""
        fingerprint = self.atlas.find(chooser)
        return fingerprint == REJECTED or fingerprint in self.seen

    def take(self, candidates: Iterable[MeasureCandidate | None], count: int) -> list[MeasureCandidate]:
        """The first `count` that are new, which from now on count as seen."""
        taken = []
        for candidate in islice((each for each in candidates if each and is_new(each, self.seen)), count):
            self.seen.add(candidate.fingerprint)
            taken.append(candidate)
        return taken

    def fill(self, batch: list[MeasureCandidate], count: int) -> list[MeasureCandidate]:
        """Tops the batch up with random programs. It stays short only when the space is exhausted."""
        return batch + list(islice(self._unseen, count - len(batch)))
