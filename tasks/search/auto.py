"""The default strategy."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tilewright.tasks.search.candidate import Decisions, MeasureCandidate, RunnerResult
from tilewright.tasks.search.informed import InformedSearch
from tilewright.tasks.search.moves import alternatives, follow, random_step
from tilewright.tasks.search.surrogate import Code, Surrogate, encode

PARENTS = 6
POOL = 256
MEMORY = 160  # measured points that the surrogate sees: the fastest and the latest
OPTIMISM = 1.5
SHORTLIST = 2  # schedules made for each one measured, when a cost model can choose among them
TRUST = 0.3
FLOOR = 0.5  # of the best speed: how much worse than that a point is does not matter
EXPLORE = 12  # one trial in this many is a random point


class AutoSearch(InformedSearch):
    """Local search from the fastest schedules, guided by two models.

    The pool holds changes to one decision or a few, and crosses between parents, with the untouched decisions at their
    defaults. A surrogate on decisions picks from it what is promising or untried, which at first means each structural
    alternative. The cost model, on the schedules' features, then drops those that it expects to be slow.
    """

    def start(self) -> None:
        super().start()
        self._codes: dict[str, Code | None] = {}
        self._tried: set[frozenset[tuple[str, Any]]] = set()

    def observe(self, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]) -> None:
        super().observe(candidates, results)
        self._codes.update((each.fingerprint, encode(each.choices, each.decisions)) for each in candidates)

    def propose(self, count: int) -> list[MeasureCandidate]:
        parents = list(islice(self.leaders(), PARENTS))
        if not parents:
            return self.fill(self.take([follow(self.context, {})], 1), count)
        known = len(self.history)
        guided = count - ((known + count) // EXPLORE - known // EXPLORE if known > 2 * EXPLORE else 0)
        return self.fill(self.take(self._guided(parents, guided), guided), count)

    def _guided(self, parents: list[MeasureCandidate], count: int) -> list[MeasureCandidate]:
        pool = {frozenset(point.items()): (point, code) for point, code in self._pool(parents, POOL + 2 * count)}
        keys = [key for key in pool if key not in self._tried]
        surrogate = Surrogate(*self._evidence(), [pool[key][1] for key in keys])
        model = self.context.cost_model
        informed = (
            model is not None and getattr(model, "is_trained", lambda: True)()
        )  # users' need not derive from ours
        shortlist: dict[str, tuple[MeasureCandidate, float]] = {}
        for position, hope in islice(surrogate.ranked(OPTIMISM), 6 * count):
            candidate = follow(self.context, pool[keys[position]][0])
            if candidate is None or candidate.fingerprint in self.seen:
                self._tried.add(keys[position])
            elif candidate.fingerprint not in shortlist:
                shortlist[candidate.fingerprint] = candidate, hope
                surrogate.expect(position)
                if len(shortlist) >= count * (SHORTLIST if informed else 1):
                    break
        candidates = [candidate for candidate, _ in shortlist.values()]
        if model is None or not informed or not candidates:
            return candidates
        scores = np.maximum(np.asarray(model.predict(self.context, candidates), dtype=np.float64), 0)
        scores *= [candidate.error is None for candidate in candidates]
        merit = [hope for _, hope in shortlist.values()] + TRUST * np.log(scores / (scores.max() or 1) + 1e-3)
        return [candidates[position] for position in np.argsort(-merit, kind="stable")]

    def _pool(self, parents: list[MeasureCandidate], size: int) -> Iterator[tuple[Decisions, Code]]:
        """All single changes to the best, and a sample of wider moves, more of them from the faster parents."""
        best = parents[0]
        singles = [
            {choice.name: option}
            for choice in best.choices
            for option in alternatives(choice, best.decisions[choice.name], self.rng, 4)
        ]
        singles = self.rng.sample(singles, min(len(singles), size // 2))
        for change in singles:
            yield _changed(best, change)
        weights = [1 / rank for rank in range(1, len(parents) + 1)]
        for parent in self.rng.choices(parents, weights, k=size - len(singles)):
            change = {}
            if self.rng.random() < 0.4:
                mate = self.rng.choice(parents)
                change = {name: option for name, option in mate.overrides.items() if self.rng.random() < 0.7}
            for _ in range(self.rng.choice((0, 1) if change else (1, 2, 2, 3))):
                change |= random_step(parent, self.rng) or {}
            yield _changed(parent, change)

    def _evidence(self) -> tuple[list[Code], list[float]]:
        usable = [each for each in self.history if each.decisions is not None]
        fastest = sorted(usable, key=lambda each: each.seconds or math.inf)[: MEMORY // 2]
        chosen = {each.fingerprint: each for each in (*fastest, *usable[-(MEMORY - len(fastest)) :])}
        best = fastest[0].seconds or 0.0
        codes, values = [], []
        for mark, observation in chosen.items():
            if mark not in self._codes:
                point = follow(self.context, observation.decisions or {})
                self._codes[mark] = encode(point.choices, point.decisions) if point else None
            if (code := self._codes[mark]) is not None:
                codes.append(code)
                values.append(math.log(max(FLOOR, best / (observation.seconds or math.inf))))
        return codes, values


def _changed(parent: MeasureCandidate, change: Decisions) -> tuple[Decisions, Code]:
    point = {**parent.overrides, **change}
    known = [c for c in parent.choices if c.name in point and point[c.name] in c.options]
    return point, encode(known, point)
