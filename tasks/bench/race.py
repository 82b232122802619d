"""Times rivals in turns, so that whatever slows the machine slows them all."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from timeit import Timer

LAP = 0.02  # seconds of calls in a row that make one sample
FEWEST_ROUNDS, MOST_ROUNDS = 3, 41
HOPELESS = 1.3  # after the first rounds, a way that is this much slower than its team's best drops out


@dataclass(frozen=True)
class Timing:
    seconds: float  # of one call: the median over the rounds
    spread: float  # half the distance between the quartiles, as a share of `seconds`


@dataclass
class _Runner:
    team: str
    timer: Timer
    calls: int = 1
    samples: list[float] = field(default_factory=list)

    def run(self, lap: float) -> None:
        """Warms caches and threads up first, unless one call is so long that they hardly matter."""
        if not self.samples or min(self.samples) < 10 * lap:
            spent, made = 0.0, 0
            while spent < lap / 2:
                spent += (last := self.timer.timeit(batch := made // 2 + 1))
                made += batch
            self.calls = max(1, round(lap * batch / last))
        self.samples.append(self.timer.timeit(self.calls) / self.calls)


def race(
    teams: Mapping[str, Sequence[Callable[[], object]]], seconds: float, threads: int, lap: float = LAP
) -> dict[str, Timing]:
    """The time of each team's fastest way, from as many rounds as fit in about `seconds`."""
    runners = [_Runner(team, Timer(call)) for team, calls in teams.items() for call in calls]
    deadline = time.perf_counter() + seconds
    for number in range(MOST_ROUNDS):
        if number >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for runner in runners[:: -1 if number % 2 else 1]:  # nobody always runs after the same rival
            if threads > 1:
                wait_until_idle()
            runner.run(lap)
        if number == 1:
            best = {team: min((min(r.samples) for r in runners if r.team == team), default=0) for team in teams}
            runners = [runner for runner in runners if min(runner.samples) <= HOPELESS * best[runner.team]]
    slowest_first = sorted(runners, key=lambda runner: -statistics.median(runner.samples))
    timings = {runner.team: _timing(runner.samples) for runner in slowest_first}
    return {team: timings[team] for team in teams if team in timings}


def wait_until_idle(patience: float = 0.5) -> None:
    """Waits for the last rival's thread pool to stop spinning, as it would take cores from the next."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.011)  # the time of threads that are running is brought up to date only at each tick
        if time.process_time() - before < 0.002:
            return


def _timing(samples: Sequence[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median, (high - low) / 2 / median)
