"""Coordinate descent."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from tilewright.tasks.search.candidate import MeasureCandidate
from tilewright.tasks.search.informed import InformedSearch, ranked
from tilewright.tasks.search.moves import alternatives, follow, keeping, resetting

_REACH = 4
_STARTS = 8


class CoordinateDescent(InformedSearch):
    """Changes one decision of the fastest schedule at a time, short steps first, and moves on when one is faster.

    At a local optimum it goes on from the runners-up, and after those from random points.
    """

    def start(self) -> None:
        super().start()
        self._steps: dict[str, Iterator[MeasureCandidate | None]] = {}

    def propose(self, count: int) -> list[MeasureCandidate]:
        earlier = self._steps
        starts = list(islice(self.revive(ranked(self.history)), _STARTS))
        self._steps = {start.fingerprint: earlier.get(start.fingerprint) or self._steps_from(start) for start in starts}
        points = chain(*self._steps.values()) if starts else [follow(self.context, {})]
        return self.fill(self.take(points, count), count)

    def _steps_from(self, start: MeasureCandidate) -> Iterator[MeasureCandidate | None]:
        choices = self.rng.sample(start.choices, len(start.choices))  # or the last ones would never get their turn
        lines = [
            [{choice.name: option} for option in alternatives(choice, start.decisions[choice.name], self.rng, _REACH)]
            for choice in choices
        ]
        for change in filter(None, chain(*zip_longest(*lines))):
            for chooser in (resetting(start, change), keeping(start, change)):
                if not self.is_spent(chooser):
                    yield self.atlas.make(chooser)
