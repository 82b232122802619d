"""Decides a task's winner. Search times only nominate: the best of many noisy timings is mostly the luckiest."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from operator import truediv

from tilewright.tasks.measure.health import MeasurementError, explain_failures
from tilewright.tasks.measure.records import MeasureInput, MeasureResult
from tilewright.tasks.measure.stages import ProgramBuilder, ProgramRunner

MIN_MARGIN = 0.01  # two loads of one object differ by about this much


@dataclass(frozen=True, slots=True)
class Verdict:
    """`results` holds one result per rival, in order, and `winner` is a position in it."""

    results: list[MeasureResult]
    winner: int

    @property
    def result(self) -> MeasureResult:
        return self.results[self.winner]

    @property
    def seconds(self) -> float:
        return _seconds(self.result)


def confirm(
    rivals: Sequence[MeasureInput],
    builder: ProgramBuilder,
    runner: ProgramRunner,
    *,
    default: int | None = None,
    champion: int | None = None,
) -> Verdict:
    """Rebuilds, checks and re-times `rivals` side by side. `default` and `champion` are positions, and may be equal.

    A stored champion is rebuilt from its trace like the rest, so an upgrade that breaks or slows it unseats it.
    Raises `MeasurementError` if no rival works.
    """
    results = runner.compare(rivals, builder.build(rivals, verbose=0))
    return Verdict(results, choose_winner(results, default=default, champion=champion))


def choose_winner(results: Sequence[MeasureResult], *, default: int | None, champion: int | None) -> int:
    """The fastest rival, unless it leads the holder by less than the noise. Never one slower than the default."""
    seconds = {position: _seconds(result) for position, result in enumerate(results) if result.ok}
    if not seconds:
        raise MeasurementError(explain_failures(results))
    limit = seconds.get(default, math.inf) if default is not None else math.inf
    fastest = next(position for position in standings(results) if seconds[position] <= limit)
    for holder in (champion, default):
        if holder is not None and holder in seconds and seconds[holder] <= limit:
            return fastest if _clearly_faster(results[fastest], results[holder]) else holder
    return fastest


def standings(results: Sequence[MeasureResult]) -> list[int]:
    """The positions of the rivals that worked, fastest first. Each sample is held against the others of its round."""
    costs = {position: result.costs for position, result in enumerate(results) if result.ok}
    rounds = [statistics.median(samples) for samples in zip(*costs.values(), strict=False)]
    return sorted(costs, key=lambda position: statistics.median(map(truediv, costs[position], rounds)))


def _seconds(result: MeasureResult) -> float:
    return result.seconds or math.inf


def _clearly_faster(challenger: MeasureResult, holder: MeasureResult) -> bool:
    """Compares round by round: rivals ran back to back, so whatever slowed a whole round cancels out."""
    leads = [math.log(held / cost) for held, cost in zip(holder.costs, challenger.costs, strict=False)]
    lead = statistics.median(leads)
    deviation = 1.4826 * statistics.median(abs(other - lead) for other in leads)
    standard_error = 1.2533 * deviation / math.sqrt(len(leads))  # of a median
    return lead > max(MIN_MARGIN, 2.5 * standard_error)
