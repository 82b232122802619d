"""Exhaustive search, for small spaces."""

from collections.abc import Iterator
from itertools import islice

from tilewright.tasks.search.candidate import MeasureCandidate
from tilewright.tasks.search.moves import sweep
from tilewright.tasks.search.strategy import SearchStrategy


class GridSearch(SearchStrategy):
    """Proposes every program of the space once, in order."""

    reads_design_spaces = False

    def start(self) -> None:
        self._programs = self._distinct_programs()

    def propose(self, count: int) -> list[MeasureCandidate]:
        return list(islice(self._programs, count))

    def _distinct_programs(self) -> Iterator[MeasureCandidate]:
        seen = set()
        for candidate in filter(None, sweep(self.context)):
            if candidate.fingerprint not in seen:
                seen.add(candidate.fingerprint)
                yield candidate
