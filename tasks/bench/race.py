"""Times rivals in turns, so that whatever slows the machine slows them all."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from timeit import Timer

LAP = 0.01  # seconds of calls in a row that make one sample
HEATS = 3
QUALIFYING = 1.05  # times its team's best in the heats
FINALISTS = 2  # of one team, at most
FEWEST_ROUNDS, MOST_ROUNDS = 3, 41


@dataclass(frozen=True)
class RaceTime:
    seconds: float  # of one call: the median over the rounds
    spread: float  # half the distance between the quartiles, as a share of `seconds`


@dataclass
class _Entrant:
    team: str
    timer: Timer
    calls: int = 1
    samples: list[float] = field(default_factory=list)

    def run(self, lap: float, warm_up: float, laps: int) -> None:
        """Warms caches and threads up first, unless one call is so long that they hardly matter."""
        if not self.samples or min(self.samples) < 10 * lap:
            spent, made = 0.0, 0
            while spent < warm_up:
                spent += (last := self.timer.timeit(batch := made // 2 + 1))
                made += batch
            self.calls = max(1, round(lap * batch / last))
        self.samples += [self.timer.timeit(self.calls) / self.calls for _ in range(laps)]


def race(
    teams: Mapping[str, Sequence[Callable[[], object]]], seconds: float, threads: int, lap: float = LAP
) -> dict[str, RaceTime]:
    """The time of each team's fastest way. Heats pick the ways, which then run as many rounds as fit in `seconds`."""
    deadline = time.perf_counter() + seconds
    entrants = [_Entrant(team, Timer(call)) for team, calls in teams.items() for call in calls]
    for number in range(HEATS if threads == 1 else 1):
        _round([entrant for entrant in entrants if len(teams[entrant.team]) > 1], number, threads, lap / 2)
    entrants = [entrant for team in teams for entrant in _finalists([each for each in entrants if each.team == team])]
    for number in range(MOST_ROUNDS):
        if number >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        _round(entrants, number, threads, lap)
    slowest_first = sorted(entrants, key=lambda entrant: -statistics.median(entrant.samples))
    timings = {entrant.team: _timing(entrant.samples) for entrant in slowest_first}
    return {team: timings[team] for team in teams if team in timings}


def _round(entrants: Sequence[_Entrant], number: int, threads: int, lap: float) -> None:
    for entrant in entrants[:: -1 if number % 2 else 1]:  # nobody always runs after the same rival
        if threads == 1:
            entrant.run(lap, warm_up=lap / 2, laps=1)
        else:  # changing pools is slow: some spin for 0.1 s, and woken threads may share a core for a few ticks
            wait_until_idle()
            entrant.run(lap, warm_up=2 * LAP, laps=HEATS)


def _finalists(ways: Sequence[_Entrant]) -> list[_Entrant]:
    """They start afresh, so that every team's samples come from the same rounds."""
    if len(ways) > 1:
        ways = sorted(ways, key=lambda way: min(way.samples))[:FINALISTS]
        ways = [way for way in ways if min(way.samples) <= QUALIFYING * min(ways[0].samples)]
    return [_Entrant(way.team, way.timer) for way in ways]


def wait_until_idle(patience: float = 0.5) -> None:
    """Waits for the last rival's thread pool to stop spinning, as it would take cores from the next."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.011)  # the time of threads that are running is brought up to date only at each tick
        if time.process_time() - before < 0.002:
            return


def _timing(samples: Sequence[float]) -> RaceTime:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return RaceTime(median, (high - low) / 2 / median)
