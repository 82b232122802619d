"""Ways through a space: draw a point, step from one, or visit them all. A point is a dict of named decisions."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain
from random import Random
from typing import Any

from tilewright.kernels.schedule.choice import Choice, Chooser, drawing, following
from tilewright.tasks.search.candidate import Decisions, MeasureCandidate, instantiate
from tilewright.tasks.search.context import TuneContext

_RANDOM_MISSES = 64  # in a row, after which sweeping finds new programs sooner than drawing
_SWEEP_MISSES = 1024  # in a row, beyond one for each known program, after which the space counts as exhausted


def follow(context: TuneContext, decisions: Decisions) -> MeasureCandidate | None:
    """The point with these decisions, or the nearest options, and defaults elsewhere."""
    return instantiate(context, following(decisions))


def keeping(parent: MeasureCandidate, change: Decisions) -> Chooser:
    """The parent with a change, and with all its other departures from the defaults."""
    return following({**parent.overrides, **change})


def resetting(parent: MeasureCandidate, change: Decisions) -> Chooser:
    """As `keeping`, but a later decision whose options or default the change alters goes to its new default."""
    asked_before = {choice.name: choice for choice in parent.choices}
    keep, reset = keeping(parent, change), following(change)
    return lambda choice: keep(choice) if asked_before.get(choice.name) == choice else reset(choice)


def alternatives(choice: Choice, current: Any, rng: Random, reach: int, most: int = 16) -> list[Any]:
    """The options within `reach` steps of `current`, nearest first; of unordered options, up to `most` others."""
    options = choice.options
    position = options.index(current)
    if choice.ordered:
        near = (position + sign * distance for distance in range(1, reach + 1) for sign in (1, -1))
        others = [other for other in near if 0 <= other < len(options)]
    else:
        others = rng.sample(range(len(options)), min(most + 1, len(options)))
    return [options[other] for other in others if other != position and (not choice.weights or choice.weights[other])]


def random_change(parent: MeasureCandidate, rng: Random) -> Decisions | None:
    """Changes one decision, more often by a little than by a lot. None if the parent had nothing to decide."""
    open_choices = [choice for choice in parent.choices if len(choice.options) > 1]
    if not open_choices:
        return None
    choice = rng.choice(open_choices)
    others = alternatives(choice, parent.decisions[choice.name], rng, rng.choice((1, 1, 2, 4)))
    return {choice.name: rng.choice(others)} if others else None


def sweep(context: TuneContext) -> Iterator[MeasureCandidate | None]:
    """Every point in turn, the last decision changing fastest; None for a rejected one. Nothing is listed ahead."""
    odometer = _Odometer()
    while True:
        yield instantiate(context, odometer)
        if not odometer.advance():
            return


def unseen(context: TuneContext, seen: set[str], rng: Random) -> Iterator[MeasureCandidate]:
    """Programs that are not in `seen`, which gains each. It ends only when the space holds no more."""
    draws = iter(lambda: instantiate(context, drawing(rng)), ...)
    sources = (_new(draws, seen, _RANDOM_MISSES), _new(sweep(context), seen, _SWEEP_MISSES, sweeping=True))
    for candidate in chain(*sources):
        seen.add(candidate.fingerprint)
        yield candidate


def is_new(candidate: MeasureCandidate | None, seen: Container[str]) -> bool:
    return candidate is not None and candidate.fingerprint not in seen


def _new(points: Iterable[Any], seen: set[str], patience: int, sweeping: bool = False) -> Iterator[MeasureCandidate]:
    misses = 0
    for candidate in points:
        if is_new(candidate, seen):
            misses = 0
            yield candidate
        elif (misses := misses + 1) > patience + sweeping * len(seen):
            return


class _Odometer:
    """A chooser that counts through a tree of choices, whose later digits depend on the earlier ones."""

    def __init__(self) -> None:
        self.digits: list[int] = []
        self.bases: list[int] = []

    def __call__(self, choice: Choice) -> Any:
        depth = len(self.bases)
        self.bases.append(len(choice.options))
        if depth == len(self.digits):
            self.digits.append(0)
        return choice.options[self.digits[depth]]

    def advance(self) -> bool:
        while self.digits and self.digits[-1] + 1 >= self.bases[len(self.digits) - 1]:
            self.digits.pop()
        self.bases = []
        if self.digits:
            self.digits[-1] += 1
        return bool(self.digits)
